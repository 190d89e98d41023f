"""Tests of the circuit breaker and of drift detection."""

import pytest

from anvil.quality.circuit_breaker import OPEN_DURATION_S, CircuitBreaker
from anvil.quality.pass_rates import PassRateCounter


def make_open_breaker():
    breaker = CircuitBreaker()
    for _ in range(3):
        assert breaker.try_admit_request(0)
        breaker.record_failure(0)
    return breaker


def test_only_consecutive_failures_open_a_breaker():
    breaker = CircuitBreaker()
    for _ in range(3):
        breaker.record_failure(0)
        breaker.record_failure(0)
        breaker.record_success()
    assert breaker.try_admit_request(0)
    assert not make_open_breaker().try_admit_request(OPEN_DURATION_S - 1)


def test_one_trial_follows_the_open_period_and_its_success_closes_the_breaker():
    breaker = make_open_breaker()
    assert breaker.try_admit_request(OPEN_DURATION_S)
    assert not breaker.try_admit_request(OPEN_DURATION_S)
    breaker.record_success()
    assert breaker.try_admit_request(OPEN_DURATION_S)


def test_an_abandoned_trial_expires():
    breaker = make_open_breaker()
    assert breaker.try_admit_request(OPEN_DURATION_S)
    assert breaker.try_admit_request(2 * OPEN_DURATION_S)


@pytest.mark.parametrize(
    ("phases", "measured_rate", "expected_drift"),
    [
        ([(5, 1)], None, False),
        ([(200, 4)], None, False),
        ([(200, 50), (50, 4)], None, True),
        ([(200, 4)], 0.99, True),
        ([(40, 4)], 0.8, False),
    ],
)
def test_drift_is_a_drop_from_the_historical_or_measured_rate(
    phases, measured_rate, expected_drift
):
    counter = PassRateCounter()
    for reply_count, failure_period in phases:
        for index in range(reply_count):
            counter.record_result(None if index % failure_period else "code")
    assert counter.compute_rate(measured_rate).drift == expected_drift
