"""The CPU budget that prevents the checks of one reply from blocking every other stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import thread_time


class CpuBudgetExceededError(Exception):
    """A check would exceed the budget. Unchecked content is not certainly invalid, so it passes."""


class CpuBudget:
    """A budget in units of about 1 µs on adversarial input, and 0.1 µs on typical replies."""

    def __init__(self, units: int = 50_000) -> None:
        self._remaining_units = units

    def charge_units(self, units: int) -> None:
        """Deduct `units`. Raise `CpuBudgetExceededError` if fewer remain."""
        if units > self._remaining_units:
            raise CpuBudgetExceededError
        self._remaining_units -= units

    @contextmanager
    def charge_with_overrun(self, units: int) -> Iterator[None]:
        """Charge `units` on entry, and any CPU time beyond them on exit.

        Use this for work that may cost more than the size of its input predicts.
        """
        self.charge_units(units)
        start_time = thread_time()
        try:
            yield
        finally:
            self._remaining_units -= max(0, round((thread_time() - start_time) * 1e6) - units)
