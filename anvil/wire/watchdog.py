"""Deadlines that are extended by assigning an attribute.

Resetting a reactor timer for every token would cost more than relaying the token, so one periodic
timer checks all targets. A deadline fires up to two ticks late, and never early.
"""

from typing import Protocol

from twisted.internet.interfaces import IDelayedCall, IReactorTime

TICK_INTERVAL_S = 0.1


class WatchdogTarget(Protocol):
    deadline: float

    def on_deadline(self) -> None:
        """Handle expiry. Called on each tick until `deadline` changes or the target is removed."""


class Watchdog:
    def __init__(self, clock: IReactorTime) -> None:
        self.clock = clock
        self.now = 0.0  # The time of the next tick. Valid only while there is a target.
        self._targets: set[WatchdogTarget] = set()
        self._timer: IDelayedCall | None = None

    def __len__(self) -> int:
        return len(self._targets)

    def watch_deadline(self, target: WatchdogTarget, timeout_s: float) -> float:
        """Add `target`. Return the time `timeout_s` from now, for it to store as `deadline`."""
        if self._timer is None:
            self._schedule_tick()
        self._targets.add(target)
        return self.now + timeout_s

    def remove_target(self, target: WatchdogTarget) -> None:
        self._targets.discard(target)

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _schedule_tick(self) -> None:
        self._timer = self.clock.callLater(TICK_INTERVAL_S, self._on_tick)
        self.now = self._timer.getTime()

    def _on_tick(self) -> None:
        self._timer = None
        if not self._targets:
            return
        self._schedule_tick()
        now = self.clock.seconds()
        for target in [candidate for candidate in self._targets if candidate.deadline <= now]:
            # An earlier callback may have removed this target or extended its deadline.
            if target in self._targets and target.deadline <= now:
                target.on_deadline()
