"""`[router]`: tiers, aliases, purpose models and audio routes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from attrs import field, frozen

from anvil.config.addresses import get_host, get_root_url, is_private
from anvil.config.capabilities import EngineCapabilities
from anvil.config.value_types import (
    DottedKeys,
    EnvName,
    FieldOverrides,
    Id,
    Name,
    NonNegativeInt,
    PositiveInt,
    Seconds,
    Url,
    UrlPath,
    Usd,
    ValueNormalizer,
    make_range_rule,
)

Modality = Literal["text", "image", "video", "audio"]
AudioSize = Annotated[int, make_range_rule(1024, 32 * 2**20)]


def normalize_name(name: str) -> str:
    """Return the canonical form of an alias or preset name, for comparison."""
    return name.strip().lower()


Alias = Annotated[str, ValueNormalizer(normalize_name)]
BY_ALIAS = DottedKeys(normalize_name)


@frozen(kw_only=True)
class MemberConfig:
    id: Id
    base_url: Url
    max_concurrency: PositiveInt | None = None
    qualification_ref: str | None = None

    @property
    def root_url(self) -> str:
        return get_root_url(self.base_url)


@frozen(kw_only=True)
class MediaLimits:
    """The enforced part of `params.capacity`."""

    image_limit: int
    video_limit: int
    image_tokens_estimate: int
    video_tokens_estimate: int


@frozen(kw_only=True)
class TierConfig:
    id: Name
    base_url: Url | None = None
    replicas: tuple[MemberConfig, ...] = ()
    replica_strategy: Literal["round_robin", "capacity", "affinity"] = "round_robin"
    replica_identity: Mapping[str, str] = frozendict()
    dialect: Literal["openai", "anthropic"] = "openai"
    privacy: Literal["local", "cloud"] = field()
    auth_env: EnvName | None = None
    ca_file: Path | None = None
    metadata_source: Literal["configured", "upstream"] = "configured"
    model: Name | None = None
    model_identity: bool = False
    health_path: UrlPath | None = None
    context_limit: PositiveInt | None = None
    context_admission: Literal["estimate", "upstream"] = "estimate"
    max_output_tokens: PositiveInt | None = None
    tool_support: bool = True
    modalities: tuple[Modality, ...] | None = None
    max_concurrency: PositiveInt | Literal["auto"] | None = None
    max_queue: NonNegativeInt = 256
    timeout: Seconds | None = None
    extra_body: Mapping[str, Any] = frozendict()
    extra_body_defaults: Mapping[str, Any] = frozendict()
    strip_reasoning_history: bool = False
    engine: str | None = None
    capabilities: Annotated[Mapping[str, Any], FieldOverrides(EngineCapabilities)] = frozendict()
    quantization: str | None = None
    params: Mapping[str, Any] = frozendict()
    direct: bool = False
    cost_input_per_mtok: Usd | None = None
    cost_output_per_mtok: Usd | None = None
    max_usd_per_day: Usd | None = None

    @privacy.default
    def _infer_privacy(self) -> str:
        """Return "local" if every host is private, and otherwise "", which validation rejects."""
        hosts = (get_host(member.base_url) for member in self.members)
        return "local" if all(map(is_private, hosts)) else ""

    @property
    def members(self) -> tuple[MemberConfig, ...]:
        """The replicas, or a single member with the tier's `id` and `base_url`."""
        if self.base_url is None:
            return self.replicas
        return (MemberConfig(id=self.id, base_url=self.base_url),)

    @property
    def missing_prices(self) -> list[str]:
        """The unset price and budget keys, which a cloud tier requires before it is used."""
        keys = ("cost_input_per_mtok", "cost_output_per_mtok", "max_usd_per_day")
        return [key for key in keys if getattr(self, key) is None]

    @property
    def media_limits(self) -> MediaLimits | None:
        capacity = self.params.get("capacity", {})
        if not capacity.get("media_admission_enabled"):
            return None
        return MediaLimits(**{key: capacity[key] for key in MediaLimits.__annotations__})


@frozen(kw_only=True)
class AliasOptionsConfig:
    thinking: bool | None = None
    extra_body_defaults: Mapping[str, Any] = frozendict()


@frozen(kw_only=True)
class PurposeModelConfig:
    id: Name
    kind: Literal["embedding", "rerank"]
    model: Name
    base_url: Url
    auth_env: EnvName | None = None
    timeout: Seconds | None = None
    health_path: UrlPath | None = None
    max_concurrency: PositiveInt | None = None


@frozen(kw_only=True)
class AudioRouteConfig:
    id: Name
    purpose: Literal["stt", "tts"]
    model: Name
    base_url: Url
    auth_env: EnvName | None = None
    timeout: Seconds | None = None
    health_path: UrlPath | None = None
    default: bool = False


@frozen(kw_only=True)
class RouterConfig:
    tiers: tuple[TierConfig, ...] = ()
    model_routes: Annotated[Mapping[str, str], BY_ALIAS] = frozendict()
    alias_options: Annotated[Mapping[str, AliasOptionsConfig], BY_ALIAS] = frozendict()
    purpose_models: tuple[PurposeModelConfig, ...] = ()
    audio_routes: tuple[AudioRouteConfig, ...] = ()
    exhaustion_status: Annotated[int, make_range_rule(400, 599)] = 503
    relay_timeout: Seconds = 20
    availability_probe_interval: Seconds = 5
    availability_probe_timeout: Seconds = 1
    availability_probe_max_bytes: Annotated[int, make_range_rule(256, 2**20)] = 65536
    audio_max_input_bytes: AudioSize = 4 * 2**20
    audio_max_output_bytes: AudioSize = 4 * 2**20
    audio_max_text_chars: AudioSize = 16384
    audio_max_concurrency: Annotated[int, make_range_rule(1, 16)] = 4
