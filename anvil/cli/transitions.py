"""The argument and the request that `anvil drain` and `anvil readmit` share."""

import click

TRANSITION_PATH = "/v1/admin/transition"
target_argument = click.argument("target", metavar="TIER[/MEMBER]")


def build_transition_body(action: str, target: str, **extra_fields: object) -> dict[str, object]:
    return {"action": action, "tier_id": target, "confirm": True, "dry_run": False, **extra_fields}
