"""The commit window, which buffers an attempt's response until it has been verified."""

from collections.abc import Callable, Sequence

from twisted.internet.task import deferLater

from anvil.clocks import MonotonicClock
from anvil.dialects.interfaces import ResponseReader
from anvil.dialects.response.assembler import ReplyAssembler
from anvil.dialects.response.events import CompletionInfo, ResponseEvent
from anvil.engines.relay import BodyConsumer
from anvil.errors.api import ApiError
from anvil.gateway.client_sink import ClientResponseSink
from anvil.gateway.request_context import AcceptedResponse
from anvil.quality.verification.errors import VerificationError
from anvil.quality.verification.verifier import MinimalVerifier

MAX_BUFFERED_BYTES = 32 * 2**20
_DELTA_CHARS = 4096
_DELTAS_PER_ITERATION = 64  # The number of events written before yielding to the reactor.


class BufferingSink:
    """A sink that buffers the reply, and raises `VerificationError` as soon as a check fails."""

    is_streaming = True  # Even for a non-streaming caller: only a stream can be aborted early.
    completion_info: CompletionInfo | None = None
    _reader: ResponseReader
    _verifier: MinimalVerifier

    def __init__(self, create_verifier: Callable[[], MinimalVerifier]) -> None:
        self._create_verifier = create_verifier
        self._assembler = ReplyAssembler()

    def open_response(self, accepted_response: AcceptedResponse) -> BodyConsumer:
        self._reader = accepted_response.outbound.create_reader(accepted_response.content_type)
        self._verifier = self._create_verifier()
        self._headers = accepted_response.headers
        self.completion_info = self._reader.completion_info
        return self._feed_data

    async def send_buffered_reply(
        self, client_sink: ClientResponseSink, clock: MonotonicClock
    ) -> None:
        """Write the verified reply to `client_sink`.

        Raise `VerificationError` if the caller's dialect cannot represent the reply and nothing
        has been sent yet.
        """
        client_sink.commit_attempt(self._headers)
        for event_count, event in enumerate(self._assembler.iter_events(_DELTA_CHARS), 1):
            client_sink.write_event(event)
            if event_count % _DELTAS_PER_ITERATION == 0:
                await deferLater(clock, 0)
        try:
            client_sink.write_outcome(self._reader.completion_info)
        except ApiError:
            if client_sink.is_response_started:
                raise
            raise VerificationError(
                "tool_call", "a tool call's input is not a JSON object"
            ) from None

    def _feed_data(self, data: bytes, is_last: bool) -> bool:
        self._store_events(self._reader.feed_data(data))
        if is_last:
            self._store_events(self._reader.feed_eof())
            self.completion_info = self._reader.completion_info
            self._verifier.finish_reply(self.completion_info)
        return is_last or self._assembler.size_bytes > 0

    def _store_events(self, events: Sequence[ResponseEvent]) -> None:
        self._assembler.add_events(events)
        if self._assembler.size_bytes > MAX_BUFFERED_BYTES:
            raise VerificationError(
                "too_large", f"it exceeds the buffer limit of {MAX_BUFFERED_BYTES} bytes"
            )
        self._verifier.feed_events(events)
