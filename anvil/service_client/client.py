"""`ServiceClient`, with which CLI commands call a running gateway or multiplexer."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from anvil.clocks import Reactor
from anvil.config.addresses import get_root_url, parse_host_and_port
from anvil.wire.fetch import FetchError, FetchResponse, HttpFetcher

MAX_RESPONSE_BYTES = 64 * 2**20
_LOOPBACK_BY_WILDCARD = frozendict({"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"})


class ServiceClientError(Exception):
    """A failed call. `str()` is the complete message; `status` is None if no response arrived."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def get_local_url(listen: str, base_directory: Path, public_url: str | None = None) -> str:
    """Return the URL, or `unix:PATH`, at which this machine reaches the endpoint `listen`."""
    endpoint_type, *fields = [part.replace("\\:", ":") for part in re.split(r"(?<!\\):", listen)]
    keyword_fields = dict(field.split("=", 1) for field in fields if "=" in field)
    first_positional = next((field for field in fields if "=" not in field), "")
    if (address := parse_host_and_port(listen)) is None:
        if endpoint_type == "unix":
            return f"unix:{base_directory / keyword_fields.get('address', first_positional)}"
        if endpoint_type not in ("tcp", "tcp6") and public_url:
            return public_url  # A certificate does not name a loopback address.
            return public_url
        if endpoint_type not in ("tcp", "tcp6", "ssl"):
            raise ServiceClientError(f"Set server.public_url or give --url, to reach {listen}.")
        address = (
            keyword_fields.get("interface", "::" * (endpoint_type == "tcp6")),
            int(keyword_fields.get("port", first_positional)),
        )
    host = _LOOPBACK_BY_WILDCARD.get(address[0], address[0])
    if endpoint_type == "ssl":
        return f"https://{'localhost' if host == '127.0.0.1' else host}:{address[1]}"
    return f"http://[{host}]:{address[1]}" if ":" in host else f"http://{host}:{address[1]}"


class ServiceClient:
    def __init__(
        self,
        reactor: Reactor,
        url: str,
        token: str | None,
        service_name: str = "gateway",
        *,
        unauthorized_hint: str = "needs a valid key in ANVIL_KEY.",
    ) -> None:
        self.reactor = reactor
        self.url = get_root_url(url)
        self.token = token
        self._service_name, self._unauthorized_hint = service_name, unauthorized_hint
        unix_path = url.removeprefix("unix:") if url.startswith("unix:") else None
        self._base_url = "http://localhost" if unix_path else self.url
        self._fetcher = HttpFetcher(reactor, unix_path=unix_path)

    async def request_json(
        self, method: str, path: str, body: object = None, timeout: float = 30
    ) -> Any:
        """Return the decoded JSON response.

        Raise `ServiceClientError`, with the service's error message, if the status is not 2xx.
        """
        response = await self.fetch_response(method, path, body, timeout=timeout)
        try:
            payload = msgspec.json.decode(response.body)
            if response.is_success:
                return payload
            raise ServiceClientError(
                payload["error"]["message"], response.status, payload["error"].get("code")
            )
        except msgspec.DecodeError, LookupError, TypeError:
            message = (
                f"{self.url} answered {response.status}, "
                f"and not as anvil's {self._service_name} does."
            )
            raise ServiceClientError(message, response.status) from None

    async def fetch_response(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        timeout: float = 30,
        headers: Mapping[str, str] | None = None,
        on_chunk: Callable[[bytes], object] | None = None,
    ) -> FetchResponse:
        """Send `body` as JSON and return the response.

        If `on_chunk` is given, it receives the body of a 2xx response. Raise `ServiceClientError`
        if the fetch fails or the status is 401.
        """
        request_headers = {"Content-Type": "application/json", **(headers or {})}
        if self.token:
            request_headers["Authorization"] = f"Bearer {self.token}"
        try:
            response = await self._fetcher.fetch_url(
                method,
                self._base_url + path,
                headers=request_headers,
                body=None if body is None else msgspec.json.encode(body),
                timeout=timeout,
                max_bytes=MAX_RESPONSE_BYTES,
                on_chunk=on_chunk,
            )
        except FetchError as error:
            hint = " Is it running? `anvil up` starts it." * (error.failure_type == "unreachable")
            raise ServiceClientError(
                f"The {self._service_name} at {self.url}: {error}.{hint}"
            ) from None
        if response.status == 401:  # The service's message is about headers, not CLI settings.
            raise ServiceClientError(f"{self.url} {self._unauthorized_hint}", 401)
        return response
