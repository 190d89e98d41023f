"""Installation, configuration and startup of each gateway that the benchmarks compare."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from anvil.models.cache import get_cache_directory, ignore_progress, lock_directory
from anvil.testing.processes import ServerProcess, find_free_port

ALIAS = "llm.primary"
TOKEN = "sk-benchmark-0123456789abcdef0123456789abcdef"
BASELINE = "baseline"  # The name of the second anvil installation, which `--baseline` adds.
RUST_ROUTERS = ("vllm-router", "sglang-router")
REQUIREMENTS = {
    "vllm-router": "vllm-router==0.2.0",
    "sglang-router": "sglang-router==0.3.2",
    "litellm": "litellm[proxy]==1.116.0",
}

# Starts a gateway, given its working directory and the engine's URL.
type GatewayLauncher = Callable[[Path, str], ServerProcess]


def install_peer(name: str) -> Path:
    """Return the `bin` directory of a peer's virtual environment, creating it on first use."""
    requirement = REQUIREMENTS[name]
    directory = get_cache_directory() / "peers" / f"{name}-{requirement.partition('==')[2]}"
    with lock_directory(directory, ignore_progress):
        if not (marker_path := directory / ".complete").exists():
            click.echo(f"Installing {requirement}", err=True)
            subprocess.run([sys.executable, "-m", "venv", directory], check=True)
            subprocess.run([directory / "bin/pip", "install", "--quiet", requirement], check=True)
            marker_path.touch()
    return directory / "bin"


def start_anvil_gateway(
    directory: Path, engine_url: str, virtual_environment: Path = Path(sys.prefix)
) -> ServerProcess:
    """Start the anvil that is installed in `virtual_environment`.

    Its config enables token authentication, upstream metadata, every tier policy and the
    decision log.
    """
    port, config_path = find_free_port(), directory / "anvil.toml"
    config_path.write_text(f"""
        [server]
        listen = "127.0.0.1:{port}"
        state_dir = "state"
        auth_env = "ANVIL_TOKEN"
        decision_log_path = "decisions.jsonl"

        [[router.tiers]]
        id = "local"
        base_url = "{engine_url}/v1"
        metadata_source = "upstream"
        max_output_tokens = 8192
        max_concurrency = 4096
        extra_body_defaults = {{ top_k = 20 }}

        [router.model_routes]
        {ALIAS} = "local"
    """)
    twistd_path = virtual_environment / "bin/twistd"
    command = [twistd_path, "--nodaemon", "--pidfile=", "anvil", "-c", config_path]
    server = ServerProcess(command, port, directory, {"ANVIL_TOKEN": TOKEN})
    return server.wait_until_ready("/healthz")


def start_rust_router(
    name: str, directory: Path, engine_urls: Sequence[str], policy: str = "round_robin"
) -> ServerProcess:
    """Start the router `name` in its cheapest configuration: no token check, no request log."""
    port = find_free_port()
    command = [
        *(install_peer(name) / "python", "-m", f"{name.replace('-', '_')}.launch_router"),
        *("--host", "127.0.0.1", "--port", port, "--worker-urls", *engine_urls, "--policy", policy),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", find_free_port()),
        *("--log-level", "error", "--worker-startup-check-interval", 1),
    ]
    return ServerProcess(command, port, directory).wait_until_ready("/readiness")


def start_litellm(directory: Path, engine_url: str) -> ServerProcess:
    """Start LiteLLM as its "Production Best Practices" advise for one core, with no database."""
    deployment = {
        "model": "openai/bench",
        "api_base": f"{engine_url}/v1",
        "api_key": "none",
        "use_chat_completions_api": True,
    }
    config = {
        "model_list": [{"model_name": ALIAS, "litellm_params": deployment}],
        "general_settings": {"master_key": TOKEN, "disable_error_logs": True},
        "router_settings": {"routing_strategy": "simple-shuffle"},
        "litellm_settings": {
            "set_verbose": False,
            "json_logs": True,
            "request_timeout": 600,
            "use_chat_completions_url_for_anthropic_messages": True,
        },
    }
    (directory / "litellm.yaml").write_text(json.dumps(config))
    # Without these variables, LiteLLM downloads each resource at startup.
    resources = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
    env = {f"LITELLM_LOCAL_{name}": "True" for name in (*resources, "POLICY_TEMPLATES")}
    env |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    port = find_free_port()
    command = [install_peer("litellm") / "litellm", "--config", "litellm.yaml", "--num_workers", 1]
    command += ["--host", "127.0.0.1", "--port", port, "--telemetry", "False"]
    return ServerProcess(command, port, directory, env).wait_until_ready("/health/liveliness")


def find_nginx() -> str | None:
    return shutil.which("nginx") or shutil.which("/usr/sbin/nginx")


def start_nginx(directory: Path, engine_url: str) -> ServerProcess:
    """Start nginx, which forwards bodies without parsing them and so gives a lower bound."""
    port = find_free_port()
    temp_directories = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid;
        events {{ worker_connections 8192; }}
        http {{
            access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
            {" ".join(f"{name}_temp_path {name};" for name in temp_directories)}
            upstream engine {{ server {engine_url.removeprefix("http://")}; keepalive 256; }}
            server {{
                listen 127.0.0.1:{port} backlog=4096;
                location / {{
                    proxy_pass http://engine; proxy_http_version 1.1;
                    proxy_set_header Connection ""; proxy_buffering off; proxy_buffer_size 64k;
                    proxy_buffers 4 64k;
                }}
            }}
        }}
    """)
    command = [find_nginx(), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    return ServerProcess(command, port, directory).wait_until_ready("/health")


def start_single_engine_router(name: str, directory: Path, engine_url: str) -> ServerProcess:
    return start_rust_router(name, directory, [engine_url])


GATEWAY_LAUNCHERS: dict[str, GatewayLauncher] = {
    "anvil": start_anvil_gateway,
    **{name: partial(start_single_engine_router, name) for name in RUST_ROUTERS},
    "litellm": start_litellm,
    "nginx": start_nginx,
}
