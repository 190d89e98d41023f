"""Tests of preset names, rung filtering and ranking, and routing reports, over real sockets."""

import json
import os
import sys

import pytest
from twisted.internet.utils import getProcessOutputAndValue

from anvil.cli.commands.check import collect_warnings
from anvil.dialects.request import analysis
from anvil.errors.config import ConfigError
from anvil.quality import profile
from anvil.quality.profile import Measurement, QualityProfile
from tests.parametrize import parametrize_method
from tests.quality.base import REFUSAL, LadderTestCase

IMAGE_CONTENT = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


def get_exclusion_reasons(decision):
    return [candidate["excluded"] for candidate in decision["candidates"]]


class PresetNameTests(LadderTestCase):
    @parametrize_method(
        unprefixed=("review",), unnormalized=(" Anvil/Review",), anthropic=("anthropic/review",)
    )
    async def test_a_preset_has_several_spellings(self, model):
        self.start_ladder()
        assert (await self.send_chat(model)).headers["x-anvil-work-class"] == "review"

    async def test_a_misspelled_preset_is_an_error(self):
        self.start_ladder()
        response = await self.send_chat("reveiw")
        assert response.status == 404 and b"anvil/review" in response.body

    @parametrize_method(alias=("llm.fast",), pin=("model:llm.fast",))
    async def test_a_pinned_alias_is_neither_classified_nor_verified(self, model):
        self.start_ladder()
        self.fast.default = " "
        response = await self.send_chat(model, "Plan the migration.")
        assert response.text == " " and "x-anvil-work-class" not in response.headers

    async def test_a_pin_is_resolved_as_its_alias(self):
        self.start_ladder()
        assert (await self.send_chat("model:llm.cloud")).status == 403
        assert (await self.fetch_route("model:llm.fast"))["provider"] == "fast"

    async def test_unlisted_names_are_classified_if_configured(self):
        self.start_ladder('unlisted_models = "classify"')
        assert (await self.send_chat("gpt-4o", "hello")).text == "From fast."
        response = await self.send_chat("gpt-4o", "Plan the migration.")
        assert response.error_code == "no_eligible_rung"

    @parametrize_method(preset=("anvil/reveiw",), pin=("model:llm.fsat",))
    async def test_an_unlisted_name_with_an_anvil_prefix_is_never_classified(self, model):
        self.start_ladder('unlisted_models = "classify"')
        assert (await self.send_chat(model)).status == 404

    async def test_models_lists_the_largest_context_that_each_preset_can_reach(self):
        self.start_ladder('metered = ["review"]\n[quality.presets.mine]\nwork_class = "planning"')
        entries = (await self.anvil.get("/v1/models")).json["data"]
        models = {entry["id"]: entry for entry in entries}
        limits = {entry["id"]: (entry["context_window"], entry["rungs"]) for entry in entries}
        assert limits["anvil/review"] == limits["anvil/auto"] == (200_000, 3)
        assert limits["anvil/chat"] == (32768, 2)
        assert limits["anvil/planning"] == limits["anvil/mine"] == (None, 0)
        assert not models["anvil/planning"]["available"] and "anthropic/chat" not in models
        response = await self.anvil.get("/v1/models", headers={"anthropic-version": "2023-06-01"})
        assert b'"anthropic/chat"' in response.body

    async def test_a_key_may_use_its_presets_local_rungs_and_cloud_only_with_a_grant(self):
        anvil = self.start_ladder('metered = ["review"]')
        self.fast.default = self.heavy.default = " "
        keys = {}
        for cloud in (False, True):
            permissions = {"name": f"key{cloud:d}", "models": ["anvil/review"], "cloud": cloud}
            created = await anvil.post("/v1/admin/keys", permissions, token=anvil.operator_token)
            keys[cloud] = created.json["key"]
        anvil.token = keys[False]
        assert b"no cloud grant" in (await self.send_chat()).body

        assert self.count_engine_requests() == [1, 1, 0]
        models = (await anvil.get("/v1/models")).json["data"]
        assert [(entry["id"], entry["rungs"]) for entry in models] == [("anvil/review", 2)]
        assert (await anvil.get("/v1/quality/profile")).status == 403
        anvil.token = keys[True]
        assert (await self.send_chat()).text == "From cloud."

    @parametrize_method(preset=("chat",), auto=("anvil/auto",), alias=("llm.fast",))
    async def test_a_key_for_one_preset_may_use_no_other_model(self, model):
        anvil = self.start_ladder('metered = ["review"]')
        permissions = {"name": "reviewer", "models": ["anvil/review"], "cloud": False}
        created = await anvil.post("/v1/admin/keys", permissions, token=anvil.operator_token)
        anvil.token = created.json["key"]
        assert (await self.send_chat(model)).error_code == "key_access_denied"
        assert self.count_engine_requests() == [0, 0, 0]

    async def test_a_reload_enables_presets(self):
        self.start_ladder(ladder="")
        assert (await self.send_chat()).status == 404
        assert (await self.anvil.post("/v1/route", {})).status == 404
        self.anvil.reload_config(self.build_config())
        assert (await self.send_chat()).status == 200


