"""The rules of `[server]` that involve more than one key."""

from collections.abc import Iterator

from anvil.config.sections.root import Config
from anvil.errors.config import ConfigIssue


def find_issues(config: Config) -> Iterator[ConfigIssue]:
    server = config.server
    if server.admin_auth_env and server.admin_auth_env == server.auth_env:
        message = "must differ from auth_env, or every caller would have admin access"
        yield ConfigIssue("server.admin_auth_env", message)
