"""The types that the gateway shares with its callers: request context and response sink."""

import re
from typing import Protocol

from msgspec import Struct
from twisted.internet.interfaces import IPushProducer

from anvil.auth.caller import Caller
from anvil.dialects.interfaces import InboundRequest, OutboundRequest
from anvil.dialects.response.events import CompletionInfo
from anvil.engines.relay import BodyConsumer
from anvil.gateway.tiers.routing import RoutingTable
from anvil.telemetry.records import DecisionRecord
from anvil.wire.headers import Headers

# Most specific first: a Codex subagent has a separate thread within its parent's session.
CONVERSATION_HEADERS = (
    *(b"x-anvil-session-id", b"x-claude-code-session-id", b"thread-id", b"session-id"),
    *(b"x-session-id", b"x-session-affinity", b"x-opencode-session-id"),
)
_TRACEPARENT_PATTERN = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class RequestContext(Struct):
    """One request, with its caller, routing table and decision record."""

    inbound: InboundRequest
    caller: Caller
    routing: RoutingTable
    headers: Headers
    record: DecisionRecord

    def get_conversation_key(self) -> int:
        """Return a hash that is equal for all turns of a conversation, within this process."""
        for name in CONVERSATION_HEADERS:
            if session_id := self.headers.get(name):
                agent_id = self.headers.get(b"x-claude-code-agent-id")
                return hash((self.caller.name, session_id, agent_id))
        return hash((self.caller.name, self.inbound.hash_prefix()))

    def build_forwarded_headers(self) -> bytes:
        """Return the header lines to forward to the engine. No other caller header is sent."""
        lines = b"X-Request-Id: %b\r\n" % self.record.gateway_request_id.encode()
        traceparent = self.headers.get(b"traceparent")
        if traceparent and _TRACEPARENT_PATTERN.fullmatch(traceparent):
            lines += b"traceparent: %b\r\n" % traceparent
        return lines


class AcceptedResponse(Struct):
    """The head of an engine's 2xx response."""

    outbound: OutboundRequest
    content_type: bytes
    headers: bytes  # Header lines that name the tier, the member and any clamped output limit.
    producer: IPushProducer  # Pauses reading from the engine.


class ResponseSink(Protocol):
    """The destination of an engine's response."""

    is_streaming: bool  # Whether the engine is asked to stream.
    completion_info: CompletionInfo | None  # Read after the attempt, even if it failed.

    def open_response(self, accepted_response: AcceptedResponse) -> BodyConsumer:
        """Return the consumer of the response body.

        An exception from this method or from the consumer closes the engine connection and
        propagates to the gateway's caller.
        """
