"""Loading of the operator token, which the gateway, the multiplexer and the CLI share."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from anvil.config.secrets import read_required_secret
from anvil.config.sections.server import ServerConfig
from anvil.errors.config import SetupError


def load_operator_token(server: ServerConfig) -> str:
    """Return the token from `admin_auth_env`, or else from `operator.token` in `state_dir`.

    The first process that needs the file creates it. Raise `SetupError` if no token can be read.
    """
    if server.admin_auth_env:
        return read_required_secret("server.admin_auth_env", server.admin_auth_env)
    path = server.state_dir / "operator.token"
    try:
        if not path.exists():
            _generate_token_file(path)
        token = os.fsdecode(path.read_bytes()).strip()
    except PermissionError:
        raise SetupError(path, "permission denied for the operator's token; try sudo") from None
    except OSError as error:
        raise SetupError(
            path, f"cannot read or create the operator's token: {error.strerror}"
        ) from None
    if not (token and token.isascii() and token.isprintable()):
        raise SetupError(path, "holds no token; delete it, and a new one will be generated")
    return token


def _generate_token_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent) as temporary_file:
        print(f"anvil-operator-{secrets.token_urlsafe(32)}", file=temporary_file, flush=True)
        if os.geteuid() == 0:  # A file created under sudo must be readable by the service.
            directory_stat = path.parent.stat()
            os.fchown(temporary_file.fileno(), directory_stat.st_uid, directory_stat.st_gid)
        os.fsync(temporary_file.fileno())
        with suppress(FileExistsError):  # If two services start together, the first link wins.
            os.link(temporary_file.name, path)
