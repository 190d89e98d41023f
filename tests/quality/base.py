"""A test case with a ladder of three fake engines, and request builders for every dialect."""

from anvil.testing.gateway import GatewayTestCase
from tests.quality.configs import LADDER, PRICES, ROUTES, make_cloud_tier_toml, make_tier_toml

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "find_file", "parameters": SCHEMA}}],
    "messages": [{"name": "find_file", "input_schema": SCHEMA}],
    "responses": [{"type": "function", "name": "find_file", "parameters": SCHEMA}],
}
DIALECT_NAMES = list(PATHS)
REFUSAL = "Sorry, I can't help with that."


def build_request(dialect, model, prompt="Hello", *, limit=4000, tools=False, **fields):
    messages = [{"role": "user", "content": prompt}]
    if dialect == "responses":
        body = {"input": messages, "max_output_tokens": limit}
    else:
        body = {"messages": messages, "max_tokens": limit}
    tool_fields = {"tools": TOOLS[dialect]} if tools else {}
    return PATHS[dialect], {"model": model, **body, **tool_fields, **fields}


class LadderTestCase(GatewayTestCase):
    def setUp(self):
        self.fast = self.start_fake_llama(model="fast-model", default="From fast.")
        self.heavy = self.start_fake_llama(model="heavy-model", default="From heavy.")
        self.cloud = self.start_fake_llama(model="cloud-model", default="From cloud.")

    def build_config(
        self, extra_toml="", *, fast="", heavy="", prices=PRICES, preamble="", ladder=LADDER
    ):
        tiers = (
            make_tier_toml("fast", self.fast.base_url, extra_toml=fast)
            + make_tier_toml("heavy", self.heavy.base_url, context=32768, extra_toml=heavy)
            + make_cloud_tier_toml(self.cloud.base_url, extra_toml=prices)
        )
        return f"{preamble}\n{tiers}{ROUTES}{ladder}{extra_toml}"

    def start_ladder(self, extra_toml="", *, directory=None, **settings):
        config_text = self.build_config(extra_toml, **settings)
        self.anvil = self.start_gateway(config_text, directory=directory)
        return self.anvil

    def send_chat(self, model="anvil/review", prompt="Hello", **fields):
        return self.anvil.send_chat(prompt, model=model, **fields)

    def open_request(self, model="anvil/review", dialect="chat", **fields):
        return self.anvil.open_request("POST", *build_request(dialect, model, **fields))

    async def fetch_route(self, model="anvil/review", prompt="Hello", **fields):
        _, body = build_request("chat", model, prompt, **fields)
        response = await self.anvil.post("/v1/route", body)
        assert response.status == 200, response.body
        return response.json

    def count_engine_requests(self):
        """Return the request counts of the fast, heavy and cloud engines, in that order."""
        return [len(llama.requests) for llama in (self.fast, self.heavy, self.cloud)]

    def get_failed_checks(self):
        return [attempt.failed_check for attempt in self.anvil.records[-1].attempts]

    def get_attempt_outcomes(self):
        return [(attempt.alias, attempt.outcome) for attempt in self.anvil.records[-1].attempts]
