"""Assembly of tool calls from a reply's fragments, for any engine's use of indexes and ids."""

from secrets import token_hex

from anvil.dialects.codec import classify_arguments
from anvil.dialects.request.conversation import Conversation
from anvil.dialects.response.events import FinishReason
from anvil.errors.api import make_upstream_error

MAX_TOOL_CALLS = 1_024


class PartialToolCall:
    __slots__ = ("emitted_fragment_count", "fragments", "id", "index", "is_finalized", "name")

    def __init__(self, index: int, unique_id: str) -> None:
        self.index = index
        self.id = unique_id
        self.name = ""
        self.fragments: list[str] = []
        self.emitted_fragment_count = 0
        self.is_finalized = False  # The call was complete when other output followed it.

    def get_arguments_state(self) -> str:
        return classify_arguments("".join(self.fragments))

    def is_complete(self) -> bool:
        last_fragment = next(
            (fragment for fragment in reversed(self.fragments) if not fragment.isspace()), ""
        )
        return last_fragment.rstrip().endswith("}") and self.get_arguments_state() == "complete"


class ToolCallAssembler:
    def __init__(self, conversation: Conversation) -> None:
        self.tool_calls: list[PartialToolCall] = []
        self._conversation = conversation
        self._by_index: dict[int | None, PartialToolCall] = {}
        self._by_id: dict[tuple[int | None, str | None], PartialToolCall] = {}
        self._active_call: PartialToolCall | None = None
        self._used_ids: set[str] | None = None

    def add_fragment(
        self, index: int | None, engine_id: str | None, name: str | None, fragment: str
    ) -> PartialToolCall:
        """Append `fragment` to its call and return that call.

        A new `engine_id` starts a new call, even if `index` was used before.
        """
        tool_call = self._by_id.get((index, engine_id)) if engine_id else self._by_index.get(index)
        if tool_call is None and index is None and not engine_id and not name and self.tool_calls:
            tool_call = self.tool_calls[-1]
        if tool_call is None or (name and fragment and tool_call.is_complete()):
            tool_call = self._start_call(index, engine_id)
        if tool_call is not self._active_call:
            self.pause_active_call()
            self._active_call = self._by_index[index] = tool_call
        if name and not tool_call.name:
            tool_call.name = name
        if tool_call.is_finalized and fragment.strip():
            raise make_upstream_error("The engine sent more arguments for a finished tool call.")
        if fragment and not tool_call.is_finalized:
            tool_call.fragments.append(fragment)
        return tool_call

    def pause_active_call(self) -> None:
        """Deactivate the active call when other output follows. Finalize it if it is complete."""
        if (tool_call := self._active_call) is not None:
            tool_call.is_finalized = tool_call.is_finalized or (
                bool(tool_call.name) and tool_call.is_complete()
            )
            self._active_call = None

    def finalize_calls(
        self, reported_reason: FinishReason
    ) -> tuple[FinishReason, list[PartialToolCall]]:
        """Return the corrected finish reason, and the calls whose empty arguments became `{}`."""
        if not self.tool_calls:
            return "stop" if reported_reason == "tool_calls" else reported_reason, []
        states = [tool_call.get_arguments_state() for tool_call in self.tool_calls]
        is_interrupted = reported_reason in ("length", "content_filter")
        if is_interrupted and states[-1] == "empty":
            states[-1] = "truncated"
        if not is_interrupted and not all(tool_call.name for tool_call in self.tool_calls):
            raise make_upstream_error("The engine sent a tool call without a name.")
        calls_without_arguments = [
            tool_call
            for tool_call, state in zip(self.tool_calls, states, strict=True)
            if state == "empty"
        ]
        for tool_call in calls_without_arguments:
            tool_call.fragments.append("{}")
        if is_interrupted:
            return reported_reason, calls_without_arguments
        return "length" if "truncated" in states else "tool_calls", calls_without_arguments

    def _start_call(self, index: int | None, engine_id: str | None) -> PartialToolCall:
        if len(self.tool_calls) == MAX_TOOL_CALLS:
            message = f"The engine sent over {MAX_TOOL_CALLS} tool calls in one reply."
            raise make_upstream_error(message)
        tool_call = PartialToolCall(len(self.tool_calls), self._allocate_unique_id(engine_id))
        self.tool_calls.append(tool_call)
        self._by_id[index, engine_id] = tool_call
        return tool_call

    def _allocate_unique_id(self, engine_id: str | None) -> str:
        """Return `engine_id`, or a random id if it is missing or already in the conversation.

        Some engines restart their numbering in each turn. OpenClaw removes underscores from the ids
        that it sends back.
        """
        if self._used_ids is None:
            self._used_ids = self._conversation.collect_tool_call_ids()
        unique_id = engine_id
        if (
            not unique_id
            or unique_id in self._used_ids
            or unique_id.replace("_", "") in self._used_ids
        ):
            unique_id = f"call_{token_hex(12)}"
        self._used_ids.add(unique_id)
        return unique_id
