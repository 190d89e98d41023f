import hashlib
import sqlite3
from contextlib import closing

from twisted.internet import reactor
from twisted.internet.defer import CancelledError, Deferred, gatherResults
from twisted.internet.task import deferLater
from twisted.logger import formatEvent, globalLogPublisher

from anvil.auth.caller import Caller, CallerRole
from anvil.media.jobs.service import JobService
from anvil.media.jobs.store import SqliteJobStore
from anvil.testing.comfyui import encode_png
from anvil.testing.script import Response
from tests.media.base import ALICE, BOB, GRAPH, JobServiceTestCase, create_media_api


class JobExecutionTests(JobServiceTestCase):
    async def test_each_output_is_stored_with_its_hash_and_without_the_graph(self):
        self.start_service()
        job = await self.run_job_to_completion(color=255, count=2)
        assert len(job.artifacts) == 2
        for artifact in job.artifacts:
            chunks = self.service.artifact_store.read_artifact(job, artifact, range(artifact.size))
            content = b"".join([chunk async for chunk in chunks])
            assert content == encode_png(8, 8, 255)
            assert artifact.sha256 == hashlib.sha256(content).hexdigest()

    async def test_a_prompt_is_on_disk_only_until_it_is_sent(self):
        def is_prompt_on_disk():
            files = (self.base_directory / "media").rglob("*")
            return any(
                b"a confidential prompt" in path.read_bytes() for path in files if path.is_file()
            )

        self.start_service()
        probes = self.hold_requests("/queue")
        job = await self.submit_job(prompt="a confidential prompt")
        assert is_prompt_on_disk()
        await self.wait_until(lambda: probes)
        self.comfy.hooks.clear()
        probes[0].release()
        assert await self.wait_for_outcome(job) == "completed"
        assert not is_prompt_on_disk()

    async def test_rejected_submissions_create_no_job(self):
        self.start_service()
        assert (await self.expect_api_error(self.submit_job(width=65))).code == "invalid_parameters"
        error = await self.expect_api_error(
            self.media_api.run_workflow("image.blnk", None, {}, None)
        )
        assert "did you mean image.blank" in error.message
        assert await self.service.repository.run_query(SqliteJobStore.list_recent_jobs, 9) == []

    async def test_a_restricted_key_accesses_only_its_permitted_workflows(self):
        self.start_service()
        chat_only_api = self.create_api_for_caller(
            Caller("carol", CallerRole.CLIENT, frozenset({"llm.fast"}))
        )
        assert chat_only_api.workflows == []
        error = await self.expect_api_error(self.submit_job(media_api=chat_only_api))
        assert "did you mean" not in error.message
        image_api = self.create_api_for_caller(
            Caller("dave", CallerRole.CLIENT, frozenset({"image.blank"}))
        )
        job = await self.submit_job(media_api=image_api)
        assert await self.wait_for_outcome(job) == "completed"

    async def assert_not_found_for_another_caller(self, access_job):
        self.start_service()
        job = await self.run_job_to_completion()
        error = await self.expect_api_error(access_job(self.create_api_for_caller(BOB), job))
        assert error.status == 404

    async def test_only_the_owner_can_get_a_job(self):
        await self.assert_not_found_for_another_caller(lambda api, job: api.get_job(job.id))

    async def test_only_the_owner_can_cancel_a_job(self):
        await self.assert_not_found_for_another_caller(lambda api, job: api.cancel_job(job.id))

    async def test_only_the_owner_can_get_an_artifact(self):
        await self.assert_not_found_for_another_caller(
            lambda api, job: api.get_artifact(job.artifacts[0].id)
        )

    async def test_idempotency_keys_are_scoped_to_the_caller(self):
        self.start_service()
        submissions = [
            Deferred.fromCoroutine(self.submit_job("k", width=width)) for width in (8, 8.0, 8)
        ]
        [job_id] = {job.id for job in await gatherResults(submissions)}
        error = await self.expect_api_error(self.submit_job("k", width=9))
        assert error.code == "idempotency_conflict"
        bob_job = await self.submit_job("k", self.create_api_for_caller(BOB))
        assert bob_job.id != job_id
        await self.wait_for_outcome(bob_job)
        assert len(self.comfy.submitted_prompts) == 2

    async def test_a_canceled_submit_call_still_creates_the_job(self):
        self.start_service()
        submission = Deferred.fromCoroutine(self.submit_job("k"))
        submission.cancel()
        await self.assertFailure(submission, CancelledError)
        await self.wait_until(lambda: self.comfy.submitted_prompts)
        assert await self.wait_for_outcome(await self.submit_job("k")) == "completed"
        assert len(self.comfy.submitted_prompts) == 1


