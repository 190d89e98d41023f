"""CPU time, memory and CPU affinity of a process, on Linux."""

import asyncio
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anvil.telemetry.recorder import FLUSH_INTERVAL_S

_IDLE_POLL_S = 0.02


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system time of `pid`, with nanosecond resolution (/proc has ticks)."""
    # The id that clock_getcpuclockid(3) returns, which Python does not wrap.
    return time.clock_gettime(~pid << 3 | 2)


async def read_cpu_seconds_when_idle(pid: int) -> float:
    """Return the CPU time of `pid` once it has finished the work deferred until after a reply."""
    await asyncio.sleep(FLUSH_INTERVAL_S)  # anvil writes its last records after this delay.
    previous, current = -1.0, read_cpu_seconds(pid)
    while current - previous > _IDLE_POLL_S / 10:
        await asyncio.sleep(_IDLE_POLL_S)
        previous, current = current, read_cpu_seconds(pid)
    return current


def read_resident_mb(pid: int) -> float:
    return _read_status_mb(pid, "VmRSS")


def read_peak_mb(pid: int) -> float:
    return _read_status_mb(pid, "VmHWM")


def _read_status_mb(pid: int, field: str) -> float:
    [kib] = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024 / 1e6


@contextmanager
def pin_to_core(core: int) -> Iterator[None]:
    """Restrict this thread, and every process that it starts inside the block, to `core`."""
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_affinity)
