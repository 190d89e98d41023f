"""Workloads. Each runs a round against one gateway, validates every reply and returns metrics."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
from attrs import frozen

from benchmarks import engine, process_stats
from benchmarks.client import BenchmarkClient, InvalidReplyError, connect_clients, encode_request
from benchmarks.engine import BenchmarkEngine
from benchmarks.traffic import (
    CHAT,
    END_MARKER,
    GREETING,
    MESSAGES,
    RESPONSES,
    BenchmarkConversation,
    BenchmarkDialect,
    build_agent_turn,
)

TOKENS_PER_BURST = 50

type RoundMetrics = dict[str, float]


@frozen
class BenchmarkTarget:
    """A gateway in front of `engine`.

    With `pid` None, the target is the engine itself, which measures the benchmark's overhead.
    """

    port: int
    pid: int | None
    engine: BenchmarkEngine
    is_slow: bool = False  # It cannot sustain the full token rate, so its load is reduced.

    def prepare_request(
        self, dialect: BenchmarkDialect, conversation: BenchmarkConversation, *, stream: bool
    ) -> bytes:
        body = dialect.encode_request(conversation, stream=stream)
        self.engine.expected_marker_count = body.count(END_MARKER.encode())
        return encode_request(self.port, dialect.path, body)

    async def read_cpu_when_idle(self) -> float:
        return await process_stats.read_cpu_seconds_when_idle(self.pid) if self.pid else 0

    def read_cpu(self) -> float:
        return process_stats.read_cpu_seconds(self.pid) if self.pid else 0


@frozen(kw_only=True)
class ClosedLoopWorkload:
    """Clients that each send the next request as soon as they receive a reply."""

    client_count: int
    dialect: BenchmarkDialect = CHAT
    conversation: BenchmarkConversation = GREETING
    stream: bool = True
    token_count: int = 16
    unit: Literal["request", "token"] = "request"
    duration_s: float = 0.8

    async def run_round(self, target: BenchmarkTarget, scale: float = 1) -> RoundMetrics:
        tokens = engine.make_tokens(self.token_count)
        script = (
            engine.make_burst_script(tokens, TOKENS_PER_BURST)
            if self.stream
            else engine.make_plain_script(tokens)
        )
        target.engine.script = script
        request = target.prepare_request(self.dialect, self.conversation, stream=self.stream)
        replies: set[bytes] = set()
        latencies: list[float] = []

        async def send_requests(client: BenchmarkClient, deadline: float) -> None:
            while (request_time := time.monotonic()) < deadline:
                replies.add(await client.send_request(request))
                latencies.append(time.monotonic() - request_time)

        count = 1 if target.is_slow and self.unit == "token" else self.client_count
        async with connect_clients(target.port, count) as clients:
            initial_cpu_s = target.read_cpu()
            deadline = time.monotonic() + self.duration_s * scale
            await asyncio.gather(*(send_requests(client, deadline) for client in clients))
            cpu_spent_s = await target.read_cpu_when_idle() - initial_cpu_s
        for reply in replies:
            self._check_reply(reply, "".join(tokens))
        unit_count = len(latencies) * (self.token_count if self.unit == "token" else 1)
        return {
            "cpu_us": cpu_spent_s / unit_count * 1e6,
            "latency_us": statistics.median(latencies) * 1e6,
        }

    def _check_reply(self, reply: bytes, expected: str) -> None:
        if self.stream:
            is_complete = self.dialect.terminator in reply
            text = "".join(self.dialect.parse_tokens(reply)) if is_complete else None
        else:
            text = msgspec.json.decode(reply)["choices"][0]["message"]["content"]
        if text != expected:
            raise InvalidReplyError(
                f"the gateway changed the reply, which ends with {reply[-400:]!r}"
            )


@frozen(kw_only=True)
class OpenStreamsWorkload:
    """Streams that stay open, with a write for each token. Only the steady state is measured."""

    stream_count: int
    tokens_per_second: int
    duration_s: float
    slow_stream_count: int = 0

    async def run_round(self, target: BenchmarkTarget, scale: float = 1) -> RoundMetrics:
        target.engine.script = script = engine.PacedScript(self.tokens_per_second)
        request = target.prepare_request(CHAT, GREETING, stream=True)
        count = self.slow_stream_count if target.is_slow else self.stream_count
        async with connect_clients(target.port, count) as clients:
            replies = await self._open_streams(clients, request)
            start_time, initial_cpu_s = time.monotonic(), target.read_cpu()
            initial_read_count = len(clients[0].reads)
            await asyncio.sleep(self.duration_s * scale)
            # A gateway may stall for all of a short round, so wait for at least one read.
            while len(clients[0].reads) == initial_read_count:
                await asyncio.sleep(0.02)
            end_time, cpu_spent_s = time.monotonic(), target.read_cpu() - initial_cpu_s
            memory = process_stats.read_resident_mb(target.pid) if target.pid else 0
            script.is_finished = True
            await asyncio.gather(*replies)
        tokens = [token for client in clients for token in _iter_token_times(client)]
        delays = [
            read_time - send_time
            for send_time, read_time in tokens
            if start_time <= send_time < end_time
        ]
        read_count = sum(start_time <= read_time < end_time for _, read_time in tokens)
        expected_count = (end_time - start_time) * count * self.tokens_per_second
        return {
            "cpu_us": cpu_spent_s / read_count * 1e6,
            "p99_delay_ms": statistics.quantiles(delays, n=100)[-1] * 1e3,
            "memory_mb": memory,
            "share_of_pace": len(delays) / expected_count,
        }

    async def _open_streams(
        self, clients: list[BenchmarkClient], request: bytes
    ) -> list[asyncio.Future[bytes]]:
        """Open a stream on each client, staggered so that tokens are not all due at once."""
        replies = []
        for index, client in enumerate(clients):
            replies.append(client.send_request(request))
            if index % 3 == 0:
                await asyncio.sleep(0.001)
        while not all(
            connection.chunks or reply.done()
            for connection, reply in zip(clients, replies, strict=True)
        ):
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.1)
        return replies


def _iter_token_times(client: BenchmarkClient) -> Iterator[tuple[float, float]]:
    """Yield each token's send and read times. Raise `InvalidReplyError` if one is lost or moved."""
    tokens, unread, consumed_count = [], b"", 0
    for read_time, received_count in client.reads:
        data = b"".join([unread, *client.chunks[consumed_count:received_count]])
        events, _, unread = data.rpartition(b"\n\n")
        tokens += [(word, read_time) for text in CHAT.parse_tokens(events) for word in text.split()]
        consumed_count = received_count
    if not tokens or tokens.pop()[0] != "end":
        raise InvalidReplyError("the gateway lost the end of a stream")
    for expected, (word, read_time) in enumerate(tokens):
        index, _, send_time = word.partition("@")
        if index != str(expected):
            raise InvalidReplyError(f"the gateway sent token {index} in place of token {expected}")
        yield float(send_time), read_time