class RoutingDecisionTests(LadderTestCase):
    def install_measurements(self, *rows):
        routing = self.anvil.program.gateway.routing
        config = routing.config
        measurements = [
            Measurement(
                alias=alias,
                work_class=work_class,
                verdict="allow",
                fingerprint=routing.aliases[alias].tier.served_model.fingerprint,
                options_digest=profile.compute_options_digest(config, alias),
                score=score,
                sample_count=50,
                measured_at="2027-01-04T00:00:00Z",
            )
            for alias, work_class, score in rows
        ]
        profile.save_profile(
            QualityProfile(measurements), profile.get_profile_path(config.server.state_dir)
        )
        self.anvil.program.reload_config()

    async def test_route_explains_without_generating(self):
        self.start_ladder('metered = ["planning"]')
        body = {"messages": [{"role": "user", "content": "Plan the move to Postgres."}]}
        decision = (await self.anvil.post("/v1/route", body)).json
        expected = {"work_class": "planning", "tier": "cloud", "alias": "llm.cloud"}
        assert expected.items() <= decision.items() and decision["provider"] == "cloud"
        assert decision["candidates"][0] == {
            "alias": "llm.fast",
            "verdict": "deny",
            "source": "seeded",
            "score": None,
            "live": None,
            "excluded": "its verdict for planning is deny",
        }
        self.anvil.reload_config(self.build_config())
        assert (await self.fetch_route("planning"))["tier"] == "defer"
        assert self.count_engine_requests() == [0, 0, 0]

    @parametrize_method(not_json=(b"{",), array=(b"[]",), wrong_type=({"messages": 1},))
    async def test_route_rejects_an_invalid_body(self, body):
        self.start_ladder()
        assert (await self.anvil.post("/v1/route", body)).status == 400

    async def test_rungs_that_lack_a_required_feature_are_excluded(self):
        self.start_ladder(fast="tool_support = false", heavy='modalities = ["text"]')
        assert "tools" in get_exclusion_reasons(await self.fetch_route(tools=True))[0]
        assert (await self.open_request(tools=True).wait_until_closed()).text == "From heavy."
        response = await self.open_request(prompt=IMAGE_CONTENT, tools=True).wait_until_closed()
        assert response.status == 400 and b"image" in response.body and b"tools" in response.body

    async def test_a_long_prompt_is_estimated_once_for_all_rungs_and_attempts(self):
        self.start_ladder()
        estimated, estimate = [], analysis.estimate_tokens
        self.patch(
            analysis,
            "estimate_tokens",
            lambda conversation: estimated.append(conversation) or estimate(conversation),
        )
        assert (await self.send_chat(prompt="word " * 21_000)).text == "From heavy."
        assert len(estimated) == 1

    @parametrize_method(
        privacy=('privacy = "local"', 2, "local only"),
        price=("max_usd_per_mtok = 10", 2, "max_usd_per_mtok"),
        context=("min_context = 10000", 0, "min_context"),
    )
    async def test_a_preset_setting_excludes_a_rung(self, setting, rung_index, expected_reason):
        self.start_ladder()
        extra_toml = f'metered = ["review"]\n[quality.presets.review]\n{setting}'
        self.anvil.reload_config(self.build_config(extra_toml))
        reasons = get_exclusion_reasons(await self.fetch_route())
        assert expected_reason in reasons.pop(rung_index) and reasons == [None, None]

    async def test_a_denied_rung_is_not_used_when_the_others_are_down(self):
        await self.heavy.stop()
        self.start_ladder()
        assert (await self.send_chat("long-context")).error_code == "ladder_exhausted"
        assert (await self.fetch_route("long-context"))["tier"] == "defer"
        assert self.count_engine_requests() == [0, 0, 0]

    async def test_best_ranks_by_measured_score(self):
        self.start_ladder('[quality.presets.review]\nrank = "best"')
        assert (await self.fetch_route())["alias"] == "llm.fast"
        self.install_measurements(("llm.fast", "review", 0.8), ("llm.heavy", "review", 0.9))
        assert (await self.send_chat()).text == "From heavy."

    async def test_a_replaced_model_makes_its_measurement_stale_and_is_verified(self):
        self.start_ladder()
        await self.fetch_route()
        self.install_measurements(("llm.fast", "review", 0.9))
        self.fast.default = REFUSAL
        assert (await self.fetch_route())["candidates"][0]["source"] == "measured"
        assert (await self.send_chat()).text == REFUSAL
        self.fast.parameters += 1
        await self.anvil.program.gateway.routing.tiers["fast"].members[0].monitor.run_fresh_probe()
        assert (await self.fetch_route())["candidates"][0]["source"] == "stale"
        assert (await self.send_chat()).text == "From heavy."

    async def test_an_invalid_profile_fails_a_reload_and_changes_nothing(self):
        self.start_ladder()
        profile.get_profile_path(self.anvil.program.config.server.state_dir).write_text("{")
        with pytest.raises(ConfigError, match="not a quality profile"):
            self.anvil.reload_config(self.build_config('metered = ["planning"]'))
        assert (await self.send_chat("planning")).error_code == "no_eligible_rung"
        assert (await self.send_chat()).status == 200

    async def test_live_rates_flag_drift_and_never_change_the_verdict(self):
        self.start_ladder()
        self.fast.script(*[REFUSAL] * 15)
        for _ in range(20):
            await self.send_chat()
        fast = (await self.anvil.get("/v1/quality/profile")).json["rungs"][0]
        review_report = fast["verdicts"]["review"]
        assert (review_report["verdict"], review_report["source"]) == (
            "allow-with-verify",
            "seeded",
        )
        assert review_report["live"] == {
            "checked": 20,
            "passed": 5,
            "rate": 0.25,
            "recent_rate": 0.25,
            "drift": True,
            "failures": {"refusal": 15},
        }
        assert fast["verdicts"]["chat"]["live"] is None

    async def test_the_route_command_prints_the_decision(self):
        self.start_ladder()

        def run_route_command(*arguments):
            command = ["-m", "anvil", "route", "--url", self.anvil.url, *arguments]
            coverage_env = {
                name: os.environ[name] for name in os.environ if name.startswith("COVERAGE")
            }
            return getProcessOutputAndValue(
                sys.executable, command, {"COLUMNS": "200", **coverage_env}
            )

        stdout, _, status = await run_route_command("Review", "this", "diff")
        assert status == 0 and stdout.startswith(b"review -> llm.fast (local)")
        assert b"review is not metered" in stdout
        stdout, _, _ = await run_route_command("-m", "planning", "--json")
        assert json.loads(stdout)["tier"] == "defer"

    async def test_check_names_the_presets_that_have_no_rung(self):
        self.start_ladder("[quality.presets.chat]\nmin_context = 100000")
        preset_names = [
            issue.message.split()[2] for issue in collect_warnings(self.anvil.program.config)
        ]
        assert preset_names == ["planning", "chat"]