class JobQueueTests(JobServiceTestCase):
    async def test_jobs_of_one_resource_owner_run_serially_in_order(self):
        self.comfy.should_hold = True
        self.start_service()
        jobs = [await self.submit_job(color=color) for color in range(3)]
        for color, job in enumerate(jobs):
            await self.wait_for_state(job, "running")
            assert [item[2]["1"]["inputs"]["color"] for item in self.comfy.queue] == [color]
            self.comfy.finish_prompt()

    async def test_a_reload_can_raise_max_running(self):
        self.comfy.should_hold = True
        self.start_service()
        _, second, third = [await self.submit_job() for _ in range(3)]
        self.service.apply_config(self.load_media_config(media="max_running.gpu1 = 2"))
        await self.wait_for_state(second, "running")
        assert (await self.media_api.get_job(third.id)).state == "queued"

    async def test_queues_are_bounded_but_a_repeated_idempotency_key_is_accepted(self):
        self.comfy.should_hold = True
        self.start_service(media="max_queue = 2\nmax_queue_per_caller = 1")
        await self.start_running_job()
        queued_job = await self.submit_job("k")
        assert (await self.expect_api_error(self.submit_job())).code == "too_many_jobs"
        await self.submit_job(media_api=self.create_api_for_caller(BOB))
        carol_api = self.create_api_for_caller(Caller("carol", CallerRole.CLIENT))
        error = await self.expect_api_error(self.submit_job(media_api=carol_api))
        assert error.code == "queue_full"
        assert await self.submit_job("k") == queued_job

    async def test_a_queued_job_fails_after_the_queue_timeout(self):
        self.comfy.should_hold = True
        self.start_service(media="queue_timeout_s = 1e-6")
        first = await self.start_running_job()
        second = await self.submit_job()
        await self.service.expire_jobs()
        assert await self.wait_for_outcome(second) == "queue_timeout"
        assert await self.media_api.get_job(first.id) == first

    async def test_a_forward_wall_clock_step_ends_no_running_or_queued_job(self):
        self.comfy.should_hold = True
        self.start_service(media="queue_timeout_s = 300", workflow="timeout_s = 300")
        running = await self.start_running_job()
        queued = await self.submit_job()
        self.wall_clock_offset_s = 400
        await self.service.expire_jobs()
        assert (await self.media_api.wait_for_job(running, 0.3)).state == "running"
        self.comfy.should_hold = False
        self.comfy.finish_prompt()
        assert [await self.wait_for_outcome(job) for job in (running, queued)] == ["completed"] * 2

    async def test_a_queued_job_fails_if_its_service_url_changes(self):
        self.comfy.should_hold = True
        self.start_service()
        first = await self.start_running_job()
        second = await self.submit_job()
        self.service.apply_config(self.load_media_config(self.comfy.url + "/elsewhere"))
        self.comfy.finish_prompt()
        assert await self.wait_for_outcome(first) == "completed"
        assert await self.wait_for_outcome(second) == "service_changed"

    async def test_a_full_store_rejects_jobs_until_old_ones_expire(self):
        self.start_service(media="max_stored_bytes = 10\nretention_s = 60")
        job = await self.run_job_to_completion()
        assert (await self.expect_api_error(self.submit_job())).code == "storage_full"
        self.wall_clock_offset_s = 61
        error = await self.expect_api_error(self.media_api.get_artifact(job.artifacts[0].id))
        assert error.status == 404
        await self.service.expire_jobs()
        assert list((self.base_directory / "media/artifacts").iterdir()) == []
        assert (await self.submit_job()).state == "queued"


