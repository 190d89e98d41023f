"""The fake llama.cpp follows its script, as observed on a socket."""

import json
import re
import sys
from pathlib import Path

import trustme
from twisted.internet import defer, endpoints, protocol, reactor, ssl
from twisted.internet.error import ConnectError, ConnectionDone, ConnectionLost
from twisted.trial.unittest import TestCase

from anvil.testing.llamacpp import FakeLlama, Hold, Raw, Reply, Response, ToolCall, error
from tests.parametrize import parametrize_method
from tests.testing.response_parser import parse_response

MANUAL_PAGE = Path(__file__).parents[2] / "docs/testing.md"
CHAT_BODY = {"messages": [{"role": "user", "content": "Hello"}]}
STREAM_BODY = CHAT_BODY | {"stream": True}


class RawSocketClient(protocol.Protocol):
    def __init__(self):
        self.reads = []
        self.connection_lost = defer.Deferred()
        self._read_queue = defer.DeferredQueue()

    def dataReceived(self, data):
        self.reads.append(data)
        self._read_queue.put(data)

    def connectionLost(self, reason):
        self.connection_lost.callback(reason.type)

    async def wait_for_bytes(self, expected):
        while expected not in b"".join(self.reads):
            await self._read_queue.get()

    async def read_response(self):
        self.close_reason = await self.connection_lost
        return parse_response(b"".join(self.reads))


