"""`Authenticator`, which identifies the caller from a request's headers."""

import os
from hmac import compare_digest

from attrs import frozen

from anvil.auth.caller import Caller, CallerRole
from anvil.auth.client_keys import ClientKeyStore
from anvil.auth.operator_token import load_operator_token
from anvil.clocks import Reactor, WallClock
from anvil.config.secrets import read_required_secret
from anvil.config.sections.server import ServerConfig
from anvil.errors.config import SetupError

OWNER = Caller("owner", CallerRole.OWNER)
OPERATOR = Caller("operator", CallerRole.OPERATOR)


@frozen(repr=False)
class ServiceTokens:
    owner: bytes  # Empty if `server.auth_env` is not set.
    operator: bytes


class Authenticator:
    def __init__(self, server: ServerConfig, reactor: Reactor, wall_clock: WallClock) -> None:
        self._state_dir = server.state_dir
        self.commit_tokens(self.prepare_tokens(server))
        self.key_store = ClientKeyStore(server.state_dir, reactor, wall_clock)

    @property
    def is_keyless(self) -> bool:
        return not (self._owner_token or self.key_store.table.entries)

    def prepare_tokens(self, server: ServerConfig) -> ServiceTokens:
        """Read the tokens that `server` names, without accepting them. May raise `SetupError`."""
        if server.state_dir != self._state_dir:
            raise SetupError("server.state_dir", "cannot change in a reload; restart the gateway")
        owner = read_required_secret("server.auth_env", server.auth_env) if server.auth_env else ""
        operator = load_operator_token(server)
        if owner == operator:
            raise SetupError("server.auth_env", "is the operator's token; use a different value")
        return ServiceTokens(os.fsencode(owner), os.fsencode(operator))

    def commit_tokens(self, tokens: ServiceTokens) -> None:
        self._owner_token, self._operator_token = tokens.owner, tokens.operator

    def identify_caller(self, headers: dict[bytes, bytes]) -> Caller | None:
        """Return the caller whose token is in Authorization or X-Api-Key, or None.

        Both are tried, since some harnesses send a placeholder in one of them. On a keyless
        gateway, an unidentified caller is the owner.
        """
        authorization = headers.get(b"authorization")
        if (
            authorization
            and authorization[:7].lower() == b"bearer "
            and (caller := self._find_caller(authorization[7:]))
        ):
            return caller
        if (api_key := headers.get(b"x-api-key")) and (caller := self._find_caller(api_key)):
            return caller
        return OWNER if self.is_keyless else None

    def _find_caller(self, token: bytes) -> Caller | None:
        token = token.strip()
        if self._owner_token and compare_digest(token, self._owner_token):
            return OWNER
        if compare_digest(token, self._operator_token):
            return OPERATOR
        return self.key_store.find_caller(token) if self.key_store.table.entries else None
