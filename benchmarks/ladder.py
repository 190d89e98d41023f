"""Measure routing, verification and early escalation: `python -m benchmarks.ladder`."""

import json
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from attrs import evolve
from twisted.internet.defer import Deferred
from twisted.internet.task import react

from anvil.auth.caller import Caller, CallerRole
from anvil.clocks import Reactor
from anvil.dialects.interfaces import ResponseConstraints
from anvil.dialects.registry import DIALECTS
from anvil.gateway.request_context import RequestContext
from anvil.quality.verification import verifier as verifiers
from anvil.telemetry.records import DecisionRecord
from anvil.testing.gateway import RunningGateway
from anvil.testing.llamacpp import FakeLlama, Reply
from benchmarks.traffic import CHAT, MESSAGES, RESPONSES, build_agent_turn
from tests.quality.configs import LADDER, ROUTES, make_cloud_tier_toml, make_tier_toml

TOKEN_COUNT, SECONDS_PER_TOKEN = 2000, 0.002
PROMPT = (
    "The total is wrong when a coupon is applied twice. Please fix it in cart.py and add a test."
)
RECORDS_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": {"id": {"type": "integer"}}},
}
CONSTRAINTS = ResponseConstraints(
    {"save": {"type": "object", "properties": {"rows": RECORDS_SCHEMA}}}
)
TEXT_TEMPLATES = {
    "prose": "Point {0}: the handler reads the order before it takes the lock, so it may race.\n",
    "python": "def step_{0}(order, rate):\n    return order.total * rate + {0}\n\n",
    "typescript": "function step{0}(order: Order): number {{\n  return order.total + {0};\n}}\n",
    "rust": "fn step_{0}(order: &Order) -> u32 {{\n    order.total + {0}\n}}\n",
    "go": "func step{0}(order Order) int {{\n\treturn order.Total + {0}\n}}\n",
    "toml": '[tiers.number_{0}]\nname = "tier {0}"\nslots = {0}\n',
}
ADVERSARIAL_TEMPLATES = [
    'r#"{0}',
    "<a{0} ",
    "a{0}<",
    "(",
    "{0}\n",
    "```js\n{0} {0}\n```\n",
    '"\\{0}',
    "/*{0}",
]


def measure_cpu_ms(function: Callable[[], object], number: int = 20) -> float:
    function()
    return median(timeit.repeat(function, timer=time.process_time, number=number)) / number * 1000


def repeat_template(template: str, size: int) -> str:
    chunks: list[str] = []
    while size > 0:
        chunks.append(template.format(len(chunks)))
        size -= len(chunks[-1])
    return "".join(chunks)


def measure_verifier_ms(reply: verifiers.ModelReply, number: int = 20) -> float:
    return measure_cpu_ms(partial(verifiers.verify_reply, reply, CONSTRAINTS), number)


def measure_verification() -> Iterator[tuple[str, float]]:
    replies = {
        tag: verifiers.ModelReply(text=text if tag == "prose" else f"```{tag}\n{text}```")
        for tag, template in TEXT_TEMPLATES.items()
        if (text := repeat_template(template, 16_384))
    }
    rows = json.dumps(
        {"rows": [{"id": index, "name": f"Customer {index}"} for index in range(450)]}
    )
    replies["tool call"] = verifiers.ModelReply(calls=(verifiers.ReplyToolCall("save", rows),))
    for name, reply in replies.items():
        assert verifiers.verify_reply(reply, CONSTRAINTS) is None
        yield f"full chain, 16 KB of {name}", measure_verifier_ms(reply)
    max_ms = 0.0
    for template in ADVERSARIAL_TEMPLATES:
        line = repeat_template(template, 1500) + "\n"
        for tag in (*TEXT_TEMPLATES, "json"):
            block = f"```{tag}\n{repeat_template('{0}' + line.replace('{', '{{'), 22_000)}```\n"
            max_ms = max(max_ms, measure_verifier_ms(verifiers.ModelReply(text=block * 50), 1))
    yield "full chain, the worst of 56 adversarial 1 MB replies", max_ms


def measure_routing(gateway: RunningGateway) -> Iterator[tuple[str, float]]:
    router, caller = gateway.program.quality_router, Caller("bench", CallerRole.OWNER)
    agent_conversation = evolve(build_agent_turn(), question=PROMPT)
    pasted = evolve(
        agent_conversation,
        question=f"{PROMPT}\n\n{repeat_template(TEXT_TEMPLATES['prose'], 230_000)}",
        steps=(),
    )

    def plan_route(context: RequestContext) -> None:
        context.inbound._token_estimate = None  # Clear the cache, so that every call estimates.
        assert Deferred.fromCoroutine(router.plan_route(context)).result.ranked_rungs

    for name, conversation in (("agent turn", agent_conversation), ("pasted document", pasted)):
        for dialect in (CHAT, MESSAGES, RESPONSES):
            body = dialect.encode_request(conversation, stream=True)
            inbound = DIALECTS[dialect.path].parse_request(body, {})
            inbound.model = "anvil/auto"
            context = RequestContext(
                inbound, caller, router.routing, {}, DecisionRecord("", 0, "", "")
            )
            yield (
                f"routing, 250 KB {name}, {dialect.path}",
                measure_cpu_ms(partial(plan_route, context)),
            )


async def measure_escalation(gateway: RunningGateway, fast: FakeLlama) -> list[tuple[str, float]]:
    """Time escalation with a defect at a reply's end, where it is detected last, and its start."""
    words = [f" word{index}" for index in range(TOKEN_COUNT - 1)]
    invalid_code = "\n```python\ntotal = = 1\n```\n"
    measurements = []
    for name, tokens in (
        ("invalid code in the last tokens", [*words, invalid_code]),
        ("invalid code in the first tokens", [invalid_code, *words]),
        ("a refusal in the first tokens", ["Sorry, I can't help with that.", *words]),
    ):
        fast.script(Reply(tokens, delay=SECONDS_PER_TOKEN))
        start_time = time.perf_counter()
        assert (await gateway.send_chat(model="review", stream=True)).text == "Good."
        elapsed_ms = (time.perf_counter() - start_time) * 1000
        measurements.append((f"good answer after {name}", elapsed_ms))
    return measurements


async def main(reactor: Reactor) -> None:
    fast, heavy = FakeLlama().start(), FakeLlama(default="Good.").start()
    tiers = make_tier_toml("fast", fast.base_url, context=32768)
    tiers += make_cloud_tier_toml(heavy.base_url)
    tiers += make_tier_toml("heavy", heavy.base_url, context=131072)
    with tempfile.TemporaryDirectory() as directory:
        gateway = RunningGateway(tiers + ROUTES + LADDER, Path(directory), reactor)
        latencies = await measure_escalation(gateway, fast)
        measurements = [*latencies, *measure_routing(gateway), *measure_verification()]
        gateway.reload_config(tiers.replace("131072", "40000") + ROUTES + LADDER)
        await gateway.send_chat(model="chat")
        measurements += [(f"tight {name}", ms) for name, ms in measure_routing(gateway)]
        for name, ms in measurements:
            print(f"{name:60}{ms:10.2f} ms")
        await gateway.stop_gateway()


if __name__ == "__main__":
    react(main)
