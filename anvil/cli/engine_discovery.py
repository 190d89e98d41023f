"""Options and config generation for running engines, shared by `anvil up` and `anvil init`."""

from collections.abc import Sequence

import click

from anvil.cli.output import convert_to_click_error, sanitize_text
from anvil.cli.reactor_runner import run_with_reactor
lazy from anvil.provisioning import config_generation, discovery

engine_option = click.option(
    "--engine", "urls", multiple=True, metavar="URL", help="A running engine. Repeatable."
)
auth_option = click.option(
    "--engine-auth-env", metavar="NAME", help="The environment variable that holds its API key."
)
search_option = click.option(
    "--search",
    "search_urls",
    multiple=True,
    metavar="URL",
    envvar="ANVIL_SEARCH",
    show_envvar=True,
    help="Where to search for engines without --engine. Default: their standard local ports.",
)


def generate_discovered_config(
    urls: Sequence[str], auth_env: str | None, search_urls: Sequence[str], listen: str | None = None
) -> str | None:
    """Return the text of a config, or None if `urls` is empty and the search finds no engine."""
    if auth_env and not urls:
        raise click.UsageError(
            "--engine-auth-env needs --engine: the key is sent only to engines that you name."
        )
    with convert_to_click_error(discovery.EngineNotFoundError):
        engines = run_with_reactor(
            lambda reactor: discovery.find_engines(reactor, urls, auth_env, search_urls)
        )
        text = config_generation.generate_engine_config(engines, listen=listen) if engines else None
    unknown_context = f"not reported, so set to {config_generation.ASSUMED_CONTEXT}"
    for engine in engines:
        for model in engine.models:
            context = model.context_limit or unknown_context
            click.echo(f"Found {sanitize_text(model.model)} at {engine.url}, context {context}")
    return text
