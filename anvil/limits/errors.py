"""Errors for exceeded rate, concurrency and budget limits, and for an unreachable Valkey."""

from math import ceil

from anvil.auth.caller import Caller
from anvil.errors.api import ApiError, make_unavailable_error


def make_concurrency_limit_error(caller: Caller) -> ApiError:
    return ApiError(
        429,
        "client_concurrency_exhausted",
        f"This key may have {caller.max_concurrency} requests open at once. Wait for one to end.",
        retry_after=1,
    )


def make_rate_limit_error(caller: Caller, wait_s: float) -> ApiError:
    retry_after_s = max(1, ceil(wait_s))
    return ApiError(
        429,
        "client_rate_exhausted",
        f"This key may make {caller.requests_per_minute} requests a minute. "
        f"Try again in {retry_after_s} s.",
        retry_after=retry_after_s,
    )


def make_budget_error(tier_id: str, max_cost_usd: float, daily_budget_usd: float) -> ApiError:
    return make_unavailable_error(
        "budget_exhausted",
        f"This request could cost ${max_cost_usd:.4f}, more than is left of tier {tier_id}'s "
        f"${daily_budget_usd:g} for today (UTC). Ask for fewer output tokens, "
        "or raise max_usd_per_day.",
        retry_after=30,
    )


def make_cluster_unavailable_error() -> ApiError:
    return make_unavailable_error(
        "cluster_unavailable",
        "The gateway cannot reach Valkey, which stores the shared limits, so it rejects new "
        "requests that are subject to a limit. Check the server named by cluster.valkey_url.",
    )
