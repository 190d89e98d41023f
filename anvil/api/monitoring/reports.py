"""Read endpoints for the state, capabilities, capacity and fingerprints of tiers."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict

from anvil import __version__
from anvil.api.queries import parse_query
from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.clocks import WallClock
from anvil.config.sections.router import TierConfig, normalize_name
from anvil.errors.api import ApiError
from anvil.gateway import snapshot
from anvil.gateway.pipeline import Gateway
from anvil.gateway.snapshot import GatewaySnapshot, TierSnapshot
from anvil.gateway.transitions import describe_admission
from anvil.wire.request import HttpRequest, HttpResponse

type Json = dict[str, Any]


def register_routes(site: ApiSite, gateway: Gateway, wall_clock: WallClock) -> None:
    now = gateway.watchdog.clock.seconds
    started_at, monotonic_start = wall_clock(), now()

    def register_model_report(
        path: str, object_type: str, build_report: Callable[[TierSnapshot, TierConfig], Json]
    ) -> None:
        @site.register_route(path, role=CallerRole.OWNER)
        async def handle_model_report(request: HttpRequest) -> HttpResponse:
            model = parse_query(request, "model").get("model")
            state = await snapshot.create_snapshot(gateway)
            rows = []
            for tier in _select_tiers(state, model):
                config = state.routing.tiers[tier.id].config
                rows.append(
                    {
                        "object": object_type,
                        **_build_common_fields(tier, config),
                        **build_report(tier, config),
                    }
                )
            return make_json_response({"object": "list", "data": rows})

    register_model_report(
        "/v1/models/capabilities", "model_capabilities", _build_capabilities_report
    )
    register_model_report("/v1/models/fingerprints", "model_fingerprint", _build_fingerprint_report)
    register_model_report("/v1/models/capacity", "model_capacity", _build_capacity_report)

    @site.register_route("/v1/health/tiers", role=CallerRole.OWNER)
    async def handle_tier_health(request: HttpRequest) -> HttpResponse:
        parse_query(request)
        state = await snapshot.create_snapshot(gateway)
        return make_json_response({"tiers": list(map(_build_health_report, state.tiers))})

    @site.register_route("/v1/router/status", role=CallerRole.OWNER)
    async def handle_router_status(request: HttpRequest) -> HttpResponse:
        parse_query(request)
        state, limit_store = await snapshot.create_snapshot(gateway), gateway.limit_store
        cluster = {"reachable": limit_store.is_reachable} if limit_store.is_shared else None
        enabled_count = sum(tier.state in ("up", "degraded") for tier in state.tiers)
        return make_json_response(
            {
                "object": "router_status",
                "package_version": __version__,
                "started_at": _to_datetime(started_at),
                "uptime_seconds": round(now() - monotonic_start, 3),
                "model_routes": state.routing.config.router.model_routes,
                "tier_counts": {"configured": len(state.tiers), "enabled": enabled_count},
                "cluster": cluster,
                "tiers": state.tiers,
            }
        )


def _select_tiers(state: GatewaySnapshot, model: str | None) -> list[TierSnapshot]:
    tiers = [tier for tier in state.tiers if tier.role == "llm"]
    if model is None:
        return tiers
    if matching_tiers := [tier for tier in tiers if normalize_name(model) in tier.aliases]:
        return matching_tiers
    raise ApiError(404, "model_not_found", f"There is no alias {model[:100]!r}.")


def _build_common_fields(tier: TierSnapshot, config: TierConfig) -> Json:
    row: Json = {
        "id": tier.id,
        "aliases": tier.aliases,
        "model": tier.model,
        "readiness": {"state": "ready" if tier.ready else "unavailable", "reason": tier.reason},
    }
    if tier.replicated:
        references = {member.id: member.qualification_ref for member in config.replicas}
        row["replica_identity"] = config.replica_identity
        row["members"] = [
            {
                **asdict(member),
                "qualification_ref": references[member.id],
                "served_identity": {"expected": config.model, "observed": member.observed_model},
            }
            for member in tier.members
        ]
    return row


def _build_capabilities_report(tier: TierSnapshot, config: TierConfig) -> Json:
    declared_params = _get_subtable(config.params, "capabilities")
    return {
        "context_limit_tokens": tier.context_limit,
        "tools": {"supported": config.tool_support},
        "modalities": tier.modalities or declared_params.get("modalities"),
        "limits": {
            "max_output_tokens": config.max_output_tokens,
            **_select_keys(declared_params, "images_per_request", "video_per_request"),
        },
    }


def _build_fingerprint_report(tier: TierSnapshot, config: TierConfig) -> Json:
    declared_params = _get_subtable(config.params, "fingerprint")
    labels = ("model_revision", "engine_version", "image_digest", "config_fingerprint")
    observed_model = next(filter(None, (member.observed_model for member in tier.members)), None)
    return {
        "fingerprint": {
            "digest": tier.fingerprint,
            "source": tier.fingerprint_source,
            **_select_keys(declared_params, *labels),
        },
        "served_identity": {"expected": config.model, "observed": observed_model},
    }


def _build_capacity_report(tier: TierSnapshot, config: TierConfig) -> Json:
    declared_params = _get_subtable(config.params, "capacity")
    media_keys = ("image_limit", "video_limit", "image_tokens_estimate", "video_tokens_estimate")
    return {
        "gpu": {
            key: declared_params.get(f"gpu_{key}") for key in ("role", "name", "memory_total_mib")
        },
        "capacity": {
            "context_limit_tokens": tier.context_limit,
            "configured_max_concurrency": tier.max_concurrency,
            **_select_keys(
                declared_params,
                "kv_cache_capacity_tokens",
                "scheduler_max_num_seqs",
                "model_memory_gib",
            ),
        },
        "multimodal": {
            "admission_enabled": config.media_limits is not None,
            **_select_keys(declared_params, *media_keys),
        },
        "admission": describe_admission(tier),
        "live": {
            "status": tier.state,
            "reason": tier.reason,
            "requests_running": tier.active_requests + tier.active_elsewhere,
            "requests_waiting": tier.queued_requests,
        },
    }


def _build_health_report(tier: TierSnapshot) -> Json:
    last_checked_member = max(tier.members, key=lambda member: member.checked_at or 0)
    return {
        "id": tier.id,
        "role": tier.role,
        "status": tier.state,
        "last_check": _to_datetime(last_checked_member.checked_at),
        "latency_ms": last_checked_member.latency_ms,
        "reason": tier.reason,
        "message": tier.message,
    }


def _get_subtable(table: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    subtable = table.get(name)
    return subtable if isinstance(subtable, Mapping) else {}


def _select_keys(table: Mapping[str, Any], *keys: str) -> Json:
    """Return only `keys` of `table`, because the rest of `params` may contain anything."""
    return {key: table.get(key) for key in keys}


def _to_datetime(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(int(timestamp), UTC)
