"""Embedding, rerank, transcription and speech requests."""

import io
import json

import multipart
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.errors.api import ApiError
from tests.dialects.support import (
    OPENAI,
    InMemoryRelay,
    build_outbound,
    load_recorded_response,
    parse_request,
    split_at_offsets,
)

TRANSCRIPTIONS_PATH, SPEECH_PATH = "/v1/audio/transcriptions", "/v1/audio/speech"
FORM_HEADERS = {b"content-type": b"multipart/form-data; boundary=b"}
AUDIO_BYTES = bytes(range(256)) + b"\r\n--a\r\n"
MODEL_PART = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\ntranscriber\r\n'
FILE_PART = (
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a b.wav"\r\n'
    b"Content-Type: audio/wav\r\n\r\n" + AUDIO_BYTES + b"\r\n"
)
FINAL_BOUNDARY = b"--b--\r\n"


@pytest.mark.parametrize(
    ("name", "surface", "fields"),
    [
        ("embeddings", "embedding", {"input": ["a"], "dimensions": 8}),
        ("rerank", "rerank", {"query": "a", "documents": ["b"], "top_n": 1}),
    ],
)
def test_only_the_model_changes_in_either_direction(name, surface, fields):
    path, body = f"/v1/{name}", {"model": "client-model", **fields}
    assert parse_request(path, body).surface == surface
    outbound = build_outbound(path, body)
    assert (outbound.path, json.loads(outbound.body)) == (
        path[3:].encode(),
        body | {"model": "served"},
    )
    response, relay = load_recorded_response(name)[2], InMemoryRelay(path, body)
    converted = relay.convert_chunks(*split_at_offsets(response, 99))
    assert json.loads(converted) == json.loads(response) | {"model": "client-model"}
    assert (
        relay.converter.completion_info.prompt_tokens
        == json.loads(response)["usage"]["prompt_tokens"]
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": "a"}, "model"),
        ("/v1/embeddings", {"model": "m", "input": 7}, "input must be"),
        ("/v1/rerank", {"model": "m", "query": "a"}, "documents must be"),
        (SPEECH_PATH, {"model": "m"}, "input must be"),
    ],
)
def test_a_missing_field_is_named(path, body, cause):
    with pytest.raises(ApiError, match=cause):
        parse_request(path, body)


def test_a_response_without_results_is_an_upstream_error():
    with pytest.raises(ApiError, match="no results"):
        InMemoryRelay("/v1/embeddings", {"model": "m", "input": "a"}).convert_chunks(
            b'{"error":"x"}'
        )


@pytest.mark.parametrize("order", [("model", "usage", "data"), ("data", "model", "usage")])
def test_a_large_embedding_batch_is_streamed(order):
    vectors = [{"embedding": "A" * 16384, "index": index} for index in range(600)]
    fields = {"model": 'C:\\"a".gguf', "usage": {"prompt_tokens": 7}, "data": vectors}
    response = json.dumps({name: fields[name] for name in order}).encode()

    def feed_converter(data):
        converter = InMemoryRelay(
            "/v1/embeddings", {"model": "client-model", "input": "a"}
        ).converter
        chunks = [
            converter.feed_data(data[offset : offset + 50_000])
            for offset in range(0, len(data), 50_000)
        ]
        return converter, b"".join(chunks)

    converter, streamed_output = feed_converter(response)
    assert len(streamed_output) > len(response) * 0.9
    assert json.loads(streamed_output + converter.feed_eof()) == fields | {"model": "client-model"}
    assert converter.completion_info.prompt_tokens == 7
    with pytest.raises(ApiError, match="before it was finished"):
        feed_converter(response[:-1000])[0].feed_eof()


def test_a_form_keeps_its_file_and_gets_one_model():
    inbound = parse_request(
        TRANSCRIPTIONS_PATH, MODEL_PART + FILE_PART + MODEL_PART + FINAL_BOUNDARY, FORM_HEADERS
    )
    assert (inbound.surface, inbound.model, inbound.stream) == ("stt", "transcriber", False)
    outbound = inbound.build_outbound(OPENAI, stream=False)
    boundary = outbound.headers.strip().partition(b"boundary=")[2]
    model, file = multipart.MultipartParser(io.BytesIO(outbound.body), boundary).parts()
    assert (model.name, model.value) == ("model", "served")
    assert (file.filename, file.content_type, file.raw) == ("a b.wav", "audio/wav", AUDIO_BYTES)


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{}", {b"content-type": b"application/json"}, 415),
        (MODEL_PART + FINAL_BOUNDARY, FORM_HEADERS, 400),
        (MODEL_PART + FILE_PART, FORM_HEADERS, 400),
        (MODEL_PART * 64 + FILE_PART + FINAL_BOUNDARY, FORM_HEADERS, 400),
    ],
    ids=["json", "no file", "unfinished", "too many fields"],
)
def test_an_invalid_form_is_rejected(body, headers, status):
    with pytest.raises(ApiError) as raised:
        parse_request(TRANSCRIPTIONS_PATH, body, headers)
    assert raised.value.status == status


@given(st.integers(0, 600), st.binary(max_size=4), st.binary(max_size=3))
def test_corrupted_form_raises_only_api_error(offset, noise, header_suffix):
    headers = {b"content-type": FORM_HEADERS[b"content-type"] + header_suffix}
    try:
        inbound = parse_request(
            TRANSCRIPTIONS_PATH,
            noise.join(split_at_offsets(MODEL_PART + FILE_PART + FINAL_BOUNDARY, offset)),
            headers,
        )
        assert b"served" in inbound.build_outbound(OPENAI, stream=False).body
    except ApiError as error:
        assert error.status in (400, 415)


def test_speech_is_streamed():
    body = {"model": "synthesizer", "input": "Hi é", "voice": "alloy"}
    assert list(parse_request(SPEECH_PATH, body).iter_user_texts()) == ["Hi é"]
    converter = InMemoryRelay(SPEECH_PATH, body, content_type=b"audio/wav").converter
    with pytest.raises(ApiError, match="empty"):
        converter.feed_eof()
    assert (converter.content_type, converter.feed_data(AUDIO_BYTES), converter.feed_eof()) == (
        b"audio/wav",
        AUDIO_BYTES,
        b"",
    )
