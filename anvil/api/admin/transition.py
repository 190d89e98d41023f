"""`/v1/admin/transition`: drain or readmit a tier or a member."""

from anvil.api.queries import parse_query
from anvil.api.site import ApiSite, make_json_response, parse_json_body
from anvil.auth.caller import CallerRole
from anvil.gateway.transitions import INVALID_TRANSITION_CODE, TransitionRequest, TransitionService
from anvil.wire.request import HttpRequest, HttpResponse


def register_routes(site: ApiSite, transition_service: TransitionService) -> None:
    @site.register_route("/v1/admin/transition", ["GET", "POST"], role=CallerRole.OPERATOR)
    async def handle_transition(request: HttpRequest) -> HttpResponse:
        if request.method == b"POST":
            transition = parse_json_body(request, TransitionRequest, INVALID_TRANSITION_CODE)
        else:
            query = parse_query(request, "tier_id", "member_id")
            transition = TransitionRequest("status", query.get("tier_id"), query.get("member_id"))
        return make_json_response(await transition_service.execute_transition(transition))
