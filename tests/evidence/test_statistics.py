"""Confidence intervals, verdict decisions and percentiles."""

from math import comb

import pytest

from anvil.evidence.evaluation.statistics import (
    compute_pass_rate_interval,
    compute_wilson_interval,
    decide_verdict,
)
from anvil.telemetry.percentiles import compute_percentile


def test_wilson_interval_matches_the_standard_formula():
    total, rate, z_score = 40, 0.75, 1.645
    center = rate + z_score**2 / (2 * total)
    margin = z_score * (rate * (1 - rate) / total + z_score**2 / (4 * total**2)) ** 0.5
    expected = [(center + sign * margin) / (1 + z_score**2 / total) for sign in (-1, 1)]
    assert list(compute_wilson_interval(30, 40)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("passed", "failed", "current_verdict", "expected"),
    [
        (9, 0, "deny", None),
        (0, 9, "allow", None),
        (0, 10, "allow", "deny"),
        (0, 10, "deny", "deny"),
        (15, 0, "deny", "allow-with-verify"),
        (16, 0, "deny", "allow"),
        (38, 2, "deny", "allow"),
        (36, 4, "deny", "allow-with-verify"),
        (36, 4, "allow", None),
        (29, 11, "deny", None),
        (29, 11, "allow", "allow-with-verify"),
        (23, 17, "allow", "deny"),
        (156, 44, "deny", "allow-with-verify"),
    ],
)
def test_a_verdict_changes_only_as_far_as_the_interval_requires(
    passed, failed, current_verdict, expected
):
    assert decide_verdict(passed, failed, 0, current_verdict) == expected


def test_ungraded_replies_neither_lower_nor_raise_a_verdict():
    assert decide_verdict(20, 0, 20, "deny") is None
    assert decide_verdict(10, 0, 30, "allow") is None
    assert compute_pass_rate_interval(20, 0, 20)[0] < 0.5


@pytest.mark.parametrize("sample_count", [10, 20, 40, 100])
def test_a_model_below_the_deny_threshold_is_seldom_allowed(sample_count):
    probability = sum(
        comb(sample_count, passed) * 0.69**passed * 0.31 ** (sample_count - passed)
        for passed in range(sample_count + 1)
        if decide_verdict(passed, sample_count - passed, 0, "deny") not in (None, "deny")
    )
    assert probability < 0.05


def test_percentiles_are_measured_values():
    assert [compute_percentile(range(20, 0, -1), quantile) for quantile in (0.5, 0.95)] == [10, 19]
    assert compute_percentile([], 0.5) is None
