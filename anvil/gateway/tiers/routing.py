"""Steps 2 and 3: `RoutingTable`, the closed set of model names and the tier of each."""

from collections.abc import Iterator, Mapping

from attrs import field, frozen

from anvil.auth.caller import Caller, CallerRole
from anvil.config.sections.quality import AUTO_PRESET, PIN_PREFIX
from anvil.config.sections.root import Config
from anvil.config.sections.router import (
    AliasOptionsConfig,
    AudioRouteConfig,
    PurposeModelConfig,
    RouterConfig,
    TierConfig,
    normalize_name,
)
from anvil.dialects.interfaces import Surface
from anvil.errors.api import ApiError
from anvil.gateway.tiers.live_tier import LiveTier

MAX_LISTED_MODELS = 50


@frozen
class Route:
    alias: str
    tier: LiveTier
    options: AliasOptionsConfig = field(factory=AliasOptionsConfig)

    def is_allowed_for(self, caller: Caller) -> bool:
        if not caller.can_use_model(self.alias):
            return False
        if self.tier.config.privacy == "local" or caller.role is CallerRole.OPERATOR:
            return True
        return self.is_direct and caller.can_use_cloud

    @property
    def is_direct(self) -> bool:
        """Whether a caller may name this route without a preset.

        That includes a purpose model or audio route at a public address, since no preset uses it.
        """
        return self.tier.config.direct or not self.tier.is_cloud


@frozen
class RoutingTable:
    """The routes of one config. A request keeps the table that it started with across a reload."""

    config: Config
    tiers: Mapping[str, LiveTier]  # Includes purpose models and audio routes.
    routes: Mapping[Surface, Mapping[str, Route]]

    @classmethod
    def from_config(cls, config: Config, tiers: Mapping[str, LiveTier]) -> RoutingTable:
        routes: dict[Surface, dict[str, Route]] = {
            surface: {} for surface in ("chat", "embedding", "rerank", "stt", "tts")
        }
        for surface, name, tier_id in _iter_route_names(config.router):
            options = config.router.alias_options.get(name) if surface == "chat" else None
            routes[surface][name] = Route(name, tiers[tier_id], options or AliasOptionsConfig())
        return cls(config, tiers, routes)

    @property
    def aliases(self) -> Mapping[str, Route]:
        return self.routes["chat"]

    async def refresh_tiers(self, now: float) -> None:
        """Refresh every stale tier. Their probes are already running, so the waits overlap."""
        for tier in self.tiers.values():
            await tier.refresh_health(now)

    def resolve_route(self, surface: Surface, model: str, caller: Caller) -> Route:
        """Return the route of `model`. Raise a 404 or 403 `ApiError` if `caller` cannot use it."""
        routes, name = self.routes[surface], normalize_name(model)
        route = routes.get(name)
        if route is None and self.config.quality is not None:
            route = routes.get(name.removeprefix(PIN_PREFIX))
        if route is None:
            raise self._make_unknown_model_error(surface, model, caller)
        if route.is_allowed_for(caller):
            return route
        if not caller.can_use_model(route.alias):
            raise ApiError(403, "key_access_denied", f"This key may not use {route.alias}.")
        reason = "This key has no cloud grant." if route.is_direct else "Ask for a preset."
        raise ApiError(403, "cloud_not_allowed", f"{route.alias} is a cloud model. {reason}")

    def _make_unknown_model_error(self, surface: Surface, model: str, caller: Caller) -> ApiError:
        names = [
            name for name, route in self.routes[surface].items() if route.is_allowed_for(caller)
        ]
        if surface == "chat" and self.config.quality is not None:
            presets = (AUTO_PRESET, *self.config.quality.resolve_presets())
            names += [f"anvil/{name}" for name in presets if caller.can_use_model(name)]
        listed_names = ", ".join(names[:MAX_LISTED_MODELS])
        if len(names) > MAX_LISTED_MODELS:
            listed_names += ", ..."
        hint = f"Use one of: {listed_names}." if names else "None is configured for this endpoint."
        return ApiError(404, "model_not_found", f"There is no model {model[:100]!r}. {hint}")


def iter_tier_configs(router: RouterConfig) -> Iterator[TierConfig]:
    """Yield every tier, then one for each purpose model and audio route, to probe and queue it."""
    yield from router.tiers
    entries: list[tuple[PurposeModelConfig | AudioRouteConfig, int | None]] = [
        *((model, model.max_concurrency) for model in router.purpose_models),
        *((route, router.audio_max_concurrency) for route in router.audio_routes),
    ]
    for entry, max_concurrency in entries:
        yield TierConfig(
            id=entry.id,
            base_url=entry.base_url,
            model=entry.model,
            auth_env=entry.auth_env,
            health_path=entry.health_path,
            timeout=entry.timeout or router.relay_timeout,
            max_concurrency=max_concurrency,
        )


def _iter_route_names(router: RouterConfig) -> Iterator[tuple[Surface, str, str]]:
    for alias, tier_id in router.model_routes.items():
        yield "chat", alias, tier_id
    for purpose_model in router.purpose_models:
        yield purpose_model.kind, normalize_name(purpose_model.model), purpose_model.id
    # A later name overrides an earlier one, so the default route gets its purpose's name,
    # and an id takes precedence over every other name.
    for route in sorted(router.audio_routes, key=lambda route: route.default):
        yield route.purpose, route.purpose, route.id
        yield route.purpose, normalize_name(route.model), route.id
    for route in router.audio_routes:
        yield route.purpose, normalize_name(route.id), route.id
