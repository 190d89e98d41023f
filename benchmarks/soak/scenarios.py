"""Random request scenarios, and the validation of their responses. This module does no I/O."""

import random
from collections.abc import Callable
from functools import cache
from typing import Self

import msgspec
from attrs import evolve, frozen

from benchmarks import traffic
from benchmarks.gateways import ALIAS
from benchmarks.soak.directives import FAILING_BEHAVIORS, STALLING_BEHAVIORS, EngineDirective
from benchmarks.soak.environment import REPLICAS
from benchmarks.traffic import BenchmarkDialect, Json

CORRECT = "correct reply"
EMBEDDING_MODEL = "first"
# Each model name, with its percentage of the traffic and the engines that may answer it, in order.
MODEL_MIX: dict[str, tuple[int, tuple[str, ...]]] = {
    "llm.fast": (22, ("fast",)),
    "llm.heavy": (12, ("heavy",)),
    "llm.pool": (35, REPLICAS),
    "llm.cloud": (2, ("cloud",)),
    EMBEDDING_MODEL: (4, ("heavy",)),
    "anvil/chat": (7, ("fast", "heavy")),
    "anvil/review": (7, ("fast", "heavy")),
    "anvil/auto": (4, ("fast", "heavy")),
    "anvil/failover": (7, ("fast", "heavy")),
}
BEHAVIOR_WEIGHTS = {
    "prompt": 820,
    "paced": 130,
    **dict.fromkeys(FAILING_BEHAVIORS, 7),
    **dict.fromkeys(STALLING_BEHAVIORS, 1),
}
DISCONNECT_WEIGHTS = {
    None: 95,
    "in the head": 1,
    "in the body": 1,
    "while waiting": 2,
    "in the reply": 1,
}
AGENT_TURN_RATE = 0.01
_PLACEHOLDER = "(directive)"

COMPLETIONS = BenchmarkDialect(
    "/v1/completions",
    lambda conversation: {"prompt": conversation.question},
    lambda event: "".join(choice["text"] for choice in event["choices"]),
    b"data: [DONE]",
)
EMBEDDINGS = BenchmarkDialect(
    "/v1/embeddings", lambda conversation: {"input": conversation.question}, lambda _: None, b""
)
CONVERSATION_DIALECTS = (traffic.CHAT, traffic.MESSAGES, traffic.RESPONSES)
TEXT_EXTRACTORS: dict[BenchmarkDialect, Callable[[Json], str]] = {
    traffic.CHAT: lambda reply: reply["choices"][0]["message"]["content"],
    traffic.MESSAGES: lambda reply: reply["content"][0]["text"],
    traffic.RESPONSES: lambda reply: reply["output"][0]["content"][0]["text"],
    COMPLETIONS: lambda reply: reply["choices"][0]["text"],
    EMBEDDINGS: lambda reply: reply["data"][0]["embedding"],
}


class SoakViolationError(Exception):
    """A response is neither the expected reply nor a well-formed error."""


@frozen
class SoakResponse:
    status: int
    headers: dict[bytes, bytes]
    body: bytes
    is_complete: bool  # The HTTP message ended before the connection closed.


@frozen
class SoakScenario:
    directive: EngineDirective
    name: str
    dialect: BenchmarkDialect
    stream: bool
    is_large: bool
    disconnect_phase: str | None

    @classmethod
    def generate_random(cls, request_id: int, rng: random.Random) -> Self:
        [name] = rng.choices(list(MODEL_MIX), [weight for weight, _ in MODEL_MIX.values()])
        [behavior] = rng.choices(list(BEHAVIOR_WEIGHTS), list(BEHAVIOR_WEIGHTS.values()))
        [disconnect_phase] = rng.choices(
            list(DISCONNECT_WEIGHTS), list(DISCONNECT_WEIGHTS.values())
        )
        if disconnect_phase and behavior == "prompt":
            behavior = "paced"  # A slower reply gives the client time to disconnect.
        dialect = rng.choice(CONVERSATION_DIALECTS + (COMPLETIONS,) * name.startswith("llm."))
        if name == EMBEDDING_MODEL:
            dialect = EMBEDDINGS
        stream = dialect is not EMBEDDINGS and rng.random() < 0.6
        is_large = dialect in CONVERSATION_DIALECTS and rng.random() < AGENT_TURN_RATE
        directive = EngineDirective(request_id, behavior, MODEL_MIX[name][1][0].rstrip("1"))
        return cls(directive, name, dialect, stream, is_large, disconnect_phase)

    @property
    def engines(self) -> tuple[str, ...]:
        return MODEL_MIX[self.name][1]

    def build_body(self) -> bytes:
        template = _build_body_template(self.dialect, self.name, self.stream, self.is_large)
        return template.replace(_PLACEHOLDER.encode(), str(self.directive).encode())

    def classify_response(self, reply: SoakResponse) -> str:
        """Return `CORRECT` or a well-formed error's code. Otherwise raise `SoakViolationError`."""
        try:
            return self._classify_response(reply)
        except (LookupError, TypeError, msgspec.DecodeError) as error:
            raise SoakViolationError(f"a malformed reply ({type(error).__name__})") from None

    def _classify_response(self, reply: SoakResponse) -> str:
        if reply.status != 200:
            if not reply.is_complete or reply.status not in (502, 503, 504):
                raise SoakViolationError(f"status {reply.status}")
            return _get_error_code(msgspec.json.decode(reply.body))
        member = reply.headers.get(b"x-anvil-member", b"").decode()
        engines = [member] if member in self.engines else self.engines
        expected_texts = ["".join(self.directive.make_tokens(engine)) for engine in engines]
        if not reply.is_complete:
            complete_events, _, last_event = reply.body.rpartition(b"data: ")
            text = "".join(self.dialect.parse_tokens(complete_events))
            if self.dialect.terminator in reply.body or not any(
                expected.startswith(text) for expected in expected_texts
            ):
                raise SoakViolationError("an aborted stream with a terminator, or with wrong text")
            return _get_error_code(msgspec.json.decode(last_event))
        if self.stream and self.dialect.terminator not in reply.body:
            raise SoakViolationError("a complete stream with no terminator")
        if (text := self._extract_text(reply.body)) not in expected_texts:
            raise SoakViolationError("a reply with unexpected text")
        should_fail = self.directive.behavior in FAILING_BEHAVIORS + STALLING_BEHAVIORS
        if should_fail and text.startswith(self.directive.engine_prefix):
            raise SoakViolationError("success from an engine that failed")
        return CORRECT

    def _extract_text(self, body: bytes) -> str:
        if self.stream:
            return "".join(self.dialect.parse_tokens(body))
        return TEXT_EXTRACTORS[self.dialect](msgspec.json.decode(body))


def _get_error_code(envelope: Json) -> str:
    error = envelope.get("response", envelope)["error"]
    if not (error["code"] and error["message"]) or error["code"] == "internal_error":
        raise SoakViolationError("an internal error, or an error with no code or message")
    return str(error["code"])


@cache
def _build_body_template(
    dialect: BenchmarkDialect, name: str, stream: bool, is_large: bool
) -> bytes:
    base_conversation = traffic.build_agent_turn() if is_large else traffic.GREETING
    body = dialect.encode_request(evolve(base_conversation, question=_PLACEHOLDER), stream=stream)
    return body.replace(ALIAS.encode(), name.encode(), 1)
