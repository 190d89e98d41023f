"""Construction of the HTTP clients for a running gateway or multiplexer."""

import os
from pathlib import Path

import click

from anvil.cli.options import load_cli_config
from anvil.config.loader import get_default_config_path
from anvil.config.secrets import read_secret
from anvil.config.sections.root import Config
from anvil.config.value_types import is_http_url
from anvil.errors.config import ConfigError, ConfigIssue
lazy from anvil.auth.operator_token import load_operator_token
lazy from anvil.clocks import Reactor
lazy from anvil.service_client.client import ServiceClient, get_local_url


def create_operator_client(reactor: Reactor, config: Config) -> ServiceClient:
    """Return a client for the gateway of `config` that sends the operator token."""
    server = config.server
    token_source = server.admin_auth_env or server.state_dir
    hint = (
        f"refused the operator's token in {token_source}. "
        "Was it started with this config and token?"
    )
    token = load_operator_token(server)
    return ServiceClient(reactor, _get_gateway_url(config), token, unauthorized_hint=hint)


def create_multiplexer_client(reactor: Reactor, config: Config) -> ServiceClient:
    if config.serves is None:
        raise click.ClickException(f"{config.path} has no [[serves.recipes]].")
    return ServiceClient(
        reactor, config.serves.url, load_operator_token(config.server), "multiplexer"
    )


def get_explicit_url(config_path: Path | None, url: str | None) -> str | None:
    """Return `url`, else ANVIL_URL, else None. ANVIL_URL is ignored if `config_path` is set."""
    return url or (None if config_path else os.environ.get("ANVIL_URL"))


def create_gateway_client(
    reactor: Reactor,
    config_path: Path | None,
    url: str | None,
    *,
    should_use_caller_token: bool = False,
) -> ServiceClient:
    """Return a client for the gateway at `url` or ANVIL_URL, else for the config's gateway.

    Set `should_use_caller_token` if the token is passed to another program, which must never
    receive the operator token.
    """
    client_key = read_secret("ANVIL_KEY")
    if url := get_explicit_url(config_path, url):
        if not is_http_url(url := url.strip()):
            raise click.BadParameter(
                "must be an HTTP URL, such as http://host:26845", param_hint="--url"
            )
        return ServiceClient(reactor, url, client_key)
    if not (config_path or os.environ.get("ANVIL_CONFIG") or get_default_config_path().exists()):
        message = "no such file; `anvil up` writes one, and --url selects a remote gateway"
        raise ConfigError(get_default_config_path(), [ConfigIssue("", message)])
    config = load_cli_config(config_path)
    if not (client_key or should_use_caller_token):
        try:
            return create_operator_client(reactor, config)
        except ConfigError:  # This user cannot read the operator token.
            pass
    token = client_key or read_secret(config.server.auth_env)
    return ServiceClient(reactor, _get_gateway_url(config), token)


def _get_gateway_url(config: Config) -> str:
    return get_local_url(config.server.listen, config.path.parent, config.server.public_url)
