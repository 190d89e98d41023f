"""Step 7: `EngineExchange`, which relays a request to its reserved member and records timings."""

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IPushProducer

from anvil.auth.caller import CallerRole
from anvil.dialects.interfaces import OutboundRequest
from anvil.engines.redaction import redact_message
from anvil.engines.relay import TIER_UNREACHABLE_CODE, BodyConsumer, EngineRelay
from anvil.errors.api import ApiError, make_upstream_error
from anvil.gateway.request_context import AcceptedResponse, RequestContext, ResponseSink
from anvil.gateway.tiers.live_tier import LiveMember, LiveTier
from anvil.gateway.tiers.selection import AffinityStrategy
from anvil.telemetry.records import AttemptRecord
from anvil.wire.headers import Headers, encode_headers
from anvil.wire.watchdog import Watchdog

MAX_ERROR_BYTES = 64 * 1024
START_FAILED_MESSAGE = (
    "The model could not be started. The operator's `anvil models logs` shows the cause."
)


class EngineExchange:
    def __init__(
        self,
        context: RequestContext,
        tier: LiveTier,
        member: LiveMember,
        outbound: OutboundRequest,
        sink: ResponseSink,
        attempt: AttemptRecord,
    ) -> None:
        self._context = context
        self._tier = tier
        self._member = member
        self._outbound = outbound
        self._sink = sink
        self._attempt = attempt

    def send_request(self, watchdog: Watchdog) -> Deferred[None]:
        context, tier, outbound = self._context, self._tier, self._outbound
        server = context.routing.config.server
        startup_timeout_s, idle_timeout_s = server.startup_timeout_s, server.idle_timeout_s
        route_timeout_s = tier.config.timeout if context.inbound.surface != "chat" else None
        self.relay = relay = EngineRelay(
            watchdog,
            self._on_head,
            route_timeout_s or startup_timeout_s,
            route_timeout_s or idle_timeout_s,
            server.total_timeout_s,
            "the route's timeout" if route_timeout_s else None,
        )
        self._started_at = watchdog.clock.seconds()
        headers = tier.header_lines + outbound.headers + context.build_forwarded_headers()
        return relay.send_request(self._member.pool, outbound.path, headers, outbound.body)

    def handle_error(self, error: ApiError) -> ApiError:
        """Mark the member down if it is unreachable. Return `error`, redacted for the caller."""
        if error.code == TIER_UNREACHABLE_CODE:
            self._member.monitor.record_connection_refused("it does not accept connections")
        message = redact_message(error.message, self._tier.api_key, self._member.config.root_url)
        if error.code == "recipe_start_failed" and self._context.caller.role < CallerRole.OWNER:
            # The original quotes the engine's log, which reveals host details and file paths.
            message = START_FAILED_MESSAGE
        return error if message == error.message else error.copy_with_message(message)

    def update_attempt_record(self, now: float, *, is_complete: bool) -> None:
        attempt, completion_info = self._attempt, self._sink.completion_info
        first_output_at = self.relay.first_output_at
        attempt.upstream_duration_ms = (now - self._started_at) * 1000
        if first_output_at is None or completion_info is None:
            return
        attempt.time_to_first_content_ms = (first_output_at - self._started_at) * 1000
        attempt.finish_reason = completion_info.finish_reason if is_complete else None
        attempt.prompt_tokens = completion_info.prompt_tokens
        attempt.cache_read_input_tokens = completion_info.cached_tokens
        attempt.completion_tokens = completion_info.output_tokens
        if isinstance(strategy := self._tier.admission_queue.strategy, AffinityStrategy):
            uncached_tokens = (attempt.prompt_tokens or 0) - (completion_info.cached_tokens or 0)
            generated_tokens = 0 if self._sink.is_streaming else completion_info.output_tokens or 0
            strategy.record_timing(
                first_output_at - self._started_at, uncached_tokens, generated_tokens
            )

    def _on_head(self, status: int, headers: Headers, producer: IPushProducer) -> BodyConsumer:
        if not 200 <= status < 300:
            return self._make_error_consumer(status, headers)
        attempt, response_headers = self._attempt, self._member.response_headers
        if attempt.output_limit_requested != attempt.output_limit_applied:
            response_headers += _build_clamp_headers(
                attempt.output_limit_requested, attempt.output_limit_applied
            )
        content_type = headers.get(b"content-type", b"")
        consumer = self._sink.open_response(
            AcceptedResponse(self._outbound, content_type, response_headers, producer)
        )
        if self._context.inbound.surface == "tts":
            return self._limit_audio_size(consumer)
        return consumer

    def _make_error_consumer(self, status: int, headers: Headers) -> BodyConsumer:
        body = bytearray()

        def consume_error_body(data: bytes, is_last: bool) -> bool:
            body.extend(data)
            if is_last or len(body) > MAX_ERROR_BYTES:
                raise self._outbound.parse_error(status, headers, bytes(body[:MAX_ERROR_BYTES]))
            return False

        return consume_error_body

    def _limit_audio_size(self, consumer: BodyConsumer) -> BodyConsumer:
        max_bytes = self._context.routing.config.router.audio_max_output_bytes

        def consume_audio(data: bytes, is_last: bool) -> bool:
            if self.relay.received_bytes > max_bytes:
                message = f"The audio is over {max_bytes} bytes (router.audio_max_output_bytes)."
                raise make_upstream_error(message, "audio_too_large")
            return consumer(data, is_last)

        return consume_audio


def _build_clamp_headers(requested_limit: int | None, applied_limit: int | None) -> bytes:
    if requested_limit is None:
        return b""
    return encode_headers(
        {
            "X-Anvil-Warning": "max_tokens_clamped",
            "X-Anvil-Max-Tokens-Requested": requested_limit,
            "X-Anvil-Max-Tokens-Applied": applied_limit,
            "Warning": f'299 anvil "max_tokens clamped from {requested_limit} to {applied_limit}"',
        }
    )
