"""Embedding, rerank and speech responses. Texts that share words score as similar."""

import base64
import io
import math
import struct
import wave
import zlib
from typing import Any

from anvil.testing.llamacpp.generation import Json
from anvil.testing.llamacpp.tokenizer import tokenize_text
from anvil.testing.script import Response


def embed_text(text: str, dimensions: int) -> list[float]:
    vector = [0.0] * dimensions
    for token in tokenize_text(text) or [""]:
        vector[zlib.crc32(ascii(token.strip().lower()).encode()) % dimensions] += 1
    norm = math.hypot(*vector)
    return [value / norm for value in vector]


def build_embeddings_response(body: Json, model: str, dimensions: int) -> Response:
    raw_input = body["input"]
    texts = [str(item) for item in raw_input] if isinstance(raw_input, list) else [raw_input]
    data: list[Json] = [
        {"embedding": embed_text(text, dimensions), "index": index, "object": "embedding"}
        for index, text in enumerate(texts)
    ]
    if body.get("encoding_format") == "base64":
        for item in data:
            packed = struct.pack(f"<{dimensions}f", *item["embedding"])
            item.update(embedding=base64.b64encode(packed).decode(), encoding_format="base64")
    return _build_list_response(model, texts, data=data)


def build_rerank_response(body: Json, model: str) -> Response:
    query_words, documents = _extract_words(body["query"]), body["documents"]
    results = [
        # Real scores are raw logits, so most are negative.
        {"index": index, "relevance_score": len(query_words & _extract_words(document)) - 4.5}
        for index, document in enumerate(documents)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    return _build_list_response(
        model, [body["query"], *documents], results=results[: body.get("top_n")]
    )


def _extract_words(text: str) -> set[str]:
    return set(map(str.strip, tokenize_text(text.lower())))


def _build_list_response(model: str, texts: list[str], **items: Any) -> Response:
    token_count = sum(len(tokenize_text(text)) for text in texts)
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    return Response(200, {"model": model, "object": "list", "usage": usage, **items})


def build_speech_response(body: Json) -> Response:
    """Return a WAV file with 10 ms of silence for each input character."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as wave_writer:
        wave_writer.setparams((1, 2, 16000, 0, "NONE", ""))
        wave_writer.writeframes(bytes(320 * len(body["input"])))
    return Response(200, buffer.getvalue(), {"Content-Type": "audio/wav"})
