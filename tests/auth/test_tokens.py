import stat
import time

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st
from twisted.internet.task import Clock

from anvil.auth import client_keys
from anvil.auth.authenticator import OPERATOR, OWNER, Authenticator
from anvil.auth.caller import Caller, CallerRole
from anvil.auth.client_keys import KeyPermissions
from anvil.auth.operator_token import load_operator_token
from anvil.auth.origins import check_origin
from anvil.config.sections.server import ServerConfig
from anvil.errors.api import ApiError
from anvil.errors.config import ConfigError


def make_bearer_headers(token):
    return {b"authorization": b"Bearer " + token.encode()}


@pytest.fixture
def keyless_config(tmp_path):
    return ServerConfig(state_dir=tmp_path / "state")


@pytest.fixture
def token_config(keyless_config, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "s3cret\r")
    return evolve(keyless_config, auth_env="TEST_TOKEN")


def test_without_tokens_everyone_but_the_operator_is_the_owner(keyless_config):
    authenticator = Authenticator(keyless_config, Clock(), time.time)
    assert authenticator.is_keyless
    assert authenticator.identify_caller({}) is OWNER
    assert authenticator.identify_caller(make_bearer_headers("placeholder")) is OWNER
    operator_headers = make_bearer_headers(load_operator_token(keyless_config))
    assert authenticator.identify_caller(operator_headers) is OPERATOR


@pytest.mark.parametrize(
    ("headers", "expected_caller"),
    [
        (make_bearer_headers("s3cret"), OWNER),
        ({b"authorization": b"bearer  s3cret "}, OWNER),
        ({b"x-api-key": b"s3cret"}, OWNER),
        ({**make_bearer_headers("placeholder"), b"x-api-key": b"s3cret"}, OWNER),
        ({**make_bearer_headers("s3cret"), b"x-api-key": b"placeholder"}, OWNER),
        ({}, None),
        (make_bearer_headers(""), None),
        (make_bearer_headers("s3cre"), None),
        (make_bearer_headers("S3CRET"), None),
        ({b"authorization": b"Basic s3cret"}, None),
        ({b"x-api-key": b"\xff\x00"}, None),
    ],
)
def test_the_token_is_accepted_in_either_header(token_config, headers, expected_caller):
    assert (
        Authenticator(token_config, Clock(), time.time).identify_caller(headers) is expected_caller
    )


@pytest.mark.parametrize("key", ["auth_env", "admin_auth_env"])
def test_an_unset_variable_fails_startup_and_changes_nothing_in_a_reload(token_config, key):
    invalid_config = evolve(token_config, **{key: "TEST_UNSET"})
    with pytest.raises(ConfigError, match=f"^server.{key}: names TEST_UNSET, which is not set"):
        Authenticator(invalid_config, Clock(), time.time)
    authenticator = Authenticator(token_config, Clock(), time.time)
    with pytest.raises(ConfigError):
        authenticator.prepare_tokens(invalid_config)
    assert authenticator.identify_caller(make_bearer_headers("s3cret")) is OWNER


def test_the_owner_token_must_differ_from_the_operator_token(token_config, monkeypatch):
    monkeypatch.setenv("TEST_ADMIN", "s3cret")
    with pytest.raises(ConfigError, match="operator's token"):
        Authenticator(evolve(token_config, admin_auth_env="TEST_ADMIN"), Clock(), time.time)


def test_a_reload_cannot_change_the_state_directory(keyless_config, tmp_path):
    with pytest.raises(ConfigError, match="restart"):
        Authenticator(keyless_config, Clock(), time.time).prepare_tokens(
            evolve(keyless_config, state_dir=tmp_path)
        )


def test_the_operator_token_is_generated_once_with_mode_600(keyless_config):
    token = load_operator_token(keyless_config)
    [path] = keyless_config.state_dir.iterdir()
    assert load_operator_token(keyless_config) == token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text("\r\n")
    with pytest.raises(ConfigError, match="holds no token"):
        load_operator_token(keyless_config)