class JobCancellationTests(JobServiceTestCase):
    def setUp(self):
        super().setUp()
        self.comfy.should_hold = True

    async def test_a_canceled_queued_job_is_never_submitted(self):
        self.start_service()
        first, second, third = [await self.submit_job(color=color) for color in range(3)]
        await self.wait_for_state(first, "running")
        assert (await self.media_api.cancel_job(second.id)).state == "canceled"
        self.comfy.finish_prompt()
        await self.wait_for_state(third, "running")
        prompts = self.comfy.submitted_prompts
        assert [body["prompt"]["1"]["inputs"]["color"] for body in prompts] == [0, 2]
        error = await self.expect_api_error(self.media_api.cancel_job(first.id))
        assert error.code == "job_not_cancelable"

    async def test_the_next_job_waits_until_comfyui_has_stopped_the_canceled_prompt(self):
        self.start_service()
        interrupts = self.hold_requests("/interrupt")
        first = await self.start_running_job()
        second = await self.submit_job()
        await self.media_api.cancel_job(first.id)
        await self.wait_until(lambda: interrupts)
        assert (await self.media_api.get_job(second.id)).state == "queued"
        interrupts[0].release()
        await self.wait_for_state(second, "running")
        assert len(self.comfy.queue) == 1

    async def test_the_prompt_of_another_comfyui_client_is_not_interrupted(self):
        self.start_service()
        self.comfy.enqueue_prompt({"prompt": GRAPH, "prompt_id": "theirs"})
        job = await self.start_running_job()
        await self.media_api.cancel_job(job.id)
        await self.wait_until(lambda: not self.service.repository.open_jobs)
        assert [item[1] for item in self.comfy.queue] == ["theirs"]

    async def test_a_job_canceled_during_submission_is_canceled_in_comfyui(self):
        self.start_service()
        prompt_requests = self.hold_requests("/prompt")
        job = await self.submit_job()
        await self.wait_until(lambda: prompt_requests)
        await self.media_api.cancel_job(job.id)
        prompt_requests[0].release()
        await self.wait_until(lambda: not self.service.repository.open_jobs)
        assert (len(self.comfy.submitted_prompts), self.comfy.queue) == (1, [])

    async def test_a_job_canceled_during_download_leaves_no_files(self):
        self.comfy.should_hold = False
        self.start_service()
        view_requests = self.hold_requests("/view")
        job = await self.submit_job()
        await self.wait_until(lambda: view_requests)
        await self.media_api.cancel_job(job.id)
        view_requests[0].release()
        await self.wait_until(lambda: not self.service.repository.open_jobs)
        assert (await self.media_api.get_job(job.id)).artifacts == ()
        assert list((self.base_directory / "media/artifacts").iterdir()) == []

    async def test_a_job_past_its_deadline_fails_and_is_stopped(self):
        self.start_service(workflow="timeout_s = 0.01")
        assert await self.wait_for_outcome(await self.submit_job()) == "deadline_exceeded"
        await self.wait_until(lambda: not self.comfy.queue)


class JobFailureTests(JobServiceTestCase):
    def replace_route(self, path, respond):
        async def handle_request(request):
            return respond(request)

        self.comfy.hooks[path] = handle_request

    async def test_a_job_that_comfyui_lost_fails_and_is_not_resubmitted(self):
        self.comfy.should_hold = True
        self.start_service()
        job = await self.start_running_job()
        self.comfy.clear_queue_and_history()
        assert await self.wait_for_outcome(job) == "lost"
        assert len(self.comfy.submitted_prompts) == 1

    async def test_a_submission_whose_response_was_lost_completes_without_resubmission(self):
        self.start_service()
        self.replace_route(
            "/prompt", lambda request: self.comfy.enqueue_prompt(request.json) and Response(502)
        )
        assert await self.wait_for_outcome(await self.submit_job()) == "completed"
        assert len(self.comfy.submitted_prompts) == 1

    async def test_a_submission_that_never_arrived_is_not_repeated(self):
        self.start_service()
        prompt_requests = []
        self.replace_route(
            "/prompt", lambda request: prompt_requests.append(request) or Response(502)
        )
        assert await self.wait_for_outcome(await self.submit_job()) == "lost"
        assert len(prompt_requests) == 1

    async def test_a_history_entry_with_outputs_and_no_status_completes_the_job(self):
        def enqueue_without_status(request):
            response = self.comfy.enqueue_prompt(request.json)
            self.comfy.history[request.json["prompt_id"]]["status"] = None
            return response

        self.start_service()
        self.replace_route("/prompt", enqueue_without_status)
        assert await self.wait_for_outcome(await self.submit_job()) == "completed"

    async def test_an_old_comfyui_may_assign_the_prompt_id(self):
        self.start_service()
        self.replace_route(
            "/prompt", lambda request: self.comfy.enqueue_prompt({"prompt": request.json["prompt"]})
        )
        assert await self.wait_for_outcome(await self.submit_job()) == "completed"

    async def test_a_service_that_is_down_fails_the_job(self):
        self.start_service()
        await self.comfy.stop_server()
        assert await self.wait_for_outcome(await self.submit_job()) == "service_unavailable"

    async def test_invalid_responses_from_comfyui_are_retried(self):
        self.start_service(retry_timeout_s=30)
        queue_responses = [Response(200, "<html>"), Response(200, []), Response(503)]
        self.replace_route("/queue", lambda _: queue_responses.pop() if queue_responses else None)
        view_responses = [Response(500)]
        self.replace_route("/view", lambda _: view_responses.pop() if view_responses else None)
        assert await self.wait_for_outcome(await self.submit_job()) == "completed"

    async def test_nan_in_the_history_is_decoded(self):
        self.comfy.should_hold = True
        self.start_service()
        job = await self.start_running_job()
        self.comfy.queue[0][2]["1"]["is_changed"] = [float("nan")]
        self.comfy.finish_prompt()
        assert await self.wait_for_outcome(job) == "completed"

    async def test_a_rejected_graph_fails_the_job(self):
        self.start_service()
        assert await self.wait_for_outcome(await self.submit_job(width=0)) == "graph_refused"

    async def test_an_execution_error_reports_the_exception_type_but_not_its_message(self):
        self.comfy.should_hold = True
        self.start_service()
        job = await self.start_running_job()
        self.comfy.finish_prompt(
            "execution_error", exception_type="OutOfMemoryError", exception_message="in sdxl.ckpt"
        )
        message = (await self.media_api.wait_for_job(job, 30)).error["message"]
        assert "OutOfMemoryError" in message
        assert "sdxl" not in message

    async def test_outputs_that_cannot_be_stored_fail_the_job_and_leave_no_files(self):
        self.start_service(workflow="max_artifact_bytes = 2000")
        assert await self.wait_for_outcome(await self.submit_job(count=0)) == "no_output"
        assert await self.wait_for_outcome(await self.submit_job(count=65)) == "too_many_outputs"
        assert await self.wait_for_outcome(await self.submit_job(count=40)) == "artifact_too_large"
        self.comfy.content = b"<html>not a picture</html>"
        assert await self.wait_for_outcome(await self.submit_job()) == "unsupported_output"
        self.replace_route("/view", lambda _: Response(404))
        assert await self.wait_for_outcome(await self.submit_job()) == "output_missing"
        await self.wait_until(lambda: not self.service.repository.open_jobs)
        assert list((self.base_directory / "media/artifacts").iterdir()) == []


