"""`ClientResponseSink`, which writes a response's status line, heartbeats and body."""

from anvil.dialects.interfaces import ResponseConverter, ResponseWriter
from anvil.dialects.response.events import CompletionInfo, ResponseEvent
from anvil.engines.relay import BodyConsumer
from anvil.errors.api import ApiError
from anvil.gateway.request_context import AcceptedResponse, RequestContext
from anvil.wire.request import HttpRequest
from anvil.wire.watchdog import Watchdog

_NO_BUFFERING_HEADERS = b"Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"


class ClientResponseSink:
    """A `ResponseSink` that writes to the caller's HTTP request.

    Until `is_response_started`, a failure can still be sent as an HTTP error status. The creator of
    the sink must end it with `finish_response` or `abort_response`.
    """

    completion_info: CompletionInfo | None = None
    sent_bytes = 0
    deadline = 0.0
    _headers = b""  # Header lines for a 200 response.
    _attempt_headers = b""
    _allows_retry = False
    _is_commit_forced = False
    _heartbeat_bytes = 0
    _final_chunk = b""
    _converter: ResponseConverter

    def __init__(self, request: HttpRequest, context: RequestContext, watchdog: Watchdog) -> None:
        inbound, server = context.inbound, context.routing.config.server
        self.is_streaming = inbound.stream
        self._writer: ResponseWriter = inbound.create_writer()
        self.request = request
        self._inbound = inbound
        self._content_type = self._writer.content_type
        self._watchdog = watchdog
        self._heartbeat_interval_s = server.heartbeat_interval_s
        if self.is_streaming and inbound.surface == "chat":
            self.deadline = watchdog.watch_deadline(self, server.hold_status_s)

    @property
    def is_response_started(self) -> bool:
        return self.request.is_response_started

    @property
    def is_committed(self) -> bool:
        """Whether the current attempt owns the response, so that no other may replace it."""
        return self._is_commit_forced or self.sent_bytes > self._heartbeat_bytes

    def begin_attempt(self, headers: bytes) -> None:
        """Discard the previous attempt, and start one that may be replaced until `is_committed`.

        `headers` are added to the response only if this attempt is the one that starts it.
        """
        if self._allows_retry and not self.is_response_started:
            # The previous writer has consumed events that were never sent.
            self._writer = self._inbound.create_writer()
            self._content_type = self._writer.content_type
        self._allows_retry, self._is_commit_forced = True, False
        self._attempt_headers, self.completion_info = headers, None

    def commit_attempt(self, headers: bytes) -> None:
        """Commit a buffered attempt. Write it with `write_event`, then `write_outcome`."""
        self._headers, self._is_commit_forced = headers + self._attempt_headers, True

    def write_event(self, event: ResponseEvent) -> None:
        if data := self._writer.write_events((event,)):
            self.send_chunk(data)

    def write_outcome(self, completion_info: CompletionInfo) -> None:
        """Encode the end of the response. Raise `ApiError` if the dialect cannot represent it."""
        self.set_final_chunk(self._writer.finish_response(completion_info))

    def open_response(self, accepted_response: AcceptedResponse) -> BodyConsumer:
        self._converter = accepted_response.outbound.create_converter(
            self._writer, accepted_response.content_type
        )
        self._content_type = self._converter.content_type
        self.completion_info = self._converter.completion_info
        self._headers = accepted_response.headers + self._attempt_headers
        self.request.registerProducer(accepted_response.producer, True)
        return self._consume_body

    def send_chunk(self, data: bytes) -> None:
        """Write encoded stream `data`, starting the response if necessary."""
        request = self.request
        if not request.is_response_started:
            request.start_response(200, self._content_type, self._headers + _NO_BUFFERING_HEADERS)
        request.write(data)
        self.sent_bytes += len(data)
        self.deadline = self._watchdog.now + self._heartbeat_interval_s

    def set_final_chunk(self, data: bytes) -> None:
        """Store the final `data`, which `finish_response` sends after the slot is released."""
        self._final_chunk = data
        self.sent_bytes += len(data)

    def finish_response(self) -> None:
        self._watchdog.remove_target(self)
        if not self.request.is_response_started:
            headers = self._headers + _NO_BUFFERING_HEADERS if self.is_streaming else self._headers
            self.request.start_response(200, self._content_type, headers, len(self._final_chunk))
        self.request.finish_response(self._final_chunk)

    def abort_response(self, error: ApiError | None) -> None:
        """Abort a started response with `error`. Leave an unstarted one for an HTTP error."""
        self._watchdog.remove_target(self)
        if error is not None and self.request.is_response_started:
            self.request.abort_response(self._writer.encode_error_event(error))

    def on_deadline(self) -> None:
        """Send a heartbeat, starting the response if necessary."""
        if self._allows_retry and not (self.is_response_started or self.is_committed):
            # The headers must not name a tier whose attempt can still fail.
            self.request.start_response(200, self._content_type, _NO_BUFFERING_HEADERS)
        heartbeat = self._writer.encode_heartbeat()
        self._heartbeat_bytes += len(heartbeat)
        self.send_chunk(heartbeat)

    def _consume_body(self, data: bytes, is_last: bool) -> bool:
        converter = self._converter
        output = converter.feed_data(data)
        if is_last:
            try:
                self.set_final_chunk(output + converter.feed_eof())
            except ApiError:
                if output and self.request.is_response_started:
                    self.send_chunk(output)
                raise
            self.completion_info = converter.completion_info
        elif output:
            self.send_chunk(output)
            return True
        return is_last
