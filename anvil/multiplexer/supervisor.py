"""A small process that runs one command, and terminates its process group when stdin closes.

The kernel closes that pipe however the parent dies, so a requested stop and a stop after the
parent's SIGKILL use the same code. The supervisor exits only when the group is empty. It imports
only the standard library, and writes status lines to its parent on file descriptor 3.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

STDIN, STDERR, STATUS_FD = 0, 2, 3
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def supervise_command(command: list[str], stop_command: list[str], stop_timeout_s: float) -> None:
    os.setsid()  # Only the parent should receive Ctrl-C, because it first drains its requests.
    _call_prctl(PR_SET_CHILD_SUBREAPER, 1)  # A container may have no other reaper of orphans.
    signal_fd = _open_signal_pipe()
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: _call_prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        _write_line(STATUS_FD, f"ended could not run {command[0]!r}: {error.strerror}")
        return
    _write_line(STATUS_FD, f"group {child.pid}")
    _wait_for_exit_or_stop(child, signal_fd)
    deadline = time.monotonic() + stop_timeout_s
    if stop_command:
        _run_stop_command(stop_command, stop_timeout_s)
    _send_group_signal(child.pid, signal.SIGTERM)
    while _send_group_signal(child.pid, signal.SIGKILL if time.monotonic() > deadline else 0):
        time.sleep(0.01)


def _wait_for_exit_or_stop(child: subprocess.Popen[bytes], signal_fd: int) -> None:
    """Block until `child` exits, stdin closes, or a termination signal arrives."""
    while (exit_status := child.poll()) is None:
        readable, _, _ = select.select([STDIN, signal_fd], [], [])
        if STDIN in readable or set(os.read(signal_fd, 256)) != {signal.SIGCHLD}:
            return
    exit_reason = (
        f"exited with status {exit_status}"
        if exit_status >= 0
        else f"was killed by signal {-exit_status}"
    )
    _write_line(STATUS_FD, f"ended {exit_reason}")


def _run_stop_command(command: list[str], timeout_s: float) -> None:
    # Capture its output, because a write to the pipe of a dead parent would kill the command.
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        _write_line(STDERR, f"stop_command failed: {error}")
    else:
        if result.returncode:
            _write_line(
                STDERR, f"stop_command failed: {result.stderr.decode(errors='replace').strip()}"
            )


def _send_group_signal(group_id: int, signal_number: int) -> bool:
    """Reap exited children, signal the group, and return whether it still has a process."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    try:
        os.killpg(group_id, signal_number)
    except ProcessLookupError:
        return False
    except PermissionError:  # Another user's process, which only stop_command can terminate.
        pass
    return True


def _open_signal_pipe() -> int:
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    return read_fd


def _call_prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _write_line(descriptor: int, line: str) -> None:
    with suppress(BrokenPipeError):
        os.write(descriptor, f"{line}\n".encode(errors="replace"))


if __name__ == "__main__":
    supervise_command(**json.loads(sys.argv[1]))
