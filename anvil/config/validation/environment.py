"""Warnings about a valid config: unset variables, missing files and unusable settings."""

from collections.abc import Iterator

from anvil.config.addresses import is_loopback, parse_host_and_port
from anvil.config.converter import format_key_path
from anvil.config.secrets import iter_secret_references, read_secret
from anvil.config.sections.root import Config
from anvil.errors.config import ConfigIssue


def get_warnings(config: Config) -> Iterator[ConfigIssue]:
    yield from find_unset_secrets(config)
    address = parse_host_and_port(config.server.listen)
    if address and not is_loopback(address[0]) and config.server.auth_env is None:
        message = "is not a loopback address, so anvil needs auth_env or a client key to start"
        yield ConfigIssue("server.listen", message)
    if config.router.tiers and not config.router.model_routes:
        yield ConfigIssue("router.model_routes", "has no alias, so no caller can reach a tier")
    for index, tier in enumerate(config.router.tiers):
        if tier.ca_file and not tier.ca_file.is_file():
            message = f"there is no file at {tier.ca_file}"
            yield ConfigIssue(f"router.tiers[{index}].ca_file", message)


def find_unset_secrets(config: Config) -> Iterator[ConfigIssue]:
    """Yield an issue, with its effect, for each `*auth_env` variable that is unset or blank."""
    for key_path, table, variable in iter_secret_references(config):
        if read_secret(variable) is None:
            if key_path[0] in ("server", "cluster"):
                effect = "anvil will not start without it"
            elif getattr(table, "privacy", None) == "cloud":
                effect = "this tier will be unavailable"
            else:
                effect = "no key will be sent"
            yield ConfigIssue(format_key_path(key_path), f"{variable} is not set here; {effect}")
