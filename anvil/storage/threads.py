"""A helper that runs blocking calls off the reactor thread."""

from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.internet.threads import deferToThreadPool

from anvil.clocks import Reactor


def run_in_thread[**P, T](
    reactor: Reactor, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> Deferred[T]:
    """Call `function` in the thread pool of `reactor`. `deferToThread` uses the global reactor."""
    return deferToThreadPool(reactor, reactor.getThreadPool(), function, *args, **kwargs)