class JobRestartTests(JobServiceTestCase):
    def setUp(self):
        super().setUp()
        self.log_events = []
        globalLogPublisher.addObserver(self.log_events.append)
        self.addCleanup(globalLogPublisher.removeObserver, self.log_events.append)

    def count_log_lines(self, text):
        return sum(text in formatEvent(event) for event in self.log_events)

    async def test_stopping_lets_a_submission_finish(self):
        self.start_service()
        prompt_requests = self.hold_requests("/prompt")
        job = await self.submit_job()
        await self.wait_until(lambda: prompt_requests)
        stopping = Deferred.fromCoroutine(self.stop_service())
        prompt_requests[0].release()
        await stopping
        self.start_service()
        assert await self.wait_for_outcome(job) == "completed"

    async def test_stopping_during_a_submission_does_not_wait_for_the_job(self):
        self.comfy.should_hold = True
        self.start_service()
        prompt_requests = self.hold_requests("/prompt")
        await self.submit_job()
        await self.wait_until(lambda: prompt_requests)
        stopping = Deferred.fromCoroutine(self.stop_service())
        await deferLater(reactor, 0)
        prompt_requests[0].release()
        await stopping
        assert len(self.comfy.queue) == 1

    async def test_a_second_gateway_cannot_use_the_same_jobs_until_the_first_stops(self):
        self.comfy.should_hold = True
        self.start_service()
        job = await self.start_running_job()
        second = JobService(
            reactor, self.get_unix_time, self.base_directory / "media", self.load_media_config()
        )
        second.start_service()
        media_api = create_media_api(second, ALICE, self.base_directory)
        assert (await self.expect_api_error(media_api.get_job(job.id))).code == "store_unavailable"
        assert self.count_log_lines("jobs.sqlite: another anvil is using it") == 1
        await self.stop_service()
        self.service = second
        self.comfy.finish_prompt()
        job = await media_api.wait_for_job(await media_api.get_job(job.id), 30)
        assert job.state == "completed"

    async def test_a_store_with_a_newer_schema_is_not_modified(self):
        path = self.base_directory / "media/jobs.sqlite"
        path.parent.mkdir()
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
        original_content = path.read_bytes()
        self.start_service()
        assert (await self.expect_api_error(self.submit_job())).code == "store_unavailable"
        assert self.count_log_lines("jobs.sqlite: it has format 2") == 1
        assert path.read_bytes() == original_content
