"""A snapshot of what a gateway serves, to which each measurement is bound."""

import msgspec
from msgspec import UNSET, Struct, UnsetType

from anvil.config.sections.quality import PresetConfig, Verdict, WorkClass
from anvil.config.sections.router import normalize_name
from anvil.config.value_types import format_suggestion
from anvil.gateway.cost import calculate_token_cost
from anvil.quality.profile import Measurement, VerdictSource


class EvidenceError(Exception):
    """A command cannot continue. The message is complete, and includes the next step."""


class TierServingState(Struct, frozen=True, kw_only=True):
    """A tier's state. If `unavailable_reason` is set, the other fields are the last known ones."""

    id: str
    fingerprint: str
    unavailable_reason: str | None = msgspec.field(name="problem", default=None)
    is_drained: bool = msgspec.field(name="drained", default=False)
    model: str | None = None
    context: int | None = None
    # If True, the gateway admits only prompts that are certain to fit.
    truncates_prompt: bool = msgspec.field(name="cuts_silently", default=False)
    tools: bool = False
    images: bool = False
    members: tuple[str, ...] = ()  # Empty unless the tier has replicas.
    slot_count: int | None = msgspec.field(name="slots", default=None)
    max_concurrency: int | None = None
    cloud: bool = False
    direct: bool = False
    prices: tuple[float, float] | None = None  # USD per million input and output tokens.

    @property
    def binding(self) -> str:
        return f"{self.id}/{self.fingerprint}"

    @property
    def effective_context(self) -> int:
        """The context limit in tokens, or a value above any prompt size if it is unknown."""
        return self.context or 10**9

    @property
    def is_open_to_callers(self) -> bool:
        return self.direct or not self.cloud

    def compute_cost_usd(self, prompt_tokens: int, output_tokens: int) -> float:
        prices = self.prices if self.cloud and self.prices else (0, 0)
        return calculate_token_cost(prices, prompt_tokens, output_tokens)

    def require_measurable(self) -> str:
        """Return the fingerprint to bind evidence to.

        Raise `EvidenceError` if the tier is unavailable, or is metered and has no prices.
        """
        if self.unavailable_reason:
            raise EvidenceError(self.unavailable_reason)
        if self.cloud and self.prices is None:
            raise EvidenceError(
                f"Tier {self.id} is metered, and its cost cannot be estimated: set its "
                "cost_input_per_mtok, cost_output_per_mtok and max_usd_per_day."
            )
        return self.fingerprint

    def require_in_service(self) -> None:
        """Raise `EvidenceError` unless the tier is measurable and not drained.

        A drained tier answers the operator's direct requests, but no request through an alias.
        """
        self.require_measurable()
        if self.is_drained:
            raise EvidenceError(
                f"Tier {self.id} is drained. `anvil readmit {self.id}` undoes that."
            )


class VerdictState(Struct, frozen=True):
    verdict: Verdict  # From the profile. `operator_verdict` overrides it.
    source: VerdictSource
    operator_verdict: Verdict | None = msgspec.field(name="operator", default=None)
    measurement: Measurement | None = None


class AliasServingState(Struct, frozen=True):
    name: str
    tier: TierServingState
    options_digest: str = msgspec.field(name="options")
    verdicts: dict[WorkClass, VerdictState]

    @property
    def binding(self) -> str:
        return f"{self.name}/{self.options_digest}/{self.tier.binding}"


class ServingState(Struct, frozen=True):
    tiers: dict[str, TierServingState]
    aliases: dict[str, AliasServingState]
    ladder: tuple[str, ...] = ()
    # The rungs that each class's preset may use.
    eligible_aliases: dict[WorkClass, tuple[str, ...]] = msgspec.field(name="reach", default={})
    presets: dict[WorkClass, PresetConfig] | UnsetType = UNSET  # Unset without `[quality]`.

    def has_binding(self, binding: str) -> bool:
        subjects: list[TierServingState | AliasServingState] = [
            *self.tiers.values(),
            *self.aliases.values(),
        ]
        return any(subject.binding == binding for subject in subjects)

    def get_tier(self, name: str) -> TierServingState:
        if name in self.tiers:
            return self.tiers[name]
        if alias := self.aliases.get(normalize_name(name)):
            raise EvidenceError(f"{name} is an alias; its tier is {alias.tier.id}.")
        raise EvidenceError(f"There is no tier {name}; {format_suggestion(name, self.tiers)}")

    def get_alias(self, name: str) -> AliasServingState:
        if alias_state := self.aliases.get(normalize_name(name)):
            return alias_state
        raise EvidenceError(f"There is no alias {name}; {format_suggestion(name, self.aliases)}")
