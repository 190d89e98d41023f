"""Construct the multiplexer, and start, reload and stop it."""

from hmac import compare_digest

from twisted.logger import Logger

from anvil.api.admin.gateway import register_reload_route
from anvil.api.multiplexer import register_control_routes, register_engine_routes
from anvil.api.site import ApiSite
from anvil.auth.authenticator import OPERATOR, OWNER
from anvil.auth.caller import Caller
from anvil.auth.operator_token import load_operator_token
from anvil.auth.origins import check_origin
from anvil.clocks import Reactor
from anvil.config.loader import load_config
from anvil.config.sections.root import Config
from anvil.config.sections.serves import ServesConfig
from anvil.errors.config import ConfigError, ConfigIssue
from anvil.multiplexer.multiplexer import Multiplexer
from anvil.service.listeners import ListenError, ServiceListeners
from anvil.wire.headers import Headers
from anvil.wire.server import HttpServerFactory, HttpServerLimits
from anvil.wire.watchdog import Watchdog

log = Logger()


class MultiplexerProgram:
    def __init__(
        self, config: Config, reactor: Reactor, limits: HttpServerLimits | None = None
    ) -> None:
        self._listen = _require_serves_config(config).listen
        self._site = site = ApiSite(self._identify_caller)
        self._apply_config(config, load_operator_token(config.server))
        self._watchdog = watchdog = Watchdog(reactor)
        self.multiplexer = Multiplexer(reactor, watchdog)
        register_control_routes(site, self.multiplexer)
        register_reload_route(site, self.reload_config)
        register_engine_routes(site, self.multiplexer, watchdog, lambda: self._config.server)
        self.server = HttpServerFactory(site, watchdog, limits)
        self.listeners = ServiceListeners(reactor, self.server, self._listen, config.path.parent)
        if not self.listeners.is_local_only:
            raise ListenError(
                f"cannot listen on {self._listen}: the multiplexer requires no token, "
                "so serves.listen must be a loopback address"
            )

    def start_program(self) -> None:
        recipe_entries = self.multiplexer.prepare_recipes(self._config)
        self.multiplexer.commit_recipes(self._config, recipe_entries)

    def reload_config(self) -> None:
        config = load_config(self._config.path)
        if _require_serves_config(config).listen != self._listen:
            reason = "cannot change in a reload; restart the multiplexer"
            raise ConfigError(config.path, [ConfigIssue("serves.listen", reason)])
        recipe_entries = self.multiplexer.prepare_recipes(config)
        token = load_operator_token(config.server)
        # Everything is loaded and valid. The commit below only swaps references.
        self._apply_config(config, token)
        self.multiplexer.commit_recipes(config, recipe_entries)
        log.info("Reloaded {path}", path=str(config.path))

    async def stop_program(self) -> None:
        await self.listeners.stop_listening()
        await self.server.close_connections(self._config.server.shutdown_timeout_s)
        await self.multiplexer.stop_engines()
        self._watchdog.stop_timer()

    def _apply_config(self, config: Config, token: str) -> None:
        self._operator_authorization = f"Bearer {token}".encode()
        self._config = config
        # Dialect translation can make a body exceed the gateway's `max_body_bytes`.
        self._site.apply_config(max_body_bytes=2 * config.server.max_body_bytes)

    def _identify_caller(self, headers: Headers) -> Caller:
        """Treat every local client as the owner, as an engine's port would.

        A token other than the operator's is intended for the engine, so it is not checked.
        """
        check_origin(headers, self._config.server, is_keyless=True)
        authorization = headers.get(b"authorization", b"")
        is_operator = compare_digest(authorization, self._operator_authorization)
        return OPERATOR if is_operator else OWNER


def _require_serves_config(config: Config) -> ServesConfig:
    if config.serves is None:
        raise ConfigError(
            config.path, [ConfigIssue("serves", "is missing; the multiplexer needs it")]
        )
    return config.serves
