"""The multiplexer's routes. `/ID/...` is the API of recipe ID's engine, loaded or not."""

import re
from collections.abc import Callable
from urllib.parse import quote, urlencode

from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.config.sections.server import ServerConfig
from anvil.dialects.request.unparsed import check_unparsed_depth
from anvil.multiplexer.forwarding import forward_request
from anvil.multiplexer.multiplexer import Multiplexer
from anvil.wire.request import HttpRequest, HttpResponse
from anvil.wire.watchdog import Watchdog

# Only a POST to one of these paths loads a model or counts as using it.
INFERENCE_PATH_PATTERN = re.compile(
    r"(v[12]/)?(chat/completions|completions?|messages|responses|embeddings?|rerank(ing)?|score"
    r"|classify|infill|generate|inference|audio/(speech|transcriptions|translations)"
    r"|images/(generations|edits))|api/(chat|generate|embed|embeddings)"
)
HEALTHY_RESPONSE = HttpResponse(body=b'{"status":"ok"}')


def register_engine_routes(
    site: ApiSite,
    multiplexer: Multiplexer,
    watchdog: Watchdog,
    get_server_config: Callable[[], ServerConfig],
) -> None:
    @site.register_route(
        "/<recipe>/<path:path>", ["GET", "POST"], role=CallerRole.OWNER, max_body_bytes=None
    )
    async def handle_engine_request(
        request: HttpRequest, recipe: str, path: str
    ) -> HttpResponse | None:
        recipe_entry, path = multiplexer.get_entry(recipe), path.rstrip("/")
        target = f"/{quote(path)}?{urlencode(request.query)}".removesuffix("?").encode()
        check_unparsed_depth(path, request.body)
        if request.method != b"POST":
            if path in ("health", "v1/health"):
                return HEALTHY_RESPONSE
            if path in ("models", "v1/models"):
                return HttpResponse(body=recipe_entry.description.listing)
            if path == "props":
                return HttpResponse(body=recipe_entry.description.props)
        elif INFERENCE_PATH_PATTERN.fullmatch(path):
            async with multiplexer.acquire_instance(recipe) as instance:
                body = instance.description.rewrite_model_name(request.body)
                await forward_request(
                    request, target, body, instance.pool, watchdog, get_server_config()
                )
            return None
        instance = multiplexer.get_loaded_instance(recipe)
        body = instance.description.rewrite_model_name(request.body)
        await forward_request(request, target, body, instance.pool, watchdog, get_server_config())
        return None


def register_control_routes(site: ApiSite, multiplexer: Multiplexer) -> None:
    def make_state_response(recipe: str) -> HttpResponse:
        multiplexer.get_entry(recipe)  # Raises if a concurrent reload removed the recipe.
        return make_json_response(
            next(row for row in multiplexer.iter_recipe_states() if row["id"] == recipe)
        )

    @site.register_route("/health", role=CallerRole.ANONYMOUS)
    def handle_health(request: HttpRequest) -> HttpResponse:
        return HEALTHY_RESPONSE

    @site.register_route("/v1/serves", role=CallerRole.OWNER)
    def handle_list_states(request: HttpRequest) -> HttpResponse:
        return make_json_response(
            {"object": "list", "data": list(multiplexer.iter_recipe_states())}
        )

    @site.register_route("/v1/admin/recipes/<recipe>/load", ["POST"], role=CallerRole.OPERATOR)
    async def handle_load(request: HttpRequest, recipe: str) -> HttpResponse:
        await multiplexer.load_recipe(recipe)
        return make_state_response(recipe)

    @site.register_route("/v1/admin/recipes/<recipe>/unload", ["POST"], role=CallerRole.OPERATOR)
    async def handle_unload(request: HttpRequest, recipe: str) -> HttpResponse:
        await multiplexer.unload_recipe(recipe)
        return make_state_response(recipe)

    @site.register_route("/v1/admin/recipes/<recipe>/logs", role=CallerRole.OPERATOR)
    def handle_logs(request: HttpRequest, recipe: str) -> HttpResponse:
        instance = multiplexer.get_entry(recipe).last_instance
        lines = list(instance.log_lines) if instance else []
        failure = instance.failure_reason if instance else None
        return make_json_response({"id": recipe, "lines": lines, "failure": failure})
