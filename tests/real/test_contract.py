"""The installed llama.cpp still matches the recordings that the fake is tested against."""

import socket
from functools import cache

import pytest

from tests.testing import contract
from tests.testing.response_parser import parse_response

SERVER_SETTINGS = {
    "plain": {},
    "tools": {"tools": True},
    "keyed": {"flags": ["--api-key", contract.API_KEY]},
    "embed": {"model": "embed", "context": 512},
    "rerank": {"model": "rerank", "context": 512},
}


def replay_request(port, name):
    with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
        connection.sendall(contract.load_request(name))
        received = b""
        while data := connection.recv(65536):
            received += data
            if parse_response(received).is_complete:
                break
    return parse_response(received)


@pytest.fixture(scope="module")
def get_server(module_llama):
    """Return a function that starts the server of each type on first use."""
    return cache(lambda server_type: module_llama(**SERVER_SETTINGS[server_type]))


@pytest.mark.parametrize(
    ("server_type", "name"),
    [
        (server_type, name)
        for server_type, names in contract.RECORDINGS_BY_SERVER.items()
        for name in names
    ],
)
def test_the_response_matches_its_recording(get_server, server_type, name):
    actual = contract.summarize_response(name, replay_request(get_server(server_type).port, name))
    expected = contract.load_recorded_summary(name)
    if name in contract.PARTIAL_RECORDINGS:
        actual = contract.select_fields(expected, actual)
    assert actual == expected
