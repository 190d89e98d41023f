"""A fake llama.cpp server on a real loopback socket.

llama = FakeLlama(model="smol", context=2048).start()
self.addCleanup(llama.stop)

llama.script("Paris.", error(500, "boom"), Reply("one two three", hold_after=1))
llama.overrides["/props"] = Hold()

request = await llama.wait_for_request()
assert request.json["model"] == "smol"
await request.hung_up()
"""

from anvil.testing.llamacpp.fake import FakeLlama, Hold
from anvil.testing.script import Raw, Reply, Response, ToolCall, error
from anvil.testing.server import ReceivedRequest

__all__ = ["FakeLlama", "Hold", "Raw", "ReceivedRequest", "Reply", "Response", "ToolCall", "error"]
