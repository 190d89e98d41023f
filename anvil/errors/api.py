"""`ApiError`, the only exception that reaches callers. Each dialect renders it in its format."""

from collections.abc import Mapping
from enum import Enum

CONTEXT_OVERFLOW_CODE = "context_length_exceeded"


class ErrorSource(Enum):
    """The party that caused an error. Only `ENGINE` errors count against an engine."""

    CALLER = "caller"
    ENGINE = "engine"
    GATEWAY = "gateway"  # A policy, a queue timeout or a drain: nothing has failed.


class ApiError(Exception):
    """A failed request, with a stable `code` and a `message` that gives the next step."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        error_source: ErrorSource = ErrorSource.CALLER,
        retry_after: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.error_source = error_source
        self.retry_after = retry_after
        self.headers = headers or {}

    def copy_with_message(self, message: str) -> ApiError:
        """Return an `ApiError` with `message`, and this error's other fields."""
        return ApiError(
            self.status,
            self.code,
            message,
            error_source=self.error_source,
            retry_after=self.retry_after,
            headers=self.headers,
        )


class ContextOverflowError(ApiError):
    """A prompt of `prompt_tokens` exceeds a context window of `context_tokens`.

    Harnesses match the exact text of `message` to decide that they must compact the conversation.
    `summary` is its first sentence, without the period.
    """

    def __init__(self, prompt_tokens: int, context_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens
        self.summary = f"prompt is too long: {prompt_tokens} tokens > {context_tokens} maximum"
        message = f"{self.summary}. This model's maximum context length is {context_tokens} tokens."
        super().__init__(400, CONTEXT_OVERFLOW_CODE, message)


def make_bad_request_error(message: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, message)


def make_overflow_error(prompt_tokens: int, context_limit: int) -> ContextOverflowError:
    return ContextOverflowError(prompt_tokens, context_limit)


def make_unavailable_error(
    code: str,
    message: str,
    *,
    error_source: ErrorSource = ErrorSource.GATEWAY,
    retry_after: int = 5,
) -> ApiError:
    """Return a 503 error, which callers receive with the configured `exhaustion_status`."""
    return ApiError(503, code, message, error_source=error_source, retry_after=retry_after)


def make_upstream_error(message: str, code: str = "upstream_error") -> ApiError:
    return ApiError(502, code, message, error_source=ErrorSource.ENGINE)
