"""`Caller`, an authenticated identity with its role, permissions and limits."""

from enum import IntEnum

from attrs import frozen


class CallerRole(IntEnum):
    """Each role includes the permissions of all lower roles."""

    ANONYMOUS = 0
    CLIENT = 1  # A client key.
    OWNER = 2  # The `auth_env` token, or anyone on a keyless loopback gateway.
    OPERATOR = 3


@frozen
class Caller:
    name: str
    role: CallerRole
    allowed_models: frozenset[str] | None = None  # Aliases and presets; None allows all.
    can_use_cloud: bool = True
    should_capture: bool = True
    max_concurrency: int | None = None
    requests_per_minute: int | None = None

    def can_use_model(self, model: str) -> bool:
        return self.allowed_models is None or model in self.allowed_models
