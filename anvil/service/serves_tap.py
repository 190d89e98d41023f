"""The twistd entry point of the multiplexer: `twistd anvil-serves`."""

from twisted.application.service import Service

from anvil.clocks import Reactor
from anvil.config.sections.root import Config
from anvil.service.tap import Options, ServiceProgram, make_service
lazy from anvil.service.multiplexer import MultiplexerProgram

__all__ = ["Options", "makeService"]


def makeService(options: Options) -> Service:
    return make_service(options, _build_program)


def _build_program(config: Config, reactor: Reactor) -> ServiceProgram:
    # The import is lazy because Klein binds the global reactor, which must be installed first.
    return MultiplexerProgram(config, reactor)
