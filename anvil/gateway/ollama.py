"""Discovery of an Ollama model's context limit before a long prompt is sent.

Ollama reports the limit only for a loaded model, and silently truncates a prompt that exceeds it.
"""

from contextlib import suppress

from msgspec.json import encode

from anvil.dialects.interfaces import InboundRequest
from anvil.gateway.tiers.live_tier import LiveTier
from anvil.wire.fetch import FetchError

SHORT_PROMPT_BYTES = 1_024  # A prompt below this size fits any context window.
MAX_RESPONSE_BYTES = 64 * 1024


async def discover_context_limit(inbound: InboundRequest, tier: LiveTier, timeout_s: float) -> None:
    """Load the model and probe it again, if it is unloaded and the prompt is long.

    The request would load it anyway; loading it first lets the prompt length be checked.
    """
    if inbound.surface != "chat" or inbound.requirements.text_bytes < SHORT_PROMPT_BYTES:
        return
    members = tier.get_ready_members()
    if not all(
        member.monitor.engine_metadata and member.monitor.engine_metadata.is_sleeping
        for member in members
    ):
        return
    with suppress(FetchError):  # The relay will fail in the same way, and report the error.
        await tier.fetcher.fetch_url(
            "POST",
            members[0].config.root_url + "/api/generate",
            headers={**tier.headers, "Content-Type": "application/json"},
            body=encode({"model": tier.served_model.model}),
            timeout=timeout_s,
            max_bytes=MAX_RESPONSE_BYTES,
        )
        await members[0].monitor.run_fresh_probe()
