"""The routes and the scripting interface of the fake llama.cpp server."""

from collections import deque
from collections.abc import Callable
from typing import Any, Self, cast

from attrs import define, field, frozen
from twisted.internet.defer import CancelledError, Deferred, DeferredQueue
lazy from twisted.internet import reactor as global_reactor

from anvil.clocks import Reactor
from anvil.testing.llamacpp import inference, listings
from anvil.testing.llamacpp.generation import FakeGeneration
from anvil.testing.llamacpp.playback import send_generation
from anvil.testing.llamacpp.settings import FakeEngineSettings
from anvil.testing.script import Raw, Reply, Response, error
from anvil.testing.server import FakeHttpServer, OneShotEvent, ReceivedRequest

DEFAULT_TEXT = "Hello from the fake."
_UNAUTHENTICATED_PATHS = {"/health", "/v1/health", "/v1/models"}
_SERVER_HEADER_BY_ENGINE = frozendict(
    {"llama.cpp": "llama.cpp", "vllm": "uvicorn", "sglang": "uvicorn"}
)

# A string is shorthand for `Reply(text)`, and None selects the engine's default response.
type ScriptedResponse = (
    str | Reply | Response | Raw | Hold | Callable[[ReceivedRequest], ScriptedResponse] | None
)


@frozen
class Hold:
    """Sends nothing until the request is released, and then `response` or the default response."""

    response: ScriptedResponse = None


