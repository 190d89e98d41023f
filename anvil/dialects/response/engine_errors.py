"""Conversion of each engine's error responses to the `ApiError` that the caller receives."""

import re
from contextlib import suppress
from typing import Any

from anvil.dialects.codec import ANY_DECODER, JSON_DECODE_ERRORS
from anvil.dialects.interfaces import EngineTarget, Headers
from anvil.dialects.json_depth import is_too_deep
from anvil.errors.api import (
    ApiError,
    ErrorSource,
    make_bad_request_error,
    make_overflow_error,
    make_unavailable_error,
    make_upstream_error,
)

MAX_MESSAGE_CHARACTERS = 1_000
DEFAULT_RETRY_AFTER_S = 5
MAX_RETRY_AFTER_S = 30

_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}
_OVERFLOW_PATTERN = re.compile(
    r"exceed_context_size|context_length_exceeded|prompt is too long|maximum context length"
    r"|exceeds? (?:the )?(?:available |maximum |model's )*(?:context|allowed length)"
    r"|longer than the (?:model's context|maximum model|context) length"
    r"|context (?:the )?overflow|(?:greater than|too \w+ for) the (?:model's )?context"
    r"|`max_new_tokens` must be <=",
    re.IGNORECASE,
)
_CONTEXT_LIMIT_PATTERN = re.compile(
    r"(?:context (?:length|size|window)|(?:allowed|model) length)\D{1,12}(\d{1,9})"
    r"|(?:>|must be <=) (\d{1,9})"
)
# The multiplexer's error codes. Its messages quote an engine's log, and are forwarded unchanged.
_RECIPE_CODE_PATTERN = re.compile(r"recipe_[a-z_]{1,32}")
_KV_CACHE_FULL_MESSAGE = "Context size has been exceeded"
_GRAMMAR_ERROR_PATTERN = re.compile(r"grammar|schema conversion failed", re.IGNORECASE)
# llama.cpp returns 500 for these, although the request is the cause.
_CLIENT_ERROR_PATTERN = re.compile(
    r"json\.exception|Failed to parse (?:tool|messages)|input is not supported"
    r"|too large to process|does not logits computation|Jinja Exception|Failed to load image"
)


def parse_engine_error(
    status: int | None, headers: Headers, body: bytes, target: EngineTarget
) -> ApiError:
    """Return the `ApiError` for an engine's error `body`.

    `status` is None for an error inside a 200 response.
    """
    error = _extract_error_object(body)
    message = str(error.get("message") or error.get("detail") or "it gave no reason")
    code, error_type = error.get("code"), str(error.get("type"))
    if status == 503 and _RECIPE_CODE_PATTERN.fullmatch(str(code)):
        return make_unavailable_error(str(code), message, retry_after=_parse_retry_after(headers))
    message = message[:MAX_MESSAGE_CHARACTERS]
    if status is None:
        status = code if type(code) is int else _STATUS_BY_ERROR_TYPE.get(error_type, 500)
    if status in (401, 403):  # Their messages quote parts of the key.
        message = f"The engine refused the gateway's key ({status}). Check the tier's auth_env."
        return make_upstream_error(message, "upstream_auth")
    if status == 429:
        message = f"The engine's rate limit was reached: {message}"
        return ApiError(
            429,
            "upstream_rate_limited",
            message,
            error_source=ErrorSource.GATEWAY,
            retry_after=_parse_retry_after(headers),
        )
    if _KV_CACHE_FULL_MESSAGE in message:
        message = "The engine is overloaded: its shared KV cache is full. Try again shortly."
        return make_unavailable_error("kv_cache_full", message)
    if _OVERFLOW_PATTERN.search(f"{error_type} {code} {message}"):
        return _parse_overflow_error(error, message, target)
    if status in (400, 500) and _GRAMMAR_ERROR_PATTERN.search(message):
        return make_bad_request_error(
            f"The engine cannot compile a grammar for this request: {message} "
            "Offer fewer tools or simpler schemas."
        )
    if status in (400, 413, 422) or (status == 500 and _CLIENT_ERROR_PATTERN.search(message)):
        return make_bad_request_error(f"The engine refused the request: {message}")
    if status in (503, 529):
        message = f"The engine is overloaded or still loading: {message}"
        return make_unavailable_error(
            "engine_unavailable", message, retry_after=_parse_retry_after(headers)
        )
    return make_upstream_error(f"The engine failed with a server error ({status}): {message}")


def _extract_error_object(body: bytes) -> dict[str, Any]:
    body = body[: 2**16]
    decoded: Any = body.decode(errors="replace").strip()
    if not is_too_deep(body):  # `str` of a nested value takes time quadratic in its depth.
        with suppress(*JSON_DECODE_ERRORS):
            decoded = ANY_DECODER.decode(body)
    if isinstance(decoded, dict):
        decoded = decoded.get("error") or decoded
    return decoded if isinstance(decoded, dict) else {"message": decoded}


def _parse_overflow_error(error: dict[str, Any], message: str, target: EngineTarget) -> ApiError:
    prompt_tokens, context_limit = error.get("n_prompt_tokens"), error.get("n_ctx")
    if type(context_limit) is not int:
        match = _CONTEXT_LIMIT_PATTERN.search(message)
        context_limit = int(match[1] or match[2]) if match else target.context
    if context_limit is None:
        message = f"prompt is too long for this model's maximum context length: {message}"
        return make_bad_request_error(message, "context_length_exceeded")
    if type(prompt_tokens) is not int:
        counts = map(int, re.findall(r"\b(\d{1,9})\b(?! char)", message))
        excess_counts = (count for count in counts if count > context_limit)
        prompt_tokens = next(excess_counts, context_limit + 1)
    return make_overflow_error(prompt_tokens, context_limit)


def _parse_retry_after(headers: Headers) -> int:
    value = headers.get(b"retry-after", b"").strip()[:9]
    return min(max(int(value), 1), MAX_RETRY_AFTER_S) if value.isdigit() else DEFAULT_RETRY_AFTER_S
