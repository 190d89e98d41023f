"""Runs a command's coroutine on the reactor. Twisted is imported only when one runs."""

from collections.abc import Callable, Coroutine
from typing import Any

import click
lazy from twisted.internet.defer import CancelledError, Deferred
lazy from twisted.python.failure import Failure

lazy from anvil.clocks import Reactor
lazy from anvil.service_client.client import ServiceClientError
lazy from anvil.wire.twisted_internals import install_reactor


def run_with_reactor[T](main: Callable[[Reactor], Coroutine[Any, Any, T]]) -> T:
    """Run `main(reactor)`, and return its result. A process can call this only once.

    Ctrl-C cancels the coroutine and waits for its cleanup.
    """
    reactor = install_reactor()
    results: list[T | Failure] = []

    is_interrupted = False

    async def call_main() -> T:
        return await main(reactor)  # `main` may raise before it returns a coroutine.

    def start_task() -> None:
        task = Deferred.fromCoroutine(call_main()).addBoth(results.append)
        trigger = reactor.addSystemEventTrigger("before", "shutdown", on_shutdown, task)
        task.addCallback(on_task_finished, trigger)

    def on_shutdown(task: Deferred[Any]) -> Deferred[Any]:
        nonlocal is_interrupted
        is_interrupted = True
        task.cancel()
        return task

    def on_task_finished(_: object, trigger: object) -> None:
        if not is_interrupted:
            reactor.removeSystemEventTrigger(trigger)
            reactor.stop()

    reactor.callWhenRunning(start_task)
    reactor.run()
    result = results[0]
    if not isinstance(result, Failure):
        return result
    if result.check(CancelledError):
        raise click.Abort
    if result.check(ServiceClientError):
        raise click.ClickException(result.getErrorMessage())
    assert result.value is not None
    raise result.value
