"""Steps 4 and 5: engine metadata and health checks, over real sockets."""

import trustme
from twisted.internet import ssl

from anvil.testing.client import LoopbackClient
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Hold, Reply, Response

SHORT_PROBE_INTERVAL = "availability_probe_interval = 0.05"
MODEL_ENTRY = {"id": "m", "max_model_len": 4096}


def build_configured_tier(engine, settings="", router=""):
    toml = build_single_tier_config(engine, f"context_limit = 8000\n{settings}", router=router)
    return toml.replace('metadata_source = "upstream"', "")


def make_listing_response(*entries):
    return Response(200, {"data": list(entries)})


def get_live_tier(gateway):
    return gateway.program.gateway.routing.tiers["local"]


def start_tls_engine(test_case, hostname):
    """Return an engine with a certificate for `hostname`, and the tier setting that trusts it."""
    authority, ca_path = trustme.CA(), test_case.make_directory() / "ca.pem"
    authority.cert_pem.write_to_path(ca_path)
    pem = authority.issue_cert(hostname).private_key_and_cert_chain_pem.bytes()
    engine = test_case.start_fake_llama(tls=ssl.PrivateCertificate.loadPEM(pem).options())
    return engine, f'ca_file = "{ca_path}"'


class InvalidMetadataTests(GatewayTestCase):
    async def assert_unavailable(self, probe_response, expected_reason, path="/v1/models"):
        engine = self.start_fake_llama(overrides={"/props": Response(404), path: probe_response})
        gateway = self.start_gateway(build_single_tier_config(engine, "max_output_tokens = 100"))
        response = await gateway.send_chat()
        assert response.status == 503
        assert expected_reason in response.json["error"]["message"]
        assert 0 < int(response.headers["retry-after"]) <= 30
        assert (await gateway.get("/readyz")).status == 503
        assert engine.requests == []

    async def test_an_empty_listing(self):
        response = make_listing_response()
        await self.assert_unavailable(response, "upstream_metadata_model_count")

    async def test_a_listing_with_two_models(self):
        response = make_listing_response(MODEL_ENTRY, MODEL_ENTRY)
        await self.assert_unavailable(response, "upstream_metadata_model_count")

    async def test_an_unprintable_model_id(self):
        response = make_listing_response({"id": "a\nb"})
        await self.assert_unavailable(response, "upstream_metadata_model_invalid")

    async def test_conflicting_context_limits(self):
        response = make_listing_response(MODEL_ENTRY | {"context_length": 1})
        await self.assert_unavailable(response, "context_conflict")

    async def test_a_context_limit_below_the_output_limit(self):
        response = make_listing_response(MODEL_ENTRY | {"max_model_len": 50})
        await self.assert_unavailable(response, "output_limit_conflict")

    async def test_a_boolean_context_limit(self):
        response = make_listing_response({"id": "fake", "max_model_len": True})
        await self.assert_unavailable(response, "context_missing")

    async def test_a_listing_that_is_not_json(self):
        response = Response(200, b"<html>")
        await self.assert_unavailable(response, "identity_malformed")

    async def test_a_deeply_nested_listing(self):
        response = Response(200, b"[" * 50_000)
        await self.assert_unavailable(response, "identity_malformed")

    async def test_an_oversized_listing(self):
        response = Response(200, b" " * 70_000)
        await self.assert_unavailable(response, "identity_oversized")

    async def test_a_listing_with_an_error_status(self):
        response = Response(503)
        await self.assert_unavailable(response, "identity_http_503")

    async def test_props_that_name_another_model(self):
        response = Response(200, {"model_alias": "other"})
        await self.assert_unavailable(response, "identity_mismatch", path="/props")

    async def test_props_with_an_error_status(self):
        response = Response(401)
        await self.assert_unavailable(response, "identity_http_401", path="/props")


