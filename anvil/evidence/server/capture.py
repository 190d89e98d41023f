"""Request capture: a redacted sample of live requests, stored as a workload for `anvil eval`."""

from functools import partial
from pathlib import Path
from random import random

import msgspec
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from anvil.auth.caller import CallerRole
from anvil.clocks import Reactor
from anvil.config.secrets import iter_secret_references, read_secret
from anvil.config.sections.capture import CaptureConfig
from anvil.config.sections.root import Config
from anvil.dialects.interfaces import EngineTarget
from anvil.evidence.server.redaction import redact_secrets
from anvil.gateway.request_context import RequestContext
from anvil.quality.classifier.classification import classify_request
from anvil.storage.rotating_jsonl import append_lines
from anvil.storage.serial_executor import SerialExecutor

MAX_PENDING_WRITES = 16
_CAPTURED_FIELDS = ("messages", "tools", "tool_choice", "response_format")

_log = Logger()


class RequestCapturer:
    """Writes captures to two rotating files, each limited to half of `capture.max_bytes`."""

    def __init__(self, reactor: Reactor, state_dir: Path) -> None:
        self._paths = [state_dir / "capture.jsonl", state_dir / "capture.old.jsonl"]
        self._executor = SerialExecutor(reactor)

    def sample_request(self, context: RequestContext, body: bytes) -> None:
        settings, caller = context.routing.config.capture, context.caller
        # Operator requests are measurements, and must not be fed back into the workload.
        if settings is None or not caller.should_capture or caller.role is CallerRole.OPERATOR:
            return
        if random() >= settings.sample_rate or len(body) > settings.max_request_bytes:
            return
        is_queue_full = self._executor.queued_count >= MAX_PENDING_WRITES
        if is_queue_full or context.inbound.requirements.image_count:
            return
        pending_write = self._executor.submit_blocking_call(
            partial(self._append_capture, context, settings)
        )
        pending_write.addErrback(
            lambda failure: _log.warn("Capture failed: {reason}", reason=failure.value)
        )

    def read_captures(self) -> Deferred[bytes]:
        """Return the captured lines, oldest first, after all queued writes have finished."""
        return self._executor.submit_blocking_call(self._read_files, skip_if_cancelled=True)

    def wait_until_idle(self) -> Deferred[None]:
        return self._executor.wait_until_idle()

    def _read_files(self) -> bytes:
        return b"".join(map(_read_complete_lines, reversed(self._paths)))

    def _append_capture(self, context: RequestContext, settings: CaptureConfig) -> None:
        """Redact the request and append it in Chat Completions format, whatever its dialect."""
        outbound = context.inbound.build_outbound(EngineTarget("openai", "captured"), stream=False)
        request = msgspec.json.decode(outbound.body)
        work_class = context.record.work_class or classify_request(
            context.inbound.iter_user_texts()
        )
        known_secrets = _read_secrets(context.routing.config)
        fields = {name: request[name] for name in _CAPTURED_FIELDS if name in request}
        redacted_fields = redact_secrets(fields, known_secrets)
        entry = {"version": 1, "work_class": work_class, **redacted_fields}
        line = msgspec.json.encode(entry) + b"\n"
        max_file_bytes = settings.max_bytes // len(self._paths)
        if len(line) <= max_file_bytes and "messages" in redacted_fields:
            append_lines(self._paths, line, max_file_bytes, rotate_on_partial_line=True)


def _read_secrets(config: Config) -> list[str]:
    names = (name for _, _, name in iter_secret_references(config))
    return [secret for secret in map(read_secret, names) if secret and len(secret) >= 8]


def _read_complete_lines(path: Path) -> bytes:
    content = path.read_bytes() if path.exists() else b""
    return content[: content.rfind(b"\n") + 1]
