"""Running a harness in the foreground, with temporary settings that are removed when it exits."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from anvil.harnesses.base import Harness, HarnessInvocation
from anvil.harnesses.target import KEY_VARIABLE, PLACEHOLDER_KEY, HarnessTarget

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def run_harness(
    harness: Harness, target: HarnessTarget, args: Sequence[str], environ: Mapping[str, str]
) -> int:
    """Run `harness` until it exits. Return its exit status, or 128 + N if signal N killed it."""
    with TemporaryDirectory(prefix="anvil-launch-") as directory:
        invocation = HarnessInvocation(
            args=args, environ=environ, temporary_directory=Path(directory)
        )
        launch = harness.prepare_launch(target, invocation)
        for path, text in launch.files.items():
            path.touch(0o600)
            path.write_text(text, "utf-8")
        overrides = {
            KEY_VARIABLE: target.key or PLACEHOLDER_KEY,
            **_build_no_proxy_variables(target.url, environ),
        }
        env = {**environ, **overrides, **launch.env}
        status = _run_in_foreground([harness.PROGRAM, *launch.args], env)
    return status if status >= 0 else 128 - status


def _build_no_proxy_variables(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that exempt the host of `url` from any proxy set in `environ`.

    anvil has just connected to the gateway directly. A proxy might be unable to, and would receive
    the key.
    """
    if not any(name.lower() in _PROXY_VARIABLES for name in environ):
        return {}
    no_proxy = environ.get("no_proxy") or environ.get("NO_PROXY")
    hosts = (
        no_proxy if no_proxy == "*" else ",".join(filter(None, (no_proxy, urlsplit(url).hostname)))
    )
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _run_in_foreground(command: Sequence[str], env: Mapping[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(signal_number: int | None = None, frame: object = None) -> None:
        # The terminal sends SIGINT and SIGQUIT to the child directly.
        if signal_number in (signal.SIGTERM, signal.SIGHUP):
            pending_signals.append(signal_number)
        while child and pending_signals:
            child.send_signal(pending_signals.pop())

    for signal_number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # Keep ignoring, as under nohup.
            signal.signal(signal_number, forward_signal)
    child = subprocess.Popen(command, env=env, close_fds=False)
    forward_signal()
    return child.wait()
