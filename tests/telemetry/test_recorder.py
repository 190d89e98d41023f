import json
import stat

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from twisted.internet import reactor
from twisted.internet.task import Clock
from twisted.logger import formatEvent, globalLogPublisher
from twisted.trial.unittest import TestCase

from anvil.config.sections.server import ServerConfig
from anvil.telemetry import decision_log, instruments
from anvil.telemetry.recorder import FLUSH_INTERVAL_S, MAX_RECENT_RECORDS, DecisionRecorder
from anvil.telemetry.records import AttemptRecord, DecisionRecord
from anvil.testing.gateway import GatewayTestCase


def make_record(number, **fields):
    return DecisionRecord(f"req_{number}", 1000.0, "chat", "owner", **fields)


def collect_samples(recorder):
    class StubCollectorRegistry:
        collect = recorder.metrics.collect_families

    recorder.flush_batch()
    exposition = generate_latest(StubCollectorRegistry).decode()
    return {
        (sample.name.removeprefix("anvil_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    }


class RecorderTests(TestCase):
    def setUp(self):
        self.clock = Clock()
        self.recorder = DecisionRecorder(self.clock, ServerConfig())

    def test_an_escalation_is_counted(self):
        rejected_attempt = AttemptRecord("fast", "small", verdict="allow", failed_check="syntax")
        served_attempt = AttemptRecord(
            "heavy",
            "big",
            verdict="allow",
            admission_wait_ms=100,
            time_to_first_content_ms=400,
            upstream_duration_ms=2400,
            prompt_tokens=90,
            cache_read_input_tokens=60,
            completion_tokens=41,
            cost_usd=0.25,
        )
        for number in range(2):
            attempts = [rejected_attempt, served_attempt]
            self.recorder.add_record(
                make_record(number, route="r", work_class="w", stream=True, attempts=attempts)
            )
        expected = {
            ("requests_total", "chat", "r", "served"): 2,
            ("verifications_total", "fast", "syntax", "w"): 2,
            ("verifications_total", "accepted", "heavy", "w"): 2,
            ("prompt_tokens_total", "big"): 180,
            ("cached_tokens_total", "big"): 120,
            ("cost_usd_total", "big"): 0.5,
            ("queue_wait_seconds_bucket", "0.05", "big"): 0,
            ("queue_wait_seconds_bucket", "0.1", "big"): 2,
            ("first_token_seconds_sum", "big"): 0.8,
            ("first_token_seconds_count", "big"): 2,
            ("output_tokens_per_second_sum", "big"): 40,
        }
        actual = collect_samples(self.recorder)
        assert {key: actual.get(key) for key in expected} == expected

    def test_memory_is_bounded_and_no_count_is_lost(self):
        self.patch(instruments, "MAX_STORED_VALUES", 10)
        for number in range(MAX_RECENT_RECORDS + 5):
            self.recorder.add_record(make_record(number, route=str(number)))
        samples = collect_samples(self.recorder)
        counts = [count for key, count in samples.items() if key[0] == "requests_total"]
        assert len(self.recorder.recent_records) == MAX_RECENT_RECORDS
        assert (len(counts), sum(counts)) == (11, MAX_RECENT_RECORDS + 5)

    def test_each_request_is_one_line_of_json_in_the_log(self):
        events = []
        globalLogPublisher.addObserver(events.append)
        self.addCleanup(globalLogPublisher.removeObserver, events.append)
        self.recorder.add_record(make_record(1, route="odd\n{name}"))
        self.recorder.add_record(make_record(2, status=404, outcome="model_not_found"))
        self.clock.advance(FLUSH_INTERVAL_S)
        lines = [json.loads(line) for event in events for line in formatEvent(event).split("\n")]
        assert [(line["route"], line["status"]) for line in lines] == [
            ("odd\n{name}", 200),
            (None, 404),
        ]
        assert not self.clock.getDelayedCalls()

    def test_an_observer_that_raises_does_not_affect_other_observers(self):
        observed_records = []
        self.recorder.observers += [lambda _: 1 / 0, observed_records.append]
        self.recorder.add_record(make_record(1))
        assert len(observed_records) == len(self.flushLoggedErrors(ZeroDivisionError)) == 1


class DecisionLogTests(GatewayTestCase):
    def setUp(self):
        self.path = self.make_directory() / "logs" / "decisions.jsonl"

    async def write_records(self, *numbers):
        recorder = DecisionRecorder(reactor, ServerConfig(decision_log_path=self.path))
        for number in numbers:
            recorder.add_record(make_record(number))
            recorder.flush_batch()
        await recorder.close_log()
        return recorder

    async def test_the_log_rotates_and_old_records_are_found_after_a_restart(self):
        self.patch(decision_log, "MAX_FILE_BYTES", 1000)
        await self.write_records(*range(40))
        files = list(self.path.parent.iterdir())
        assert len(files) == 5
        assert all(file.stat().st_size <= 1000 for file in files)
        assert stat.S_IMODE(self.path.stat().st_mode) == 0o600
        restarted = await self.write_records()
        assert await restarted.find_record("req_32") == make_record(32)
        assert await restarted.find_record("req_3") is None

    async def test_a_truncated_line_does_not_corrupt_other_lines(self):
        await self.write_records(1)
        self.path.write_bytes(self.path.read_bytes()[:70])
        await self.write_records(2)
        restarted = await self.write_records()
        assert await restarted.find_record("req_1") is None
        assert await restarted.find_record("req_2") == make_record(2)
        assert json.loads(self.path.read_text().splitlines()[1])["version"] == 1

    async def test_a_full_disk_drops_log_lines_but_keeps_recent_records(self):
        self.path.parent.mkdir()
        self.path.symlink_to("/dev/full")
        recorder = await self.write_records(1, 2)
        assert recorder.decision_log.lost_count == 2
        assert await recorder.find_record("req_2") == make_record(2)

    async def test_the_backlog_is_bounded_when_the_disk_is_slow(self):
        self.patch(decision_log, "MAX_BACKLOG_BYTES", 1000)
        recorder = await self.write_records(*range(50))
        line_count = len(self.path.read_text().splitlines())
        assert 0 < line_count < 10
        assert line_count == 50 - recorder.decision_log.lost_count
