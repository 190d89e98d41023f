"""Measure the CPU time of the dialects, without I/O: `python -m benchmarks.dialects`."""

import random
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.json import encode

from anvil.config.capabilities import get_engine_profile
from anvil.dialects.interfaces import EngineTarget
from anvil.dialects.registry import DIALECTS
from anvil.testing.llamacpp.generation import FakeGeneration
from anvil.testing.script import Reply
from benchmarks import engine
from benchmarks.traffic import (
    CHAT,
    GREETING,
    MESSAGES,
    RESPONSES,
    build_agent_turn,
    build_long_conversation,
)

LLAMA_CAPABILITIES = get_engine_profile("llamacpp").capabilities
OPENAI = EngineTarget("openai", engine.MODEL, capabilities=LLAMA_CAPABILITIES, output_limit=4096)
ANTHROPIC = EngineTarget("anthropic", engine.MODEL, local=False, output_limit=4096)
TOKEN_COUNT = 1000

type TimedFunction = Callable[[], object]
# A name, the function to time, and the number of requests or tokens that one call processes.
type TimedCase = tuple[str, TimedFunction, int]


def translate_request(path: str, body: bytes, target: EngineTarget = OPENAI) -> None:
    inbound = DIALECTS[path].parse_request(body, {})
    inbound.build_outbound(target, stream=inbound.stream)


def translate_exchange(path: str, body: bytes, reads: list[bytes]) -> None:
    inbound = DIALECTS[path].parse_request(body, {})
    writer = inbound.create_writer()
    outbound = inbound.build_outbound(OPENAI, stream=inbound.stream)
    converter = outbound.create_converter(writer, writer.content_type)
    for data in reads:
        converter.feed_data(data)
    converter.feed_eof()


def make_generation(token_count: int) -> FakeGeneration:
    reply = Reply(engine.make_tokens(token_count))
    return FakeGeneration(
        reply,
        {},
        is_chat=True,
        model=engine.MODEL,
        prompt_tokens=100,
        remaining_tokens=token_count,
        reasoning_key="",
    )


def make_stream_reads(generation: FakeGeneration, tokens_per_read: int) -> list[bytes]:
    tokens = [generation.encode_delta_event(delta) for delta in generation.deltas]
    reads = [
        b"".join(tokens[offset : offset + tokens_per_read])
        for offset in range(0, len(tokens), tokens_per_read)
    ]
    return [*reads, b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n']


def iter_typical_cases() -> Iterator[TimedCase]:
    small = encode(make_generation(16).build_response_body())
    generation = make_generation(TOKEN_COUNT)
    for dialect in (CHAT, MESSAGES, RESPONSES):
        path, agent_body = dialect.path, dialect.encode_request(build_agent_turn(), stream=True)
        plain, streamed = (
            dialect.encode_request(GREETING, stream=is_streamed) for is_streamed in (False, True)
        )
        yield f"{path} small request", partial(translate_exchange, path, plain, [small]), 1
        yield f"{path} agent turn to openai", partial(translate_request, path, agent_body), 1
        yield (
            f"{path} agent turn to anthropic",
            partial(translate_request, path, agent_body, ANTHROPIC),
            1,
        )
        for name, per_read in (("in bursts", 50), ("paced", 1)):
            reads = make_stream_reads(generation, per_read)
            yield (
                f"{path} token, {name}",
                partial(translate_exchange, path, streamed, reads),
                TOKEN_COUNT,
            )


def iter_large_cases(scale_tenths: int) -> Iterator[TimedCase]:
    data = "A" * (scale_tenths * 2_000_000)
    source = {"type": "base64", "media_type": "image/png", "data": data}
    url = {"url": f"data:image/png;base64,{data}"}
    for path, part in (
        (CHAT.path, {"type": "image_url", "image_url": url}),
        (MESSAGES.path, {"type": "image", "source": source}),
    ):
        messages = [{"role": "user", "content": [part]}]
        body = encode({"model": "m", "max_tokens": 9, "messages": messages})
        for target in (OPENAI, ANTHROPIC):
            name = f"{path} {2 * scale_tenths} MB image to {target.dialect}"
            yield name, partial(translate_request, path, body, target), 1
    conversation = build_long_conversation(100 * scale_tenths)
    for dialect in (CHAT, MESSAGES, RESPONSES):
        body = dialect.encode_request(conversation, stream=True)
        yield (
            f"{dialect.path} {200 * scale_tenths} messages",
            partial(translate_request, dialect.path, body),
            1,
        )
    rng, count = random.Random(0), 2048 * scale_tenths // 10
    vector = [rng.uniform(-1, 1) for _ in range(1024)]
    vectors = [
        {"embedding": vector, "index": index, "object": "embedding"} for index in range(count)
    ]
    reply = encode({"model": "m", "usage": {"prompt_tokens": 9}, "data": vectors})
    reads = [reply[offset : offset + 2**16] for offset in range(0, len(reply), 2**16)]
    function = partial(translate_exchange, "/v1/embeddings", b'{"model":"m","input":["a"]}', reads)
    yield f"/v1/embeddings {count} vectors of 1,024", function, 1


def measure_min_seconds(function: TimedFunction) -> float:
    timer = timeit.Timer(function, timer=time.process_time)
    number = max(1, int(0.01 / timer.timeit(1)))
    return min(timer.repeat(7, number)) / number


def main() -> None:
    cases = [*iter_typical_cases(), *iter_large_cases(1), *iter_large_cases(10)]
    for name, function, unit_count in cases:
        print(f"{name:<56}{measure_min_seconds(function) / unit_count * 1e6:>12,.2f} µs")


if __name__ == "__main__":
    main()
