"""The gateway's `/v1/serves`: a read-only view of the multiplexer's recipe states."""

from collections.abc import Callable

import msgspec

from anvil.api.site import ApiSite, make_json_response
from anvil.auth.caller import CallerRole
from anvil.config.sections.serves import ServesConfig
from anvil.dialects.codec import JSON_DECODE_ERRORS
from anvil.wire.fetch import FetchError, HttpFetcher
from anvil.wire.request import HttpRequest, HttpResponse

TIMEOUT_S = 2
MAX_RESPONSE_BYTES = 4 * 2**20


class RecipeStatusRow(msgspec.Struct):
    id: str
    state: str
    gpus: tuple[str, ...]
    vram_mib: int | None
    in_flight: int = 0
    waiting: int = 0
    loads: int = 0
    load_s: float | None = None
    failed: bool = False


class _RecipeStatusListing(msgspec.Struct):
    data: list[RecipeStatusRow]


def register_routes(
    site: ApiSite, fetcher: HttpFetcher, get_serves_config: Callable[[], ServesConfig | None]
) -> None:
    @site.register_route("/v1/serves", role=CallerRole.OWNER)
    async def handle_list_recipes(request: HttpRequest) -> HttpResponse:
        serves = get_serves_config()
        data = await _fetch_recipe_states(fetcher, serves) if serves and serves.recipes else []
        return make_json_response({"object": "list", "data": data})


async def _fetch_recipe_states(fetcher: HttpFetcher, serves: ServesConfig) -> list[RecipeStatusRow]:
    try:
        url = f"{serves.url}/v1/serves"
        response = await fetcher.fetch_url(
            "GET", url, timeout=TIMEOUT_S, max_bytes=MAX_RESPONSE_BYTES
        )
        return msgspec.json.decode(response.body, type=_RecipeStatusListing).data
    except (FetchError, *JSON_DECODE_ERRORS):
        return [
            RecipeStatusRow(recipe.id, "unreachable", recipe.gpus, recipe.vram_mib)
            for recipe in serves.recipes
        ]
