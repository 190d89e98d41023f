"""Exact prompt token counts, from an engine's tokenizer endpoint."""

import msgspec

from anvil.dialects.interfaces import InboundRequest
from anvil.errors.api import ApiError
from anvil.gateway import policy
from anvil.gateway.tiers.live_tier import LiveMember, LiveTier
from anvil.gateway.tiers.routing import Route
from anvil.wire.fetch import FetchError

TIMEOUT_S = 5
MAX_RESPONSE_BYTES = 64 * 2**20


class _TokenizerResponse(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw(b"null")
    tokens: msgspec.Raw = msgspec.Raw()
    count: int | None = None
    input_tokens: int | None = None


async def count_prompt_tokens(inbound: InboundRequest, route: Route) -> int | None:
    """Return the prompt's token count, or None if the engine cannot provide it.

    This acquires no slot, wakes no engine and marks no member as down.
    """
    tier, requirements = route.tier, inbound.requirements
    has_media = requirements.image_count or requirements.video_count or requirements.audio_count
    if tier.is_cloud or has_media:
        return None
    try:
        for member in tier.get_ready_members():
            engine_metadata = member.monitor.engine_metadata
            if engine_metadata is not None and not engine_metadata.is_sleeping:
                return await _count_on_member(inbound, route, member)
    except ApiError, FetchError, msgspec.DecodeError, RecursionError, UnicodeError:
        return None
    return None


async def _count_on_member(inbound: InboundRequest, route: Route, member: LiveMember) -> int | None:
    tier = route.tier
    tokenizer_input = tier.served_model.capabilities.tokenizer_input
    if tokenizer_input == "none":
        return None
    target = policy.build_engine_target(tier.config, route.options, tier.served_model, None)
    outbound = inbound.build_outbound(target, stream=False)
    if outbound.path == b"/messages":
        path = "/v1/messages/count_tokens"
        return (await _post_tokenizer_request(tier, member, path, outbound.body)).input_tokens
    if outbound.path != b"/chat/completions":
        return None
    if tokenizer_input == "messages":
        return (await _post_tokenizer_request(tier, member, "/tokenize", outbound.body)).count
    prompt = (await _post_tokenizer_request(tier, member, "/apply-template", outbound.body)).prompt
    body = msgspec.json.encode({"content": prompt, "add_special": True})
    tokens = bytes((await _post_tokenizer_request(tier, member, "/tokenize", body)).tokens)
    return tokens.count(b",") + 1 if len(tokens) > len(b"[]") else None


async def _post_tokenizer_request(
    tier: LiveTier, member: LiveMember, path: str, body: bytes
) -> _TokenizerResponse:
    response = await tier.fetcher.fetch_url(
        "POST",
        member.config.root_url + path,
        headers={**tier.headers, "Content-Type": "application/json"},
        body=body,
        timeout=TIMEOUT_S,
        max_bytes=MAX_RESPONSE_BYTES,
    )
    if not response.is_success:
        raise FetchError("unreachable", f"{path} answered {response.status}")
    return msgspec.json.decode(response.body, type=_TokenizerResponse)