@define(kw_only=True, eq=False)
class FakeLlama(FakeEngineSettings):
    """A scriptable llama.cpp server. Every setting may be changed while it runs.

    An inference request gets the response in `overrides` for its path, else the next scripted one,
    else `default`. It is recorded in `requests`, and any other request in `probes`. `slots` is
    reported but not enforced, so that `peak` shows the client's actual concurrency.
    """

    api_key: str | None = None
    loading: bool = False

    default: ScriptedResponse = DEFAULT_TEXT
    overrides: dict[str, ScriptedResponse] = field(factory=dict)

    port: int = 0
    prefix: str = ""
    tls: Any = None  # CertificateOptions
    reactor: Reactor = field(factory=lambda: cast(Reactor, global_reactor), repr=False)
    remember: bool = True  # If False, requests are not recorded, which suits long runs.

    requests: list[ReceivedRequest] = field(init=False, factory=list, repr=False)
    probes: list[ReceivedRequest] = field(init=False, factory=list, repr=False)
    in_flight: int = field(init=False, default=0)
    peak: int = field(init=False, default=0)

    _script: deque[ScriptedResponse] = field(init=False, factory=deque, repr=False)
    _request_queue: DeferredQueue[ReceivedRequest] = field(
        init=False, factory=DeferredQueue, repr=False
    )
    _active_requests: list[ReceivedRequest] = field(init=False, factory=list, repr=False)
    _changed: OneShotEvent = field(init=False, factory=OneShotEvent, repr=False)
    _server: FakeHttpServer = field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._server = FakeHttpServer(self.reactor, self._handle_request, self._get_default_headers)

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}{self.prefix}"

    @property
    def base_url(self) -> str:
        """The `base_url` for a tier or an OpenAI client."""
        return f"{self.url}/v1"

    @property
    def connection_count(self) -> int:
        """The total number of connections accepted."""
        return self._server.connection_count

    def start(self) -> Self:
        """Listen on `port`. If it is 0, choose a free port, which a later start reuses."""
        self.port = self._server.start_listening(self.port, self.tls)
        return self

    def stop(self) -> Deferred[None]:
        """Stop listening and abort every connection, like a killed server."""
        return Deferred.fromCoroutine(self._server.stop_listening())

    async def restart(self, **settings: object) -> None:
        await self.stop()
        for name, value in settings.items():
            setattr(self, name, value)
        self.start()

    def script(self, *responses: ScriptedResponse) -> None:
        """Queue `responses`, one for each subsequent inference request."""
        self._script.extend(responses)

    def release(self) -> None:
        """Release every request in progress."""
        for request in list(self._active_requests):
            request.release()

    def wait_for_request(self) -> Deferred[ReceivedRequest]:
        """Return the oldest inference request not yet returned, waiting for one if necessary."""
        return self._request_queue.get()

    async def wait_for_probe(self, path: str | None = None) -> ReceivedRequest:
        """Wait for the next non-inference request, for `path` if given, and return it."""
        start_index = len(self.probes)
        while True:
            for probe in self.probes[start_index:]:
                if path in (None, probe.path):
                    return probe
            await self._changed.wait_until_fired()

    async def wait_until_in_flight(self, count: int) -> None:
        """Wait until exactly `count` inference requests are in progress."""
        while self.in_flight != count:
            await self._changed.wait_until_fired()

    def _get_default_headers(self) -> dict[str, str]:
        server_name = _SERVER_HEADER_BY_ENGINE.get(self.engine)
        return {"Server": server_name} if server_name else {}

    def _notify_waiters(self) -> None:
        changed, self._changed = self._changed, OneShotEvent()
        changed.fire_event()

    async def _handle_request(self, request: ReceivedRequest) -> None:
        path = request.path.removeprefix(self.prefix) if self._has_prefix(request.path) else ""
        is_inference = path in inference.INFERENCE_PATHS
        self._active_requests.append(request)
        self.in_flight += is_inference
        self.peak = max(self.peak, self.in_flight)
        is_disconnected = False
        try:
            scripted = self._check_access(path, request) or self._get_scripted_response(path)
            self._record_request(request, is_inference)
            await self._send_scripted_response(path, request, scripted)
        except CancelledError:
            is_disconnected = True
            raise
        finally:
            self._active_requests.remove(request)
            self.in_flight -= is_inference
            self._notify_waiters()
            if is_disconnected:
                request.disconnected.fire_event()

    def _has_prefix(self, path: str) -> bool:
        return path.startswith(self.prefix + "/")

    def _record_request(self, request: ReceivedRequest, is_inference: bool) -> None:
        if self.remember:
            (self.requests if is_inference else self.probes).append(request)
            if is_inference:
                self._request_queue.put(request)
        self._notify_waiters()

    def _check_access(self, path: str, request: ReceivedRequest) -> Response | None:
        if self.loading:
            return error(503, "Loading model", "unavailable_error")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        keys = (bearer, request.headers.get("x-api-key"))
        if self.api_key and self.api_key not in keys and path not in _UNAUTHENTICATED_PATHS:
            return error(401, "Invalid API Key", "authentication_error")
        return None

    def _get_scripted_response(self, path: str) -> ScriptedResponse:
        if path in self.overrides or path not in inference.INFERENCE_PATHS:
            return self.overrides.get(path)
        return self._script.popleft() if self._script else self.default

    async def _send_scripted_response(
        self, path: str, request: ReceivedRequest, scripted: ScriptedResponse
    ) -> None:
        match scripted:
            case Hold():
                await request.released.wait_until_fired()
                await self._send_scripted_response(
                    path, request, scripted.response or self._get_response_after_hold(path)
                )
            case Raw():
                await request.connection.send_raw(scripted, request)
            case Response():
                request.connection.send_response(scripted)
            case Reply():
                await self._send_reply(path, request, scripted)
            case str() | None:
                await self._send_reply(
                    path, request, Reply(DEFAULT_TEXT if scripted is None else scripted)
                )
            case _:
                await self._send_scripted_response(path, request, scripted(request))

    def _get_response_after_hold(self, path: str) -> ScriptedResponse:
        is_inference = path in inference.INFERENCE_PATHS
        return self.default if is_inference and isinstance(self.default, str | Reply) else None

    async def _send_reply(self, path: str, request: ReceivedRequest, reply: Reply) -> None:
        result: FakeGeneration | Response | None
        if path in inference.INFERENCE_PATHS or (
            path in inference.TOKENIZER_PATHS and self.engine == "llama.cpp"
        ):
            result = inference.build_response(self, path, request, reply)
        else:
            result = listings.get_metadata_response(self, path)
        if isinstance(result, FakeGeneration):
            await send_generation(
                result, request, should_close_after_stream=self.engine == "llama.cpp"
            )
        else:
            request.connection.send_response(
                result or error(404, "File Not Found", "not_found_error")
            )
