"""Operator routes that reload the config, and that reach a tier before it has an alias."""

from collections.abc import Callable

from anvil.api.inference import InferenceApi
from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.dialects.registry import DIALECTS
from anvil.errors.api import ApiError
from anvil.errors.config import ConfigError
from anvil.gateway.client_sink import ClientResponseSink
from anvil.gateway.pipeline import Gateway
from anvil.gateway.request_context import RequestContext
from anvil.gateway.tiers.routing import Route
from anvil.gateway.transitions import find_target
from anvil.wire.request import HttpRequest, HttpResponse


def register_reload_route(site: ApiSite, reload_config: Callable[[], None]) -> None:
    @site.register_route("/v1/admin/reload", ["POST"], role=CallerRole.OPERATOR)
    def handle_reload(request: HttpRequest) -> HttpResponse:
        try:
            reload_config()
        except ConfigError as error:
            raise ApiError(422, "invalid_config", f"Nothing was changed.\n{error}") from None
        return make_json_response({"reloaded": True})


def register_tier_route(site: ApiSite, gateway: Gateway, inference: InferenceApi) -> None:
    chat_dialect = DIALECTS["/v1/chat/completions"]

    @site.register_route(
        "/v1/admin/tiers/<path:target>/chat/completions",
        ["POST"],
        role=CallerRole.OPERATOR,
        max_body_bytes=None,
        encode_error=chat_dialect.encode_error_body,
    )
    async def handle_tier_chat(request: HttpRequest, target: str) -> None:
        async def route_to_target(context: RequestContext, sink: ClientResponseSink) -> None:
            routing = context.routing
            tiers = (routing.tiers[tier_config.id] for tier_config in routing.config.router.tiers)
            tier, member_id = find_target(tiers, target)
            await gateway.run_attempt(context, Route(tier.id, tier), sink, member_id=member_id)

        await inference.serve_request(request, chat_dialect, route_to_target)
