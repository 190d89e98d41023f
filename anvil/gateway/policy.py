"""Step 6: request validation, output limits and the settings sent to the engine. No I/O."""

from anvil.config.sections.router import AliasOptionsConfig, RouterConfig, TierConfig
from anvil.dialects.interfaces import (
    EngineTarget,
    InboundRequest,
    RequestRequirements,
    TokenEstimate,
)
from anvil.errors.api import (
    ApiError,
    make_bad_request_error,
    make_overflow_error,
    make_unavailable_error,
)
from anvil.gateway.tiers.served_model import ServedModel

CONSERVATIVE_BYTES_PER_TOKEN = 3
TEMPLATE_OVERHEAD_TOKENS = 64  # Tokens that a chat template adds and the estimate omits.
MIN_OUTPUT_TOKENS = 16  # A request that leaves fewer tokens for output is rejected.
SUFFICIENT_OUTPUT_TOKENS = 8192  # If this many output tokens fit, an exact count is unnecessary.
DEFAULT_CLOUD_OUTPUT_TOKENS = 16384  # Gives every cloud request a maximum cost.
MULTIPART_OVERHEAD_BYTES = 4096


def check_features(
    requirements: RequestRequirements, tier: TierConfig, served_model: ServedModel, alias: str
) -> None:
    """Raise `ApiError` if the tier cannot accept the request's tools or media.

    Also raise it if the tier is declared local but its model is forwarded to another host.
    """
    if served_model.is_forwarded and tier.privacy == "local":
        message = f'Ollama forwards {alias} to another host. Give its tier privacy = "cloud".'
        raise make_unavailable_error("tier_not_local", message, retry_after=30)
    if requirements.uses_tools and not tier.tool_support:
        raise make_bad_request_error(f"{alias} does not take tools.", "tools_unsupported")
    if not (requirements.image_count or requirements.video_count or requirements.audio_count):
        return
    limits = tier.media_limits
    for modality, count, max_count in (
        ("image", requirements.image_count, limits and limits.image_limit),
        ("video", requirements.video_count, limits and limits.video_limit),
        ("audio", requirements.audio_count, None),
    ):
        if (
            count
            and served_model.modalities is not None
            and modality not in served_model.modalities
        ):
            raise make_bad_request_error(
                f"{alias} does not take {modality} input.", "modality_unsupported"
            )
        if isinstance(max_count, int) and count > max_count:
            message = (
                f"{alias} takes at most {max_count} {modality} inputs in a request, not {count}."
            )
            raise make_bad_request_error(message, "media_limit_exceeded")


def check_audio_limits(inbound: InboundRequest, request_bytes: int, router: RouterConfig) -> None:
    if inbound.surface == "stt":
        setting, max_size, unit = "input_bytes", router.audio_max_input_bytes, "bytes"
        size = request_bytes - MULTIPART_OVERHEAD_BYTES
    else:
        setting, max_size, unit = "text_chars", router.audio_max_text_chars, "characters"
        size = sum(map(len, inbound.iter_user_texts()))
    if size > max_size:
        message = f"The input is over {max_size} {unit} (router.audio_max_{setting})."
        raise ApiError(413, "payload_too_large", message)


def get_output_limit(inbound: InboundRequest, tier: TierConfig) -> int | None:
    """Return the requested output limit, capped by the tier's `max_output_tokens`."""
    requested_limit, tier_limit = inbound.output_limit, tier.max_output_tokens
    if requested_limit is None or requested_limit < 0:  # llama.cpp reads -1 as no limit.
        return tier_limit or (DEFAULT_CLOUD_OUTPUT_TOKENS if tier.privacy == "cloud" else None)
    return requested_limit if tier_limit is None or requested_limit < tier_limit else tier_limit


