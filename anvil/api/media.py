"""The MCP, A2A and artifact routes. The media package is imported on first use."""

from collections.abc import Callable

from anvil.api.site import NO_STORE_HEADER, ApiSite, get_caller, make_json_response
from anvil.auth.authenticator import Authenticator
from anvil.auth.caller import CallerRole
from anvil.config.addresses import get_listen_scheme, get_root_url
from anvil.errors.api import ApiError
from anvil.gateway.pipeline import Gateway
from anvil.wire.request import HttpRequest, HttpResponse
lazy from anvil.media.caller_api import CallerMediaApi
lazy from anvil.media.jobs.service import JobService
lazy from anvil.media.protocols import a2a, mcp, streaming
lazy from anvil.media.protocols.jsonrpc import RpcReply

MAX_BODY_BYTES = 256 * 1024
RECENT_JOB_COUNT = 100


def register_routes(
    site: ApiSite,
    gateway: Gateway,
    authenticator: Authenticator,
    get_job_service: Callable[[], JobService | None],
) -> None:
    def create_caller_api(request: HttpRequest) -> CallerMediaApi:
        """Return the media API for the caller of `request`. Raise 404 without `[media]`."""
        if (job_service := get_job_service()) is None:
            message = "No media workflows are configured. The operator adds them under [media]."
            raise ApiError(404, "media_not_configured", message)
        server = gateway.routing.config.server
        host = request.headers.get(b"host", b"localhost").decode("latin-1")
        base_url = get_root_url(server.public_url or f"{get_listen_scheme(server.listen)}://{host}")
        return CallerMediaApi(job_service, gateway.limit_store, get_caller(request), base_url)

    @site.register_route("/mcp", ["POST"], role=CallerRole.CLIENT, max_body_bytes=MAX_BODY_BYTES)
    async def handle_mcp(request: HttpRequest) -> HttpResponse:
        media_api = create_caller_api(request)
        return _to_http_response(await mcp.handle_request(media_api, request.headers, request.body))

    @site.register_route("/a2a", ["POST"], role=CallerRole.CLIENT, max_body_bytes=MAX_BODY_BYTES)
    async def handle_a2a(request: HttpRequest) -> HttpResponse | None:
        media_api = create_caller_api(request)
        reply = await a2a.handle_request(media_api, request.headers, request.body)
        if isinstance(reply, RpcReply):
            return _to_http_response(reply)
        request.start_response(
            200, reply.content_type, NO_STORE_HEADER + b"X-Accel-Buffering: no\r\n"
        )
        await streaming.stream_chunks(request, reply.chunks)
        return None

    @site.register_route("/.well-known/agent-card.json", role=CallerRole.CLIENT)
    def handle_agent_card(request: HttpRequest) -> HttpResponse:
        media_api = create_caller_api(request)
        return make_json_response(
            a2a.build_agent_card(media_api, is_token_required=not authenticator.is_keyless)
        )

    @site.register_route("/artifacts/<artifact_id>", ["GET", "HEAD"], role=CallerRole.CLIENT)
    async def handle_artifact_download(request: HttpRequest, artifact_id: str) -> None:
        media_api = create_caller_api(request)
        await streaming.serve_artifact(request, media_api, artifact_id)

    @site.register_route("/v1/media/jobs", role=CallerRole.OWNER)
    async def handle_recent_jobs(request: HttpRequest) -> HttpResponse:
        job_service = get_job_service()
        jobs = [] if job_service is None else await job_service.list_recent_jobs(RECENT_JOB_COUNT)
        return make_json_response({"object": "list", "data": jobs})


def _to_http_response(reply: RpcReply) -> HttpResponse:
    if reply.message is None:
        return HttpResponse(reply.status)
    return make_json_response(reply.message, reply.status)
