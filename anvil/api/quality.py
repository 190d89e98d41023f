"""The quality router's routes: `/v1/route` and `/v1/quality/profile`."""

from collections.abc import Callable

import msgspec

from anvil.api.site import ApiSite, get_caller, make_json_response, parse_json_body
from anvil.auth.caller import CallerRole
from anvil.clocks import MonotonicClock, WallClock
from anvil.dialects.registry import DIALECTS
from anvil.errors.api import ApiError
from anvil.gateway.request_context import RequestContext
from anvil.telemetry.records import DecisionRecord
from anvil.wire.request import HttpRequest, HttpResponse
lazy from anvil.quality.reports import build_profile_report, build_route_report
lazy from anvil.quality.router import QualityRouter

CHAT_DIALECT = DIALECTS["/v1/chat/completions"]


def register_routes(
    site: ApiSite,
    get_router: Callable[[], QualityRouter | None],
    clock: MonotonicClock,
    wall_clock: WallClock,
) -> None:
    def require_router() -> QualityRouter:
        if (router := get_router()) is None:
            message = "This gateway has no presets. Add a [quality] table to its config."
            raise ApiError(404, "quality_not_configured", message)
        return router

    @site.register_route("/v1/route", ["POST"], role=CallerRole.CLIENT, max_body_bytes=None)
    async def handle_route_preview(request: HttpRequest) -> HttpResponse:
        router, caller = require_router(), get_caller(request)
        inbound = CHAT_DIALECT.parse_request(_add_default_model(request), request.headers)
        temporary_record = DecisionRecord("", wall_clock(), CHAT_DIALECT.name, caller.name)
        context = RequestContext(inbound, caller, router.routing, request.headers, temporary_record)
        return make_json_response(await build_route_report(router, context))

    @site.register_route("/v1/quality/profile", role=CallerRole.OWNER)
    async def handle_profile(request: HttpRequest) -> HttpResponse:
        router = require_router()
        await router.routing.refresh_tiers(clock.seconds())
        return make_json_response(build_profile_report(router))


def _add_default_model(request: HttpRequest) -> bytes:
    fields = parse_json_body(request, dict[str, msgspec.Raw])
    return request.body if "model" in fields else msgspec.json.encode({**fields, "model": "auto"})
