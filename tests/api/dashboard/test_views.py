"""The dashboard's views, tested in a browser."""

import re

from playwright.sync_api import expect

from anvil.quality import profile
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import Hold, Reply, Response, error
from tests.api.base import CHAT_PATH, OWNER_TOKEN, TwoTierTestCase, build_chat_body
from tests.api.dashboard.browser import (
    VIEWS,
    call_on_reactor,
    open_view,
    run_in_browser,
    sign_in,
    wait_for_refresh,
)
from tests.media.base import MediaGatewayTestCase
from tests.quality.base import LadderTestCase

MARKUP = '<img src="x" onerror="alert(1)"><b>bold</b>'


class TwoTierViewTests(TwoTierTestCase):
    def setUp(self):
        super().setUp()
        self.anvil = self.start_two_tier_gateway()

    @run_in_browser()
    def test_the_token_is_requested_and_stored_only_in_session_storage(self, page):
        page.goto(f"{self.anvil.url}/ui/")
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("does not know that token")
        sign_in(
            page, call_on_reactor(self.create_token, self.anvil, "laptop", models=["llm.quick"])
        )
        page.get_by_role("link", name="the playground").click()
        expect(page.get_by_role("option")).to_have_text(["llm.quick"])
        open_view(page, "Overview")
        sign_in(page, f" {OWNER_TOKEN} ")
        expect(page.get_by_label("Tier solo")).to_be_visible()
        page.reload()
        expect(page.get_by_label("Tier solo")).to_be_visible()
        assert page.evaluate("localStorage.length") == 0 and OWNER_TOKEN not in page.url
        page.get_by_label("Sign out").click()
        expect(page.get_by_label("Token", exact=True)).to_be_focused()
        assert page.evaluate("sessionStorage.length") == 0

    @run_in_browser()
    def test_routes_show_live_load_and_the_reason_for_each_outage(self, page):
        page.goto(f"{self.anvil.url}/ui")
        sign_in(page, OWNER_TOKEN)
        solo, pair = page.get_by_label("Tier solo"), page.get_by_label("Tier pair")
        expect(solo.get_by_role("link")).to_have_text(["llm.primary", "llm.quick"])
        expect(solo).to_contain_text("0/1")
        page.get_by_label("Filter routes").focus()

        self.single_engine.default = Hold()
        for _ in range(2):
            call_on_reactor(self.anvil.open_request, "POST", CHAT_PATH, build_chat_body())
        call_on_reactor(self.post_transition, self.anvil, "quiesce", "pair/a", reason=MARKUP)
        call_on_reactor(self.replica_b.stop)
        call_on_reactor(self.anvil.send_chat, model="llm.heavy")
        wait_for_refresh(page)
        expect(solo).to_contain_text(re.compile("1 queued.*1/1"))
        drained, down = pair.get_by_role("listitem").all()
        expect(drained).to_contain_text(f"Drained: {MARKUP}")
        reason = call_on_reactor(self.get_tier_states, self.anvil)["pair"]["members"][1]["message"]
        expect(down.locator(".status-message")).to_have_text(reason)
        expect(page.get_by_role("heading", level=3)).to_have_text(["pair", "solo"])

        page.keyboard.type("QUICK")  # The refresh must not have moved the focus.
        expect(page.get_by_role("heading", level=3)).to_have_text(["solo"])
        open_view(page, "Overview")
        expect(page.get_by_label("Filter routes")).to_have_value("")


