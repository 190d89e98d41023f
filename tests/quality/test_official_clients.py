"""The official SDKs parse a reply that was buffered and replayed after one escalation."""

import anthropic
import openai
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

from anvil.testing.llamacpp import Reply, ToolCall
from tests.quality.base import REFUSAL, LadderTestCase, build_request


class PresetOfficialClientTests(LadderTestCase):
    def setUp(self):
        super().setUp()
        self.start_ladder()
        self.fast.default = REFUSAL
        call = ToolCall("find_file", {"name": "a.py"})
        self.heavy.default = Reply("Looking.", reasoning="Hm.", tool_calls=[call])

    def fetch_final_result(self, client, resource, dialect, method_name):
        def send_request():
            _, body = build_request(dialect, "review", tools=True)
            with client, resource.stream(**body) as stream:
                return getattr(stream, method_name)()

        pool = ThreadPool(0, 1)
        pool.start()
        self.addCleanup(pool.stop)
        return deferToThreadPool(self.reactor, pool, send_request)

    async def test_the_anthropic_sdk_parses_the_messages_stream(self):
        client = anthropic.Anthropic(base_url=self.anvil.url, api_key="none", max_retries=0)
        message = await self.fetch_final_result(
            client, client.messages, "messages", "get_final_message"
        )
        text, call = message.content[-2:]
        assert (text.text, call.input) == ("Looking.", {"name": "a.py"})
        assert message.stop_reason == "tool_use" and message.usage.output_tokens > 0

    async def test_the_openai_sdk_parses_the_responses_stream(self):
        client = openai.OpenAI(base_url=f"{self.anvil.url}/v1", api_key="none", max_retries=0)
        response = await self.fetch_final_result(
            client, client.responses, "responses", "get_final_response"
        )
        assert (response.output_text, response.status) == ("Looking.", "completed")
        assert response.output[-1].arguments == '{"name": "a.py"}'
