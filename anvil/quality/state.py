"""In-memory state that survives a reload: circuit breakers, pass rates and past escalations."""

from collections import OrderedDict, defaultdict

from anvil.config.sections.quality import WorkClass
from anvil.dialects.request.conversation import ConversationTurn
from anvil.dialects.request.inbound import ConversationRequest
from anvil.gateway.request_context import RequestContext
from anvil.quality.circuit_breaker import CircuitBreaker
from anvil.quality.pass_rates import LiveRate, PassRateCounter
from anvil.quality.profile import EffectiveVerdict

MAX_ENTRIES = 4096

type _PassRateKey = tuple[str, str | None, WorkClass]  # Alias, fingerprint and work class.


def _store_lru_entry[K, V](table: OrderedDict[K, V], key: K, value: V) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > MAX_ENTRIES:
        table.popitem(last=False)


class RouterState:
    def __init__(self) -> None:
        # Keyed by tier id.
        self.circuit_breakers: dict[str, CircuitBreaker] = defaultdict(CircuitBreaker)
        self._pass_rate_counters: OrderedDict[_PassRateKey, PassRateCounter] = OrderedDict()
        # For each conversation key, the alias that it escalated to and its turn count at the time.
        self._escalations: OrderedDict[int, tuple[str, int]] = OrderedDict()

    def record_verification(
        self, alias: str, fingerprint: str | None, work_class: WorkClass, failed_check: str | None
    ) -> None:
        key = alias, fingerprint, work_class
        counter = self._pass_rate_counters.get(key) or PassRateCounter()
        counter.record_result(failed_check)
        _store_lru_entry(self._pass_rate_counters, key, counter)

    def get_live_rate(
        self,
        alias: str,
        fingerprint: str,
        work_class: WorkClass,
        effective_verdict: EffectiveVerdict,
    ) -> LiveRate | None:
        """Return the live pass rate, or None if no reply has been verified."""
        counter = self._pass_rate_counters.get((alias, fingerprint, work_class))
        if counter is None:
            return None
        is_measured = effective_verdict.source == "measured"
        measurement = effective_verdict.measurement if is_measured else None
        return counter.compute_rate(measurement.validity if measurement else None)

    def record_served_alias(
        self, context: RequestContext, alias: str, *, has_escalated: bool
    ) -> None:
        """Make `alias` sticky if the request escalated, or else drop an outdated sticky alias."""
        if has_escalated:
            escalation = alias, len(_get_turns(context))
            _store_lru_entry(self._escalations, context.get_conversation_key(), escalation)
        elif self._can_be_continuation(context) and self.get_sticky_alias(context) is None:
            self._escalations.pop(context.get_conversation_key(), None)

    def get_sticky_alias(self, context: RequestContext) -> str | None:
        """Return the alias that the conversation escalated to, whose engine now has it cached.

        Return None if the turn count has not increased since then. Such a request belongs to a
        different conversation with the same prefix, which all of Aider's conversations share.
        """
        if not self._can_be_continuation(context):
            return None
        alias, turn_count = self._escalations.get(context.get_conversation_key(), (None, 0))
        return alias if len(_get_turns(context)) > turn_count else None

    def _can_be_continuation(self, context: RequestContext) -> bool:
        return bool(self._escalations) and any(
            turn.role == "assistant" for turn in _get_turns(context)
        )


def _get_turns(context: RequestContext) -> list[ConversationTurn]:
    inbound = context.inbound
    return inbound.conversation.turns if isinstance(inbound, ConversationRequest) else []