class SingleTierViewTests(GatewayTestCase):
    def setUp(self):
        self.engine = self.start_fake_llama(model=MARKUP)
        self.anvil = self.start_gateway(build_single_tier_config(self.engine))

    def send_message(self, page, text):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")

    @run_in_browser(viewport={"width": 340, "height": 700}, color_scheme="dark")
    def test_each_view_has_an_empty_state_and_fits_a_narrow_viewport(self, page):
        page.goto(f"{self.anvil.url}/ui#no-such-view")
        expected_texts = (
            "No tokens in",
            "No requests yet",
            "Presets are off",
            MARKUP,
            "No media",
            "Try a",
        )
        for view, text in zip(VIEWS, expected_texts, strict=True):
            open_view(page, view)
            expect(page.get_by_role("main")).to_contain_text(text)
            expect(page.get_by_role("main")).not_to_contain_text(re.compile("NaN|undefined|null"))
            assert page.evaluate("document.documentElement.scrollWidth") == 340
        expect(page.locator("html")).to_have_css("background-color", "rgb(14, 16, 20)")
        page.get_by_label("Use the light theme").click()
        page.reload()
        expect(page.locator("html")).to_have_css("background-color", "rgb(246, 247, 249)")

    @run_in_browser()
    def test_statistics_reflect_traffic_and_remain_after_the_gateway_stops(self, page):
        self.engine.default = Reply(
            "a b", prompt_tokens=1000, cached_tokens=750, completion_tokens=7200
        )
        call_on_reactor(self.anvil.send_chat, stream=True)
        call_on_reactor(self.anvil.send_chat, model="unknown")
        page.goto(f"{self.anvil.url}/ui#overview?window=24h")
        expected_values = ["0", "2", re.compile(" m?s$"), "7.2K", "75%", "$0.00"]
        expect(page.locator(".stat-value")).to_have_text(expected_values)
        expect(page.get_by_role("figure").last).to_contain_text(re.compile(r"Median[\d.]+ m?s"))

        throughput, readings = page.get_by_role("figure").first, []
        for _ in range(2):  # The requests' interval may have ended by now.
            throughput.get_by_role("group").press("ArrowLeft")
            page.clock.run_for(20)
            readings.append(throughput.locator("strong").inner_text())
        assert sorted(readings) == ["0", "5"]  # 7,200 tokens in 24 minutes.

        call_on_reactor(self.anvil.stop_gateway)
        page.clock.fast_forward(2000)
        expect(page.get_by_role("alert")).to_contain_text("The gateway cannot be reached")
        expect(page.locator(".stat-value")).to_have_text(expected_values)

    @run_in_browser()
    def test_the_playground_streams_text_and_resends_the_conversation(self, page):
        text = ["Héllo ", MARKUP, "\n```html\n", MARKUP, "\n```"]
        self.engine.script(Reply(text, hold_after=1), "Again.")
        page.goto(f"{self.anvil.url}/ui#playground")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0")
        self.send_message(page, MARKUP)
        expect(page.locator(".message-content")).to_have_text("Héllo")
        call_on_reactor(self.engine.release)
        expect(page.locator(".response-metadata")).to_contain_text("llm.primary on local")
        expect(page.locator(".user-message, .message-content pre")).to_have_text([MARKUP, MARKUP])
        expect(page.locator("main img, main b")).to_have_count(0)

        self.send_message(page, "More")
        expect(page.locator(".response-metadata")).to_have_count(2)
        request_body = self.engine.requests[1].json
        message_contents = [message["content"] for message in request_body["messages"]]
        assert message_contents == ["Be brief.", MARKUP, "".join(text), "More"]
        assert request_body["temperature"] == 0 and "max_tokens" not in request_body
        page.get_by_role("link", name="Details").last.click()
        expect(page.get_by_role("dialog")).to_contain_text(self.anvil.records[1].gateway_request_id)

    @run_in_browser()
    def test_a_failed_or_stopped_reply_is_marked_as_incomplete(self, page):
        self.engine.script(
            error(400, MARKUP), Reply("Half", ending="cut"), Reply("a b", hold_after=1)
        )
        page.goto(f"{self.anvil.url}/ui#playground")
        self.send_message(page, "One")
        expect(page.locator(".assistant-message .notice")).to_contain_text(MARKUP)
        self.send_message(page, "Two")
        expect(page.locator(".assistant-message .notice")).to_have_count(2)
        self.send_message(page, "Three")
        expect(page.locator(".message-content").last).to_have_text("a")
        page.get_by_role("button", name="Stop").click()
        call_on_reactor(self.engine.requests[2].hung_up)
        expect(page.locator(".response-metadata").last).to_contain_text("stopped")
        assert self.engine.requests[2].json["messages"] == [{"role": "user", "content": "Three"}]

    @run_in_browser()
    def test_recipes_show_their_state_or_that_the_multiplexer_is_unreachable(self, page):
        multiplexer = call_on_reactor(self.start_fake_llama)
        coder = {"id": "coder", "state": "ready", "gpus": ["gpu0"], "vram_mib": 20480, "waiting": 3}
        multiplexer.overrides["/v1/serves"] = Response(200, {"data": [coder]})
        serves = f"""
            [serves]
            listen = "127.0.0.1:{multiplexer.port}"
            recipes = [{{ id = "coder", command = ["llama-server", "--port", "{{port}}"] }}]
        """
        call_on_reactor(self.anvil.reload_config, build_single_tier_config(self.engine) + serves)
        page.goto(f"{self.anvil.url}/ui#models")
        cells = page.get_by_role("table", name="Recipes").get_by_role("cell")
        expect(cells).to_contain_text(["coder", "loaded", "gpu0", "20 GiB", "0", "3"])
        call_on_reactor(multiplexer.stop)
        wait_for_refresh(page)
        expect(page.get_by_text("The multiplexer cannot be reached")).to_be_visible()


