"""The operator's workload: written or captured requests, one JSON object per line."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import Any, Literal

import msgspec
from msgspec import Struct

from anvil.config.sections.quality import WorkClass
from anvil.errors.api import ApiError
from anvil.evidence.client import Json, make_user_messages, parse_chat_request
from anvil.evidence.evaluation.response_cache import compute_request_digest
from anvil.evidence.serving_state import EvidenceError
from anvil.quality.classifier.classification import classify_request

MAX_WORKLOAD_BYTES = 128 * 2**20
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")

type Workload = dict[WorkClass, list[Json]]


class WorkloadEntry(Struct, omit_defaults=True):
    """The fields of a Chat request that an evaluation uses. Other fields are ignored."""

    version: Literal[1] | None = None
    work_class: WorkClass | None = None
    system: str | None = None  # Shorthand for an initial system message.
    prompt: str | None = None  # Shorthand for a final user message.
    messages: list[Json] = []
    tools: list[Json] | None = None
    tool_choice: Any = None
    response_format: Json | None = None

    def to_request_body(self) -> Json:
        messages = [*self.messages, *(make_user_messages(self.prompt) if self.prompt else ())]
        while messages and messages[-1].get("role") == "assistant":  # A reply recorded in a log.
            messages.pop()
        if not messages:
            raise ValueError('the request needs "messages" or a "prompt"')
        if any(message.get("role") not in _ROLES for message in messages):
            raise ValueError(f"each message's role must be one of {', '.join(_ROLES)}")
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system})
        optional_fields = {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "response_format": self.response_format,
        }
        present_fields = {name: value for name, value in optional_fields.items() if value}
        return {"messages": messages, **present_fields}


def load_workload(path: Path) -> Workload:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_WORKLOAD_BYTES + 1)
    except OSError as error:
        raise EvidenceError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_WORKLOAD_BYTES:
        raise EvidenceError(
            f"{path} is over {MAX_WORKLOAD_BYTES // 2**20} MiB, the limit for a workload."
        )
    return parse_workload(content, str(path))


def parse_workload(content: bytes, origin: str) -> Workload:
    """Return the requests in `content` by work-class, without duplicates, which add no evidence.

    Raise `EvidenceError`, naming `origin`, if a line is invalid or there are no requests.
    """
    try:
        lines = re.split(r"\r\n?|\n", content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise EvidenceError(f"{origin} is not UTF-8 text; save it as UTF-8.") from None
    bodies_by_class: dict[WorkClass, dict[str, Json]] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = msgspec.json.decode(line, type=WorkloadEntry)
            body = entry.to_request_body()
            request = parse_chat_request(body)
            work_class = entry.work_class or classify_request(request.iter_user_texts())
        except (ValueError, RecursionError, ApiError) as error:
            raise EvidenceError(
                f"{origin}, line {line_number}: {error}. Each line is one JSON request."
            ) from None
        bodies_by_class.setdefault(work_class, {})[compute_request_digest(body)] = body
    if not bodies_by_class:
        raise EvidenceError(f"{origin} holds no requests.")
    return {work_class: list(bodies.values()) for work_class, bodies in bodies_by_class.items()}


def sample_workload(
    workload: Workload, classes: Iterable[WorkClass], max_per_class: int, seed: int
) -> Workload:
    """Return a random sample of each class, which changes little as a capture grows."""

    def compute_sort_key(body: Json) -> float:
        return Random(f"{seed}/{compute_request_digest(body)}").random()

    sampled = {}
    for work_class in classes:
        if work_class in workload:
            shuffled_bodies = sorted(workload[work_class], key=compute_sort_key)
            sampled[work_class] = _deduplicate_conversations(shuffled_bodies)[:max_per_class]
    if not sampled:
        raise EvidenceError(
            f"The workload has requests only of these classes: {', '.join(workload)}."
        )
    return sampled


def _deduplicate_conversations(bodies: Sequence[Json]) -> list[Json]:
    """Keep one request for each conversation, since its turns pass or fail together."""
    prefix_digests = [_compute_prefix_digests(body) for body in bodies]
    full_digests = {digests[-1] for digests in prefix_digests}
    representatives: dict[str, Json] = {}
    for body, digests in zip(bodies, prefix_digests, strict=True):
        conversation_digest = next(digest for digest in digests if digest in full_digests)
        representatives.setdefault(conversation_digest, body)
    return list(representatives.values())


def _compute_prefix_digests(body: Json) -> list[str]:
    """Return a digest of `body` for each prefix of its messages, shortest first."""
    initial_digest = compute_request_digest(body | {"messages": None})
    return list(
        accumulate(
            body["messages"],
            lambda previous_digest, message: compute_request_digest({previous_digest: message}),
            initial=initial_digest,
        )
    )
