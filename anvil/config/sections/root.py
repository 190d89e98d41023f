"""The top-level `Config` class, and values derived from several of its sections."""

from pathlib import Path

from attrs import field, frozen

from anvil.config.sections.capture import CaptureConfig
from anvil.config.sections.media import MediaConfig
from anvil.config.sections.quality import QualityConfig
from anvil.config.sections.router import RouterConfig, TierConfig
from anvil.config.sections.server import ClusterConfig, ServerConfig
from anvil.config.sections.serves import ServesConfig


@frozen(kw_only=True)
class ConfigSections:
    """The top-level tables of the file."""

    server: ServerConfig = field(factory=ServerConfig)
    router: RouterConfig = field(factory=RouterConfig)
    cluster: ClusterConfig | None = None
    quality: QualityConfig | None = None
    serves: ServesConfig | None = None
    media: MediaConfig | None = None
    capture: CaptureConfig | None = None


@frozen(kw_only=True)
class Config(ConfigSections):
    path: Path  # Absolute. Relative paths in the file were resolved against its directory.


def get_tiers_by_alias(config: Config) -> dict[str, TierConfig]:
    tiers = {tier.id: tier for tier in config.router.tiers}
    routes = config.router.model_routes
    return {alias: tiers[tier] for alias, tier in routes.items() if tier in tiers}


def get_max_wait_s(config: Config) -> float:
    """Return the multiplexer's queue timeout: `serves.max_wait_s`, if that is set.

    The default is below `server.startup_timeout_s`, so that the caller receives the multiplexer's
    error, which gives the reason for the wait.
    """
    configured_s = config.serves.max_wait_s if config.serves else None
    return configured_s or 0.9 * config.server.startup_timeout_s
