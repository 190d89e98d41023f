import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from twisted.internet import reactor
from twisted.internet.defer import DeferredQueue
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase

from anvil.multiplexer.process import MAX_LINE_BYTES, ProcessCommand, SupervisedProcess


def is_running(pid):
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except ProcessLookupError, FileNotFoundError:
        return False


class SupervisedProcessTests(TestCase):
    timeout = 30

    def start_process(self, *arguments, **settings):
        self.working_directory = Path(self.enterContext(TemporaryDirectory()))
        self.lines, self.exit_reasons = DeferredQueue(), []
        process = SupervisedProcess(self.lines.put, self.exit_reasons.append)
        env = {"PATH": os.defpath}
        process.start_process(
            reactor,
            ProcessCommand(
                arguments=arguments, env=env, working_directory=self.working_directory, **settings
            ),
        )
        return process

    async def test_a_stop_terminates_the_process_group(self):
        process = self.start_process("sh", "-c", "sleep 600 & echo $!; wait")
        child_pid = int(await self.lines.get())
        process.stop_process()
        await process.terminated
        assert not is_running(child_pid)
        assert self.exit_reasons == []

    async def test_an_orphaned_child_is_terminated_and_reaped(self):
        process = self.start_process("sh", "-c", "sleep 600 & echo $!; exit 3")
        await process.terminated
        assert not is_running(int(await self.lines.get()))
        assert self.exit_reasons == ["exited with status 3"]

    async def test_a_command_that_ignores_sigterm_is_killed(self):
        process = self.start_process(
            "sh", "-c", "trap '' TERM; echo $$; sleep 600", stop_timeout_s=0.1
        )
        pid = int(await self.lines.get())
        process.stop_process()
        await process.terminated
        assert not is_running(pid)

    async def test_the_stop_command_runs_before_the_command_is_terminated(self):
        stop_command = ("sh", "-c", "kill -0 $(cat pid) && touch stopped")
        process = self.start_process(
            "sh", "-c", "echo $$ > pid; echo up; sleep 600", stop_arguments=stop_command
        )
        await self.lines.get()
        process.stop_process()
        await process.terminated
        assert (self.working_directory / "stopped").exists()

    async def test_a_failed_stop_command_is_reported_and_the_stop_continues(self):
        process = self.start_process(
            "sleep", "600", stop_arguments=("sh", "-c", "echo no >&2; false")
        )
        process.stop_process()
        await process.terminated
        assert self.lines.pending == ["stop_command failed: no"]

    async def test_the_group_ends_when_its_supervisor_is_killed(self):
        process = self.start_process("sh", "-c", "sleep 600 & sleep 0.1; echo $!; wait")
        child_pid = int(await self.lines.get())
        os.kill(process.transport.pid, signal.SIGKILL)
        await process.terminated
        while is_running(child_pid):  # Its pipes close shortly before it exits.
            await deferLater(reactor, 0.002)
        assert self.exit_reasons == ["lost its supervisor process"]

    async def test_a_missing_program_is_reported(self):
        await self.start_process("no-such-engine").terminated
        assert self.exit_reasons == ["could not run 'no-such-engine': No such file or directory"]

    async def test_arguments_are_passed_without_shell_expansion(self):
        await self.start_process("printf", "%s", "$HOME; é `id`").terminated
        assert self.lines.pending == ["$HOME; é `id`"]

    async def test_lines_are_truncated_and_end_at_a_carriage_return(self):
        script = r"printf '1%%\r2%%\r\n\377\n'; head -c 300000 /dev/zero | tr '\0' x"
        await self.start_process("sh", "-c", script).terminated
        assert self.lines.pending == ["1%", "2%", "\ufffd", "x" * MAX_LINE_BYTES]
