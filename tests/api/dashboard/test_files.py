"""The dashboard's static files and timeline endpoint, without a browser."""

from collections import deque

import pytest

from anvil.api.dashboard import UI_DIRECTORY
from anvil.api.monitoring.timeline import build_timeline
from anvil.telemetry.records import AttemptRecord, DecisionRecord
from tests.api.base import TwoTierTestCase
from tests.parametrize import parametrize_method


class DashboardFileTests(TwoTierTestCase):
    def setUp(self):
        super().setUp()
        self.anvil = self.start_two_tier_gateway()

    async def test_every_file_is_public_and_served_unmodified_under_a_strict_policy(self):
        self.anvil.token = None
        for path in filter(lambda path: path.is_file(), UI_DIRECTORY.rglob("*")):
            name = f"/ui/{path.relative_to(UI_DIRECTORY)}".removesuffix("/index.html")
            response = await self.anvil.get(name)
            assert (response.status, response.body) == (200, path.read_bytes())
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy and "set-cookie" not in response.headers

    @parametrize_method(trailing_slash=("/ui/",), index_file=("/ui/index.html",))
    async def test_an_alternative_path_redirects_to_the_page(self, path):
        response = await self.anvil.get(path)
        assert (response.status, response.headers["location"]) == (308, "../ui")

    @parametrize_method(
        parent=("/ui/../site.py",),
        encoded_parent=("/ui/%2e%2e/site.py",),
        directory=("/ui/views",),
        missing_file=("/ui/absent.js",),
    )
    async def test_only_files_in_the_ui_directory_are_served(self, path):
        assert (await self.anvil.get(path)).status == 404

    async def test_the_timeline_requires_the_owner_token_and_counts_requests(self):
        await self.anvil.send_chat(stream=True)
        response = await self.anvil.get("/v1/stats/timeline?window=1h")
        assert response.json["step_s"] == 60
        assert response.json["totals"]["first_token_ms"]["samples"] == 1
        key = await self.create_token(self.anvil, "laptop")
        assert (await self.anvil.get("/v1/stats/timeline", token=key)).status == 403
        assert (await self.anvil.get("/v1/stats/timeline", token="wrong")).status == 401
        error_response = await self.anvil.get("/v1/stats/timeline?window=2d")
        assert error_response.status == 400 and b"5m, 1h, 24h" in error_response.body


def make_record(ended_at, completion_tokens):
    attempts = [AttemptRecord("llm.primary", completion_tokens=completion_tokens)]
    return DecisionRecord(
        "req", ended_at - 100, "chat", "owner", attempts=attempts, latency_ms=100_000
    )


def test_a_request_counts_in_the_interval_in_which_it_ended():
    records = deque(
        [
            make_record(704, 1),
            make_record(705, 2),
            make_record(709, 4),
            make_record(710, 8),
            make_record(1001, 16),
        ]
    )
    result = build_timeline(records, 1002, 5)
    tokens = [interval["tokens"]["completion"] for interval in result["intervals"]]
    assert (result["start"], result["since"]) == (705, None)
    assert tokens == [6, 8, *[0] * 57, 16]
    assert result["totals"]["tokens"]["completion"] == 30


@pytest.mark.parametrize(("oldest_end_time", "expected"), [(800, 800), (600, None)])
def test_since_is_set_if_records_in_the_window_were_evicted(oldest_end_time, expected):
    records = deque([make_record(oldest_end_time, 1), make_record(900, 1)], maxlen=2)
    assert build_timeline(records, 1002, 5)["since"] == expected


def test_a_backward_clock_step_loses_no_request():
    timeline = build_timeline(deque([make_record(5000, 7)]), 1002, 5)
    assert timeline["intervals"][-1]["tokens"]["completion"] == 7
