"""Discovery of running engines and their models. It never causes a model to load."""

from collections.abc import Iterable, Mapping, Sequence

from attrs import frozen
from twisted.internet.defer import Deferred, gatherResults

from anvil.clocks import Reactor
from anvil.config.addresses import get_root_url
from anvil.config.capabilities import ENGINE_PROFILES, get_engine_profile, is_known_engine
from anvil.config.secrets import read_secret
from anvil.config.sections.router import RouterConfig, TierConfig
from anvil.config.value_types import is_http_url
from anvil.engines import metadata
from anvil.engines.metadata import EngineMetadata, Json, ProbeError, ProbeFailure
from anvil.engines.probe import EngineProbe
from anvil.wire.fetch import FetchError, HttpFetcher

DEFAULT_ENGINE_URLS = tuple(
    f"http://127.0.0.1:{profile.default_port}"
    for profile in ENGINE_PROFILES.values()
    if profile.default_port
)
TIMEOUT_S = 3
MAX_RESPONSE_BYTES = 4 * 2**20
PROBE_CONFIG = RouterConfig(
    availability_probe_timeout=TIMEOUT_S, availability_probe_max_bytes=MAX_RESPONSE_BYTES
)
_LISTING_STATUS_MESSAGES = frozendict(
    {
        **dict.fromkeys((401, 403), "it requires an API key, or rejected the one that was sent"),
        503: "it is not ready yet (503); it may be loading its model",
    }
)


class EngineNotFoundError(Exception):
    """There is no usable engine at a URL. The message gives the URL and the reason."""


@frozen(kw_only=True)
class DiscoveredEngine:
    url: str  # Ends in /v1.
    models: tuple[EngineMetadata, ...]  # The chat models that it runs locally. Never empty.
    # It lists exactly one model and its context, as metadata_source = "upstream" requires.
    has_upstream_metadata: bool
    auth_env: str | None = None


async def find_engines(
    reactor: Reactor,
    explicit_urls: Sequence[str],
    auth_env: str | None,
    search_urls: Sequence[str] = (),
) -> list[DiscoveredEngine]:
    """Return the engines at `explicit_urls`. Raise `EngineNotFoundError` if one is unusable.

    If `explicit_urls` is empty, search `search_urls`, or else `DEFAULT_ENGINE_URLS`.
    """
    if explicit_urls:
        return [await inspect_engine(reactor, url, auth_env) for url in explicit_urls]
    return await discover_engines(reactor, search_urls or DEFAULT_ENGINE_URLS)


async def discover_engines(reactor: Reactor, urls: Iterable[str]) -> list[DiscoveredEngine]:
    """Return the known engines among `urls`, ignoring any other server."""

    async def try_inspect_engine(url: str) -> DiscoveredEngine | None:
        try:
            engine = await inspect_engine(reactor, url)
        except EngineNotFoundError:
            return None
        # A server that is not a known engine may be a proxy to a paid service.
        return engine if all(is_known_engine(model.engine) for model in engine.models) else None

    results = await gatherResults([Deferred.fromCoroutine(try_inspect_engine(url)) for url in urls])
    return [engine for engine in results if engine]


async def inspect_engine(
    reactor: Reactor, url: str, auth_env: str | None = None
) -> DiscoveredEngine:
    """Probe the engine at `url`, whose scheme and /v1 suffix are optional.

    Raise `EngineNotFoundError` if it is unreachable or has no local chat model.
    """
    root_url = get_root_url((url if "://" in url else f"http://{url}").strip())
    if not is_http_url(root_url):
        raise EngineNotFoundError(
            "an engine's URL must have the form http://127.0.0.1:8080, with no password or query"
        )
    api_key = read_secret(auth_env)
    inspector = _EngineInspector(
        HttpFetcher(reactor), root_url, {"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    try:
        entries = await inspector.fetch_model_listing()
        models = await inspector.probe_chat_models(entries)
    except (ProbeError, FetchError) as error:
        raise EngineNotFoundError(f"{root_url}: {error}") from None
    if not models:
        raise EngineNotFoundError(
            f"{root_url}: it lists no local chat model; load or pull one first"
        )
    loads_on_demand = get_engine_profile(models[0].engine).capabilities.loads_on_demand
    has_upstream_metadata = (
        len(entries) == 1 and not loads_on_demand and bool(models[0].context_limit)
    )
    return DiscoveredEngine(
        url=f"{root_url}/v1",
        models=models,
        has_upstream_metadata=has_upstream_metadata,
        auth_env=auth_env,
    )


@frozen
class _EngineInspector:
    """The requests that inspect one engine. Methods raise `ProbeError` or `FetchError`."""

    fetcher: HttpFetcher
    root_url: str
    headers: Mapping[str, str]

    async def fetch_model_listing(self) -> list[Json]:
        response = await self.fetcher.fetch_url(
            "GET",
            f"{self.root_url}/v1/models",
            timeout=TIMEOUT_S,
            max_bytes=MAX_RESPONSE_BYTES,
            headers=self.headers,
        )
        if not response.is_success:
            status = response.status
            raise ProbeError(
                f"identity_http_{status}",
                _LISTING_STATUS_MESSAGES.get(status, f"its /v1/models answered {status}"),
                ProbeFailure.HTTP_STATUS,
                http_status=status,
            )
        return metadata.parse_model_listing(response.body)

    async def probe_chat_models(self, entries: list[Json]) -> tuple[EngineMetadata, ...]:
        """Return the local chat models: loaded ones first, then those with a known context."""
        models = [await self._probe_model(entry["id"]) for entry in entries]
        chat_models = filter(_is_local_chat_model, models)
        return tuple(
            sorted(chat_models, key=lambda model: (model.is_sleeping, model.context_limit is None))
        )

    async def _probe_model(self, model: str) -> EngineMetadata:
        """Fetch the metadata of `model` with the same probe that the gateway uses."""
        tier = TierConfig(
            id="discovered", base_url=self.root_url, model=model, metadata_source="upstream"
        )
        return await EngineProbe(
            self.fetcher, PROBE_CONFIG, tier, self.root_url, self.headers
        ).fetch_metadata(should_match_model=True)


def _is_local_chat_model(model: EngineMetadata) -> bool:
    if model.capabilities is not None:
        return "completion" in model.capabilities and not model.is_forwarded
    has_non_chat_name = any(keyword in model.model.lower() for keyword in ("embed", "rerank"))
    return not (model.is_forwarded or has_non_chat_name)
