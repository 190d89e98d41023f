"""Decoders that read a request body in as few passes as possible."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, TypedDict, cast

from msgspec import Raw, Struct, defstruct
from msgspec.json import Decoder

from anvil.dialects.codec import (
    ARRAY_DECODER,
    BRACKET,
    JSON_DECODE_ERRORS,
    NULL,
    JsonFields,
    decode_client_json,
    decode_top_level_fields,
    get_first_byte,
)

SPLIT_FIELDS = ("messages", "tools")


class RequestDecoder:
    """Decodes request bodies into `request_type`, and into undecoded top-level fields.

    A translation must account for every top-level field, and finding the unknown ones takes a
    separate pass. So a request with only the fields of `request_type` and `extra_fields` is
    decoded in one pass. Passthrough needs the undecoded fields, which takes another.

    A body of at most `max_two_pass_bytes` gets both passes at once. That is faster for a dialect
    that is usually passed through, since `extra_fields` then need no default values.
    """

    def __init__(
        self, request_type: type[Struct], extra_fields: Iterable[str], max_two_pass_bytes: int = 0
    ) -> None:
        self._max_two_pass_bytes = max_two_pass_bytes
        self._lenient_decoder = Decoder(request_type)
        self._extra_fields = sorted(extra_fields)
        self._get_extra_values = attrgetter(*self._extra_fields)
        typed_names = request_type.__struct_fields__
        untyped_names = [name for name in self._extra_fields if name not in typed_names]
        strict_type = defstruct(
            request_type.__name__,
            [(name, Raw, None) for name in untyped_names],
            bases=(request_type,),
            forbid_unknown_fields=True,
        )
        self._strict_decoder = Decoder(strict_type)
        field_types = {
            name: list[Raw] | None if name in SPLIT_FIELDS else Raw
            for name in (*typed_names, *untyped_names)
        }
        # A TypedDict discards unknown fields, so `strict_type` must accept the body first.
        fields_type = TypedDict("fields_type", field_types, total=False)  # type: ignore[misc]
        self._splitting_decoder: Decoder[Any] = Decoder(fields_type)

    def decode_request(self, body: bytes) -> tuple[bytes, Any, JsonFields | None]:
        """Return the body without lone surrogates, the request, and its top-level fields.

        The fields are None if the request was decoded in one pass.
        """
        if len(body) > self._max_two_pass_bytes:
            try:
                return body, self._strict_decoder.decode(body), None
            except JSON_DECODE_ERRORS:
                pass
        body, fields = decode_top_level_fields(body)
        return body, decode_client_json(self._lenient_decoder, body), fields

    def split_fields(self, body: bytes, fields: JsonFields | None) -> JsonFields:
        """Return the undecoded top-level fields, with each array in `SPLIT_FIELDS` as a list.

        `body` and `fields` are from `decode_request`. The depth check needs the elements' lengths.
        """
        if fields is None:
            return cast(JsonFields, decode_client_json(self._splitting_decoder, body))
        return fields | {
            name: decode_client_json(ARRAY_DECODER, fields[name])
            for name in SPLIT_FIELDS
            if get_first_byte(fields.get(name, NULL)) == BRACKET
        }

    def get_extra_fields(self, request: Any) -> JsonFields:
        """Return the non-null `extra_fields` of a request that was decoded in one pass."""
        items = zip(self._extra_fields, self._get_extra_values(request), strict=True)
        return {name: value for name, value in items if value is not None and value != NULL}
