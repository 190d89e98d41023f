"""Crash recovery: a real gateway process is killed in each job state, and restarted."""

import signal
from urllib.parse import urlsplit

from twisted.internet.threads import deferToThread

from anvil.testing.client import LoopbackClient
from anvil.testing.comfyui import encode_png
from anvil.testing.processes import start_anvil
from tests.media.base import ComfyTestCase, build_media_toml, call_tool


class JobCrashRecoveryTests(ComfyTestCase):
    timeout = 240

    async def start_gateway_process(self):
        config = build_media_toml(self.base_directory, self.comfy.url)
        self.process = await deferToThread(start_anvil, self.base_directory, config)
        self.addCleanup(self.process.stop_process, signal.SIGKILL)
        self.client = LoopbackClient(self.reactor, self.process.url)

    async def get_job_status(self, job, wait_s=0):
        return await call_tool(self.client, "job_status", job_id=job["job_id"], wait_seconds=wait_s)

    async def submit_job(self, color):
        arguments = {"parameters": {"color": color}, "idempotency_key": str(color)}
        return await call_tool(self.client, "workflow_run", workflow_id="image.blank", **arguments)

    async def submit_and_hold_request(self, color, path):
        """Submit a job, wait for its request to `path`, and return the job and that request."""
        held_requests = self.hold_requests(path)
        job = await self.submit_job(color)
        await self.wait_until(lambda: held_requests)
        return job, held_requests[0]

    async def kill_and_restart(self, job, expected_state):
        assert (await self.get_job_status(job))["state"] == expected_state
        self.process.stop_process(signal.SIGKILL)
        await self.comfy.stop_server()  # Drops the held requests, but keeps the prompt queue.
        self.comfy.hooks.clear()
        self.comfy.start_server()
        await self.start_gateway_process()

    async def test_every_accepted_job_is_recovered_and_none_is_submitted_twice(self):
        await self.start_gateway_process()
        queued, _ = await self.submit_and_hold_request(1, "/queue")
        await self.kill_and_restart(queued, "queued")
        await self.get_job_status(queued, 30)

        undelivered, _ = await self.submit_and_hold_request(2, "/prompt")
        await self.kill_and_restart(undelivered, "submitting")
        assert (await self.get_job_status(undelivered, 30))["error"]["code"] == "lost"

        unacknowledged, prompt_request = await self.submit_and_hold_request(3, "/prompt")
        self.comfy.enqueue_prompt(prompt_request.json)
        await self.kill_and_restart(unacknowledged, "submitting")
        await self.get_job_status(unacknowledged, 30)

        collecting, _ = await self.submit_and_hold_request(4, "/view")
        await self.kill_and_restart(collecting, "collecting")
        await self.get_job_status(collecting, 30)

        self.comfy.should_hold = True
        running = await self.submit_job(5)
        canceled = await self.submit_job(6)
        while (await self.get_job_status(running, 0.01))["state"] != "running":
            pass
        await self.kill_and_restart(running, "running")
        self.comfy.finish_prompt()

        interrupts = self.hold_requests("/interrupt")
        await self.wait_until(lambda: self.comfy.queue)
        await call_tool(self.client, "job_cancel", job_id=canceled["job_id"])
        await self.wait_until(lambda: interrupts)
        await self.kill_and_restart(canceled, "canceled")
        await self.wait_until(lambda: not self.comfy.queue)

        jobs = [queued, undelivered, unacknowledged, collecting, running, canceled]
        recovered_jobs = [await self.submit_job(color) for color in range(1, 7)]
        assert [job["job_id"] for job in recovered_jobs] == [job["job_id"] for job in jobs]
        expected_states = ["completed", "failed", "completed", "completed", "completed", "canceled"]
        assert [job["state"] for job in recovered_jobs] == expected_states
        submitted_colors = [
            body["prompt"]["1"]["inputs"]["color"] for body in self.comfy.submitted_prompts
        ]
        assert submitted_colors == [1, 3, 4, 5, 6]
        for color in (1, 3, 4, 5):
            [artifact] = recovered_jobs[color - 1]["artifacts"]
            response = await self.client.get(urlsplit(artifact["url"]).path)
            assert response.body == encode_png(8, 8, color)
