"""JSON-RPC 2.0 messages, shared by MCP and A2A."""

from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec
from attrs import frozen
from msgspec import UNSET, Struct, UnsetType

from anvil.dialects.codec import JSON_DECODE_ERRORS
from anvil.dialects.json_depth import DEPTH_ERROR_MESSAGE, is_too_deep

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

Json = dict[str, Any]


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.body = {"code": code, "message": message} | ({} if data is None else {"data": data})


class RpcRequest(Struct, frozen=True):
    jsonrpc: Literal["2.0"]
    method: str
    id: int | str | UnsetType = UNSET
    params: Json | None = None

    @property
    def is_notification(self) -> bool:
        return self.id is UNSET


@frozen
class RpcReply:
    status: int
    message: Json | None = None


@frozen
class StreamedRpcReply:
    """A 200 response with a streamed body, which includes padding to prevent client timeouts."""

    content_type: bytes
    chunks: AsyncIterator[bytes]


def parse_request(body: bytes) -> RpcRequest:
    if is_too_deep(body):
        raise RpcError(PARSE_ERROR, DEPTH_ERROR_MESSAGE)
    try:
        message = msgspec.json.decode(body)
    except JSON_DECODE_ERRORS:
        raise RpcError(PARSE_ERROR, "The body is not valid JSON.") from None
    try:
        return msgspec.convert(message, RpcRequest)
    except msgspec.ValidationError as error:
        error_message = f"Send one JSON-RPC request. {format_validation_error(error)}"
        raise RpcError(INVALID_REQUEST, error_message) from None


def convert_params[T](value: object, params_type: type[T]) -> T:
    try:
        return msgspec.convert(value, params_type)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_PARAMS, format_validation_error(error)) from None


def format_validation_error(error: msgspec.ValidationError) -> str:
    """Return the message of `error`, truncated because it may quote the caller's input."""
    return str(error)[:300]


def build_result_message(rpc_request: RpcRequest, result: Json) -> Json:
    return {"jsonrpc": "2.0", "id": rpc_request.id, "result": result}


def build_error_message(rpc_request: RpcRequest | None, error: RpcError) -> Json:
    request_id = None if rpc_request is None or rpc_request.is_notification else rpc_request.id
    return {"jsonrpc": "2.0", "id": request_id, "error": error.body}
