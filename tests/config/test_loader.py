"""Loading a config: defaults, validation errors and warnings."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from anvil.config.loader import MAX_CONFIG_BYTES, get_default_config_path, load_config, parse_config
from anvil.config.validation.environment import get_warnings
from anvil.config.validation.unused_keys import UNUSED_KEYS
from anvil.errors.config import ConfigError

TIER = '[[router.tiers]]\nid = "local"\nbase_url = "http://127.0.0.1:8080/v1"\n'
UPSTREAM = TIER + 'metadata_source = "upstream"\n'
CONFIGURED = TIER + "context_limit = 8192\n"
ROUTES = '[router.model_routes]\nllm.primary = "local"\n'
CLOUD = CONFIGURED.replace("http://127.0.0.1:8080", "https://api.example.com")
POOL = '[[router.tiers]]\nid = "pool"\nmodel = "m"\ncontext_limit = 8\n'
AUDIO = '[[router.audio_routes]]\nid = "{}"\npurpose = "stt"\nmodel = "w"\nbase_url = "http://a"\n'

# Every key that anvil-serving's files may contain, except memory routes.
ANVIL_SERVING_CONFIG = """
[server]
auth_env = "ROUTER_TOKEN"
admission_state_path = "state/admission.json"
decision_log_path = "/var/log/decisions.jsonl"
admission_timeout_s = 30
startup_timeout_s = 300.5
idle_timeout_s = 60
total_timeout_s = 900
heartbeat_interval_s = 15

[router]
exhaustion_status = 529
relay_timeout = 20
availability_probe_interval = 2.5
availability_probe_timeout = 1
availability_probe_max_bytes = 256
audio_max_input_bytes = 1024
audio_max_output_bytes = 33554432
audio_max_text_chars = 2048
audio_max_concurrency = 16

[[router.tiers]]
id = "one tier"
dialect = "openai"
privacy = "local"
tool_support = false
auth_env = "ONE_KEY"
base_url = "https://gpu.example.com:8443/llm/v1"
metadata_source = "configured"
model = "org/model"
context_limit = 4096
context_admission = "upstream"
max_output_tokens = 4096
max_concurrency = "auto"
timeout = 90
health_path = "/health"
model_identity = true
strip_reasoning_history = true
engine = "vllm"
quantization = "fp8"
extra_body = { chat_template_kwargs = { enable_thinking = false } }
extra_body_defaults = { temperature = 0.2, stop = ["x"] }
params.note = "mine"
params.capabilities = { modalities = ["text"], thinking = { supported = true } }
params.fingerprint = { model_revision = "r1" }

[router.tiers.params.capacity]
gpu_role = "main"
media_admission_enabled = true
image_limit = 2
video_limit = 0
image_tokens_estimate = 900
video_tokens_estimate = 0

[[router.tiers]]
id = "pool"
model = "m"
context_limit = 8
replica_strategy = "capacity"
replica_identity = { model_revision = "r", engine_version = "1+cu128" }

[[router.tiers.replicas]]
id = "a"
base_url = "http://10.0.0.2:1/v1"
host_id = "h"
resource_id = "gpu0"
qualification_ref = "q:1"
max_concurrency = 2

[[router.tiers.replicas]]
id = "b"
base_url = "http://10.0.0.2:2/v1"
max_concurrency = 1

[[router.purpose_models]]
id = "embed"
kind = "embedding"
model = "e"
base_url = "http://127.0.0.1:3/v1"
auth_env = "EMBED_KEY"
timeout = 5

[[router.audio_routes]]
id = "voice"
purpose = "tts"
model = "v"
base_url = "http://host.docker.internal:4/v1"
source_sample_rate = 24000
default = true