class FakeLlamaTests(TestCase):
    timeout = 20

    def setUp(self):
        self.llama = FakeLlama().start()
        self.addCleanup(self.llama.stop)

    async def open_request(self, body=CHAT_BODY, path="/v1/chat/completions", headers="", tls=None):
        endpoint = endpoints.TCP4ClientEndpoint(reactor, "127.0.0.1", self.llama.port)
        if tls:
            endpoint = endpoints.wrapClientTLS(tls, endpoint)
        client = await endpoints.connectProtocol(endpoint, RawSocketClient())
        data = json.dumps(body).encode() if body else b""
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nConnection: close\r\n{headers}"
        client.transport.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return client

    async def send_request(self, *args, **kwargs):
        return await (await self.open_request(*args, **kwargs)).read_response()

    async def test_scripted_responses_are_sent_in_order_and_then_the_default(self):
        self.llama.script("One.", error(429, "Busy"), lambda request: request.headers["x-say"])
        self.assertEqual((await self.send_request()).text, "One.")
        self.assertEqual((await self.send_request()).status, 429)
        self.assertEqual(
            (await self.send_request(STREAM_BODY, headers="X-Say: Three\r\n")).text, "Three"
        )
        self.assertEqual((await self.send_request()).text, "Hello from the fake.")
        self.assertEqual(
            [request.json for request in self.llama.requests],
            [CHAT_BODY, CHAT_BODY, STREAM_BODY, CHAT_BODY],
        )
        self.assertEqual((self.llama.connection_count, self.llama.peak), (4, 1))

    async def test_the_example_in_the_manual_runs(self):
        namespace = {}
        exec(re.search(r"```python\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL)[1], namespace)
        self.llama = namespace["llama"]
        self.addCleanup(self.llama.stop)
        text, tool_call, truncated, rate_limited = [await self.send_request() for _ in range(4)]
        self.assertEqual(text.text, "Paris.")
        self.assertEqual(tool_call.json["choices"][0]["finish_reason"], "tool_calls")
        self.assertFalse(truncated.is_complete)
        self.assertEqual(rate_limited.status, 429)

    async def test_an_output_limit_truncates_a_tool_call(self):
        self.llama.script(Reply(tool_calls=[ToolCall("read", {"path": "a.py"}, id="c1")]))
        [choice] = (await self.send_request(CHAT_BODY | {"max_tokens": 3})).json["choices"]
        self.assertEqual(choice["finish_reason"], "length")
        self.assertEqual(choice["message"]["tool_calls"][0]["function"]["arguments"], '{"path')

    async def test_a_full_context_ends_the_reply(self):
        self.llama.context = (await self.send_request()).json["usage"]["prompt_tokens"] + 2
        self.assertEqual((await self.send_request()).text, "Hello from")

    async def test_held_requests_receive_nothing_until_released(self):
        self.llama.default = Hold("Late")
        clients = [await self.open_request(STREAM_BODY) for _ in range(3)]
        await self.llama.wait_until_in_flight(3)
        self.assertEqual([client.reads for client in clients], [[], [], []])
        self.llama.release()
        self.assertEqual([(await client.read_response()).text for client in clients], ["Late"] * 3)
        self.assertEqual((self.llama.in_flight, self.llama.peak), (0, 3))

    async def test_hold_after_pauses_a_stream(self):
        self.llama.script(Reply("one two three", hold_after=2))
        client = await self.open_request(STREAM_BODY)
        await client.wait_for_bytes(b" two")
        self.assertEqual(parse_response(b"".join(client.reads)).text, "one two")
        (await self.llama.wait_for_request()).release()
        self.assertEqual((await client.read_response()).text, "one two three")

    async def test_a_client_disconnect_is_reported(self):
        self.llama.script(Hold())
        client = await self.open_request()
        request = await self.llama.wait_for_request()
        client.transport.loseConnection()
        await request.hung_up()
        self.assertEqual(self.llama.in_flight, 0)

    @parametrize_method(
        cut=("cut", False, ConnectionDone, "choices"),
        reset=("reset", False, ConnectionLost, "choices"),
        unfinished=("unfinished", True, ConnectionDone, "choices"),
        error=("error", True, ConnectionDone, "error"),
    )
    async def test_a_stream_has_its_scripted_ending(
        self, ending, is_complete, close_reason, last_event_key
    ):
        self.llama.script(Reply("one two", ending=ending))
        client = await self.open_request(STREAM_BODY)
        response = await client.read_response()
        self.assertEqual((response.text, response.is_complete), ("one two", is_complete))
        self.assertIs(client.close_reason, close_reason)
        self.assertEqual(next(iter(response.events[-1])), last_event_key)

    async def test_an_unstreamed_reply_can_be_truncated_or_fail(self):
        self.llama.script(Reply("one", ending="cut"), Reply("one", ending="error", delay=0.001))
        truncated_response = await self.send_request()
        self.assertEqual((truncated_response.status, truncated_response.is_complete), (200, False))
        self.assertEqual((await self.send_request()).status, 500)

    async def test_an_endless_stream_waits_for_a_stalled_reader(self):
        self.llama.script(Reply("more", ending="never"))
        client = await self.open_request(STREAM_BODY)
        client.transport.pauseProducing()
        connection = (await self.llama.wait_for_request()).connection
        written_bytes = None
        while written_bytes != connection.bytes_written:
            written_bytes = connection.bytes_written
            for _ in range(10):
                await self.send_request(None, "/health")
        self.assertTrue(100_000 < written_bytes < 50_000_000, written_bytes)
        client.transport.abortConnection()
        await self.llama.wait_until_in_flight(0)

    async def test_raw_chunks_arrive_in_separate_reads(self):
        chunks = [b"HTTP/1.1 2", b"00 OK\r\n\r", b"\nhi"]
        self.llama.script(Raw(*chunks))
        client = await self.open_request()
        await client.connection_lost
        self.assertEqual(client.reads, chunks)

    async def test_a_metadata_response_can_be_malformed_or_held(self):
        self.llama.overrides = {"/v1/models": Response(200, "<html>"), "/props": Hold()}
        self.assertEqual((await self.send_request(None, "/v1/models")).body, b"<html>")
        arrival = defer.ensureDeferred(self.llama.wait_for_probe("/props"))
        client = await self.open_request(None, "/props")
        (await arrival).release()
        self.assertEqual((await client.read_response()).json["total_slots"], 4)
        self.assertEqual(self.llama.requests, [])

    async def test_restart_reuses_the_port_with_another_model(self):
        self.llama.script(Hold())
        client = await self.open_request()
        await self.llama.wait_for_request()
        await self.llama.stop()
        self.assertIs(await client.connection_lost, ConnectionLost)
        await self.assertFailure(defer.ensureDeferred(self.open_request()), ConnectError)
        await self.llama.restart(model="other", context=512)
        [entry] = (await self.send_request(None, "/v1/models")).json["data"]
        self.assertEqual((entry["id"], entry["meta"]["n_ctx"]), ("other", 512))

    @parametrize_method(health=("/health", 200), models=("/v1/models", 200), props=("/props", 401))
    async def test_only_health_and_the_listing_need_no_api_key(self, path, expected_status):
        self.llama.api_key = "secret"
        self.assertEqual((await self.send_request(None, path)).status, expected_status)

    @parametrize_method(bearer=("Authorization: Bearer secret",), x_api_key=("X-Api-Key: secret",))
    async def test_the_api_key_is_accepted(self, header):
        self.llama.api_key = "secret"
        self.assertEqual((await self.send_request(headers=f"{header}\r\n")).status, 200)

    async def test_other_engines_are_emulated(self):
        self.llama.engine = "vllm"
        [entry] = (await self.send_request(None, "/v1/models")).json["data"]
        self.assertEqual((entry["owned_by"], entry["max_model_len"]), ("vllm", 131072))
        self.assertEqual((await self.send_request(None, "/props")).status, 404)
        await self.llama.restart(engine="ollama", context=4)
        [loaded] = (await self.send_request(None, "/api/ps")).json["models"]
        self.assertEqual((loaded["context_length"], (await self.send_request()).status), (4, 200))

    async def test_a_prefix_applies_to_every_path(self):
        self.llama.prefix = "/coder"
        self.assertEqual((await self.send_request(None, "/coder/health")).status, 200)
        self.assertEqual((await self.send_request(None, "/health")).status, 404)

    async def test_transcription_and_speech(self):
        self.llama.script("Good morning")
        transcription = await self.send_request(path="/v1/audio/transcriptions")
        speech = await self.send_request({"input": "Hi"}, "/v1/audio/speech")
        self.assertEqual((transcription.json, speech.body[:4]), ({"text": "Good morning"}, b"RIFF"))

    async def test_tls(self):
        authority = trustme.CA()
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
        await self.llama.restart(tls=ssl.PrivateCertificate.loadPEM(pem).options())
        root = ssl.Certificate.loadPEM(authority.cert_pem.bytes())
        response = await self.send_request(
            STREAM_BODY, tls=ssl.optionsForClientTLS("127.0.0.1", root)
        )
        self.assertEqual((response.text, self.llama.url[:6]), ("Hello from the fake.", "https:"))

    async def test_the_fake_runs_as_a_process(self):
        lines, exited = defer.DeferredQueue(), defer.Deferred()
        process_protocol = protocol.ProcessProtocol()
        process_protocol.outReceived = lines.put
        process_protocol.processEnded = lambda _: exited.callback(None)
        command = [sys.executable, "-m", "anvil.testing", "--model", "m1", "--text", "I am {model}"]
        process = reactor.spawnProcess(process_protocol, command[0], command, env=None)
        self.addCleanup(lambda: process.signalProcess("TERM") or exited)
        self.llama.port = int((await lines.get()).rpartition(b":")[2])
        self.assertEqual((await self.send_request()).text, "I am m1")
