"""A gateway with one single-engine tier and one tier of two replicas, for the API tests."""

from anvil.testing.gateway import GatewayTestCase

CHAT_PATH = "/v1/chat/completions"
TRANSITION_PATH = "/v1/admin/transition"
OWNER_TOKEN = "canary-owner-52"
ENGINE_KEY = "canary-up-71"


def build_two_tier_config(
    single_engine, replica_a, replica_b, server='auth_env = "TEST_OWNER"', extra_config=""
):
    return f"""
        [server]
        {server}
        [[router.tiers]]
        id = "solo"
        base_url = "{single_engine.base_url}"
        auth_env = "TEST_ENGINE_KEY"
        metadata_source = "upstream"
        max_concurrency = 1
        max_output_tokens = 512
        params.capacity.gpu_name = "RTX 5090"
        [[router.tiers]]
        id = "pair"
        model = "fake"
        context_limit = 8192
        replicas = [
            {{ id = "a", base_url = "{replica_a.base_url}", max_concurrency = 2 }},
            {{ id = "b", base_url = "{replica_b.base_url}", max_concurrency = 2 }},
        ]
        [router.model_routes]
        llm.primary = "solo"
        llm.quick = "solo"
        llm.heavy = "pair"
        {extra_config}
    """


def build_chat_body(model="llm.primary", **fields):
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}], **fields}


class TwoTierTestCase(GatewayTestCase):
    def setUp(self):
        self.set_environment({"TEST_OWNER": OWNER_TOKEN, "TEST_ENGINE_KEY": ENGINE_KEY})
        self.single_engine = self.start_fake_llama()
        self.replica_a = self.start_fake_llama()
        self.replica_b = self.start_fake_llama()

    def start_two_tier_gateway(self, directory=None, **options):
        gateway = self.start_gateway(
            build_two_tier_config(self.single_engine, self.replica_a, self.replica_b, **options),
            directory=directory,
        )
        gateway.token = OWNER_TOKEN
        return gateway

    async def restart_gateway(self, gateway, **options):
        await gateway.stop_gateway()
        return self.start_two_tier_gateway(gateway.config_path.parent, **options)

    def post_transition(self, gateway, action, target, **fields):
        body = {"action": action, "tier_id": target, "confirm": True, "dry_run": False, **fields}
        return gateway.post(TRANSITION_PATH, body, token=gateway.operator_token)

    async def apply_transition(self, gateway, action, target, **fields):
        """Post a confirmed transition, and return the `result` of its response."""
        return (await self.post_transition(gateway, action, target, **fields)).json["result"]

    def add_key(self, gateway, name, **permissions):
        return gateway.post(
            "/v1/admin/keys", {"name": name, **permissions}, token=gateway.operator_token
        )

    async def create_token(self, gateway, name, **permissions):
        return (await self.add_key(gateway, name, **permissions)).json["key"]

    def revoke_key(self, gateway, name):
        return gateway.open_request(
            "DELETE", f"/v1/admin/keys/{name}", token=gateway.operator_token
        ).wait_until_closed()

    async def get_tier_states(self, gateway):
        status = (await gateway.get("/v1/router/status")).json
        return {tier["id"]: tier for tier in status["tiers"]}
