"""The official SDKs against a running gateway and the fake engine."""

import re
import wave
from io import BytesIO

import anthropic
import openai
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Reply, ToolCall, error
from tests.dialects.sdk_clients import create_sdk_client
from tests.dialects.support import (
    ALIAS,
    MESSAGES,
    RESPONSES,
    load_recorded_requests,
    make_tool,
    make_user_message,
)
from tests.parametrize import parametrize_method

RECORDED = load_recorded_requests()
TOOL_CALL_RESPONSE = Reply(
    "Looking.", reasoning="Hm.", tool_calls=[ToolCall("stat", {"f": "oak.c"})]
)


class SdkIntegrationTests(GatewayTestCase):
    def setUp(self):
        self.engine = self.start_fake_llama(modalities=["vision"])
        audio = "".join(
            f"""
            [[router.audio_routes]]
            id = "{name}"
            purpose = "{purpose}"
            model = "{name}"
            base_url = "{self.engine.base_url}"
            """
            for name, purpose in (("transcriber", "stt"), ("synthesizer", "tts"))
        )
        self.anvil = self.start_gateway(build_single_tier_config(self.engine) + audio)
        self.openai = create_sdk_client(openai.OpenAI, f"{self.anvil.url}/v1")
        self.anthropic = create_sdk_client(anthropic.Anthropic, self.anvil.url)
        self.pool = ThreadPool(0, 1)
        self.pool.start()
        for stop in (self.openai.close, self.anthropic.close, self.pool.stop):
            self.addCleanup(stop)

    def run_in_thread(self, function, **arguments):
        return deferToThreadPool(self.reactor, self.pool, function, **arguments)

    async def test_anthropic_sdk_receives_and_replays_a_tool_call(self):
        def send_request(messages):
            arguments = {"model": ALIAS, "max_tokens": 99, "tools": [make_tool(MESSAGES)]}
            with self.anthropic.messages.stream(messages=messages, **arguments) as stream:
                return stream.get_final_message()

        self.engine.script(TOOL_CALL_RESPONSE, "It is 4 KB.")
        first = await self.run_in_thread(send_request, messages=[make_user_message("Size?")])
        result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "4 KB"}
        history = [
            make_user_message("Size?"),
            {"role": "assistant", "content": first.content},
            make_user_message([result]),
        ]
        second = await self.run_in_thread(send_request, messages=history)
        assert second.content[0].text == "It is 4 KB."
        _, assistant_message, tool_message = self.engine.requests[1].json["messages"]
        assert assistant_message["reasoning_content"] == "Hm."
        assert assistant_message["tool_calls"][0]["id"] == tool_message["tool_call_id"]

    async def test_openai_sdk_receives_and_replays_a_responses_tool_call(self):
        def send_request(items):
            arguments = {"model": ALIAS, "input": items, "tools": [make_tool(RESPONSES)]}
            with self.openai.responses.stream(**arguments) as stream:
                return stream.get_final_response()

        self.engine.script(TOOL_CALL_RESPONSE, "It is 4 KB.")
        output = (await self.run_in_thread(send_request, items=[make_user_message("Size?")])).output
        result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "4 KB"}
        second = await self.run_in_thread(
            send_request, items=[make_user_message("Size?"), *output, result]
        )
        assert second.output_text == "It is 4 KB."
        assert self.engine.requests[1].json["messages"][1]["reasoning_content"] == "Hm."

    async def test_an_overflow_in_a_stream_is_an_http_error(self):
        self.engine.script(
            error(400, "too big", "exceed_context_size_error", n_prompt_tokens=9, n_ctx=8)
        )
        arguments = {
            "model": ALIAS,
            "max_tokens": 9,
            "messages": [make_user_message("Hi")],
            "stream": True,
        }
        deferred = self.run_in_thread(self.anthropic.messages.create, **arguments)
        assert "prompt is too long: 9" in str(
            await self.assertFailure(deferred, anthropic.BadRequestError)
        )

    @parametrize_method(**{re.sub(r"\W", "_", name): case for name, case in RECORDED.items()})
    async def test_a_recorded_request_succeeds(self, path, body):
        response = await self.anvil.post(path, body | {"model": ALIAS})
        assert (response.status, response.is_complete) == (200, True), response.body

    async def test_concurrent_token_counts_send_no_generation_request(self):
        path, body = RECORDED["claude-code/extra-count-tokens"]
        for response in [self.anvil.post(f"{path}?beta=true", body) for _ in range(60)]:
            assert (await response).json["input_tokens"] > 10
        assert self.engine.requests == []
        assert (await self.anvil.send_chat()).status == 200

    async def test_audio_is_transcribed(self):
        self.engine.script("Good morning.")
        audio_file = ("a.wav", bytes(range(256)) * 99, "audio/wav")
        create = self.openai.audio.transcriptions.create
        assert (
            await self.run_in_thread(create, model="transcriber", file=audio_file, language="en")
        ).text == "Good morning."
        assert audio_file[1] in self.engine.requests[0].body
        assert b'name="language"\r\n\r\nen' in self.engine.requests[0].body

    async def test_speech_is_synthesized(self):
        response = await self.run_in_thread(
            self.openai.audio.speech.create, model="synthesizer", voice="alloy", input="Hello"
        )
        assert response.response.headers["content-type"] == "audio/wav"
        with wave.open(BytesIO(response.content)) as audio_file:
            assert audio_file.getnframes() == 800

    async def test_model_of_another_surface_returns_404(self):
        assert (
            await self.anvil.post("/v1/audio/speech", {"model": ALIAS, "input": "a"})
        ).status == 404
        assert (await self.anvil.send_chat(model="synthesizer")).status == 404
        assert self.engine.requests == []
