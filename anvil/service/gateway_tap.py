"""`twistd anvil`."""

import time

from twisted.application.service import Service

from anvil.clocks import Reactor
from anvil.config.model import Config
from anvil.service.tap import Options, Program, make_service

__all__ = ["Options", "makeService"]


def makeService(options: Options) -> Service:
    return make_service(options, _build)


def _build(config: Config, reactor: Reactor) -> Program:
    # Only now, since importing treq would install the default reactor.
    from anvil.service.gateway import GatewayProgram

    return GatewayProgram(config, reactor, time.time)
