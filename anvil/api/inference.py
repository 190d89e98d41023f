"""The inference route of each dialect. Every request produces one decision record."""

import re
from collections.abc import Awaitable, Callable, Iterable
from random import randbytes
from typing import Protocol

from twisted.internet.defer import CancelledError
from twisted.internet.task import deferLater
from twisted.logger import Logger

from anvil.api.site import ApiSite, get_caller, make_internal_error
from anvil.auth.caller import Caller, CallerRole
from anvil.clocks import WallClock
from anvil.dialects.interfaces import Dialect, InboundRequest
from anvil.dialects.registry import DIALECTS
from anvil.errors.api import ApiError
from anvil.gateway.client_sink import ClientResponseSink
from anvil.gateway.model_info import ModelInfo
from anvil.gateway.pipeline import CLIENT_DISCONNECTED_CODE, Gateway
from anvil.gateway.request_context import CONVERSATION_HEADERS, RequestContext
from anvil.telemetry.recorder import DecisionRecorder
from anvil.telemetry.records import DecisionRecord
from anvil.wire.request import HttpRequest

LARGE_BODY_BYTES = 4 * 2**20
REACTOR_YIELD_S = 0.001
_CLIENT_ID_PATTERN = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_RECORD_FIELD_BY_HEADER = {
    b"request-id": "request_id",
    b"x-request-id": "request_id",
    **dict.fromkeys(reversed(CONVERSATION_HEADERS), "session_id"),
    b"x-anvil-task-id": "task_id",
    b"x-anvil-workbench-run-id": "workbench_run_id",
}

type InferenceHandler = Callable[[RequestContext, ClientResponseSink], Awaitable[None]]

log = Logger()


class PresetRouter(Protocol):
    """The part of the quality router's interface that the routes use."""

    def can_handle(self, inbound: InboundRequest) -> bool:
        """Return whether the quality router handles `inbound`. False if it names an alias."""

    async def route_request(self, context: RequestContext, sink: ClientResponseSink) -> None: ...

    def list_models(self, caller: Caller, *, is_messages_api: bool) -> Iterable[ModelInfo]: ...


class InferenceApi:
    def __init__(
        self, site: ApiSite, gateway: Gateway, recorder: DecisionRecorder, wall_clock: WallClock
    ) -> None:
        self.preset_router: PresetRouter | None = None
        # Called with the context and body of each served chat request, as records omit prompts.
        self.observers: list[Callable[[RequestContext, bytes], object]] = []
        self._site = site
        self._gateway = gateway
        self._recorder = recorder
        self._now = gateway.watchdog.clock.seconds
        self._wall_clock = wall_clock
        for path, dialect in DIALECTS.items():
            self._register_dialect_route(path, dialect)

    def set_preset_router(self, preset_router: PresetRouter | None) -> None:
        self.preset_router = preset_router

    async def serve_request(
        self, request: HttpRequest, dialect: Dialect, handler: InferenceHandler | None = None
    ) -> None:
        """Parse, route and record `request`, and send any error in its `dialect`.

        If `handler` is None, the request's `model` field selects a preset or an alias.
        """
        gateway, caller = self._gateway, get_caller(request)
        record, start_time = self._begin_record(request, dialect), self._now()
        sink = release_admission = None
        try:
            if record.request_bytes > LARGE_BODY_BYTES:
                inbound = await self._parse_large_body(request, dialect)
            else:
                inbound = dialect.parse_request(request.body, request.headers)
            record.stream = inbound.stream
            context = RequestContext(inbound, caller, gateway.routing, request.headers, record)
            # Read before any await, so that it is from the same config as `context.routing`.
            preset_router = self.preset_router
            sink = ClientResponseSink(request, context, gateway.watchdog)
            if caller.max_concurrency or caller.requests_per_minute:
                release_admission = await gateway.limit_store.admit_request(caller)
            if handler is None:
                handler = (
                    preset_router.route_request
                    if preset_router and preset_router.can_handle(inbound)
                    else gateway.route_request
                )
            await handler(context, sink)
            error = None
        except ApiError as api_error:
            error = api_error.with_traceback(None)
            error.__context__ = None  # Its traceback would keep this frame and the body alive.
        except CancelledError:
            error = ApiError(499, CLIENT_DISCONNECTED_CODE, "The request was cancelled.")
        except Exception:  # noqa: BLE001 - a stream must end with an error event in its dialect
            log.failure("Request {id} failed", id=record.gateway_request_id)
            error = make_internal_error()
        if release_admission is not None:
            release_admission()
        record.latency_ms = (self._now() - start_time) * 1000
        self._finish_request(request, record, sink, error)
        if error is None and inbound.surface == "chat":
            for observer in self.observers:
                observer(context, request.body)

    async def _parse_large_body(self, request: HttpRequest, dialect: Dialect) -> InboundRequest:
        """Yield to the reactor before and after parsing, so that other streams are not blocked."""
        clock = self._gateway.watchdog.clock
        await deferLater(clock, REACTOR_YIELD_S)
        inbound = dialect.parse_request(request.body, request.headers)
        await deferLater(clock, REACTOR_YIELD_S)
        return inbound

    def _register_dialect_route(self, path: str, dialect: Dialect) -> None:
        def on_rejection(request: HttpRequest, error: ApiError) -> None:
            self._finish_record(self._begin_record(request, dialect), error)

        @self._site.register_route(
            path,
            ["POST"],
            role=CallerRole.CLIENT,
            max_body_bytes=None,
            encode_error=dialect.encode_error_body,
            on_rejection=on_rejection,
        )
        def handle_inference(request: HttpRequest) -> Awaitable[None]:
            return self.serve_request(request, dialect)

    def _begin_record(self, request: HttpRequest, dialect: Dialect) -> DecisionRecord:
        request_id = "req_" + randbytes(16).hex()
        record = DecisionRecord(
            request_id, self._wall_clock(), dialect.name, get_caller(request).name
        )
        record.request_bytes = len(request.body)
        headers = request.headers
        if not _RECORD_FIELD_BY_HEADER.keys().isdisjoint(headers):
            for header, field in _RECORD_FIELD_BY_HEADER.items():
                if _CLIENT_ID_PATTERN.fullmatch(value := headers.get(header, b"")):
                    setattr(record, field, value.decode())
        id_headers = (
            f"X-Anvil-Request-Id: {request_id}\r\nX-Request-Id: {record.request_id or request_id}"
        )
        request.response_headers += id_headers.encode() + b"\r\n"
        return record

    def _finish_request(
        self,
        request: HttpRequest,
        record: DecisionRecord,
        sink: ClientResponseSink | None,
        error: ApiError | None,
    ) -> None:
        if sink is not None:
            record.response_bytes = sink.sent_bytes
        self._finish_record(record, error)
        if sink is not None and error is None:
            sink.finish_response()
        elif sink is not None:
            sink.abort_response(error)
        if error is not None and not request.is_ended:
            self._site.send_error(request, error)

    def _finish_record(self, record: DecisionRecord, error: ApiError | None) -> None:
        if error is not None:
            record.status, record.outcome = self._site.get_error_status(error), error.code
        self._recorder.add_record(record)