def estimate_prompt_tokens(
    inbound: InboundRequest,
    tier: TierConfig,
    served_model: ServedModel,
    requested_limit: int | None,
) -> TokenEstimate | None:
    """Return an estimate of the prompt's tokens, or None if scanning the prompt is unnecessary.

    It is unnecessary if the prompt clearly fits, the context limit is unknown, or the check is left
    to the engine.
    """
    if served_model.context_limit is None or inbound.surface != "chat":
        return None
    requirements, media_tokens = inbound.requirements, 0
    if (requirements.image_count or requirements.video_count) and (limits := tier.media_limits):
        media_tokens = requirements.image_count * limits.image_tokens_estimate
        media_tokens += requirements.video_count * limits.video_tokens_estimate
    can_truncate = can_truncate_prompt(served_model)
    bytes_per_token = 1 if can_truncate else CONSERVATIVE_BYTES_PER_TOKEN
    prompt_tokens = requirements.text_bytes // bytes_per_token + media_tokens
    total_tokens = prompt_tokens + (requested_limit or 0) + TEMPLATE_OVERHEAD_TOKENS
    if total_tokens < served_model.context_limit:
        return None
    if tier.context_admission == "upstream" and not (media_tokens or can_truncate):
        return None
    text_estimate = inbound.estimate_tokens()
    return TokenEstimate(
        text_estimate.lower_bound + media_tokens,
        text_estimate.expected + media_tokens,
        text_estimate.upper_bound + media_tokens,
    )


def should_count_exactly(
    estimate: TokenEstimate, context_limit: int, requested_limit: int | None
) -> bool:
    """Return whether an exact token count could change admission or the output limit."""
    reserved_tokens = min(requested_limit or 0, SUFFICIENT_OUTPUT_TOKENS) + TEMPLATE_OVERHEAD_TOKENS
    return estimate.lower_bound < context_limit < estimate.upper_bound + reserved_tokens


def fit_output_limit(
    estimate: TokenEstimate, served_model: ServedModel, requested_limit: int | None
) -> int | None:
    """Return `requested_limit`, lowered to fit in the context window after the prompt.

    Raise `ContextOverflowError` only if the prompt's lower bound leaves too few output tokens, or
    its upper bound does for an engine that truncates prompts.
    """
    context_limit = served_model.context_limit
    assert context_limit is not None
    prompt_tokens = (
        estimate.upper_bound if can_truncate_prompt(served_model) else estimate.lower_bound
    )
    min_output_tokens = (
        MIN_OUTPUT_TOKENS if requested_limit is None else min(requested_limit, MIN_OUTPUT_TOKENS)
    )
    if prompt_tokens + min_output_tokens > context_limit:
        reported_tokens = max(prompt_tokens, estimate.expected)
        if reported_tokens <= context_limit:
            reported_tokens += min_output_tokens
        raise make_overflow_error(reported_tokens, context_limit)
    if requested_limit is None:
        return None
    margin = 0 if estimate.lower_bound == estimate.upper_bound else TEMPLATE_OVERHEAD_TOKENS
    remaining_tokens = context_limit - estimate.upper_bound - margin
    if remaining_tokens < SUFFICIENT_OUTPUT_TOKENS and not can_truncate_prompt(served_model):
        # A limit that is too low truncates the reply; the engine rejects one that is too high.
        remaining_tokens = min(context_limit - estimate.expected - margin, SUFFICIENT_OUTPUT_TOKENS)
        if remaining_tokens < MIN_OUTPUT_TOKENS:
            remaining_tokens = min(context_limit - estimate.lower_bound, SUFFICIENT_OUTPUT_TOKENS)
    return min(requested_limit, max(remaining_tokens, min_output_tokens))


def can_truncate_prompt(served_model: ServedModel) -> bool:
    return served_model.capabilities.truncates_prompt


def build_engine_target(
    tier: TierConfig,
    options: AliasOptionsConfig,
    served_model: ServedModel,
    output_limit: int | None,
) -> EngineTarget:
    defaults = tier.extra_body_defaults
    if options.extra_body_defaults:
        defaults = {**defaults, **options.extra_body_defaults}
    assert served_model.model is not None
    return EngineTarget(
        tier.dialect,
        served_model.model,
        tier.privacy == "local",
        served_model.context_limit,
        output_limit,
        options.thinking,
        tier.strip_reasoning_history,
        defaults,
        tier.extra_body,
        served_model.capabilities,
    )
