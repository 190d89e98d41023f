"""Routes for the dashboard's static files. They require no token, so they contain no data."""

from functools import cache
from pathlib import Path

from anvil.api.site import ApiSite
from anvil.auth.caller import CallerRole
from anvil.errors.api import ApiError
from anvil.wire.headers import encode_header, encode_headers
from anvil.wire.request import HttpRequest, HttpResponse

UI_DIRECTORY = Path(__file__).with_name("ui")
_CONTENT_TYPES = frozendict(
    {
        ".html": b"text/html; charset=utf-8",
        ".css": b"text/css; charset=utf-8",
        ".js": b"text/javascript; charset=utf-8",
        ".svg": b"image/svg+xml",
    }
)
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # Trusted Types stop the browser from parsing any string as markup, whatever a script does.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = encode_headers(
    {
        "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
)


def register_routes(site: ApiSite) -> None:
    @site.register_route("/ui", ["GET", "HEAD"], role=CallerRole.ANONYMOUS)
    def handle_index(request: HttpRequest) -> HttpResponse:
        return _load_files()["index.html"]

    @site.register_route("/ui/", ["GET", "HEAD"], role=CallerRole.ANONYMOUS)
    def redirect_to_index(request: HttpRequest) -> HttpResponse:
        """Redirect to `/ui`. Links are relative to it, to work under a proxy's path prefix."""
        return HttpResponse(308, headers=encode_header("Location", "../ui"))

    @site.register_route("/ui/<path:name>", ["GET", "HEAD"], role=CallerRole.ANONYMOUS)
    def handle_static_file(request: HttpRequest, name: str) -> HttpResponse:
        if name == "index.html":
            return redirect_to_index(request)
        if name not in _load_files():
            raise ApiError(404, "not_found", f"The dashboard has no file {name[:100]!r}.")
        return _load_files()[name]


@cache
def _load_files() -> dict[str, HttpResponse]:
    """Read all files at once, so that an upgrade of a running gateway cannot mix versions."""
    return {
        path.relative_to(UI_DIRECTORY).as_posix(): HttpResponse(
            200, path.read_bytes(), content_type, _HEADERS
        )
        for path in UI_DIRECTORY.rglob("*")
        if (content_type := _CONTENT_TYPES.get(path.suffix))
    }
