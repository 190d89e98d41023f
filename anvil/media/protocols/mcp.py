"""MCP over streamable HTTP, without sessions: one route serves every protocol revision."""

import base64
import re
from contextlib import suppress

from msgspec import Struct

from anvil import __version__
from anvil.config.value_types import format_suggestion
from anvil.media.caller_api import CallerMediaApi, Identifier
from anvil.media.protocols import jsonrpc, mcp_tools
from anvil.media.protocols.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Json,
    RpcError,
    RpcReply,
    RpcRequest,
)
from anvil.wire.headers import Headers

STATELESS_REVISION = "2026-07-28"
HANDSHAKE_REVISIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
DEFAULT_REVISION = "2025-03-26"  # The last revision whose clients send no version header.
MIN_RESOURCE_LINK_REVISION = "2025-06-18"
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022

META_PREFIX = "io.modelcontextprotocol/"
SERVER_INFO = {"name": "anvil", "version": __version__}
SERVER_DESCRIPTION = {
    "capabilities": {"tools": {}},
    "instructions": "Makes images and videos. List the workflows, run one, then follow its job.",
}
NO_CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}


class _McpInitializeParams(Struct, rename="camel"):
    protocol_version: str


class _McpToolCallParams(Struct):
    name: Identifier
    arguments: Json | None = None


async def handle_request(media_api: CallerMediaApi, headers: Headers, body: bytes) -> RpcReply:
    try:
        rpc_request = jsonrpc.parse_request(body)
    except RpcError as error:
        return RpcReply(400, jsonrpc.build_error_message(None, error))
    if rpc_request.is_notification:
        return RpcReply(202)
    try:
        revision = _resolve_revision(rpc_request, headers)
    except RpcError as error:
        return RpcReply(400, jsonrpc.build_error_message(rpc_request, error))
    try:
        result = await _dispatch_method(media_api, rpc_request, revision)
    except RpcError as error:
        status = 200  # In the handshake revisions, a 404 would mean that the session has expired.
        if revision == STATELESS_REVISION:
            status = 404 if error.code == METHOD_NOT_FOUND else 400
        return RpcReply(status, jsonrpc.build_error_message(rpc_request, error))
    if revision == STATELESS_REVISION:
        result |= {"resultType": "complete", "_meta": {f"{META_PREFIX}serverInfo": SERVER_INFO}}
    return RpcReply(200, jsonrpc.build_result_message(rpc_request, result))


def _resolve_revision(rpc_request: RpcRequest, headers: Headers) -> str:
    params = rpc_request.params or {}
    meta = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
    header_revision = _get_header(headers, b"mcp-protocol-version")
    meta_revision = meta.get(f"{META_PREFIX}protocolVersion")
    if meta_revision is None and rpc_request.method == "initialize":
        return DEFAULT_REVISION
    if meta_revision is None and header_revision != STATELESS_REVISION:
        return _validate_revision(header_revision or DEFAULT_REVISION, HANDSHAKE_REVISIONS)
    capabilities = meta.get(f"{META_PREFIX}clientCapabilities")
    if not isinstance(meta_revision, str) or not isinstance(capabilities, dict):
        message = (
            f"params._meta needs {META_PREFIX}protocolVersion and {META_PREFIX}clientCapabilities."
        )
        raise RpcError(INVALID_PARAMS, message)
    expected_headers = {"MCP-Protocol-Version": meta_revision, "Mcp-Method": rpc_request.method}
    if rpc_request.method == "tools/call" and "name" in params:
        expected_headers["Mcp-Name"] = params["name"]
    for name, value in expected_headers.items():
        if _get_header(headers, name.lower().encode()) != value:
            raise RpcError(HEADER_MISMATCH, f"The {name} header does not match the body.")
    return _validate_revision(meta_revision, (STATELESS_REVISION,))


def _validate_revision(revision: str, supported_revisions: tuple[str, ...]) -> str:
    if revision not in supported_revisions:
        data = {"supported": [STATELESS_REVISION, *HANDSHAKE_REVISIONS], "requested": revision}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version.", data)
    return revision


def _get_header(headers: Headers, name: bytes) -> str | None:
    if (value := headers.get(name)) is None:
        return None
    if name == b"mcp-name" and (base64_match := re.fullmatch(rb"=\?base64\?(.*)\?=", value)):
        with suppress(ValueError):
            return base64.b64decode(base64_match[1], validate=True).decode()
    return value.decode("latin-1")


async def _dispatch_method(
    media_api: CallerMediaApi, rpc_request: RpcRequest, revision: str
) -> Json:
    is_stateless = revision == STATELESS_REVISION
    match rpc_request.method:
        case "server/discover" if is_stateless:
            return {
                "supportedVersions": [STATELESS_REVISION, *HANDSHAKE_REVISIONS],
                **SERVER_DESCRIPTION,
                **NO_CACHE_FIELDS,
            }
        case "initialize" if not is_stateless:
            params = jsonrpc.convert_params(rpc_request.params, _McpInitializeParams)
            is_supported = params.protocol_version in HANDSHAKE_REVISIONS
            negotiated_revision = (
                params.protocol_version if is_supported else HANDSHAKE_REVISIONS[0]
            )
            return {
                "protocolVersion": negotiated_revision,
                "serverInfo": SERVER_INFO,
                **SERVER_DESCRIPTION,
            }
        case "ping" if not is_stateless:
            return {}
        case "tools/list":
            return {"tools": mcp_tools.list_tools(), **(NO_CACHE_FIELDS if is_stateless else {})}
        case "tools/call":
            call_params = jsonrpc.convert_params(rpc_request.params, _McpToolCallParams)
            return await _handle_tool_call(media_api, call_params, revision)
    raise RpcError(METHOD_NOT_FOUND, "Method not found.")


async def _handle_tool_call(
    media_api: CallerMediaApi, params: _McpToolCallParams, revision: str
) -> Json:
    if (tool := mcp_tools.TOOLS.get(params.name)) is None:
        suggestion = format_suggestion(params.name, mcp_tools.TOOLS)
        raise RpcError(INVALID_PARAMS, f"Unknown tool; {suggestion}")
    result = await mcp_tools.call_tool(media_api, tool, params.arguments or {})
    if revision < MIN_RESOURCE_LINK_REVISION:
        result["content"] = [
            block for block in result["content"] if block["type"] != "resource_link"
        ]
    return result
