"""Routes for the operator to manage client keys, and for a client to inspect its key."""

from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from anvil.api.site import ApiSite, get_caller, make_json_response, parse_json_body
from anvil.auth.caller import CallerRole
from anvil.auth.client_keys import ClientKey, ClientKeyStore, KeyPermissions
from anvil.clocks import WallClock
from anvil.config.sections.router import normalize_name
from anvil.config.value_types import format_suggestion
from anvil.errors.api import ApiError, make_bad_request_error
from anvil.gateway.pipeline import Gateway
from anvil.gateway.tiers.routing import RoutingTable
from anvil.limits.usage import ClientUsage, UsageTracker
from anvil.wire.request import HttpRequest, HttpResponse


def register_management_routes(
    site: ApiSite,
    gateway: Gateway,
    key_store: ClientKeyStore,
    usage_tracker: UsageTracker,
    wall_clock: WallClock,
) -> None:
    def serialize_key(key: ClientKey, usage: ClientUsage) -> dict[str, Any]:
        return {
            **asdict(key.permissions),
            "state": key.get_state(wall_clock()),
            "created_at": key.created_at,
            "revoked_at": key.revoked_at,
            "usage": usage,
        }

    @site.register_route("/v1/admin/keys", role=CallerRole.OPERATOR)
    def handle_list_keys(request: HttpRequest) -> HttpResponse:
        usage = usage_tracker.get_totals()
        rows = [
            serialize_key(key, usage[name])
            for name, key in sorted(key_store.get_latest_keys().items())
        ]
        return make_json_response({"object": "list", "data": rows})

    @site.register_route("/v1/admin/keys", ["POST"], role=CallerRole.OPERATOR)
    async def handle_add_key(request: HttpRequest) -> HttpResponse:
        permissions = _validate_permissions(
            parse_json_body(request, KeyPermissions), gateway.routing, wall_clock()
        )
        was_keyless = not (key_store.table.entries or gateway.routing.config.server.auth_env)
        token = key_store.add_key(permissions)
        try:
            await key_store.table.save_changes()
        except ApiError:
            key_store.discard_key(token)
            raise
        with suppress(ApiError):  # The key is replicated when Valkey is reachable again.
            await gateway.limit_store.commit_table(key_store.table)
        return make_json_response(
            {**asdict(permissions), "key": token, "was_keyless": was_keyless}, 201
        )

    @site.register_route("/v1/admin/keys/<name>", ["DELETE"], role=CallerRole.OPERATOR)
    async def handle_revoke_key(request: HttpRequest, name: str) -> HttpResponse:
        key_store.revoke_key(name)
        try:
            await gateway.limit_store.commit_table(key_store.table)
        except ApiError as error:
            message = f"This gateway rejects the key for now. {error.message}"
            raise error.copy_with_message(message) from None
        key, usage = key_store.get_latest_keys()[name], usage_tracker.get_totals()[name]
        return make_json_response(serialize_key(key, usage))


def register_caller_key_route(
    site: ApiSite, gateway: Gateway, key_store: ClientKeyStore, usage_tracker: UsageTracker
) -> None:
    @site.register_route("/v1/key", role=CallerRole.CLIENT)
    def handle_get_caller_key(request: HttpRequest) -> HttpResponse:
        caller = get_caller(request)
        key = key_store.get_latest_keys().get(caller.name)
        unrestricted = KeyPermissions(caller.name, cloud=True, capture=True)
        admission_queues = {
            tier.admission_queue.name: tier.admission_queue
            for tier in gateway.routing.tiers.values()
        }
        return make_json_response(
            {
                "object": "key",
                **asdict(key.permissions if key else unrestricted),
                "usage": usage_tracker.get_totals()[caller.name],
                "queue": [
                    {"tier": name, "place": position, "of": admission_queue.queued_count}
                    for name, admission_queue in admission_queues.items()
                    for position in admission_queue.get_queue_positions(caller.name)
                ],
            }
        )


def _validate_permissions(
    permissions: KeyPermissions, routing: RoutingTable, now: float
) -> KeyPermissions:
    """Return `permissions` with canonical model names, or raise a 400 `ApiError`."""
    if permissions.expires_at is not None and permissions.expires_at <= now:
        raise make_bad_request_error(f"expires_at ({permissions.expires_at}) is in the past.")
    if permissions.models is None:
        return permissions
    canonical_names, models = _get_grantable_names(routing), set()
    for name in map(normalize_name, permissions.models):
        if name not in canonical_names:
            suggestion = format_suggestion(name[:100], canonical_names)
            raise make_bad_request_error(f"There is no model {name[:100]!r}; {suggestion}")
        models.add(canonical_names[name])
    return replace(permissions, models=tuple(sorted(models)))


def _get_grantable_names(routing: RoutingTable) -> dict[str, str]:
    """Map each accepted spelling of a model name to the canonical name stored in a key."""
    config = routing.config
    names = {name: name for routes in routing.routes.values() for name in routes}
    if config.media is not None:
        names |= {workflow.id: workflow.id for workflow in config.media.workflows}
    if config.quality is not None:
        names |= config.quality.get_preset_name_map()
    return names
