"""The fake's responses to recorded requests match those of llama.cpp."""

from itertools import chain

from twisted.internet import defer, endpoints, protocol, reactor
from twisted.trial.unittest import TestCase

from anvil.testing.llamacpp import FakeLlama
from tests.parametrize import parametrize_method
from tests.testing import contract
from tests.testing.response_parser import parse_response

RECORDING_NAMES = [*chain(*contract.RECORDINGS_BY_SERVER.values()), *contract.FAKE_ONLY_RECORDINGS]


class ReplayProtocol(protocol.Protocol):
    def __init__(self, request):
        self.request = request
        self.received = b""
        self.connection_lost = defer.Deferred()

    def connectionMade(self):
        self.transport.write(self.request)

    def dataReceived(self, data):
        self.received += data
        if parse_response(self.received).is_complete:
            self.transport.loseConnection()

    def connectionLost(self, reason):
        self.connection_lost.callback(parse_response(self.received))


class FakeContractTests(TestCase):
    timeout = 20
    maxDiff = None

    @parametrize_method(**{name: (name,) for name in RECORDING_NAMES})
    async def test_the_response_matches_the_recording(self, name):
        llama = FakeLlama(
            context=2048,
            slots=1,
            api_key=contract.API_KEY if name in contract.RECORDINGS_BY_SERVER["keyed"] else None,
            default=contract.build_scripted_reply(name),
            loading=name.endswith("_loading"),
        ).start()
        self.addCleanup(llama.stop)
        endpoint = endpoints.TCP4ClientEndpoint(reactor, "127.0.0.1", llama.port)
        replay = ReplayProtocol(contract.load_request(name))
        await endpoints.connectProtocol(endpoint, replay)
        actual = contract.summarize_response(name, await replay.connection_lost)
        expected = contract.load_recorded_summary(name)
        if name in contract.PARTIAL_RECORDINGS:
            expected = contract.select_fields(actual, expected)
        self.assertEqual(actual, expected)
