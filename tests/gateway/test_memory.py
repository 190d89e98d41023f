"""Reference counting frees a request's bodies when it ends. The cyclic GC runs too rarely."""

import gc
import socket
from types import SimpleNamespace

from twisted.internet import tcp
from twisted.internet.task import deferLater

from anvil.dialects.request.inbound import ConversationRequest
from anvil.dialects.request.outbound import EngineRequest
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Hold, Raw, Reply, Response, error
from anvil.wire import client, server
from anvil.wire.request import HttpRequest
from tests.gateway.test_readiness import build_configured_tier

BODY_HOLDER_TYPES = (
    HttpRequest,
    ConversationRequest,
    EngineRequest,
    server.HttpServerConnection,
    client.HttpClientConnection,
)
PRESETS = """
    [quality]
    ladder = ["llm.primary"]
    [quality.presets.live]
    work_class = "chat"
    commit = "first-output"
"""


def find_body_holders():
    return [
        instance
        for instance in gc.get_objects()
        if type(instance) in BODY_HOLDER_TYPES or is_inbound(instance)
    ]


def is_inbound(instance):
    return ConversationRequest in type(instance).__mro__


class BodyReleaseTestCase(GatewayTestCase):
    def setUp(self):
        gc.collect()
        gc.freeze()
        gc.disable()
        self.addCleanup(gc.unfreeze)
        self.addCleanup(gc.enable)
        self.engine = self.start_fake_llama(context=4096)

    async def assert_freed(self, gateway):
        for tier in gateway.program.gateway.routing.tiers.values():
            tier.members[0].pool.close_pool()
        await self.wait_until(lambda: not gateway.program.server.connections)
        await deferLater(self.reactor, 0)  # An aborted socket closes on the next iteration.
        assert [type(instance).__name__ for instance in find_body_holders()] == []

    def start_single_slot_gateway(self):
        timeouts = "startup_timeout_s = 0.4\nadmission_timeout_s = 0.05"
        return self.start_gateway(
            build_single_tier_config(self.engine, "max_concurrency = 1", server=timeouts) + PRESETS
        )


class RoutedRequestCases:
    """Cases for a request to `model_name`, with the field `stream`."""

    async def assert_freed_after(self, engine_response, prompt="Hello"):
        gateway = self.start_gateway(build_single_tier_config(self.engine) + PRESETS)
        self.engine.default = engine_response
        await gateway.send_chat(prompt, model=self.model_name, stream=self.stream)
        await self.assert_freed(gateway)

    async def test_after_a_complete_reply(self):
        await self.assert_freed_after(Reply("one two", ending="done"))

    async def test_after_a_truncated_reply(self):
        await self.assert_freed_after(Reply("one two", ending="cut"))

    async def test_after_an_error_event(self):
        await self.assert_freed_after(Reply("one two", ending="error"))

    async def test_after_an_unfinished_reply(self):
        await self.assert_freed_after(Reply("one two", ending="unfinished"))

    async def test_after_invalid_http(self):
        await self.assert_freed_after(Raw(b"nonsense"))

    async def test_after_invalid_json(self):
        await self.assert_freed_after(Response(200, b"{"))

    async def test_after_an_error_status(self):
        await self.assert_freed_after(error(400, "no"))

    async def test_after_a_context_overflow(self):
        await self.assert_freed_after(Reply("unused"), prompt="word " * 10_000)

    async def test_after_running_and_queued_callers_disconnect(self):
        gateway = self.start_single_slot_gateway()
        self.engine.default = Hold()
        admission_queue = gateway.program.gateway.routing.tiers["local"].admission_queue
        messages = [{"role": "user", "content": "Hello"}]
        body = {"model": self.model_name, "stream": self.stream, "messages": messages}
        running = gateway.open_request("POST", "/v1/chat/completions", body)
        await self.engine.wait_for_request()
        queued = gateway.open_request("POST", "/v1/chat/completions", body)
        await self.wait_until(lambda: admission_queue.queued_count)
        queued.abort_connection()
        running.abort_connection()
        await self.assert_freed(gateway)


class AliasPlainReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "llm.primary", False


class AliasStreamReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "llm.primary", True


class ChatPresetPlainReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "anvil/chat", False


class ChatPresetStreamReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "anvil/chat", True


class ReviewPresetPlainReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "anvil/review", False


class ReviewPresetStreamReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "anvil/review", True


class FirstOutputPresetPlainReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "anvil/live", False


class FirstOutputPresetStreamReleaseTests(RoutedRequestCases, BodyReleaseTestCase):
    model_name, stream = "anvil/live", True


class InvalidBodyCases:
    """Cases for an invalid request body sent to `path`."""

    async def assert_freed_after_posting(self, body, **options):
        gateway = self.start_gateway(build_single_tier_config(self.engine) + PRESETS)
        await gateway.post(self.path, body, **options)
        await self.assert_freed(gateway)

    async def test_after_truncated_json(self):
        await self.assert_freed_after_posting(b"{")

    async def test_after_a_field_of_the_wrong_type(self):
        await self.assert_freed_after_posting(b'{"model": 1}')

    async def test_after_invalid_utf_8(self):
        await self.assert_freed_after_posting(b"\xff")

    async def test_after_invalid_gzip(self):
        await self.assert_freed_after_posting(b"x", headers={"Content-Encoding": "gzip"})


class InvalidChatBodyReleaseTests(InvalidBodyCases, BodyReleaseTestCase):
    path = "/v1/chat/completions"


class InvalidMessagesBodyReleaseTests(InvalidBodyCases, BodyReleaseTestCase):
    path = "/v1/messages"


class InvalidCountTokensBodyReleaseTests(InvalidBodyCases, BodyReleaseTestCase):
    path = "/v1/messages/count_tokens"


class FailedRequestReleaseTests(BodyReleaseTestCase):
    async def test_after_an_unknown_model(self):
        gateway = self.start_gateway(build_single_tier_config(self.engine) + PRESETS)
        await gateway.send_chat("word " * 10_000, model="unknown")
        await self.assert_freed(gateway)

    async def test_after_startup_and_admission_timeouts(self):
        gateway = self.start_single_slot_gateway()
        self.engine.default = Hold()
        for pending in [gateway.send_chat(), gateway.send_chat()]:
            await pending
        await self.assert_freed(gateway)

    async def test_after_a_refused_connection(self):
        gateway = self.start_gateway(build_configured_tier(self.engine, 'model = "fake"'))
        await self.engine.stop()
        assert (await gateway.send_chat()).error_code == "tier_unreachable"
        await self.assert_freed(gateway)

    async def test_after_an_engine_reads_none_of_a_large_request(self):
        unread_socket = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(unread_socket.close)
        address = SimpleNamespace(base_url=f"http://127.0.0.1:{unread_socket.getsockname()[1]}")
        settings = 'model = "fake"\ncontext_limit = 99_000_000'
        timeouts = {
            "server": "startup_timeout_s = 0.2",
            "router": "availability_probe_timeout = 0.1",
        }
        toml = build_single_tier_config(address, settings, **timeouts)
        gateway = self.start_gateway(toml.replace('metadata_source = "upstream"', ""))
        response = await gateway.send_chat(max_tokens=1, user="x" * 16 * 2**20)
        assert response.error_code == "startup_timeout"
        await self.assert_freed(gateway)
        sockets = [instance for instance in gc.get_objects() if type(instance) is tcp.Client]
        assert sum(len(instance.dataBuffer) + instance._tempDataLen for instance in sockets) == 0
