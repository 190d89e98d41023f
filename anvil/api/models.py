"""`/v1/models`: one listing that is compatible with OpenAI clients, Anthropic's and Codex."""

from typing import Any

from anvil.api.inference import InferenceApi
from anvil.api.site import ApiSite, get_caller, make_json_response
from anvil.auth.caller import CallerRole
from anvil.config.sections.router import normalize_name
from anvil.errors.api import ApiError
from anvil.gateway.model_info import ModelInfo, build_alias_model_info
from anvil.gateway.pipeline import Gateway
from anvil.wire.request import HttpRequest, HttpResponse

# Codex requires a system prompt for each model in a catalog, which replaces its built-in prompt.
CODEX_INSTRUCTIONS = (
    "You are a coding agent in the user's terminal and workspace. Use the tools to read the code "
    "before you change it, and follow any AGENTS.md. Make the smallest change that does the whole "
    "job, in the style around it, then run the tests that cover it. Leave changes that you did not "
    "make as they are, and do not commit or delete work unless asked. Keep going until the task is "
    "done, and end with a short, true account of what you changed and what you checked."
)


def register_routes(site: ApiSite, gateway: Gateway, inference: InferenceApi) -> None:
    async def collect_models(request: HttpRequest) -> list[ModelInfo]:
        caller, routing = get_caller(request), gateway.routing
        await routing.refresh_tiers(gateway.watchdog.clock.seconds())
        models = [
            build_alias_model_info(route)
            for route in routing.aliases.values()
            if route.is_allowed_for(caller)
        ]
        if inference.preset_router is not None:
            is_messages_api = b"anthropic-version" in request.headers
            models += inference.preset_router.list_models(caller, is_messages_api=is_messages_api)
        return models

    @site.register_route("/v1/models", role=CallerRole.CLIENT)
    async def handle_list_models(request: HttpRequest) -> HttpResponse:
        models = await collect_models(request)
        entries = [_build_model_entry(model_info) for model_info in models]
        ids = [entry["id"] for entry in entries] or [None]
        pagination = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        listing = {"object": "list", "data": entries, **pagination}
        if "client_version" in request.query:  # Sent by Codex, which reads only `models`.
            usable_models = (
                model_info
                for model_info in models
                if model_info.has_tool_support and model_info.rung_count != 0
            )
            listing["models"] = [
                _build_codex_entry(model_info, priority)
                for priority, model_info in enumerate(usable_models)
            ]
        return make_json_response(listing)

    @site.register_route("/v1/models/<path:name>", role=CallerRole.CLIENT)
    async def handle_get_model(request: HttpRequest, name: str) -> HttpResponse:
        for model_info in await collect_models(request):
            if model_info.id == normalize_name(name):
                return make_json_response(_build_model_entry(model_info))
        message = f"There is no model {name[:100]!r}. GET /v1/models lists them."
        raise ApiError(404, "model_not_found", message)


def _build_model_entry(model_info: ModelInfo) -> dict[str, Any]:
    return {
        "id": model_info.id,
        "object": "model",
        "type": "model",
        "name": model_info.id,
        "display_name": model_info.id,
        "owned_by": "anvil",
        # An alias or preset has no release date, but both client libraries require one.
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "context_window": model_info.context_limit,
        "max_output_tokens": model_info.max_output_tokens,
        "max_input_tokens": model_info.context_limit,
        "max_tokens": model_info.max_output_tokens,
        "tools": model_info.has_tool_support,
        "images": model_info.has_image_support,
        "available": model_info.is_available,
        "cloud": model_info.is_cloud,
        "preset": model_info.is_preset,
        "rungs": model_info.rung_count,
    }


def _build_codex_entry(model_info: ModelInfo, priority: int) -> dict[str, Any]:
    return {
        "slug": model_info.id,
        "display_name": model_info.id,
        "context_window": model_info.context_limit,
        "input_modalities": ["text", "image"] if model_info.has_image_support else ["text"],
        "priority": priority,
        "visibility": "list",
        "supported_in_api": True,
        "base_instructions": CODEX_INSTRUCTIONS,
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "tokens", "limit": 10_000},  # For one tool's output.
        "supported_reasoning_levels": [],
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }
