"""`/healthz` and `/readyz`. They require no token, so their responses contain no names."""

from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.gateway.pipeline import Gateway
from anvil.wire.request import HttpRequest, HttpResponse


def register_routes(site: ApiSite, gateway: Gateway) -> None:
    @site.register_route("/healthz", role=CallerRole.ANONYMOUS)
    def handle_liveness(request: HttpRequest) -> HttpResponse:
        return make_json_response({"status": "ok"})

    @site.register_route("/readyz", role=CallerRole.ANONYMOUS)
    async def handle_readiness(request: HttpRequest) -> HttpResponse:
        """Return 200 if any route is available: one tier's outage must not disable the rest."""
        routing = gateway.routing
        await routing.refresh_tiers(gateway.watchdog.clock.seconds())
        tiers = {route.tier for routes in routing.routes.values() for route in routes.values()}
        if not tiers or any(tier.is_available() for tier in tiers):
            return make_json_response({"status": "ready"})
        return make_json_response({"status": "unavailable"}, 503)
