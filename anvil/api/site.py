"""A Klein app on anvil's HTTP server. It authenticates a request before buffering its body."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any
from urllib.parse import unquote

import msgspec
from attrs import frozen
from klein import Klein
from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger
from twisted.python.failure import Failure
from werkzeug.exceptions import MethodNotAllowed, NotFound

from anvil.auth.caller import Caller, CallerRole
from anvil.dialects.codec import JSON_DECODE_ERRORS
from anvil.dialects.json_depth import DEPTH_ERROR_MESSAGE, is_too_deep
from anvil.errors.api import ApiError, ErrorSource
from anvil.wire.headers import Headers, encode_header, encode_headers
from anvil.wire.parser import HttpProtocolError
from anvil.wire.request import HttpRequest, HttpResponse

SMALL_BODY_BYTES = 2**20
ANONYMOUS = Caller(
    "anonymous", CallerRole.ANONYMOUS, frozenset(), can_use_cloud=False, should_capture=False
)
NO_STORE_HEADER = b"Cache-Control: no-store\r\n"
_PROTOCOL_ERROR_CODES = frozendict(
    {
        408: "request_timeout",
        413: "payload_too_large",
        415: "unsupported_encoding",
        503: "server_busy",
    }
)

# Returns the caller for the headers, or None. Raises `ApiError` if no token could authorize them.
type CallerIdentifier = Callable[[Headers], Caller | None]

log = Logger()


def encode_plain_error(error: ApiError) -> bytes:
    error_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_object = {"type": error_type, "code": error.code, "message": error.message}
    return msgspec.json.encode({"error": error_object})


def make_json_response(value: object, status: int = 200) -> HttpResponse:
    return HttpResponse(status, msgspec.json.encode(value), headers=NO_STORE_HEADER)


def parse_json_body[T](
    request: HttpRequest, body_type: type[T], error_code: str = "invalid_request"
) -> T:
    """Decode the body as `body_type`, or raise a 400 `ApiError` with `error_code`."""
    if is_too_deep(request.body):
        raise ApiError(400, error_code, DEPTH_ERROR_MESSAGE)
    try:
        return msgspec.json.decode(request.body, type=body_type)
    except JSON_DECODE_ERRORS as error:
        raise ApiError(400, error_code, f"Invalid JSON request body: {error}") from None


def get_caller(request: HttpRequest) -> Caller:
    caller: Caller = request.context.caller
    return caller


def make_internal_error() -> ApiError:
    return ApiError(
        500, "internal_error", "Internal error. See anvil's log.", error_source=ErrorSource.GATEWAY
    )


@frozen
class ApiEndpoint:
    name: str
    role: CallerRole
    max_body_bytes: int | None
    encode_error: Callable[[ApiError], bytes]
    on_rejection: Callable[[HttpRequest, ApiError], None] | None


class RouteMatch(msgspec.Struct):
    """A request's endpoint, path arguments and caller, stored in `HttpRequest.context`."""

    endpoint: ApiEndpoint | None = None
    arguments: dict[str, Any] | None = None
    caller: Caller = ANONYMOUS


