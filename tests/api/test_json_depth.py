"""The limit on JSON nesting, at each route that takes JSON, over real sockets."""

import json
from codecs import BOM_UTF8

import pytest

from anvil.dialects.json_depth import DEPTH_ERROR_MESSAGE, MAX_JSON_DEPTH
from anvil.dialects.request.unparsed import check_unparsed_depth
from anvil.errors.api import ApiError
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from tests.dialects.support import CHAT, RESPONSES, encode_json, make_request, make_tool_exchange
from tests.media.base import MediaGatewayTestCase, build_rpc_request
from tests.media.test_a2a import HEADERS, build_send_params
from tests.multiplexer.base import MultiplexerTestCase, build_recipe_toml

AT_LIMIT = "[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH
DEEP_OBJECT = f'{{"a":{AT_LIMIT}}}'
DEEP_REQUEST = encode_json(make_request(CHAT, extra="@")).replace(b'"@"', AT_LIMIT.encode())
QUALITY_CONFIG = '[quality]\nladder = ["llm.primary"]\n'


def assert_depth_error(response, status=400):
    assert (response.status, response.json["error"]["message"]) == (status, DEPTH_ERROR_MESSAGE)


class GatewayDepthTests(GatewayTestCase):
    def setUp(self):
        self.engine = self.start_fake_llama()
        self.anvil = self.start_gateway(build_single_tier_config(self.engine) + QUALITY_CONFIG)

    async def assert_rejected(self, path, **options):
        assert_depth_error(await self.anvil.post(path, DEEP_REQUEST, **options))
        assert not self.engine.requests

    async def test_chat(self):
        await self.assert_rejected(CHAT)

    async def test_preset(self):
        body = DEEP_REQUEST.replace(b'"llm.primary"', b'"review"')
        assert_depth_error(await self.anvil.post(CHAT, body))
        assert not self.engine.requests
        assert (await self.anvil.send_chat(model="review")).status == 200

    async def test_truncated_arguments_beside_a_call_without_a_function(self):
        tool_calls = [{"function": {"name": "read", "arguments": DEEP_OBJECT[:-1]}}, {}]
        messages = [{"role": "assistant", "tool_calls": tool_calls}]
        assert_depth_error(await self.anvil.send_chat(messages=messages))
        assert not self.engine.requests

    async def test_route(self):
        await self.assert_rejected("/v1/route")

    async def test_admin_keys(self):
        await self.assert_rejected("/v1/admin/keys", token=self.anvil.operator_token)

    async def test_admin_evidence(self):
        await self.assert_rejected("/v1/admin/evidence/preflight", token=self.anvil.operator_token)


class MediaDepthTests(MediaGatewayTestCase):
    def setUp(self):
        super().setUp()
        self.start_media_gateway()

    async def test_mcp(self):
        assert_depth_error(await self.anvil.post("/mcp", DEEP_REQUEST))

    async def test_a2a(self):
        assert_depth_error(await self.anvil.post("/a2a", DEEP_REQUEST, headers=HEADERS), 200)

    async def test_json_in_an_a2a_text_part(self):
        body = build_rpc_request("SendMessage", build_send_params({"text": DEEP_OBJECT}))
        assert_depth_error(await self.anvil.post("/a2a", body, headers=HEADERS), 200)


class MultiplexerDepthTests(MultiplexerTestCase):
    async def test_a_deep_request_loads_no_model(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        assert_depth_error(await multiplexer.post(f"/red{CHAT}", DEEP_REQUEST))
        assert_depth_error(await multiplexer.post("/red/apply-template", DEEP_REQUEST))
        assert multiplexer.read_engine_history() == []


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("prefix", [b"", b" \n", BOM_UTF8])
def test_arguments_are_limited_in_an_unparsed_request(path, prefix):
    check_unparsed_depth(
        path, prefix + encode_json(make_request(path, make_tool_exchange(path, arguments=AT_LIMIT)))
    )
    history = make_tool_exchange(path, arguments=DEEP_OBJECT)
    body = prefix + json.dumps(make_request(path, history)).encode()
    with pytest.raises(ApiError, match="nested too deeply"):
        check_unparsed_depth(path, body)


@pytest.mark.parametrize("name", ["extra", "system", "tools"])
def test_a_duplicate_key_does_not_hide_depth_in_an_unparsed_request(name):
    body = encode_json(make_request(CHAT, **{name: []}))
    deep_field = f'{{"{name}":[{DEEP_OBJECT}],'.encode()
    with pytest.raises(ApiError, match="nested too deeply"):
        check_unparsed_depth(CHAT, deep_field + body[1:])


def test_invalid_tools_do_not_hide_deep_arguments_in_an_unparsed_request():
    body = make_request(CHAT, make_tool_exchange(CHAT, arguments=DEEP_OBJECT), tools=7)
    with pytest.raises(ApiError, match="nested too deeply"):
        check_unparsed_depth(CHAT, encode_json(body))


@pytest.mark.parametrize(
    ("path", "template"),
    [
        (CHAT, '{"messages":null,"messages":[{"tool_calls":[{"function":{"arguments":@}}]}]}'),
        (CHAT, '{"messages":[{"tool_calls":1,"tool_calls":[{"function":{"arguments":@}}]}]}'),
        (CHAT, '{"messages":[{"tool_calls":[{"function":{"arguments":@}},7]}]}'),
        (CHAT, '{"messages":[{"tool_calls":[{"function":{"arguments" : @}}]}]}\0'),
        (CHAT, '{"seed":NaN,"messages":[{"tool_calls":[{"function":{"arguments":@}}]}]}'),
        (CHAT, r'{"messages":[{"content":"\ud83d","tool_calls":[{"function":{"arguments":@}}]}]}'),
        (RESPONSES, '{"input":[{"tool_calls":1,"arguments":@}]}'),
        (RESPONSES, r'{"input":[{"tool_calls":1,"\u0061rgu\u006Dents":@}]}'),
    ],
)
@pytest.mark.parametrize("bracket", ["[", r"\u005b"])
def test_a_failed_decode_does_not_hide_deep_arguments(path, template, bracket):
    def build_body(arguments):
        return template.replace("@", json.dumps(arguments).replace("[", bracket)).encode()

    check_unparsed_depth(path, build_body(AT_LIMIT))
    with pytest.raises(ApiError, match="nested too deeply"):
        check_unparsed_depth(path, build_body(DEEP_OBJECT))


def test_arguments_quoted_in_text_are_not_limited_in_an_unparsed_request():
    body = {"input": json.dumps({"arguments": DEEP_OBJECT})}
    check_unparsed_depth("v1/embeddings", encode_json(body))


def test_a_form_is_not_json():
    check_unparsed_depth("v1/audio/transcriptions", b"--boundary\r\n\r\n" + b"[" * 5000)
