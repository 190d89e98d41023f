"""`ValkeyConnection`, which runs `valkey_store.lua`. Calls fail immediately while it is down."""

import re
from contextlib import suppress
from importlib.resources import files
from urllib.parse import urlsplit

import txredisapi
from twisted.internet.defer import Deferred
from twisted.internet.endpoints import UNIXClientEndpoint, connectProtocol
from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.logger import Logger

from anvil.clocks import MonotonicClock, Reactor
from anvil.config.secrets import read_required_secret
from anvil.config.sections.server import ClusterConfig
from anvil.errors.config import SetupError
from anvil.limits.errors import make_cluster_unavailable_error
from anvil.wire.endpoints import create_client_endpoint

CONNECT_TIMEOUT_S = 1
REPLY_TIMEOUT_S = 2
LUA_SCRIPT = files("anvil.limits").joinpath("valkey_store.lua").read_bytes()

_log = Logger()


class _ValkeyProtocol(txredisapi.RedisProtocol):  # type: ignore[misc]
    """Schedule reply timeouts on `clock`, in place of the global reactor."""

    def __init__(self, clock: MonotonicClock) -> None:
        super().__init__(replyTimeout=REPLY_TIMEOUT_S, convertNumbers=False)
        self.callLater = clock.callLater


class ValkeyConnection:
    def __init__(self, cluster: ClusterConfig, reactor: Reactor) -> None:
        self.is_connected = False
        self._reactor = reactor
        self._endpoint, self._database = _parse_valkey_url(cluster.valkey_url, reactor)
        self._password = cluster.auth_env and read_required_secret(
            "cluster.auth_env", cluster.auth_env
        )
        self._client: _ValkeyProtocol | None = None
        self._has_logged_error = False

    async def open_connection(self) -> None:
        """Make one connection attempt, and set `is_connected` if it succeeds."""
        client = _ValkeyProtocol(self._reactor)
        pending_connect = connectProtocol(self._endpoint, client).addTimeout(
            CONNECT_TIMEOUT_S, self._reactor
        )
        try:
            self._client = await pending_connect
            with suppress(OSError):  # A Unix socket has no such option.
                client.transport.setTcpNoDelay(True)
            if self._password:
                await client.execute_command("AUTH", self._password)
            if self._database:
                await client.execute_command("SELECT", self._database)
            self._script_digest = await client.execute_command("SCRIPT", "LOAD", LUA_SCRIPT)
        except Exception as error:  # noqa: BLE001 - DNS, TCP, TLS and Valkey share no base class
            self.handle_error(error)
        else:
            self.is_connected = True

    async def run_script(self, argument: bytes) -> str:
        """Run the script with `argument` and return its result. Raise `ApiError` on failure.

        The command is written before the first suspension, so Valkey receives calls in order.
        """
        client = self._client
        if client is None or not self.is_connected:
            raise make_cluster_unavailable_error()
        try:
            result: str = await client.execute_command("EVALSHA", self._script_digest, 0, argument)
        except txredisapi.RedisError as error:
            if client is self._client:
                self.handle_error(error)
            raise make_cluster_unavailable_error() from None
        if self._has_logged_error:
            self._has_logged_error = False
            _log.info("Valkey is reachable again")
        return result

    def handle_error(self, error: Exception) -> None:
        """Close the connection, and log `error` if it is the first of this outage."""
        if not self._has_logged_error:
            reason = f"{type(error).__name__}: {error}".replace(self._password or "\0", "***")
            _log.error(
                "Valkey cannot be used, so requests subject to a limit are rejected ({reason})",
                reason=reason,
            )
        self._has_logged_error = True
        self._abort_connection()

    async def close_connection(self) -> None:
        self._has_logged_error = True
        if self._client is not None and self._client.connected:
            disconnected: Deferred[object] = self._client.whenDisconnected()
            self._abort_connection()
            await disconnected

    def _abort_connection(self) -> None:
        client, self._client, self.is_connected = self._client, None, False
        if client is not None and client.connected:
            client.transport.abortConnection()


def _parse_valkey_url(url: str, reactor: Reactor) -> tuple[IStreamClientEndpoint, int]:
    """Return the endpoint and the database number of `url`. May raise `SetupError`."""
    if url.startswith("unix://"):
        return UNIXClientEndpoint(reactor, url.removeprefix("unix://")), 0
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and (database_match := re.fullmatch(r"/?([0-9]*)/?", parts.path)):
            scheme = "https" if parts.scheme in ("valkeys", "rediss") else "http"
            endpoint = create_client_endpoint(
                reactor, scheme, parts.hostname, parts.port or 6379, None
            )
            return endpoint, int(database_match[1] or 0)
    raise SetupError("cluster.valkey_url", "must be like valkey://HOST:PORT/DATABASE_NUMBER")