def test_expired_and_revoked_keys_are_rejected_and_auth_stays_required(keyless_config):
    clock = Clock()
    authenticator = Authenticator(keyless_config, Clock(), clock.seconds)
    ana = make_bearer_headers(
        authenticator.key_store.add_key(KeyPermissions("ana", models=("llm.fast",), expires_at=10))
    )
    ben = make_bearer_headers(authenticator.key_store.add_key(KeyPermissions("ben", cloud=True)))
    assert authenticator.identify_caller(ana) == Caller(
        "ana", CallerRole.CLIENT, frozenset({"llm.fast"}), False, False
    )
    assert authenticator.identify_caller(ben).can_use_cloud
    clock.advance(10)
    authenticator.key_store.revoke_key("ben")
    assert [authenticator.identify_caller(headers) for headers in (ana, ben, {})] == [None] * 3
    assert not authenticator.is_keyless


@pytest.mark.parametrize("name", ["ana", "owner", "operator"])
def test_an_active_or_reserved_name_is_rejected(keyless_config, name):
    key_store = Authenticator(keyless_config, Clock(), time.time).key_store
    key_store.add_key(KeyPermissions("ana"))
    with pytest.raises(ApiError):
        key_store.add_key(KeyPermissions(name))


def test_a_revoked_name_can_be_reused_and_active_keys_are_limited(keyless_config, monkeypatch):
    key_store = Authenticator(keyless_config, Clock(), time.time).key_store
    old_token = key_store.add_key(KeyPermissions("ana"))
    key_store.revoke_key("ana")
    assert key_store.find_caller(key_store.add_key(KeyPermissions("ana")).encode()).name == "ana"
    assert key_store.find_caller(old_token.encode()) is None
    monkeypatch.setattr(client_keys, "MAX_KEYS", 1)
    with pytest.raises(ApiError, match="revoke one"):
        key_store.add_key(KeyPermissions("ben"))


SERVER_CONFIG = ServerConfig(
    public_url="https://anvil.example:443/ai", allowed_origins=("http://localhost:3000/",)
)


def get_origin_error_code(host, origin=None, is_keyless=True):
    headers = {b"host": host} | ({} if origin is None else {b"origin": origin})
    try:
        return check_origin(headers, SERVER_CONFIG, is_keyless)
    except ApiError as error:
        assert error.status == 403
        return error.code


@pytest.mark.parametrize(
    "host", [b"127.0.0.1:26845", b"LOCALHOST", b"localhost.:1", b"[::1]:80", b"anvil.example"]
)
def test_a_keyless_gateway_accepts_loopback_and_public_url_hosts(host):
    assert get_origin_error_code(host) is None


@pytest.mark.parametrize(
    "host",
    [b"other.invalid", b"localhost.other.invalid", b"127.0.0.1.invalid", b"x@localhost", b"", b"["],
)
def test_a_foreign_host_needs_a_token(host):
    assert get_origin_error_code(host) == "foreign_host"
    assert get_origin_error_code(host, is_keyless=False) is None


@pytest.mark.parametrize("is_keyless", [True, False])
@pytest.mark.parametrize(
    ("origin", "expected_code"),
    [
        (b"http://127.0.0.1:26845", None),
        (b"http://localhost:3000", None),
        (b"https://anvil.example", None),
        (b"https://page.invalid", "foreign_origin"),
        (b"http://127.0.0.1:8000", "foreign_origin"),
        (b"null", "foreign_origin"),
        (b"", "foreign_origin"),
    ],
)
def test_only_the_same_origin_and_configured_origins_are_allowed(origin, expected_code, is_keyless):
    assert get_origin_error_code(b"127.0.0.1:26845", origin, is_keyless) == expected_code


def test_an_editor_origin_is_allowed_only_if_a_token_is_required():
    assert get_origin_error_code(b"localhost", b"vscode-webview://abc", is_keyless=False) is None
    assert get_origin_error_code(b"localhost", b"vscode-webview://abc") == "foreign_origin"


@given(st.binary(), st.binary())
def test_arbitrary_header_bytes_are_rejected_with_403(host, origin):
    assert get_origin_error_code(host, origin) in ("foreign_host", "foreign_origin")
