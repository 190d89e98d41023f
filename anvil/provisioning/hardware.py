"""Detection of this machine's GPUs and memory."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from attrs import frozen

MIB = 2**20
COMMAND_TIMEOUT_S = 15
CGROUP_MEMORY_PATH = Path("/sys/fs/cgroup/memory.max")


class SystemCommandError(Exception):
    """An installed program failed or timed out. The message includes its error output, if any."""


@frozen(kw_only=True)
class DetectedGpu:
    index: int
    uuid: str
    name: str
    memory_mib: int
    driver: str = ""

    @property
    def id(self) -> str:
        return f"gpu{self.index}"


@frozen(kw_only=True)
class MachineHardware:
    ram_mib: int
    gpus: tuple[DetectedGpu, ...] = ()


def detect_hardware() -> MachineHardware:
    """Return the RAM and the GPUs, blocking while nvidia-smi runs.

    Raise `SystemCommandError` if nvidia-smi is installed but fails, as it does with a broken
    driver.
    """
    total_ram_mib = get_ram_mib()
    query = "--query-gpu=index,uuid,driver_version,memory.total,name"
    csv_output = run_system_command(["nvidia-smi", query, "--format=csv,noheader,nounits"])
    return MachineHardware(ram_mib=total_ram_mib, gpus=parse_gpus(csv_output or "", total_ram_mib))


def parse_gpus(csv_output: str, total_ram_mib: int) -> tuple[DetectedGpu, ...]:
    """Parse the CSV output of nvidia-smi.

    A GPU that shares the machine's RAM, such as the GB10, reports no memory size, and is assigned
    three quarters of `total_ram_mib`.
    """
    rows = (line.strip().split(", ", 4) for line in csv_output.splitlines())
    return tuple(
        DetectedGpu(
            index=int(index),
            uuid=uuid,
            name=name,
            memory_mib=int(memory) if memory.isdecimal() else total_ram_mib * 3 // 4,
            driver=driver,
        )
        for index, uuid, driver, memory, name in (
            row for row in rows if row[4:] and row[0].isdecimal()
        )
    )


def get_ram_mib() -> int:
    """Return the physical memory size, or the container's memory limit if that is lower."""
    size_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # No cgroup, or "max".
        size_bytes = min(size_bytes, int(CGROUP_MEMORY_PATH.read_text()))
    return size_bytes // MIB


def run_system_command(command: Sequence[str]) -> str | None:
    """Return the stdout of `command`, or None if its program is not installed.

    Raise `SystemCommandError` if it fails or times out.
    """
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIMEOUT_S
        )
    except FileNotFoundError:
        return None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SystemCommandError(f"{command[0]} failed: {error}") from None
    if result.returncode:
        first_line = (result.stderr.strip() or result.stdout.strip()).partition("\n")[0]
        raise SystemCommandError(
            f"{command[0]} failed: {first_line or f'exit status {result.returncode}'}"
        )
    return result.stdout
