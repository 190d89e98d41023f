"""Host and Origin checks, which stop web pages from calling a service through a browser."""

import re
from functools import lru_cache

from anvil.config.addresses import get_host, is_loopback
from anvil.config.sections.server import ServerConfig
from anvil.errors.api import ApiError

_AUTHORITY_PATTERN = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::[0-9]{1,5})?")


def check_origin(headers: dict[bytes, bytes], server: ServerConfig, is_keyless: bool) -> None:
    """Raise a 403 `ApiError` if the Host or Origin header is not allowed.

    Host is checked only if `is_keyless`, since a page that uses DNS rebinding has no token.
    """
    host = headers.get(b"host", b"localhost")
    if is_keyless and not _is_host_allowed(host[:300], server.public_url):
        raise ApiError(
            403,
            "foreign_host",
            "Without a token, anvil answers only to loopback names. "
            "Use 127.0.0.1, or set server.auth_env.",
        )
    origin = headers.get(b"origin")
    if origin is None:
        return
    if not _is_origin_allowed(origin.lower(), host.lower(), server, is_keyless):
        raise ApiError(
            403,
            "foreign_origin",
            "Requests from this page are refused. To allow it, add its origin to "
            "server.allowed_origins.",
        )


@lru_cache(maxsize=64)
def _is_host_allowed(authority: bytes, public_url: str | None) -> bool:
    match = _AUTHORITY_PATTERN.fullmatch(authority.strip().lower())
    if match is None:
        return False
    hostname = (match[1] or match[2]).decode()
    return is_loopback(hostname) or (public_url is not None and hostname == get_host(public_url))


def _is_origin_allowed(origin: bytes, host: bytes, server: ServerConfig, is_keyless: bool) -> bool:
    scheme, _, authority = origin.partition(b"://")
    if scheme not in (b"http", b"https"):
        # An editor or desktop app is allowed if a token is required. "null" is a web page.
        return bool(authority) and not is_keyless
    allowed_urls = (*server.allowed_origins, *filter(None, [server.public_url]))
    return authority == host or origin in map(_get_origin, allowed_urls)


def _get_origin(url: str) -> bytes:
    """Return the origin of `url` as a browser sends it, without the path or a default port."""
    scheme, _, authority = url.split("/")[:3]
    authority = authority.removesuffix(":443" if scheme == "https:" else ":80")
    return f"{scheme}//{authority}".encode()