[router.model_routes]
llm.one = "one tier"
"llm.pool" = "pool"
"""


def collect_issues(text):
    with pytest.raises(ConfigError) as raised:
        parse_config(text, "anvil.toml")
    return [str(issue) for issue in raised.value.issues]


def format_replicas(*urls):
    tables = (f'{{ id = "m{index}", base_url = "{url}" }}' for index, url in enumerate(urls))
    return f"replicas = [{', '.join(tables)}]\n"


def test_a_minimal_config_has_safe_defaults():
    config = parse_config(UPSTREAM + ROUTES, "anvil.toml")
    (tier,) = config.router.tiers
    assert (config.server.listen, config.server.auth_env) == ("127.0.0.1:26845", None)
    assert (tier.dialect, tier.privacy, tier.tool_support) == ("openai", "local", True)
    assert (tier.max_concurrency, tier.max_queue, tier.direct) == (None, 256, False)
    assert config.quality is config.serves is config.media is config.cluster is None


def test_an_anvil_serving_config_loads():
    config = parse_config(ANVIL_SERVING_CONFIG, "/etc/anvil/anvil.toml")
    assert config.server.admission_state_path == Path("/etc/anvil/state/admission.json")
    assert config.server.decision_log_path == Path("/var/log/decisions.jsonl")
    assert config.router.model_routes == {"llm.one": "one tier", "llm.pool": "pool"}
    assert config.router.tiers[0].media_limits.image_tokens_estimate == 900
    assert [member.id for member in config.router.tiers[1].members] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (UPSTREAM + "max_concurency = 2", "max_concurency: unknown key; did you mean max_concur"),
        (UPSTREAM + "Dialect = 'openai'", "did you mean dialect?"),
        (UPSTREAM + "listen = 'a:1'", "listen: unknown key here; it belongs under [server]"),
        (UPSTREAM + "[sever]", "sever: unknown key; did you mean server?"),
        (UPSTREAM + "[[router.memory_routes]]", "memory routes are not supported"),
        (UPSTREAM + "max_queue = true", "max_queue: must be an integer"),
        (UPSTREAM + "timeout = nan", "timeout: must be a number"),
        (UPSTREAM + "max_concurrency = 0", 'must be above 0, or "auto"'),
        (UPSTREAM + "modalities = 'image'", "modalities: must be a list"),
        (UPSTREAM + "health_path = '//other'", "a path that starts with one /"),
        (UPSTREAM + "extra_body.a = 2020-01-01", "must be a JSON value"),
        (UPSTREAM + "extra_body.model = 'x'", "extra_body.model: cannot be set here"),
        (UPSTREAM + "extra_body_defaults.stream = true", "stream: cannot be set here"),
        (UPSTREAM + "context_limit = 8", "context_limit: cannot be set with metadata_source"),
        (UPSTREAM + "dialect = 'anthropic'", 'dialect: must be "openai" with'),
        (UPSTREAM + "params.capacty = {}", "did you mean capacity?"),
        (UPSTREAM + "params.capacity = 1", "params.capacity: must be a table"),
        (UPSTREAM + "max_usd_per_day = 1", 'only with privacy = "cloud"'),
        (UPSTREAM + "replica_strategy = 'affinity'", "needs replicas"),
        (UPSTREAM + UPSTREAM, "tiers[1].id: is the same as router.tiers[0].id"),
        (UPSTREAM.replace("[[router.tiers]]", "[router.tiers]"), "double brackets"),
        (UPSTREAM.replace("http://", ""), "must be an http(s) URL"),
        (UPSTREAM.replace("/v1", "/v1/chat/completions"), "must end at /v1"),
        (UPSTREAM.replace('id = "local"', ""), "tiers[0].id: is required"),
        (TIER, "context_limit: is required, unless"),
        (CONFIGURED + "max_output_tokens = 9000", "must not be above context_limit"),
        (CONFIGURED + "model_identity = true", "model: is required with model_identity"),
        (CONFIGURED + "context_admission = 'upstream'", "or model_identity = true"),
        (CLOUD, "privacy: is required for an address outside"),
        (POOL, "base_url: is required, unless the tier has replicas"),
        (POOL + format_replicas("http://a:1"), "must have 2 to 16 members"),
        (POOL + format_replicas("http://a:1", "http://b:1"), "must share one host"),
        (
            POOL + format_replicas("http://a/v1/", "HTTP://A:80"),
            "replicas[1].base_url: is the same as",
        ),
        (UPSTREAM + ROUTES + "x = 'locl'", "model_routes.x: unknown tier; did you mean local?"),
        (UPSTREAM + ROUTES + "'LLM.primary' = 'local'", "has llm.primary twice"),
        (
            UPSTREAM + ROUTES + "'llm.primary' = 'local'\n[quality]\nladder = ['llm.primary']",
            "twice",
        ),
        (UPSTREAM + ROUTES + ROUTES, "move these keys to the table"),
        (UPSTREAM + ROUTES + "' ' = 'local'", "an alias must not be empty"),
        (UPSTREAM + ROUTES + "[router.alias_options.llm.primry]", "did you mean llm.primary?"),
        (AUDIO.format("a") + "source_sample_rate = 8000", 'is only for purpose = "tts"'),
        (AUDIO.format("a") + "source_sample_rate = 1", "rate: must be between 8000 and 192000"),
        (
            ANVIL_SERVING_CONFIG.replace('host_id = "h"', "host_id = 1"),
            "host_id: must be a quoted string",
        ),
        (ANVIL_SERVING_CONFIG.replace("resource_id", "resource"), "did you mean resource_id?"),
        (
            ANVIL_SERVING_CONFIG.replace('id = "b"', 'id = "b"\nhost_id = "i"'),
            "must share one host_id",
        ),
        (
            ANVIL_SERVING_CONFIG.replace('id = "b"', 'id = "b"\nresource_id = "gpu0"'),
            "replicas[1].resource_id: is the same as",
        ),
        (AUDIO.format("a") + AUDIO.format("b"), "exactly one of the stt routes"),
        (UPSTREAM + "[server]\nlisten = '8080'", "server.listen: must be HOST:PORT"),
        (UPSTREAM + "[server]\nauth_env = 'A'\nadmin_auth_env = 'A'", "must differ from auth_env"),
        (UPSTREAM + "[router]\nexhaustion_status = 200", "between 400 and 599"),
        ("", "there is nothing to serve"),
        ("id = “local”", "line 1, column 6); there is a left double quotation mark"),
        ("\r\nid =\u00a0'a'", "there is a no-break space"),
        ("```toml\n" + UPSTREAM, "remove the Markdown fence"),
        (UPSTREAM.replace("local", "LOCAL") + ROUTES, "did you mean LOCAL?"),
        ("a = " + "[" * 5000, "is not valid TOML"),
    ],
    ids=lambda value: value[-40:],
)
def test_one_invalid_setting_produces_one_issue(text, expected):
    (issue,) = collect_issues(text)
    assert expected in issue


@pytest.mark.parametrize("key", [key for keys in UNUSED_KEYS.values() for key in keys])
def test_an_unused_key_is_documented_and_has_no_effect(key):
    assert f"`{key}`" in (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    without_key, removed_count = re.subn(rf"\n{key} = .*", "", ANVIL_SERVING_CONFIG)
    assert removed_count == 1
    assert parse_config(without_key, "a") == parse_config(ANVIL_SERVING_CONFIG, "a")


def test_a_direct_cloud_tier_needs_prices_and_a_budget():
    assert len(collect_issues(CLOUD + "privacy = 'cloud'\ndirect = true")) == 3


def test_all_issues_are_reported_together():
    text = "colour = 1\n" + UPSTREAM + "modalities = ['smell']\n" + TIER.replace("local", "other")
    text += ROUTES + "x = 'nowhere'\n[router]\nrelay_timeout = 0"
    assert sorted(issue.partition(":")[0] for issue in collect_issues(text)) == [
        "colour",
        "router.model_routes.x",
        "router.relay_timeout",
        "router.tiers[0].modalities[0]",
        "router.tiers[1].context_limit",
    ]


@pytest.mark.parametrize(
    "text",
    [
        UPSTREAM + "auth_env = 'sk-CANARY'",
        UPSTREAM + "auth_env = 'AKIACANARY0123456789'",
        UPSTREAM + "api_key = 'CANARY'",
        UPSTREAM.replace("//", "//me:CANARY@"),
        UPSTREAM.replace("/v1", "/v1?key=CANARY"),
        UPSTREAM + "[cluster]\nvalkey_url = 'valkey://:CANARY@a'",
    ],
)
def test_a_pasted_secret_is_rejected_and_not_echoed(text):
    assert "canary" not in "".join(collect_issues(text)).lower()


@pytest.mark.parametrize("host", ["localhost", "[::1]", "192.168.1.2", "100.64.0.1", "a.b.ts.net"])
def test_privacy_defaults_to_local_for_a_private_host(host):
    assert parse_config(UPSTREAM.replace("127.0.0.1", host), "a").router.tiers[0].privacy == "local"


@pytest.mark.parametrize("host", ["8.8.8.8", "134744072", "localhost.example.com", "[2001:db8::1]"])
def test_privacy_is_required_for_a_public_host(host):
    assert "privacy: is required" in collect_issues(UPSTREAM.replace("127.0.0.1", host))[0]


@pytest.mark.parametrize("url", ["http://a:1", "http://a:1/", " HTTP://A:1/v1/ ", "http://a:1/v1"])
def test_base_url_is_normalized(url):
    config = parse_config(UPSTREAM.replace("http://127.0.0.1:8080/v1", url), "a")
    assert config.router.tiers[0].members[0].root_url == "http://a:1"


@pytest.mark.parametrize("name", ['"llm.primary"', "llm.primary", '" LLM.Primary "'])
def test_alias_name_is_normalized(name):
    options = f"[router.alias_options.{name}]\nthinking = false\nextra_body_defaults.a.b = 1"
    config = parse_config(UPSTREAM + ROUTES + options, "a")
    alias_options = config.router.alias_options["llm.primary"]
    assert (alias_options.thinking, alias_options.extra_body_defaults) == (False, {"a": {"b": 1}})


def test_crlf_and_bom_do_not_change_the_config(tmp_path):
    path = tmp_path / "anvil.toml"
    path.write_text(ANVIL_SERVING_CONFIG, "utf-8-sig", newline="\r\n")
    assert load_config(path) == parse_config(ANVIL_SERVING_CONFIG, path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "no such file"),
        (TIER.encode("utf-16"), "UTF-8"),
        (b"#" * (MAX_CONFIG_BYTES + 1), "1 MiB"),
    ],
    ids=["missing", "utf-16", "large"],
)
def test_a_read_error_includes_the_path_and_cause(tmp_path, content, expected):
    if content:
        (tmp_path / "anvil.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"anvil.toml: .*{expected}"):
        load_config(tmp_path / "anvil.toml")


def test_anvil_config_variable_sets_the_default_path(monkeypatch):
    monkeypatch.setenv("ANVIL_CONFIG", "/somewhere/a.toml")
    assert get_default_config_path() == Path("/somewhere/a.toml")


def test_each_unset_secret_is_reported_with_its_effect(monkeypatch):
    monkeypatch.setenv("ONE_KEY", "set\r")
    monkeypatch.setenv("ROUTER_TOKEN", " ")
    monkeypatch.delenv("EMBED_KEY", raising=False)
    assert list(map(str, get_warnings(parse_config(ANVIL_SERVING_CONFIG, "a")))) == [
        "server.auth_env: ROUTER_TOKEN is not set here; anvil will not start without it",
        "router.purpose_models[0].auth_env: EMBED_KEY is not set here; no key will be sent",
    ]


def test_warnings_name_open_listener_missing_alias_and_ca_file():
    config = parse_config(UPSTREAM + "ca_file = 'none.pem'\n[server]\nlisten = '0.0.0.0:1'", "a")
    keys = [issue.key for issue in get_warnings(config)]
    assert keys == ["server.listen", "router.model_routes", "router.tiers[0].ca_file"]


def iter_value_locations(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_value_locations(value[key])


VALUES = st.recursive(
    st.one_of(
        st.booleans(), st.integers(), st.floats(), st.dates(), st.text("a:/[~. \0", max_size=8)
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("id"), inner),
    max_leaves=3,
)


@given(data=st.data())
def test_arbitrary_values_load_or_raise_config_error(data):
    document = tomllib.loads(ANVIL_SERVING_CONFIG)
    locations = st.sampled_from(list(iter_value_locations(document)))
    for table, key in data.draw(st.lists(locations, max_size=3)):
        table[key] = data.draw(VALUES)
    with suppress(ConfigError):
        assert parse_config(tomlkit.dumps(document), "a").path.name == "a"
