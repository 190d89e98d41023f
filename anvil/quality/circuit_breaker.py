"""The circuit breaker that makes presets skip a failing tier. Alias requests are unaffected."""

FAILURE_THRESHOLD = 3
OPEN_DURATION_S = 30


class CircuitBreaker:
    """Opens after `FAILURE_THRESHOLD` consecutive engine errors.

    After `OPEN_DURATION_S`, it admits one trial request.
    """

    def __init__(self) -> None:
        self._consecutive_failures = 0
        self._open_until = 0.0

    def is_open(self, now: float) -> bool:
        return self._consecutive_failures >= FAILURE_THRESHOLD and now < self._open_until

    def try_admit_request(self, now: float) -> bool:
        """Return whether a request may be sent at the monotonic time `now`.

        Admitting a trial starts another open period, so an abandoned trial needs no cleanup.
        """
        if self.is_open(now):
            return False
        self._open_until = now + OPEN_DURATION_S
        return True

    def record_success(self) -> None:
        """Record that the engine worked, even if its reply then failed verification."""
        self._consecutive_failures = 0

    def record_failure(self, now: float) -> None:
        self._consecutive_failures += 1
        self._open_until = now + OPEN_DURATION_S
