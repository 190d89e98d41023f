"""The error that a caller receives when no rung has served its request."""

from collections.abc import Mapping

from anvil.errors.api import (
    CONTEXT_OVERFLOW_CODE,
    ApiError,
    ContextOverflowError,
    ErrorSource,
    make_unavailable_error,
)
from anvil.quality.presets import Ladder, format_remedy
from anvil.quality.rungs import ExclusionCause, RungExclusion

NO_ELIGIBLE_RUNG = "no_eligible_rung"
LADDER_EXHAUSTED = "ladder_exhausted"


def make_exhaustion_error(ladder: Ladder, exclusions: Mapping[str, RungExclusion]) -> ApiError:
    """Return the error for a ladder whose rungs all have `exclusions`, which are keyed by alias.

    The least severe cause determines the error, and so the caller's next step.
    """
    reasons = " ".join(
        _terminate_sentence(f"{alias}: {exclusions[alias].reason}") for alias in ladder.aliases
    )
    least_severe_cause = min(exclusion.cause for exclusion in exclusions.values())
    if least_severe_cause is ExclusionCause.OUTAGE:
        return make_unavailable_error(
            LADDER_EXHAUSTED, f"No rung of {ladder.name} could answer. {reasons}"
        )
    if least_severe_cause is ExclusionCause.POLICY:
        message = f"No rung may take {ladder.work_class} work. {reasons} {format_remedy(ladder)}"
        return ApiError(
            503,
            NO_ELIGIBLE_RUNG,
            message,
            error_source=ErrorSource.GATEWAY,
            headers={"x-should-retry": "false"},
        )
    errors = [exclusion.error for exclusion in exclusions.values() if exclusion.error]
    # Harnesses compact to the context size in an overflow's message, so report the largest one.
    overflow_errors = [error for error in errors if error.code == CONTEXT_OVERFLOW_CODE]
    if overflow_errors:
        return max(overflow_errors, key=_get_context_tokens)
    return ApiError(400, errors[-1].code, f"No rung of {ladder.name} takes this request. {reasons}")


def _terminate_sentence(text: str) -> str:
    return text if text.endswith("?") else f"{text}."


def _get_context_tokens(error: ApiError) -> int:
    """Return the context size in an overflow error, or 0 if that size is unknown."""
    return error.context_tokens if isinstance(error, ContextOverflowError) else 0
