import os
import signal
from unittest.mock import patch

import pytest
from pytest_twisted import blockon, ensureDeferred
from twisted.internet import reactor
from twisted.internet.defer import Deferred

from anvil.auth.client_keys import KeyPermissions
from anvil.engines import metadata
from anvil.gateway.exchange import START_FAILED_MESSAGE
from anvil.testing.gateway import build_single_tier_config
from tests.multiplexer.base import (
    SCRIPTED_ENGINE_COMMAND,
    MultiplexerTestCase,
    RunningMultiplexer,
    build_chat_body,
    build_recipe_toml,
    build_tier_toml,
)
from tests.multiplexer.test_process import is_running

TWO_RECIPES_TOML = build_recipe_toml("red") + build_recipe_toml("blue")
GPU_TOML = '[[serves.gpus]]\nid = "gpu0"\nuuid = "GPU-1234"\nvram_mib = 100\n'


class ModelSwapTests(MultiplexerTestCase):
    async def test_alternating_requests_are_grouped_and_reach_the_requested_model(self):
        multiplexer = self.start_multiplexer(TWO_RECIPES_TOML)
        names = ["red", "blue"] * 8
        responses = [
            multiplexer.open_chat_request(name, note=f"é {index}")
            for index, name in enumerate(names)
        ]
        for index, (name, response) in enumerate(zip(names, responses, strict=True)):
            assert (await response.wait_until_closed()).text == name
            assert response.json["request_body"] == build_chat_body(note=f"é {index}")
        assert multiplexer.read_engine_history() == ["+red", "-red", "+blue"]

    async def test_a_stream_is_drained_before_its_model_is_stopped(self):
        multiplexer = self.start_multiplexer("turn_s = 0" + TWO_RECIPES_TOML)
        red = await multiplexer.open_held_stream("red")
        blue = multiplexer.open_chat_request("blue")
        await self.wait_until(lambda: multiplexer.get_recipe_state("blue")["waiting"])
        assert multiplexer.read_engine_history() == ["+red"]
        multiplexer.release_engines()
        assert (await blue.wait_until_closed()).text == "blue"
        assert red.is_complete and red.body.endswith(b"[DONE]\n\n")

    async def test_a_client_disconnect_frees_the_gpu_in_any_phase(self):
        multiplexer = self.start_multiplexer(TWO_RECIPES_TOML)
        red = await multiplexer.open_held_stream("red")
        queued_response = multiplexer.open_chat_request("blue")
        await self.wait_until(lambda: multiplexer.get_recipe_state("blue")["waiting"])
        queued_response.abort_connection()
        await self.wait_until(lambda: not multiplexer.get_recipe_state("blue")["waiting"])
        red.abort_connection()
        assert (await multiplexer.send_chat("blue")).text == "blue"

    async def test_models_that_fit_share_a_gpu_and_receive_its_uuid(self):
        settings = 'gpu = "gpu0"\nvram_mib = 50\nenv = { OWN = "at {port}" }'
        multiplexer = self.start_multiplexer(
            GPU_TOML + build_recipe_toml("red", settings) + build_recipe_toml("blue", settings)
        )
        await multiplexer.send_chat("red")
        await multiplexer.send_chat("blue")
        assert multiplexer.read_engine_history() == ["+red", "+blue"]
        process_info = (await multiplexer.get("/red/self?a=b%20c")).json
        assert process_info["env"]["CUDA_VISIBLE_DEVICES"] == "GPU-1234"
        assert process_info["env"]["OWN"].removeprefix("at ").isdecimal()
        assert process_info["path"] == "/self?a=b+c"

    async def test_an_engine_without_a_health_path_is_ready_once_it_lists_its_models(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red", "", "--health", "/elsewhere"))
        assert (await multiplexer.send_chat("red")).text == "red"

    async def test_an_idle_model_is_unloaded_despite_probes(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red", "idle_unload_s = 0.05"))
        await multiplexer.send_chat("red")
        while (await multiplexer.get("/red/self")).status != 503:
            pass
        assert (await multiplexer.send_chat("red")).text == "red"
        assert multiplexer.read_engine_history() == ["+red", "-red", "+red"]

    async def test_the_queue_and_the_wait_are_bounded(self):
        multiplexer = self.start_multiplexer(
            "max_wait_s = 0.3\nmax_queue = 1" + build_recipe_toml("red", "", "--slow", "")
        )
        first, second = multiplexer.open_chat_request("red"), multiplexer.open_chat_request("red")
        await second.wait_until_closed()
        assert (second.status, second.error_code) == (503, "recipe_queue_full")
        await first.wait_until_closed()
        assert (first.status, first.error_code) == (503, "recipe_wait_timeout")


class MultiplexerFailureTests(MultiplexerTestCase):
    async def test_a_failed_start_shows_the_redacted_log_and_can_be_retried(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red", "", "--api-key", "hunter2"))
        (multiplexer.directory / "broken").touch()
        response = await multiplexer.send_chat("red")
        assert (response.status, response.error_code) == (503, "recipe_start_failed")
        message = response.json["error"]["message"]
        assert "exited with status 1" in message and "cannot allocate" in message
        assert "--api-key [secret]" in message
        assert multiplexer.get_recipe_state("red")["failed"]
        (multiplexer.directory / "broken").unlink()
        assert (await multiplexer.send_chat("red")).text == "red"

    async def test_an_engine_that_never_becomes_healthy_is_stopped(self):
        multiplexer = self.start_multiplexer(
            build_recipe_toml("red", "start_timeout_s = 0.2", "--slow", "")
        )
        response = await multiplexer.send_chat("red")
        assert "did not answer /health within 0.2 s" in response.json["error"]["message"]
        assert multiplexer.get_recipe_state("red")["state"] == "unloaded"

    async def test_a_crash_aborts_the_stream_and_the_next_request_reloads(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        response = await multiplexer.send_chat("red", stream=True, crash=True)
        assert (response.status, response.is_complete) == (200, False)
        await self.wait_until(lambda: multiplexer.get_recipe_state("red")["state"] == "unloaded")
        logs = (
            await multiplexer.get("/v1/admin/recipes/red/logs", token=multiplexer.operator_token)
        ).json
        assert (logs["lines"][-1], logs["failure"]) == ("out of memory", "exited with status 9")
        assert (await multiplexer.send_chat("red")).text == "red"

    async def test_removing_a_recipe_rejects_every_queued_request(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red", "", "--slow", ""))
        responses = [multiplexer.open_chat_request("red") for _ in range(256)]
        await self.wait_until(lambda: multiplexer.get_recipe_state("red")["waiting"] == 256)
        await multiplexer.reload_config(build_recipe_toml("blue"))
        assert {(await response.wait_until_closed()).error_code for response in responses} == {
            "recipe_removed"
        }

    async def test_an_engine_error_is_forwarded(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        assert (await multiplexer.send_chat("red", status=418)).status == 418

    async def test_an_unknown_recipe_error_suggests_the_closest_id(self):
        response = await self.start_multiplexer(TWO_RECIPES_TOML).send_chat("blu")
        assert response.status == 404 and "did you mean blue?" in response.json["error"]["message"]


class RecipeListingTests(MultiplexerTestCase):
    async def fetch_engine_metadata(self, multiplexer, name):
        [entry] = metadata.parse_model_listing((await multiplexer.get(f"/{name}/v1/models")).body)
        return metadata.build_metadata(entry, (await multiplexer.get(f"/{name}/props")).json)

    async def test_probes_are_answered_while_the_engine_is_unresponsive(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        stream = await multiplexer.open_held_stream("red")
        pid = (await multiplexer.get("/red/self")).json["pid"]
        os.kill(pid, signal.SIGSTOP)
        assert (await multiplexer.get("/red/health")).status == 200
        assert (await self.fetch_engine_metadata(multiplexer, "red")).context_limit == 3000
        os.kill(pid, signal.SIGCONT)
        multiplexer.release_engines()
        assert (await stream.wait_until_closed()).is_complete

    async def test_a_load_updates_the_context_but_not_the_identity(self):
        self.set_environment({"RED_KEY": "hunter2"})
        multiplexer = self.start_multiplexer(
            build_recipe_toml(
                "red", 'auth_env = "RED_KEY"', "--max-model-len", "4000", "--api-key", "hunter2"
            )
        )
        before_load = await self.fetch_engine_metadata(multiplexer, "red")
        await multiplexer.post_recipe_action("red", "load")
        await multiplexer.post_recipe_action("red", "unload")
        after_load = await self.fetch_engine_metadata(multiplexer, "red")
        assert (before_load.context_limit, after_load.context_limit) == (4000, 3000)
        assert (before_load.model, before_load.identity) == (after_load.model, after_load.identity)

    async def test_the_model_name_is_rewritten_to_the_engines_name(self):
        await self.assert_engine_receives_model("red", expected_model="org/Red")

    async def test_another_model_name_is_forwarded_unchanged(self):
        await self.assert_engine_receives_model("an-adapter", expected_model="an-adapter")

    async def assert_engine_receives_model(self, requested_model, expected_model):
        command = [*SCRIPTED_ENGINE_COMMAND, "--name", "org/Red", "--port", "{port}"]
        multiplexer = self.start_multiplexer(build_recipe_toml("red", command=command))
        response = await multiplexer.send_chat("red", model=requested_model)
        assert response.json["request_body"] == build_chat_body(expected_model)


class MultiplexerAdminTests(MultiplexerTestCase):
    async def test_a_reload_keeps_unchanged_recipes_and_drains_changed_ones(self):
        multiplexer = self.start_multiplexer(
            build_recipe_toml("red", "")
            + build_recipe_toml("blue", "")
            + build_recipe_toml("old", "")
        )
        await multiplexer.post_recipe_action("red", "load")
        await multiplexer.post_recipe_action("old", "load")
        blue = await multiplexer.open_held_stream("blue")
        await multiplexer.reload_config(
            build_recipe_toml("red", "idle_unload_s = 99")
            + build_recipe_toml("blue", "", "--name", "navy")
        )
        navy = multiplexer.open_chat_request("blue")
        await self.wait_until(
            lambda: (
                multiplexer.get_recipe_state("blue")["waiting"]
                and "-old" in multiplexer.read_engine_history()
            )
        )
        multiplexer.release_engines()
        assert (await navy.wait_until_closed()).text == "navy"
        assert blue.is_complete
        expected_history = ["+red", "+old", "+blue", "-old", "-blue", "+navy"]
        assert multiplexer.read_engine_history() == expected_history

    async def test_a_reload_that_fails_while_reading_model_files_changes_nothing(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        await multiplexer.post_recipe_action("red", "load")
        multiplexer.write_config(build_recipe_toml("blue"))
        with (
            patch(
                "anvil.multiplexer.multiplexer.build_launch_spec", side_effect=OSError("read error")
            ),
            self.assertRaises(OSError),
        ):
            multiplexer.program.reload_config()
        assert (await multiplexer.send_chat("red")).status == 200
        assert multiplexer.get_recipe_state("red")["loads"] == 1

    async def test_a_reload_detects_new_weights(self):
        directory = self.make_directory()
        toml = build_recipe_toml("red", "preload = true", "-m", "red.gguf")
        (directory / "red.gguf").write_text("one")
        multiplexer = self.start_multiplexer(toml, directory)
        await self.wait_until(lambda: multiplexer.get_recipe_state("red")["state"] == "ready")
        before = await multiplexer.get("/red/v1/models")
        (directory / "red.gguf").write_text("another")
        await multiplexer.reload_config(toml)
        await self.wait_until(lambda: multiplexer.read_engine_history() == ["+red", "-red", "+red"])
        assert (await multiplexer.get("/red/v1/models")).json != before.json

    async def test_a_reload_of_an_invalid_config_changes_nothing(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        response = await multiplexer.reload_config(build_recipe_toml("red", "colour = 1"))
        assert response.status == 422
        multiplexer.listen_port = 1
        response = await multiplexer.reload_config("")
        assert "restart the multiplexer" in response.json["error"]["message"]
        assert (await multiplexer.send_chat("red")).text == "red"

    async def test_an_unload_responds_after_the_engine_drains_and_exits(self):
        multiplexer = self.start_multiplexer(build_recipe_toml("red"))
        stream = await multiplexer.open_held_stream("red")
        pid = (await multiplexer.get("/red/self")).json["pid"]
        unloading = multiplexer.post_recipe_action("red", "unload")
        await multiplexer.get("/health")
        multiplexer.release_engines()
        assert (await unloading).json["state"] == "unloaded"
        assert stream.is_complete and not is_running(pid)


class MultiplexerGatewayTests(MultiplexerTestCase):
    def start_services(self):
        multiplexer = self.start_multiplexer(
            build_recipe_toml("red", 'gpu = "gpu0"\ncontext_limit = 2000')
        )
        routes = '[router.model_routes]\nllm.primary = "red"\n'
        return multiplexer, self.start_gateway(
            multiplexer.config_path.read_text() + build_tier_toml("red", multiplexer.url) + routes
        )

    async def test_a_cold_recipe_answers_its_first_request_and_keeps_its_fingerprint(self):
        multiplexer, gateway = self.start_services()
        before = await gateway.get("/v1/admin/survey", token=gateway.operator_token)
        assert before.json["tiers"]["red"]["problem"] is None
        assert not multiplexer.read_engine_history()
        assert (await gateway.send_chat(stream=True)).text == "red"
        second_gateway = self.start_gateway(gateway.config_path.read_text())
        after = await second_gateway.get("/v1/admin/survey", token=second_gateway.operator_token)
        assert after.json["tiers"]["red"] == before.json["tiers"]["red"]

    async def test_a_failed_start_reaches_the_caller_and_is_not_classified_as_overflow(self):
        multiplexer, gateway = self.start_services()
        (multiplexer.directory / "broken").touch()
        response = await gateway.send_chat()
        assert (response.status, response.error_code) == (503, "recipe_start_failed")
        assert "cannot allocate" in response.json["error"]["message"]

    async def test_a_start_failure_is_redacted_for_a_client_key(self):
        multiplexer, gateway = self.start_services()
        (multiplexer.directory / "broken").touch()
        gateway.token = gateway.program.authenticator.key_store.add_key(KeyPermissions("guest"))
        response = await gateway.send_chat()
        assert (response.status, response.error_code) == (503, "recipe_start_failed")
        assert response.json["error"]["message"] == START_FAILED_MESSAGE

    async def test_the_gateway_lists_recipes(self):
        multiplexer, gateway = self.start_services()
        await multiplexer.post_recipe_action("red", "load")
        listing = await gateway.get("/v1/serves")
        [row] = listing.json["data"]
        assert (row["id"], row["state"], row["gpus"]) == ("red", "ready", ["gpu0"])
        assert b"scripted_engine" not in listing.body
        await multiplexer.program.listeners.stop_listening()
        assert (await gateway.get("/v1/serves")).json["data"][0]["state"] == "unreachable"

    async def test_a_gateway_without_serves_lists_none(self):
        gateway = self.start_gateway(build_single_tier_config(self.start_fake_llama()))
        assert (await gateway.get("/v1/serves")).json["data"] == []


@pytest.fixture
def multiplexer(tmp_path):
    multiplexer = RunningMultiplexer(build_recipe_toml("red"), tmp_path, reactor)
    yield multiplexer
    blockon(Deferred.fromCoroutine(multiplexer.stop_multiplexer()))


@pytest.mark.parametrize(
    "path", ["/health", "/v1/serves", "/red/health", "/red/v1/models", "/red/props"]
)
@ensureDeferred
async def test_a_probe_is_answered_without_a_load(multiplexer, path):
    assert (await multiplexer.get(path)).status == 200
    assert multiplexer.get_recipe_state("red")["loads"] == 0


@pytest.mark.parametrize("path", ["metrics", "slots", "server_info", "v1/chat/completions"])
@ensureDeferred
async def test_a_get_request_does_not_load_the_model(multiplexer, path):
    assert (await multiplexer.get(f"/red/{path}")).error_code == "recipe_unloaded"
    assert multiplexer.get_recipe_state("red")["loads"] == 0


@pytest.mark.parametrize("path", ["tokenize", "apply-template", "v1/messages/count_tokens"])
@ensureDeferred
async def test_a_post_request_other_than_inference_does_not_load_the_model(multiplexer, path):
    assert (await multiplexer.post(f"/red/{path}", {})).status == 503
    assert multiplexer.get_recipe_state("red")["loads"] == 0


@pytest.mark.parametrize("path", ["recipes/red/load", "recipes/red/unload", "reload"])
@ensureDeferred
async def test_an_admin_action_requires_the_operator_token(multiplexer, path):
    assert (await multiplexer.post(f"/v1/admin/{path}", token="wrong")).status == 403
    assert multiplexer.get_recipe_state("red")["loads"] == 0


@ensureDeferred
async def test_the_engine_log_requires_the_operator_token(multiplexer):
    assert (await multiplexer.get("/v1/admin/recipes/red/logs")).status == 403
    assert multiplexer.get_recipe_state("red")["loads"] == 0


@pytest.mark.parametrize("headers", [{"Host": "example.test"}, {"Origin": "http://example.test"}])
@ensureDeferred
async def test_a_request_from_another_origin_is_rejected(multiplexer, headers):
    response = await multiplexer.post(
        "/red/v1/chat/completions", build_chat_body(), headers=headers
    )
    assert response.status == 403
    assert multiplexer.get_recipe_state("red")["loads"] == 0
