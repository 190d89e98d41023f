"""The types of the reactor and of the two clocks, which are always passed in as arguments.

A `MonotonicClock` measures deadlines, rates, leases and probe ages. A `WallClock` gives the Unix
time for records, expiry dates and budget days, and can step in either direction.
"""

from collections.abc import Callable

from twisted.internet import interfaces

MonotonicClock = interfaces.IReactorTime
type WallClock = Callable[[], float]


class Reactor(
    interfaces.IReactorCore,
    interfaces.IReactorFDSet,
    interfaces.IReactorPluggableNameResolver,
    interfaces.IReactorProcess,
    interfaces.IReactorSocket,
    interfaces.IReactorTCP,
    interfaces.IReactorThreads,
    interfaces.IReactorTime,
    interfaces.IReactorUNIX,
):
    """The reactor interfaces that anvil uses. A reactor is also the monotonic clock."""


def to_monotonic(timestamp: float, clock: MonotonicClock, wall_clock: WallClock) -> float:
    """Convert a stored Unix time to the time of `clock`. A future `timestamp` counts as now."""
    return clock.seconds() - max(wall_clock() - timestamp, 0)
