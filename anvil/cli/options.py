"""The options that most commands share, and loading of the config that `--config` names."""

from pathlib import Path

import click

from anvil.config.loader import get_default_config_path, load_config
from anvil.config.sections.root import Config

config_option = click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The config file. Default: ANVIL_CONFIG, else the user's default config.",
)
url_option = click.option(
    "--url", help="A remote gateway, with its key in ANVIL_KEY. Default: ANVIL_URL."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def load_cli_config(path: Path | None) -> Config:
    """Load the config at `path` or the default path. `LazyGroup` reports the errors."""
    return load_config(path or get_default_config_path())
