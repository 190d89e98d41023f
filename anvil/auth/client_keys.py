"""Client keys and their store.

Only the SHA-256 digest of a key is stored. A key is long and random, so a fast hash is enough.
"""

import secrets
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from anvil.auth.caller import Caller, CallerRole
from anvil.clocks import Reactor, WallClock
from anvil.errors.api import ApiError
from anvil.storage.replicated_table import ReplicatedTable

MAX_KEYS = 1000
RESERVED_NAMES = ("owner", "operator")

KeyLimit = Annotated[int, Meta(gt=0, le=1_000_000)]


class KeyPermissions(Struct, frozen=True, forbid_unknown_fields=True):
    """The permissions and limits of one client key. The field names are a stored format."""

    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._@-]{0,63}\Z")]
    models: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    cloud: bool = False
    capture: bool = False
    max_concurrency: KeyLimit | None = None
    requests_per_minute: KeyLimit | None = None
    expires_at: Annotated[float, Meta(gt=0, lt=1e11)] | None = None

    def to_caller(self) -> Caller:
        return Caller(
            self.name,
            CallerRole.CLIENT,
            None if self.models is None else frozenset(self.models),
            self.cloud,
            self.capture,
            self.max_concurrency,
            self.requests_per_minute,
        )


class ClientKey(Struct, frozen=True):
    permissions: KeyPermissions = msgspec.field(name="grant")
    created_at: float
    revoked_at: float | None = None

    def get_state(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        expires_at = self.permissions.expires_at
        return "active" if expires_at is None or now < expires_at else "expired"


class ClientKeyStore:
    """The table of client keys, indexed by digest.

    Revoked and expired keys remain in it, so that a gateway never reverts to keyless operation.
    """

    def __init__(self, state_dir: Path, reactor: Reactor, wall_clock: WallClock) -> None:
        self.table: ReplicatedTable[ClientKey] = ReplicatedTable(
            "keys",
            state_dir / "keys.json",
            ClientKey,
            reactor,
            wall_clock,
            on_change=self._index_callers,
        )
        self._wall_clock = wall_clock
        self._index_callers()

    def find_caller(self, token: bytes) -> Caller | None:
        caller, expires_at = self._callers.get(_hash_token(token), (None, None))
        return caller if expires_at is None or self._wall_clock() < expires_at else None

    def get_latest_keys(self) -> dict[str, ClientKey]:
        """Return the most recently created key of each client name."""
        keys = sorted((key for _, key in self.table.list_items()), key=lambda key: key.created_at)
        return {key.permissions.name: key for key in keys}

    def add_key(self, permissions: KeyPermissions) -> str:
        """Create a key and return its token, which cannot be recovered later.

        Raise `ApiError` if the name is reserved or in use, or if `MAX_KEYS` keys are active.
        """
        now = self._wall_clock()
        active_names = {
            key.permissions.name
            for _, key in self.table.list_items()
            if key.get_state(now) == "active"
        }
        if permissions.name in RESERVED_NAMES:
            raise ApiError(
                409, "key_exists", f"The name {permissions.name} is reserved; choose another."
            )
        if permissions.name in active_names:
            raise ApiError(
                409, "key_exists", f"{permissions.name} has a key already; revoke it first."
            )
        if len(active_names) >= MAX_KEYS:
            raise ApiError(409, "too_many_keys", f"{MAX_KEYS} keys are active; revoke one first.")
        token = f"anvil-{secrets.token_urlsafe(32)}"
        self.table.set_value(_hash_token(token.encode()), ClientKey(permissions, now))
        return token

    def discard_key(self, token: str) -> None:
        """Delete the entry of `token`, leaving no revocation record."""
        self.table.discard_entry(_hash_token(token.encode()))

    def revoke_key(self, name: str) -> None:
        matching_keys = [
            (digest, key) for digest, key in self.table.list_items() if key.permissions.name == name
        ]
        if not matching_keys:
            raise ApiError(
                404, "key_not_found", "No key has that name; `anvil keys list` shows them."
            )
        for digest, key in matching_keys:
            if key.revoked_at is None:
                self.table.set_value(digest, replace(key, revoked_at=self._wall_clock()))

    def _index_callers(self) -> None:
        self._callers: dict[str, tuple[Caller | None, float | None]] = {
            digest: (key.permissions.to_caller(), key.permissions.expires_at)
            for digest, key in self.table.list_items()
            if key.revoked_at is None
        }


def _hash_token(token: bytes) -> str:
    return sha256(token).hexdigest()
