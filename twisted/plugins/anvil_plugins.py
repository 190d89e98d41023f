"""Register the gateway and the multiplexer as twistd plugins."""

from twisted.application.service import ServiceMaker

gateway = ServiceMaker("anvil", "anvil.service.gateway_tap", "The anvil gateway.", "anvil")
serves = ServiceMaker(
    "anvil-serves", "anvil.service.serves_tap", "anvil's GPU multiplexer.", "anvil-serves"
)