type Workload = ClosedLoopWorkload | OpenStreamsWorkload

WORKLOADS: dict[str, Workload] = {
    "small": ClosedLoopWorkload(client_count=32, stream=False),
    "agent": ClosedLoopWorkload(client_count=8, conversation=build_agent_turn()),
    "agent-messages": ClosedLoopWorkload(
        client_count=8, conversation=build_agent_turn(), dialect=MESSAGES
    ),
    "agent-responses": ClosedLoopWorkload(
        client_count=8, conversation=build_agent_turn(), dialect=RESPONSES
    ),
    "bursts": ClosedLoopWorkload(client_count=8, token_count=1000, unit="token", duration_s=0.6),
    "bursts-messages": ClosedLoopWorkload(
        client_count=8, token_count=1000, unit="token", duration_s=0.6, dialect=MESSAGES
    ),
    "bursts-responses": ClosedLoopWorkload(
        client_count=8, token_count=1000, unit="token", duration_s=0.6, dialect=RESPONSES
    ),
    "paced": OpenStreamsWorkload(
        stream_count=200, tokens_per_second=50, duration_s=1, slow_stream_count=12
    ),
    "latency": ClosedLoopWorkload(client_count=1, stream=False, duration_s=0.5),
    "crowd": OpenStreamsWorkload(stream_count=2000, tokens_per_second=10, duration_s=1.5),
}