class QualityViewTests(LadderTestCase):
    def setUp(self):
        super().setUp()
        self.start_ladder('[quality.verdicts."llm.heavy"]\nchat = "deny"')

    @run_in_browser()
    def test_an_escalation_opens_from_the_keyboard(self, page):
        self.fast.script("")
        call_on_reactor(self.send_chat)
        call_on_reactor(self.send_chat, "llm.fast")
        call_on_reactor(self.send_chat, "unknown")
        page.goto(f"{self.anvil.url}/ui#requests")
        rows = page.locator("tbody tr")
        expect(rows).to_contain_text(["404 model not found", "llm.fast", "anvil/review"])
        expect(rows.last.locator(".escalation-step")).to_have_text(["fastempty", "heavy"])

        link = rows.last.get_by_role("link")
        link.focus()
        call_on_reactor(self.send_chat, "llm.heavy")
        wait_for_refresh(page)
        expect(rows).to_have_count(4)
        page.keyboard.press("Enter")
        rungs = page.get_by_role("dialog").get_by_role("listitem")
        expect(rungs).to_contain_text([re.compile("failed the empty check.*with-verify"), "served"])
        page.keyboard.press("Escape")
        expect(link).to_be_focused()
        expect(page).to_have_url(re.compile("#requests$"))

        page.get_by_role("button", name="Escalated").click()
        expect(rows).to_have_text([re.compile("anvil/review")])
        page.get_by_role("searchbox").fill("req_gone")
        page.get_by_role("link", name="Look it up").click()
        expect(page.get_by_role("dialog")).to_contain_text("No request with that id")

    @run_in_browser()
    def test_a_preset_reply_in_the_playground_names_the_serving_tier(self, page):
        self.fast.script("")
        page.goto(f"{self.anvil.url}/ui#playground")
        page.get_by_label("Model").select_option("anvil/review")
        page.get_by_role("button", name="Live").click()
        open_view(page, "Requests")  # While paused, a view still fetches its initial data.
        expect(page.get_by_text("No requests yet")).to_be_visible()
        open_view(page, "Playground")
        page.get_by_label("Message").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expected_metadata = re.compile("2 attempts.*anvil/review on heavy · as review")
        expect(page.locator(".response-metadata")).to_have_text(expected_metadata)

        open_view(page, "Requests")
        page.clock.fast_forward(10_000)
        expect(page.get_by_text("No requests yet")).to_be_visible()
        page.get_by_role("button", name="Paused").click()
        expect(page.locator("tbody tr")).to_have_count(1)

    async def prepare_measurements(self):
        config = self.anvil.program.config
        report = (await self.anvil.get("/v1/quality/profile")).json
        served_fingerprint = report["rungs"][0]["fingerprint"]
        rows = [
            profile.Measurement(
                alias="llm.fast",
                work_class=work_class,
                verdict="allow",
                fingerprint=fingerprint,
                options_digest=profile.compute_options_digest(config, "llm.fast"),
                score=0.92,
                sample_count=37,
                measured_at="2026-01-02T10:00:00Z",
            )
            for work_class, fingerprint in [("review", served_fingerprint), ("planning", "another")]
        ]
        profile.save_profile(
            profile.QualityProfile(rows), profile.get_profile_path(config.server.state_dir)
        )
        self.anvil.program.reload_config()
        self.fast.script(*["", "Fine."] * 10)
        for index in range(20):
            await self.send_chat(prompt=f"Conversation {index}")

    @run_in_browser()
    def test_the_heat_map_distinguishes_verdict_sources_and_shows_drift(self, page):
        call_on_reactor(self.prepare_measurements)
        page.goto(f"{self.anvil.url}/ui#quality")

        def get_cell(alias, work_class):
            row = (
                page.get_by_role("table", name="Profile").get_by_role("row").filter(has_text=alias)
            )
            return row.locator(f'[data-label="{work_class}"] a')

        expect(get_cell("llm.fast", "review")).to_have_text("Allow92%measureddrift: 50% pass")
        expect(get_cell("llm.fast", "planning")).to_have_text("Verifystale")
        expect(get_cell("llm.heavy", "review")).to_have_text("Allowseeded100% pass live")
        expect(get_cell("llm.heavy", "chat")).to_have_text("Denyoperator")
        expect(get_cell("llm.cloud", "chat")).to_contain_text("not metered")
        page.get_by_role("link", name="llm.fast is drifting on review").click()
        expect(page.get_by_role("dialog")).to_contain_text(re.compile("Samples37.*10 of 20"))


class MediaViewTests(MediaGatewayTestCase):
    @run_in_browser()
    def test_jobs_show_their_output_or_failure_reason(self, page):
        call_on_reactor(self.start_media_gateway)
        call_on_reactor(self.run_job_to_completion)
        call_on_reactor(self.comfy.stop_server)
        failed_job = call_on_reactor(self.run_job_to_completion)
        page.goto(f"{self.anvil.url}/ui#media")
        sign_in(page, self.anvil.operator_token)
        completed_pattern = re.compile("image.blank v1.*completed.*1 file")
        expect(page.locator("tbody tr")).to_contain_text(
            [failed_job["error"]["message"], completed_pattern]
        )
