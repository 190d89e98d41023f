"""Transcription and speech requests, in the formats that OpenAI's clients use."""

from collections.abc import Iterator
from secrets import token_hex

from msgspec import Struct
from multipart import (
    MultipartError,
    MultipartSegment,
    PushMultipartParser,
    content_disposition_quote,
    parse_options_header,
)

from anvil.dialects.codec import STRING_DECODER
from anvil.dialects.interfaces import (
    EngineTarget,
    Headers,
    OutboundRequest,
    RequestRequirements,
    ResponseConverter,
    Surface,
)
from anvil.dialects.purposes.request import JsonPurposeRequest, PurposeEngineRequest, PurposeRequest
from anvil.dialects.response.events import CompletionInfo
from anvil.dialects.response.reader import MAX_STREAM_BYTES, BodyBuffer, make_too_large_error
from anvil.errors.api import ApiError, make_bad_request_error, make_upstream_error

MAX_FORM_FIELDS = 64
_DEFAULT_CONTENT_TYPE = b"application/octet-stream"


class _FormField(Struct):
    name: str
    filename: str | None
    content_type: str | None
    chunks: list[bytes]

    def decode_text(self) -> str:
        return b"".join(self.chunks).decode(errors="replace")

    def iter_encoded_chunks(self) -> Iterator[bytes]:
        headers = f"Content-Disposition: form-data; name={_quote_header_parameter(self.name)}"
        if self.filename is not None:
            headers += f"; filename={_quote_header_parameter(self.filename)}"
        if self.content_type and self.content_type.isprintable():
            headers += f"\r\nContent-Type: {self.content_type}"
        yield headers.encode() + b"\r\n\r\n"
        yield from self.chunks


class TranscriptionRequest(PurposeRequest):
    surface: Surface = "stt"

    def __init__(self, body: bytes, headers: Headers) -> None:
        self._form = _parse_form(body, headers.get(b"content-type", b""))
        fields_by_name = {field.name: field for field in self._form}
        if "model" not in fields_by_name or "file" not in fields_by_name:
            raise make_bad_request_error("The form needs the fields model and file.")
        self.model = fields_by_name["model"].decode_text()[:512]
        stream_field = fields_by_name.get("stream")
        self.stream = stream_field is not None and stream_field.decode_text().lower() == "true"
        self.requirements = RequestRequirements(audio_count=1)

    def build_outbound(self, target: EngineTarget, *, stream: bool) -> OutboundRequest:
        boundary = token_hex(16).encode()
        model_field = _FormField("model", None, None, [target.model.encode()])
        chunks: list[bytes] = []
        for field in [model_field, *(field for field in self._form if field.name != "model")]:
            chunks += b"--%b\r\n" % boundary, *field.iter_encoded_chunks(), b"\r\n"
        chunks.append(b"--%b--\r\n" % boundary)
        headers = b"Content-Type: multipart/form-data; boundary=%b\r\n" % boundary
        converter_class = _StreamingAudioConverter if self.stream else _BufferedAudioConverter
        return PurposeEngineRequest(
            b"/audio/transcriptions", headers, b"".join(chunks), target, converter_class
        )


class SpeechRequest(JsonPurposeRequest):
    surface: Surface = "tts"
    stream = True  # Clients can play audio while it arrives.
    path = b"/audio/speech"
    required_fields = frozendict(input=(b'"', "a string"))

    def iter_user_texts(self) -> Iterator[str]:
        yield STRING_DECODER.decode(self.fields["input"])

    def create_converter(self, content_type: bytes) -> ResponseConverter:
        return _StreamingAudioConverter(content_type)


class _BufferedAudioConverter:
    def __init__(self, content_type: bytes) -> None:
        self.content_type = content_type or _DEFAULT_CONTENT_TYPE
        self.completion_info = CompletionInfo()
        self._body = BodyBuffer()

    def feed_data(self, data: bytes) -> bytes:
        return self._body.feed_data(data)

    def feed_eof(self) -> bytes:
        return self._body.pop_body()


class _StreamingAudioConverter:
    def __init__(self, content_type: bytes) -> None:
        self.content_type = content_type or _DEFAULT_CONTENT_TYPE
        self.completion_info = CompletionInfo()
        self._forwarded_bytes = 0

    def feed_data(self, data: bytes) -> bytes:
        self._forwarded_bytes += len(data)
        if self._forwarded_bytes > MAX_STREAM_BYTES:
            raise make_too_large_error(MAX_STREAM_BYTES, "stream")
        return data

    def feed_eof(self) -> bytes:
        if not self._forwarded_bytes:
            raise make_upstream_error("The engine's reply is empty.")
        return b""


def _parse_form(body: bytes, content_type: bytes) -> list[_FormField]:
    media_type, options = parse_options_header(content_type.decode("latin-1"))
    if media_type != "multipart/form-data" or not options.get("boundary"):
        message = "Send the audio as multipart/form-data, with the fields model and file."
        raise ApiError(415, "unsupported_media_type", message)
    form: list[_FormField] = []
    try:
        with PushMultipartParser(options["boundary"], max_segment_count=MAX_FORM_FIELDS) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    form.append(
                        _FormField(event.name or "", event.filename, event.content_type, [])
                    )
                elif event:
                    form[-1].chunks.append(bytes(event))
    except MultipartError as error:
        raise make_bad_request_error(f"The form cannot be read: {error}.") from None
    return form


def _quote_header_parameter(value: str) -> str:
    return str(content_disposition_quote(value))
