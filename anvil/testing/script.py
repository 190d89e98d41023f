"""The values from which a fake engine's responses are scripted."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from attrs import field, frozen

type ReplyEnding = Literal["done", "cut", "reset", "error", "unfinished", "never"]


def _to_json_text(arguments: str | Mapping[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


@frozen
class ToolCall:
    """A tool call in a reply. If `arguments` is a string, it is sent unchanged."""

    name: str
    arguments: str = field(default="{}", converter=_to_json_text)
    id: str | None = None


@frozen(kw_only=True)
class Reply:
    """The model's output, streamed or not according to the request.

    A string `text` is split into one token per word; a sequence is already tokens. `finish` and the
    token counts are computed if unset. `delay` is the seconds before each token. `hold_after`
    pauses the reply after that many tokens, until the request is released.

    `ending` selects what follows the last token:

    - `done`: the finish reason, the usage and `[DONE]`.
    - `cut`, `reset`: the socket is closed, or reset. An unstreamed reply sends half of its body.
    - `error`: llama.cpp's error event for a full KV cache. An unstreamed reply is a 500.
    - `unfinished`: a complete HTTP body with no finish reason, as when Ollama's runner crashes.
    - `never`: the tokens repeat for as long as the client reads them.
    """

    text: str | Sequence[str] = field(default="", kw_only=False)
    reasoning: str | Sequence[str] = ""
    tool_calls: Sequence[ToolCall] = ()
    finish: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    delay: float = 0
    hold_after: int | None = None
    ending: ReplyEnding = "done"


@frozen
class Response:
    """Any status and body. A body that is neither bytes nor text is sent as JSON."""

    status: int = 200
    body: Any = b""
    headers: Mapping[str, str] = field(factory=dict)


def error(status: int, message: str, error_type: str = "server_error", **extra: object) -> Response:
    """Return an error response in llama.cpp's format."""
    return Response(
        status, {"error": {"code": status, "message": message, "type": error_type, **extra}}
    )


@frozen(init=False)
class Raw:
    """Bytes for the socket, including the status line, with one write for each of `chunks`.

    `then` selects whether the connection is then closed, reset, kept for the next request, or held
    open until the request is released. Without chunks, the client receives no response.
    """

    chunks: tuple[bytes, ...]
    then: Literal["close", "reset", "keep", "hold"]

    def __init__(
        self, *chunks: bytes, then: Literal["close", "reset", "keep", "hold"] = "close"
    ) -> None:
        self.__attrs_init__(chunks, then)
