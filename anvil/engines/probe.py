"""`EngineProbe`, which fetches health and metadata without waking an engine or loading a model."""

from collections.abc import Mapping
from contextlib import suppress

from attrs import evolve
from msgspec.json import encode

from anvil.config.capabilities import get_engine_profile
from anvil.config.sections.router import RouterConfig, TierConfig
from anvil.engines import metadata
from anvil.engines.metadata import EngineMetadata, Json, ProbeError, ProbeFailure
from anvil.wire.fetch import FetchError, HttpFetcher

MAX_LARGE_RESPONSE_BYTES = 2**20  # For large responses, most of which is ignored.


class EngineProbe:
    def __init__(
        self,
        fetcher: HttpFetcher,
        router: RouterConfig,
        tier: TierConfig,
        url: str,
        headers: Mapping[str, str],
    ) -> None:
        self._fetcher = fetcher
        self._router = router
        self._tier = tier
        self._url = url
        self._headers = {"Accept": "application/json", **headers}
        self._show_cache: tuple[Json, Json] = {}, {}  # An entry of /api/tags, and its /api/show.

    async def check_health(self) -> None:
        """Raise `ProbeError` if the tier has a `health_path` that does not return 2xx."""
        if self._tier.health_path:
            await self._fetch_body(self._tier.health_path, is_health_check=True)

    async def fetch_metadata(self, *, should_match_model: bool) -> EngineMetadata:
        """Return the engine's metadata, or raise `ProbeError`.

        If `should_match_model` is true, the engine must list the tier's model. Otherwise a listing
        with exactly one model is accepted under any name.
        """
        entries = metadata.parse_model_listing(await self._fetch_body("/v1/models"))
        model_name = self._tier.model if should_match_model or len(entries) != 1 else None
        entry = metadata.select_model_entry(entries, model_name)
        engine_metadata = metadata.build_metadata(entry, {})
        if get_engine_profile(engine_metadata.engine).has_props_endpoint:
            return metadata.build_metadata(entry, await self._fetch_props())
        if metadata.is_possibly_ollama(engine_metadata):
            tags = await self._fetch_optional_json("/api/tags", MAX_LARGE_RESPONSE_BYTES)
            if "models" in tags:
                tag_entry = metadata.find_ollama_entry(tags, engine_metadata.model)
                return await self._fetch_ollama_metadata(engine_metadata, tag_entry)
        elif engine_metadata.context_limit is None and self._tier.metadata_source == "upstream":
            engine_metadata = metadata.build_metadata(
                entry, await self._fetch_optional_json("/props")
            )
        if self._tier.max_concurrency == "auto" and engine_metadata.slot_count is None:
            server_info = await self._fetch_optional_json("/server_info", MAX_LARGE_RESPONSE_BYTES)
            return evolve(engine_metadata, slot_count=metadata.parse_slot_count(server_info))
        return engine_metadata

    async def _fetch_ollama_metadata(
        self, engine_metadata: EngineMetadata, tag_entry: Json
    ) -> EngineMetadata:
        running_entry = metadata.find_ollama_entry(
            await self._fetch_optional_json("/api/ps"), engine_metadata.model
        )
        if self._show_cache[0] != tag_entry:  # Cached, since /api/show reads the model file.
            self._show_cache = {}, {}
            with suppress(ProbeError):
                request_body = encode({"model": engine_metadata.model})
                response_body = await self._fetch_body(
                    "/api/show", MAX_LARGE_RESPONSE_BYTES, request_body
                )
                self._show_cache = tag_entry, metadata.parse_json_object(response_body, "/api/show")
        return metadata.merge_ollama_metadata(
            engine_metadata, tag_entry, self._show_cache[1], running_entry
        )

    async def _fetch_props(self) -> Json:
        """Return /props. llama.cpp always serves it, so only a proxy's 404 is tolerated."""
        try:
            return metadata.parse_json_object(await self._fetch_body("/props"), "/props")
        except ProbeError as error:
            if error.http_status == 404:
                return {}
            raise

    async def _fetch_optional_json(self, path: str, max_bytes: int | None = None) -> Json:
        """Return the JSON object at `path`, or an empty dict on any failure except a timeout."""
        try:
            return metadata.parse_json_object(await self._fetch_body(path, max_bytes), path)
        except ProbeError as error:
            if error.failure is ProbeFailure.TIMEOUT:
                raise
            return {}

    async def _fetch_body(
        self,
        path: str,
        max_bytes: int | None = None,
        body: bytes | None = None,
        *,
        is_health_check: bool = False,
    ) -> bytes:
        reason_prefix = "health" if is_health_check else "identity"
        try:
            response = await self._fetcher.fetch_url(
                "POST" if body else "GET",
                self._url + path,
                headers=self._headers,
                body=body,
                timeout=self._router.availability_probe_timeout,
                max_bytes=max_bytes or self._router.availability_probe_max_bytes,
            )
        except FetchError as error:
            message = f"{path}: {error}"
            if error.failure_type == "oversized":
                reason, failure = f"{reason_prefix}_oversized", ProbeFailure.OVERSIZED
                message += " (router.availability_probe_max_bytes)"
            else:
                reason = f"{reason_prefix}_transport_{error.failure_type}"
                is_timeout = error.failure_type == "timeout"
                failure = ProbeFailure.TIMEOUT if is_timeout else ProbeFailure.CONNECTION
            raise ProbeError(reason, message, failure, is_health_check=is_health_check) from None
        if not response.is_success:
            hints = {401: "; check the tier's auth_env", 503: "; it may be loading"}
            raise ProbeError(
                f"{reason_prefix}_http_{response.status}",
                f"{path} answered {response.status}{hints.get(response.status, '')}",
                ProbeFailure.HTTP_STATUS,
                http_status=response.status,
                is_health_check=is_health_check,
            )
        return response.body