class UpstreamMetadataTests(GatewayTestCase):
    async def test_an_alias_follows_its_engine_to_another_model(self):
        engine = self.start_fake_llama(model="/models/first.gguf", context=4096)
        gateway = self.start_gateway(build_single_tier_config(engine, router=SHORT_PROBE_INTERVAL))
        assert (await gateway.get("/v1/models/llm.primary")).json["context_window"] == 4096
        old_fingerprint = get_live_tier(gateway).served_model.fingerprint
        await engine.restart(model="second", context=8192)
        await self.wait_until(lambda: get_live_tier(gateway).served_model.model == "second")
        await gateway.send_chat()
        assert engine.requests[-1].json["model"] == "second"
        assert (await gateway.get("/v1/models")).json["data"][0]["context_window"] == 8192
        assert get_live_tier(gateway).served_model.fingerprint != old_fingerprint

    async def test_concurrent_requests_at_startup_share_one_probe(self):
        engine = self.start_fake_llama(overrides={"/v1/models": Hold()})
        gateway = self.start_gateway(
            build_single_tier_config(engine, router="availability_probe_timeout = 30")
        )
        burst = [gateway.send_chat() for _ in range(5)]
        await self.wait_until(
            lambda: len(gateway.program.server.connections) == 5 and engine.probes
        )
        engine.release()
        assert [(await pending).status for pending in burst] == [200] * 5
        assert [probe.path for probe in engine.probes] == ["/v1/models", "/props"]

    async def test_a_refused_connection_makes_the_tier_unavailable_immediately(self):
        engine = self.start_fake_llama()
        gateway = self.start_gateway(
            build_single_tier_config(engine, router="availability_probe_interval = 1000")
        )
        assert (await gateway.get("/readyz")).status == 200
        await engine.stop()
        assert (await gateway.send_chat()).error_code == "tier_unreachable"
        assert (await gateway.send_chat()).error_code == "tier_unavailable"

    async def test_expired_metadata_rejects_new_requests_but_not_running_ones(self):
        engine = self.start_fake_llama(default=Reply("one two", hold_after=1))
        gateway = self.start_gateway(
            build_single_tier_config(
                engine, router=f"{SHORT_PROBE_INTERVAL}\navailability_probe_timeout = 0.3"
            )
        )
        running = gateway.send_chat(stream=True)
        request = await engine.wait_for_request()
        engine.overrides["/v1/models"] = Hold()
        await self.wait_until(lambda: get_live_tier(gateway).get_outage_error())
        assert (await gateway.send_chat()).status == 503
        request.release()
        assert (await running).text == "one two"

    async def test_a_sleeping_engine_is_ready_and_only_inference_wakes_it(self):
        engine = self.start_fake_llama()
        props = await LoopbackClient(self.reactor, engine.url).get("/props")
        engine.overrides["/props"] = Response(200, props.json | {"is_sleeping": True})
        gateway = self.start_gateway(
            build_single_tier_config(
                engine, 'max_concurrency = "auto"', router=SHORT_PROBE_INTERVAL
            )
        )
        for path in ("/readyz", "/v1/models", "/metrics"):
            assert (await gateway.get(path)).status == 200
        body = {"model": "llm.primary", "messages": [{"role": "user", "content": "Hello"}]}
        assert (await gateway.post("/v1/messages/count_tokens", body)).status == 200
        assert {probe.path for probe in engine.probes} == {"/v1/models", "/props"}
        assert engine.requests == []
        assert (await gateway.send_chat()).status == 200

    async def test_one_slow_probe_of_a_busy_engine_does_not_empty_its_queue(self):
        engine = self.start_fake_llama(default=Hold())
        router = "availability_probe_interval = 600\navailability_probe_timeout = 0.5"
        gateway = self.start_gateway(
            build_single_tier_config(engine, "max_concurrency = 1", router=router)
        )
        running, queued = gateway.send_chat(), gateway.send_chat()
        request = await engine.wait_for_request()
        await self.wait_until(lambda: get_live_tier(gateway).admission_queue.queued_count)
        engine.overrides["/v1/models"], engine.default = Hold(), "Next."
        await get_live_tier(gateway).members[0].monitor.run_fresh_probe()
        request.release()
        assert [(await pending).status for pending in (running, queued)] == [200, 200]

    async def test_auto_concurrency_is_the_engines_slots_and_a_path_prefix_is_kept(self):
        engine = self.start_fake_llama(slots=3, prefix="/coder")
        gateway = self.start_gateway(
            build_single_tier_config(engine, 'max_concurrency = "auto"\nhealth_path = "/health"')
        )
        assert (await gateway.send_chat()).status == 200
        assert get_live_tier(gateway).admission_queue.max_concurrency == 3


