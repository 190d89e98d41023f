import errno
import io
import os
import threading

from anvil.media import artifacts
from anvil.testing.comfyui import encode_png, encode_png_chunk
from tests.media.base import JobServiceTestCase


class FailingFile(io.BytesIO):
    def __init__(self, failing_write_number):
        super().__init__()
        self.failing_write_number = failing_write_number
        self.writer_threads = []

    def write(self, data):
        self.writer_threads.append(threading.current_thread())
        if len(self.writer_threads) == self.failing_write_number:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(data)


class ArtifactWriteTests(JobServiceTestCase):
    def setUp(self):
        super().setUp()
        self.comfy.content = encode_png(8, 8, 0, encode_png_chunk(b"IDAT", os.urandom(50_000)))
        self.patch(artifacts, "SPOOL_BUFFER_BYTES", 1000)
        self.start_service()

    async def run_job(self, failing_write_number=None):
        self.spool_file = FailingFile(failing_write_number)
        self.patch(artifacts, "TemporaryFile", lambda **_: self.spool_file)
        return await self.wait_for_outcome(await self.submit_job())

    async def test_output_is_written_off_the_reactor_thread(self):
        assert await self.run_job() == "completed"
        assert self.spool_file.writer_threads
        assert threading.current_thread() not in self.spool_file.writer_threads

    async def test_a_full_disk_on_the_first_write_fails_the_job(self):
        assert await self.run_job(failing_write_number=1) == "storage_failed"

    async def test_a_full_disk_on_a_later_write_fails_the_job(self):
        assert await self.run_job(failing_write_number=2) == "storage_failed"
