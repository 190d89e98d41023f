"""Confidence intervals and verdicts. A verdict changes only as far as the interval requires."""

from math import sqrt

from anvil.config.sections.quality import Verdict
from anvil.quality.profile import VERDICTS_BY_TRUST

MIN_SAMPLE_SIZE = 10
ALLOW_THRESHOLD = 0.85
DENY_THRESHOLD = 0.70
_Z_SCORE = 1.645  # Each end of an interval holds with 95% confidence.


def compute_wilson_interval(passed: int, total: int) -> tuple[float, float]:
    if total == 0:
        return 0.0, 1.0
    center = passed + _Z_SCORE**2 / 2
    margin = _Z_SCORE * sqrt(passed * (total - passed) / total + _Z_SCORE**2 / 4)
    denominator = total + _Z_SCORE**2
    return max((center - margin) / denominator, 0), min((center + margin) / denominator, 1)


def compute_pass_rate_interval(passed: int, failed: int, unknown: int) -> tuple[float, float]:
    """Return bounds on the true pass rate that hold for any outcome of the `unknown` replies.

    Omitting those would overrate a model that reaches the token limit only on the hard tasks.
    """
    total = passed + failed + unknown
    lower_bound, _ = compute_wilson_interval(passed, total)
    _, upper_bound = compute_wilson_interval(passed + unknown, total)
    return lower_bound, upper_bound


def get_trust_level(pass_rate: float) -> int:
    """Return the index in `VERDICTS_BY_TRUST` of the verdict for a true `pass_rate`."""
    return (pass_rate >= DENY_THRESHOLD) + (pass_rate >= ALLOW_THRESHOLD)


def decide_verdict(
    passed: int, failed: int, unknown: int, current_verdict: Verdict
) -> Verdict | None:
    """Return the verdict that the counts support, or None if they are inconclusive."""
    if passed + failed < MIN_SAMPLE_SIZE:
        return None
    min_level, max_level = map(get_trust_level, compute_pass_rate_interval(passed, failed, unknown))
    current_level = VERDICTS_BY_TRUST.index(current_verdict)
    if min_level < max_level and min_level <= current_level <= max_level:
        return None
    return VERDICTS_BY_TRUST[min(max(current_level, min_level), max_level)]
