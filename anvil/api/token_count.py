"""`/v1/messages/count_tokens`, which acquires no slot and loads no model."""

from anvil.api.inference import InferenceApi
from anvil.api.site import ApiSite, get_caller, make_json_response
from anvil.auth.caller import CallerRole
from anvil.dialects.registry import COUNT_TOKENS_DIALECT
from anvil.gateway.pipeline import Gateway
from anvil.gateway.tokenizer import count_prompt_tokens
from anvil.wire.request import HttpRequest, HttpResponse


def register_routes(site: ApiSite, gateway: Gateway, inference: InferenceApi) -> None:
    @site.register_route(
        "/v1/messages/count_tokens",
        ["POST"],
        role=CallerRole.CLIENT,
        max_body_bytes=None,
        encode_error=COUNT_TOKENS_DIALECT.encode_error_body,
    )
    async def handle_count_tokens(request: HttpRequest) -> HttpResponse:
        inbound = COUNT_TOKENS_DIALECT.parse_request(request.body, request.headers)
        exact_count = None
        # A preset gets the estimate, because the engine that would serve it is unknown.
        if not (inference.preset_router and inference.preset_router.can_handle(inbound)):
            route = gateway.routing.resolve_route("chat", inbound.model, get_caller(request))
            await route.tier.refresh_health(gateway.watchdog.clock.seconds())
            exact_count = await count_prompt_tokens(inbound, route)
        return make_json_response(
            {"input_tokens": exact_count or inbound.estimate_tokens().expected}
        )
