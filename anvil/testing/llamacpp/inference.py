"""Validate a request body as llama.cpp does, and build the fake's response to it."""

import json

from anvil.testing.llamacpp import purposes
from anvil.testing.llamacpp.generation import FakeGeneration, Json
from anvil.testing.llamacpp.settings import FakeEngineSettings
from anvil.testing.llamacpp.tokenizer import apply_template, get_content_parts, tokenize_text
from anvil.testing.script import Reply, Response, error
from anvil.testing.server import ReceivedRequest

CHAT_PATH = "/v1/chat/completions"
TRANSCRIPTION_PATHS = {"/v1/audio/transcriptions", "/v1/audio/translations"}
INFERENCE_PATHS = {
    CHAT_PATH,
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/audio/speech",
    *TRANSCRIPTION_PATHS,
}
TOKENIZER_PATHS = {"/apply-template", "/tokenize"}
_MODALITY_BY_PART_TYPE = {"image_url": ("vision", "image"), "input_audio": ("audio", "audio")}


def build_response(
    settings: FakeEngineSettings, path: str, request: ReceivedRequest, reply: Reply
) -> FakeGeneration | Response:
    if path in TRANSCRIPTION_PATHS:
        return Response(200, {"text": "".join(reply.text)})
    try:
        return _build_json_response(settings, path, request.json, reply)
    except ValueError as exception:
        return error(500, f"[json.exception.parse_error.101] parse error: {exception}")
    except KeyError as missing_key:
        return error(400, f"{missing_key} is required", "invalid_request_error")
    except (TypeError, AttributeError) as exception:
        return error(400, f"[json.exception.type_error.302] {exception}", "invalid_request_error")


def _build_json_response(
    settings: FakeEngineSettings, path: str, body: Json, reply: Reply
) -> FakeGeneration | Response:
    match path:
        case "/apply-template":
            return Response(200, {"prompt": apply_template(body)})
        case "/tokenize":
            return Response(
                200, {"tokens": [len(token) for token in tokenize_text(body["content"])]}
            )
        case "/v1/embeddings":
            return purposes.build_embeddings_response(body, settings.model, settings.dimensions)
        case "/v1/rerank":
            return purposes.build_rerank_response(body, settings.model)
        case "/v1/audio/speech":
            return purposes.build_speech_response(body)
        case "/v1/completions":
            return _build_generation(settings, body, reply, str(body["prompt"]), is_chat=False)
    error_response = _validate_messages(settings, body["messages"])
    return error_response or _build_generation(
        settings, body, reply, apply_template(body), is_chat=True
    )


def _validate_messages(settings: FakeEngineSettings, messages: list[Json]) -> Response | None:
    """Return the 500 that llama.cpp sends for certain client errors, or None."""
    for message in messages:
        for modality, input_type in (
            _MODALITY_BY_PART_TYPE[part["type"]]
            for part in get_content_parts(message)
            if part["type"] in _MODALITY_BY_PART_TYPE
        ):
            if modality not in settings.modalities:
                hint = "if this is unexpected, you may need to provide the mmproj"
                return error(500, f"{input_type} input is not supported - hint: {hint}")
        for tool_call in message.get("tool_calls") or ():
            try:
                json.loads(tool_call["function"]["arguments"])
            except ValueError as exception:
                return error(500, f"Failed to parse tool call arguments as JSON: {exception}")
    return None


def _build_generation(
    settings: FakeEngineSettings, body: Json, reply: Reply, prompt: str, *, is_chat: bool
) -> FakeGeneration | Response:
    token_count = len(tokenize_text(prompt))
    if token_count >= settings.context:
        if settings.engine != "ollama":
            return _make_overflow_response(token_count, settings.context)
        token_count = settings.context // 2  # Ollama truncates the prompt and continues.
    return FakeGeneration(
        reply,
        body,
        is_chat=is_chat,
        model=settings.model,
        prompt_tokens=token_count,
        remaining_tokens=settings.context - token_count,
        reasoning_key="reasoning" if settings.engine in ("vllm", "ollama") else "reasoning_content",
    )


def _make_overflow_response(token_count: int, context_limit: int) -> Response:
    message = (
        f"request ({token_count} tokens) exceeds the available context size "
        f"({context_limit} tokens), try increasing it"
    )
    return error(
        400, message, "exceed_context_size_error", n_prompt_tokens=token_count, n_ctx=context_limit
    )
