"""Step 7: `EngineRelay`, which sends one request to one engine, with deadlines and backpressure."""

from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IPushProducer
from twisted.python.failure import Failure
from zope.interface import implementer

from anvil.config.capabilities import ENGINE_PROFILES
from anvil.errors.api import ApiError, ErrorSource, make_unavailable_error, make_upstream_error
from anvil.wire.client import HttpClientConnection, HttpConnectionPool, describe_failure
from anvil.wire.headers import Headers
from anvil.wire.watchdog import Watchdog

# Called with (data, is_last) for each read of the body. Returns whether output has started.
BodyConsumer = Callable[[bytes, bool], bool]
# Called with the status, the headers, and the producer to pause if the consumer falls behind.
HeadCallback = Callable[[int, Headers, IPushProducer], BodyConsumer]

TIER_UNREACHABLE_CODE = "tier_unreachable"
_CLOSING_SERVER_HEADERS = tuple(
    header for profile in ENGINE_PROFILES.values() if (header := profile.closing_server_header)
)


def _raise_relay_ended(*_: object) -> Any:
    raise AssertionError("A response callback was called after the relay had ended.")


@implementer(IPushProducer)
class EngineRelay:
    """One request to an engine, which is never retried.

    The Deferred from `send_request` fires when the response is complete, and fails with any
    exception from `on_head` or its `BodyConsumer`. Cancelling it closes the engine connection.
    """

    first_output_at: float | None = None
    status = 0
    received_bytes = 0
    _connection: HttpClientConnection | None = None
    _used_connection: HttpClientConnection | None = None
    _pending_connect: Deferred[Any] | None = None
    _body_consumer: BodyConsumer

    def __init__(
        self,
        watchdog: Watchdog,
        on_head: HeadCallback,
        startup_timeout_s: float,
        idle_timeout_s: float,
        total_timeout_s: float,
        setting_name: str | None = None,
    ) -> None:
        """`setting_name` replaces the `server` key in startup and idle timeout messages."""
        self._setting_name = setting_name
        self.deadline = 0.0
        self._watchdog = watchdog
        self._on_head = on_head
        self._startup_timeout_s = startup_timeout_s
        self._idle_timeout_s = idle_timeout_s
        self._total_timeout_s = total_timeout_s

    @property
    def is_request_sent(self) -> bool:
        """Whether the engine may have received the request."""
        return self._used_connection is not None and self._used_connection.is_established

    def send_request(
        self,
        pool: HttpConnectionPool,
        path: bytes,
        headers: bytes,
        body: bytes,
        method: bytes = b"POST",
    ) -> Deferred[None]:
        result: Deferred[None] = Deferred(self._on_cancel)
        self._result: Deferred[None] | None = result
        self.deadline = self._watchdog.watch_deadline(
            self, min(self._startup_timeout_s, self._total_timeout_s)
        )
        self._total_deadline = self._watchdog.now + self._total_timeout_s
        head = pool.build_request_head(method, path, headers, len(body))
        if (connection := pool.pop_idle_connection()) is not None:
            self._on_connected(connection, head, body)
        else:
            self._pending_connect = pool.open_connection()
            self._pending_connect.addCallbacks(
                self._on_connected, self._on_connect_failure, (head, body)
            )
        return result

    def on_response_head(self, status: int, headers: Headers) -> bool:
        self.status = status
        try:
            self._body_consumer = self._on_head(status, headers, self)
        except Exception as error:  # noqa: BLE001 - propagated through the result Deferred
            self._fail_request(error)
        # llama.cpp closes the connection after a stream, although its headers say keep-alive.
        return b"content-length" in headers or headers.get(b"server") not in _CLOSING_SERVER_HEADERS

    def on_response_body(self, data: bytes, is_last: bool) -> None:
        self.received_bytes += len(data)
        if is_last:
            self._connection = None  # The pool may already have reused it.
        try:
            has_output = self._body_consumer(data, is_last)
        except Exception as error:  # noqa: BLE001 - propagated through the result Deferred
            self._fail_request(error)
            return
        if self.first_output_at is None and has_output:
            self.first_output_at = self._watchdog.clock.seconds()
        if is_last:
            if (result := self._release_resources()) is not None:
                result.callback(None)
        elif self.first_output_at is not None:
            self._reset_idle_deadline()

    def on_connection_error(self, reason: str) -> None:
        self._connection = None
        self._fail_request(make_upstream_error(f"The engine failed: {reason}."))

    def pauseProducing(self) -> None:
        if self._connection is not None:
            self._connection.pause_reading()
            self.deadline = self._total_deadline  # A slow reader must not cause an idle timeout.

    def resumeProducing(self) -> None:
        if self._connection is not None:
            self._connection.resume_reading()
            self._reset_idle_deadline()

    def stopProducing(self) -> None:
        if self._result is not None:
            self._result.cancel()

    def on_deadline(self) -> None:
        if self.deadline >= self._total_deadline:
            self._fail_with_timeout(
                "total", self._total_timeout_s, "the reply did not end", ErrorSource.GATEWAY
            )
        elif self.first_output_at is None:
            self._fail_with_timeout(
                "startup", self._startup_timeout_s, "the engine gave no output", ErrorSource.ENGINE
            )
        else:
            self._fail_with_timeout(
                "idle", self._idle_timeout_s, "the engine gave no more output", ErrorSource.ENGINE
            )

    def _fail_with_timeout(
        self, timeout_type: str, timeout_s: float, description: str, error_source: ErrorSource
    ) -> None:
        setting_name = f"server.{timeout_type}_timeout_s"
        if self._setting_name and timeout_type != "total":
            setting_name = self._setting_name
        message = f"Timeout: {description} within {timeout_s:g} s ({setting_name})."
        self._fail_request(
            ApiError(504, f"{timeout_type}_timeout", message, error_source=error_source)
        )

    def _reset_idle_deadline(self) -> None:
        if (connection := self._connection) is not None and not connection.is_paused:
            deadline = self._watchdog.now + self._idle_timeout_s
            self.deadline = deadline if deadline < self._total_deadline else self._total_deadline

    def _on_connected(self, connection: HttpClientConnection, head: bytes, body: bytes) -> None:
        self._pending_connect = None
        self._connection = self._used_connection = connection
        connection.send_request(head, body, self)

    def _on_connect_failure(self, failure: Failure) -> None:
        self._pending_connect = None
        message = f"The engine cannot be reached ({describe_failure(failure)}). Is it running?"
        self._fail_request(
            make_unavailable_error(TIER_UNREACHABLE_CODE, message, error_source=ErrorSource.ENGINE)
        )

    def _fail_request(self, error: Exception) -> None:
        if (result := self._release_resources()) is not None:
            result.errback(error)

    def _on_cancel(self, _: object) -> None:
        self._release_resources()

    def _release_resources(self) -> Deferred[None] | None:
        """Release the connection and the deadline. Return the result Deferred if it is unfired."""
        result, self._result = self._result, None
        self._watchdog.remove_target(self)
        # These reference the relay's owner, and a cycle would keep the bodies in memory.
        self._on_head = self._body_consumer = _raise_relay_ended
        if self._pending_connect is not None:
            self._pending_connect.cancel()
        if self._connection is not None:
            self._connection.abort_connection()
            self._connection = None
        return result