class ConfiguredMetadataTests(GatewayTestCase):
    async def test_a_health_probe_timeout_marks_only_an_idle_engine_down(self):
        engine = self.start_fake_llama()
        router = f"{SHORT_PROBE_INTERVAL}\navailability_probe_timeout = 0.3"
        gateway = self.start_gateway(
            build_configured_tier(engine, 'model = "fake"\nhealth_path = "/health"', router)
        )
        engine.script(Hold())
        running = gateway.send_chat()
        request = await engine.wait_for_request()
        engine.overrides["/health"] = Hold()
        await (await engine.wait_for_probe("/health")).hung_up()
        await engine.wait_for_probe("/health")
        assert (await gateway.send_chat()).status == 200
        request.release()
        await running
        await self.wait_until(lambda: get_live_tier(gateway).get_outage_error())
        assert "health_transport_timeout" in (await gateway.send_chat()).json["error"]["message"]

    async def test_a_tier_without_a_health_check_is_always_tried(self):
        engine = self.start_fake_llama()
        await engine.stop()
        gateway = self.start_gateway(build_configured_tier(engine, 'model = "any"'))
        assert (await gateway.send_chat()).error_code == "tier_unreachable"
        assert get_live_tier(gateway).served_model.is_declared
        assert (await gateway.get("/readyz")).status == 503
        engine.start()
        assert (await gateway.send_chat()).status == 200

    async def test_a_single_listed_model_is_used_and_an_unlisted_one_is_an_outage(self):
        engine = self.start_fake_llama(model="only")
        await self.start_gateway(build_configured_tier(engine)).send_chat()
        assert engine.requests[0].json["model"] == "only"
        gateway = self.start_gateway(
            build_configured_tier(engine, 'model = "other"\nmodel_identity = true')
        )
        assert "identity_mismatch" in (await gateway.send_chat()).json["error"]["message"]

    async def test_the_fingerprint_follows_the_model_and_not_the_capacity_or_a_restart(self):
        engine = self.start_fake_llama()

        async def get_fingerprint(settings=""):
            gateway = self.start_gateway(
                build_configured_tier(engine, f'model = "fake"\n{settings}')
            )
            serving_state = await gateway.get("/v1/admin/survey", token=gateway.operator_token)
            return serving_state.json["aliases"]["llm.primary"]["tier"]["fingerprint"]

        initial_fingerprint = await get_fingerprint()
        await engine.restart(slots=1)
        assert await get_fingerprint("max_concurrency = 2") == initial_fingerprint
        assert await get_fingerprint("extra_body = { top_k = 1 }") != initial_fingerprint
        engine.size += 1
        assert await get_fingerprint() != initial_fingerprint

    async def send_over_tls(self, hostname, *, is_trusted):
        engine, ca_setting = start_tls_engine(self, hostname)
        settings = f'model = "fake"\n{ca_setting if is_trusted else ""}'
        gateway = self.start_gateway(build_configured_tier(engine, settings))
        return engine, await gateway.send_chat(stream=True)

    async def assert_certificate_rejected(self, hostname, *, is_trusted):
        engine, response = await self.send_over_tls(hostname, is_trusted=is_trusted)
        assert response.status != 200 and not engine.requests
        assert "certificate" in response.json["error"]["message"]

    async def test_a_trusted_certificate_is_accepted(self):
        engine, response = await self.send_over_tls("127.0.0.1", is_trusted=True)
        assert response.status == 200 and engine.requests

    async def test_an_untrusted_certificate_is_rejected(self):
        await self.assert_certificate_rejected("127.0.0.1", is_trusted=False)

    async def test_a_certificate_for_another_host_is_rejected(self):
        await self.assert_certificate_rejected("other.invalid", is_trusted=True)