class ApiSite:
    """Routes and authorizes requests, and converts handler errors to responses.

    A handler returns an `HttpResponse`, or None if it has sent the response. It may raise
    `ApiError`. An async handler is cancelled when the client disconnects.
    """

    def __init__(self, identify_caller: CallerIdentifier) -> None:
        self.app = Klein()
        self.app.url_map.merge_slashes = self.app.url_map.strict_slashes = False
        self.max_body_bytes = 32 * 2**20
        self.exhaustion_status = 503
        self._identify_caller = identify_caller
        self._endpoints: dict[str, ApiEndpoint] = {}
        # Bypasses Werkzeug's matching, which costs more than the rest of a small request.
        self._static_endpoints: dict[tuple[bytes, bytes], ApiEndpoint] = {}

    def apply_config(self, max_body_bytes: int, exhaustion_status: int = 503) -> None:
        self.max_body_bytes = max_body_bytes
        self.exhaustion_status = exhaustion_status

    def register_route[Handler: Callable[..., Any]](
        self,
        url: str,
        methods: Sequence[str] = ("GET",),
        *,
        role: CallerRole,
        max_body_bytes: int | None = SMALL_BODY_BYTES,
        encode_error: Callable[[ApiError], bytes] = encode_plain_error,
        on_rejection: Callable[[HttpRequest, ApiError], None] | None = None,
    ) -> Callable[[Handler], Handler]:
        """Return a decorator that registers a handler for callers with at least `role`.

        If `max_body_bytes` is None, the site's limit applies. `on_rejection` is called when a
        request's body exceeds a limit.
        """
        name = f"{'|'.join(methods)} {url}"
        endpoint = self._endpoints[name] = ApiEndpoint(
            name, role, max_body_bytes, encode_error, on_rejection
        )
        if "<" not in url:
            self._static_endpoints.update(
                {(method.encode(), url.encode()): endpoint for method in methods}
            )
        return self.app.route(url, methods=list(methods), endpoint=name)

    def get_error_status(self, error: ApiError) -> int:
        return self.exhaustion_status if error.status == 503 else error.status

    def admit_request(self, request: HttpRequest) -> None:
        """Match and authorize `request` from its head. Set its body limit, or send an error."""
        route_match = request.context = RouteMatch(
            self._static_endpoints.get((request.method, request.path))
        )
        try:
            routing_error = None
            if route_match.endpoint is None:
                routing_error = self._match_route(request, route_match)
            route_match.caller = self._identify_caller(request.headers) or ANONYMOUS
            if b"origin" in request.headers and _handle_cors(request):
                return
            _require_role(
                route_match.caller,
                route_match.endpoint.role if route_match.endpoint else CallerRole.CLIENT,
            )
            if routing_error is not None:
                raise routing_error
        except ApiError as error:
            self.send_error(request, error)
        else:
            assert route_match.endpoint is not None
            request.max_body_bytes = route_match.endpoint.max_body_bytes or self.max_body_bytes

    def handle_request(self, request: Any) -> None:
        route_match = request.context
        try:
            result: Any = self.app.execute_endpoint(
                route_match.endpoint.name, request, **(route_match.arguments or {})
            )
        except Exception:  # noqa: BLE001 - every request must get a response
            self._on_handler_failure(Failure(), request)
            return
        if isinstance(result, Deferred):
            if not request.is_ended and request.on_disconnect is None:
                request.on_disconnect = result.cancel
            result.addCallbacks(
                _send_response, self._on_handler_failure, (request,), errbackArgs=(request,)
            )
        else:
            _send_response(result, request)

    def reject_request(self, request: HttpRequest, error: HttpProtocolError) -> None:
        code = _PROTOCOL_ERROR_CODES.get(error.status, "bad_http")
        retry_after = 2 if error.status == 503 else None
        api_error = ApiError(error.status, code, str(error), retry_after=retry_after)
        endpoint = request.context and request.context.endpoint
        if endpoint and endpoint.on_rejection:
            endpoint.on_rejection(request, api_error)
        self.send_error(request, api_error)

    def send_error(self, request: HttpRequest, error: ApiError) -> None:
        """Send `error` in the endpoint's format, or abort the response if it has started."""
        if request.is_response_started:
            request.abort_response()
            return
        headers = encode_headers(error.headers)
        if error.retry_after is not None:
            headers += encode_header("Retry-After", error.retry_after)
        endpoint = request.context and request.context.endpoint
        body = (endpoint.encode_error if endpoint else encode_plain_error)(error)
        request.send_response(HttpResponse(self.get_error_status(error), body, headers=headers))

    def _on_handler_failure(self, failure: Failure, request: HttpRequest) -> None:
        if isinstance(failure.value, ApiError):
            self.send_error(request, failure.value)
        elif not (request.is_ended and failure.check(CancelledError)):
            log.failure("{route} failed", failure, route=request.context.endpoint.name)
            self.send_error(request, make_internal_error())

    def _match_route(self, request: HttpRequest, route_match: RouteMatch) -> ApiError | None:
        """Set the endpoint and arguments of `route_match`, or return a 404 or 405 error."""
        method, path = request.method.decode(), unquote(request.path.decode("latin-1"))
        try:
            name, arguments = self.app.url_map.bind("").match(path, method)
        except MethodNotAllowed as error:
            allowed_methods = ", ".join(sorted(error.valid_methods or ()))
            return ApiError(
                405,
                "method_not_allowed",
                f"Use {allowed_methods}.",
                headers={"Allow": allowed_methods},
            )
        except NotFound:
            known_paths = {path.decode() for _, path in self._static_endpoints}
            close_matches = get_close_matches(path[:100], known_paths, n=1, cutoff=0.8)
            hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
            return ApiError(404, "not_found", f"There is no endpoint {path[:100]!r}.{hint}")
        route_match.endpoint, route_match.arguments = self._endpoints[name], dict(arguments)
        return None


def _require_role(caller: Caller, role: CallerRole) -> None:
    if caller.role >= role:
        return
    if caller.role is CallerRole.ANONYMOUS:
        message = "The token is missing or wrong. Send it as a bearer token or as x-api-key."
        raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
    token_description = "operator's" if role is CallerRole.OPERATOR else "owner's or the operator's"
    raise ApiError(
        403, "permission_denied", f"This endpoint requires the {token_description} token."
    )


def _handle_cors(request: HttpRequest) -> bool:
    """Add CORS headers for an allowed origin. Answer a preflight request and return True."""
    headers = request.headers
    request.response_headers += encode_header(
        "Access-Control-Allow-Origin", headers[b"origin"].decode("latin-1")
    )
    request.response_headers += b"Access-Control-Expose-Headers: *\r\nVary: Origin\r\n"
    if request.method != b"OPTIONS":
        return False
    requested_headers = headers.get(b"access-control-request-headers", b"").decode("latin-1")
    cors_headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": requested_headers,
    }
    request.send_response(HttpResponse(200, headers=encode_headers(cors_headers)))
    return True


def _send_response(response: HttpResponse | None, request: HttpRequest) -> None:
    if response is not None:
        request.send_response(response)
