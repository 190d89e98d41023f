"""Keys that are accepted so that anvil-serving's files load. They are validated, then discarded."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from anvil.config.sections.router import AudioRouteConfig, MemberConfig
from anvil.config.value_types import Id, find_duplicates, make_range_rule
from anvil.errors.config import ConfigIssue

# The type of each key, by the class of the table that accepts it.
UNUSED_KEYS: Mapping[type, Mapping[str, Any]] = {
    MemberConfig: {"host_id": Id, "resource_id": Id},
    AudioRouteConfig: {"source_sample_rate": Annotated[int, make_range_rule(8000, 192000)]},
}


def find_unused_key_issues(document: Mapping[str, Any]) -> Iterator[ConfigIssue]:
    """Check the rules between `UNUSED_KEYS` in a TOML `document` whose types are valid."""
    router = document.get("router", {})
    for tier_index, tier in enumerate(router.get("tiers", ())):
        key, members = f"router.tiers[{tier_index}].replicas", tier.get("replicas", ())
        if len({member["host_id"] for member in members if "host_id" in member}) > 1:
            yield ConfigIssue(key, "must share one host_id")
        yield from find_duplicates(
            (f"{key}[{index}].resource_id", member["resource_id"])
            for index, member in enumerate(members)
            if "resource_id" in member
        )
    for index, route in enumerate(router.get("audio_routes", ())):
        if "source_sample_rate" in route and route["purpose"].strip().lower() != "tts":
            key = f"router.audio_routes[{index}].source_sample_rate"
            yield ConfigIssue(key, 'is only for purpose = "tts"')
