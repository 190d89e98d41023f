"""The typed fields of a failed probe, over real sockets."""

from anvil.config.sections.router import RouterConfig, TierConfig
from anvil.engines.metadata import ProbeError, ProbeFailure
from anvil.engines.probe import EngineProbe
from anvil.testing.gateway import GatewayTestCase
from anvil.testing.llamacpp import Hold, Raw, Response
from anvil.wire.fetch import HttpFetcher


class ProbeFailureTests(GatewayTestCase):
    async def get_probe_error(self, path, response, timeout_s=30):
        engine = self.start_fake_llama(overrides={path: response})
        tier = TierConfig(id="t", base_url=engine.base_url, model="fake", health_path="/health")
        router = RouterConfig(availability_probe_timeout=timeout_s)
        probe = EngineProbe(HttpFetcher(self.reactor), router, tier, engine.url, {})
        with self.assertRaises(ProbeError) as raised:
            await probe.check_health()
            await probe.fetch_metadata(should_match_model=True)
        return raised.exception

    async def test_an_error_status_from_the_health_path(self):
        error = await self.get_probe_error("/health", Response(503))
        assert (error.reason, error.failure) == ("health_http_503", ProbeFailure.HTTP_STATUS)
        assert error.http_status == 503 and error.is_health_check
        assert error.failure.is_engine_unavailable and not error.failure.is_transport_failure

    async def test_a_timeout(self):
        error = await self.get_probe_error("/health", Hold(), timeout_s=0.2)
        assert (error.reason, error.failure) == ("health_transport_timeout", ProbeFailure.TIMEOUT)
        assert error.failure.is_transport_failure

    async def test_a_connection_reset(self):
        error = await self.get_probe_error("/v1/models", Raw(then="reset"))
        assert error.reason == "identity_transport_unreachable"
        assert error.failure is ProbeFailure.CONNECTION and not error.is_health_check

    async def test_an_unlisted_model(self):
        error = await self.get_probe_error("/v1/models", Response(200, {"data": [{"id": "other"}]}))
        assert (error.reason, error.failure) == ("identity_mismatch", ProbeFailure.MODEL_NOT_LISTED)
        assert not error.failure.is_engine_unavailable
