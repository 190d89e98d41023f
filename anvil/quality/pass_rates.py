"""Pass rates of live replies in verification. They are reported only, and change no verdict."""

from collections import Counter, deque
from math import sqrt

from attrs import frozen

RECENT_WINDOW_SIZE = 50
_MIN_DRIFT_SAMPLES = 20
_DEFAULT_PASS_RATE = 0.95  # The expected rate of a rung with no history and no measurement.
_MIN_RATE_DROP = 0.1
_STANDARD_DEVIATIONS = 3


@frozen
class LiveRate:
    """A snapshot of a `PassRateCounter`. The field names are served as JSON keys."""

    checked: int
    passed: int
    rate: float
    recent_rate: float
    drift: bool
    failures: dict[str, int]  # Failure counts, keyed by check name.


class PassRateCounter:
    """Counts the verification results of one work class on one served model."""

    def __init__(self) -> None:
        self._checked_count = 0
        self._failure_counts: Counter[str] = Counter()
        self._recent_results: deque[bool] = deque(maxlen=RECENT_WINDOW_SIZE)

    def record_result(self, failed_check: str | None) -> None:
        self._checked_count += 1
        self._recent_results.append(failed_check is None)
        if failed_check is not None:
            self._failure_counts[failed_check] += 1

    def compute_rate(self, measured_rate: float | None) -> LiveRate:
        """Return the pass rates, and whether the recent rate has drifted below the expected one.

        `measured_rate` is the proportion of well-formed replies in the eval, or None without one.
        """
        checked_count = self._checked_count
        passed_count = checked_count - self._failure_counts.total()
        recent_count = len(self._recent_results)
        earlier_count = checked_count - recent_count
        recent_rate = sum(self._recent_results) / recent_count
        if measured_rate is not None:
            expected_rate = measured_rate
        elif earlier_count >= RECENT_WINDOW_SIZE:
            expected_rate = (passed_count - sum(self._recent_results)) / earlier_count
        else:
            expected_rate = _DEFAULT_PASS_RATE
        standard_error = sqrt(expected_rate * (1 - expected_rate) / recent_count)
        max_drop = max(_STANDARD_DEVIATIONS * standard_error, _MIN_RATE_DROP)
        has_drifted = recent_count >= _MIN_DRIFT_SAMPLES and expected_rate - recent_rate > max_drop
        return LiveRate(
            checked_count,
            passed_count,
            passed_count / checked_count,
            recent_rate,
            has_drifted,
            dict(self._failure_counts),
        )
