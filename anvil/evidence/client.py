"""The operator's client for a running gateway. Every measurement uses it."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from attrs import Factory, define, frozen
from twisted.internet.defer import Deferred, FirstError, gatherResults

from anvil.clocks import MonotonicClock, WallClock
from anvil.dialects.interfaces import EngineTarget, InboundRequest
from anvil.dialects.registry import DIALECTS
from anvil.dialects.response import events
from anvil.dialects.response.assembler import ReplyAssembler
from anvil.errors.api import ApiError
from anvil.evidence.serving_state import (
    AliasServingState,
    EvidenceError,
    ServingState,
    TierServingState,
)
from anvil.quality.verification.verifier import ModelReply, ReplyToolCall
from anvil.service_client.client import ServiceClient, ServiceClientError
from anvil.wire.fetch import FetchResponse

type Json = dict[str, Any]

CHAT_PATH = "/v1/chat/completions"
_ADMIN_TIMEOUT_S = 120
_CHAT_TIMEOUT_S = 86400  # The gateway's deadlines expire first.


@frozen
class ProgressCallbacks:
    """The callbacks through which a long operation reports progress and requests approval."""

    on_progress: Callable[[str, int, int], object] = lambda label, completed, total: None
    # Called before any metered call, with its purpose and maximum cost.
    approve_cost: Callable[[str, float], bool] = lambda purpose, max_cost_usd: False

    def require_approval(self, purpose: str, max_cost_usd: float) -> None:
        """Raise `EvidenceError` unless `approve_cost` accepts `max_cost_usd`."""
        if not self.approve_cost(purpose, max_cost_usd):
            cost_text = format_max_cost(max_cost_usd)
            raise EvidenceError(f"{purpose} may cost up to {cost_text}. Pass --yes to accept that.")


class TimedReply(msgspec.Struct, frozen=True):
    reply: ModelReply
    usage: events.CompletionInfo
    duration_s: float = msgspec.field(name="seconds")
    first_token_s: float | None
    event_count: int = msgspec.field(name="pieces")


class EvidenceClient:
    """Sends admin and chat requests to a gateway.

    A connection failure or a failed admin request raises `EvidenceError`. A chat request that the
    gateway could not serve raises `ApiError`.
    """

    def __init__(self, service_client: ServiceClient, wall_clock: WallClock = time.time) -> None:
        self.clock = service_client.reactor
        self._wall_clock = wall_clock
        self._service_client = service_client

    def get_timestamp(self) -> str:
        return datetime.fromtimestamp(self._wall_clock(), UTC).isoformat(timespec="seconds")

    async def send_admin_request(
        self, method: str, path: str, body: object = None, **options: Any
    ) -> bytes:
        response = await self._send_request(
            method, path, body, **{"timeout": _ADMIN_TIMEOUT_S} | options
        )
        if not response.is_success:
            raise EvidenceError(_parse_error_response(response).message)
        return response.body

    async def fetch_serving_state(self) -> ServingState:
        body = await self.send_admin_request("GET", "/v1/admin/survey")
        return msgspec.json.decode(body, type=ServingState)

    async def store_document(
        self,
        document_type: str,
        key: str,
        document: object,
        subject: TierServingState | AliasServingState | None = None,
    ) -> None:
        """Store `document`. The gateway rejects it if it no longer serves `subject` unchanged."""
        binding = subject.binding if subject else None
        path = _build_document_path(document_type, key)
        await self.send_admin_request("POST", path, {"document": document, "binding": binding})

    async def find_documents[T](self, document_type: str, key: str, model_type: type[T]) -> list[T]:
        body = await self.send_admin_request("GET", _build_document_path(document_type, key))
        return msgspec.json.decode(body, type=list[model_type])  # type: ignore[valid-type]

    async def delete_documents(self, document_type: str, key: str) -> None:
        await self.send_admin_request("DELETE", _build_document_path(document_type, key))

    async def send_chat(self, body: Json, path: str = CHAT_PATH) -> TimedReply:
        body = {"model": "candidate", "stream": True, **body}
        if is_streamed := body["stream"]:
            body["stream_options"] = {"include_usage": True}
        outbound = parse_chat_request(body).build_outbound(
            EngineTarget("openai", body["model"]), stream=is_streamed
        )
        reader = outbound.create_reader(
            b"text/event-stream" if is_streamed else b"application/json"
        )
        collector = _ResponseCollector(self.clock, self.clock.seconds())
        response = await self._send_request(
            "POST",
            path,
            body,
            timeout=_CHAT_TIMEOUT_S,
            on_chunk=lambda data: collector.add_events(reader.feed_data(data)),
        )
        if not response.is_success:
            raise _parse_error_response(response)
        collector.add_events(reader.feed_eof())
        return collector.build_reply(reader.completion_info)

    async def _send_request(
        self, method: str, path: str, body: object, **options: Any
    ) -> FetchResponse:
        try:
            return await self._service_client.fetch_response(method, path, body, **options)
        except ServiceClientError as error:
            raise EvidenceError(str(error)) from None


def format_max_cost(max_cost_usd: float) -> str:
    return f"${max(max_cost_usd, 0.01):.2f}"


def parse_chat_request(body: Json) -> InboundRequest:
    return DIALECTS[CHAT_PATH].parse_request(msgspec.json.encode({"model": "candidate"} | body), {})


def make_user_messages(content: object) -> list[Json]:
    return [{"role": "user", "content": content}]


def build_tier_chat_path(tier: TierServingState, member: str | None = None) -> str:
    """Return the admin path that sends a chat request directly to `tier` or its `member`.

    A member that the path names answers even while drained. The only member of a tier without
    replicas has the tier's id.
    """
    member = member if tier.members else tier.id
    segments = "/".join(quote(name, safe="") for name in (tier.id, member) if name)
    return f"/v1/admin/tiers/{segments}/chat/completions"


async def run_concurrently[T](
    items: Iterable[T], process_item: Callable[[T], Awaitable[object]], concurrency: int
) -> None:
    """Process `items` with `concurrency` workers. The first error cancels them and is raised."""
    pending_items = iter(items)

    async def run_worker() -> None:
        for item in pending_items:
            await process_item(item)

    workers = [Deferred.fromCoroutine(run_worker()) for _ in range(concurrency)]
    try:
        await gatherResults(workers, consumeErrors=True)
    except FirstError as error:
        for running_worker in workers:
            running_worker.cancel()
        error.subFailure.raiseException()


def _build_document_path(document_type: str, key: str) -> str:
    return f"/v1/admin/evidence/{document_type}?{urlencode({'key': key})}"


def _parse_error_response(response: FetchResponse) -> ApiError:
    try:
        error = msgspec.json.decode(response.body, type=Mapping[str, Json])["error"]
        return ApiError(response.status, str(error.get("code")), str(error["message"]))
    except msgspec.DecodeError, KeyError:
        return ApiError(response.status, "unexpected", f"The gateway answered {response.status}.")


@define
class _ResponseCollector:
    clock: MonotonicClock
    start_time: float
    first_token_s: float | None = None
    received_events: list[events.ResponseEvent] = Factory(list)

    def add_events(self, new_events: Sequence[events.ResponseEvent]) -> None:
        if new_events and self.first_token_s is None:
            self.first_token_s = self.clock.seconds() - self.start_time
        self.received_events += new_events

    def build_reply(self, completion_info: events.CompletionInfo) -> TimedReply:
        assembler = ReplyAssembler(self.received_events)
        tool_calls = assembler.list_tool_calls()
        reply = ModelReply(
            text=assembler.join_text(events.TextDelta),
            thinking=assembler.join_text(events.ThinkingDelta),
            calls=tuple(ReplyToolCall(start.name, arguments) for start, arguments in tool_calls),
            ending=completion_info.finish_reason,
            output_tokens=completion_info.output_tokens,
        )
        duration_s = self.clock.seconds() - self.start_time
        return TimedReply(
            reply, completion_info, duration_s, self.first_token_s, len(self.received_events)
        )
