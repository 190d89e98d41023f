"""`ModelInfo`, the description of an alias or preset in a model listing."""

from attrs import frozen

from anvil.gateway.tiers.routing import Route


@frozen(kw_only=True)
class ModelInfo:
    """The limits, features and availability of an alias or preset. An unknown limit is None."""

    id: str
    context_limit: int | None
    max_output_tokens: int | None
    has_tool_support: bool
    has_image_support: bool
    is_available: bool
    is_cloud: bool = False  # True for an alias whose every request is billed.
    is_preset: bool = False
    rung_count: int | None = None  # The aliases that policy allows a preset, available or not.


def build_alias_model_info(route: Route) -> ModelInfo:
    config, served_model = route.tier.config, route.tier.served_model
    return ModelInfo(
        id=route.alias,
        context_limit=served_model.context_limit,
        max_output_tokens=min(
            filter(None, (config.max_output_tokens, served_model.context_limit)), default=None
        ),
        has_tool_support=config.tool_support,
        has_image_support=served_model.modalities is None or "image" in served_model.modalities,
        is_available=route.tier.is_available(),
        is_cloud=route.tier.is_cloud,
    )
