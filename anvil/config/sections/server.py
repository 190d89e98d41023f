"""`[server]` and `[cluster]`: the listener, authentication, timeouts and shared state."""

import re
from pathlib import Path
from typing import Annotated

import platformdirs
from attrs import field, frozen

from anvil.config.addresses import parse_host_and_port
from anvil.config.value_types import (
    EnvName,
    PositiveInt,
    Seconds,
    Url,
    ValueRule,
    make_pattern_rule,
)

ListenAddress = Annotated[
    str,
    ValueRule(
        lambda text: parse_host_and_port(text) or re.match(r"(tcp6?|ssl|tls|unix|systemd):.", text),
        "HOST:PORT, or a Twisted endpoint such as unix:/run/anvil.sock",
    ),
]
ValkeyUrl = Annotated[
    str,
    make_pattern_rule(
        r"(valkey|redis)s?://[^\s@?#]+|unix://[^\s?#]+",
        "a URL such as valkey://127.0.0.1:6379/0, with its password named by auth_env",
    ),
]


@frozen(kw_only=True)
class ServerConfig:
    listen: ListenAddress = "127.0.0.1:26845"
    public_url: Url | None = None
    state_dir: Path = field(factory=lambda: platformdirs.user_state_path("anvil"))
    auth_env: EnvName | None = None
    admin_auth_env: EnvName | None = None
    allowed_origins: tuple[Url, ...] = ()
    admission_state_path: Path | None = None
    decision_log_path: Path | None = None
    max_body_bytes: PositiveInt = 32 * 2**20
    admission_timeout_s: Seconds = 600
    startup_timeout_s: Seconds = 600
    idle_timeout_s: Seconds = 300
    total_timeout_s: Seconds = 3600
    shutdown_timeout_s: Seconds = 60
    hold_status_s: Seconds = 240
    heartbeat_interval_s: Seconds = 15


@frozen(kw_only=True)
class ClusterConfig:
    valkey_url: ValkeyUrl
    auth_env: EnvName | None = None
    lease_s: Seconds = 10
