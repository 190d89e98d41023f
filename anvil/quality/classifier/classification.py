"""The rules that combine the model's scores for the user's turns into one work class."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from anvil.config.sections.quality import WorkClass
from anvil.quality.classifier.cues import CUES
from anvil.quality.classifier.model import LABELS, Weights, compute_probabilities, extract_features
from anvil.quality.classifier.prompts import UserPrompt, iter_user_prompts

LONG_CONTEXT_CHARS = 24_000
_MAX_SCORED_TURNS = 8
_LIKELY_PROBABILITY, _CONFIDENT_PROBABILITY = 0.5, 0.75
# A turn that only names files or pastes content expresses no intent, whatever its score.
_INTENT_FEATURES = {f"@{cue}" for cue in CUES} - {"@this_code", "@code_thing", "@detail", "@every"}
_PLANNING_FEATURES = {"@plan_verb", "@plan_soft_verb", "@plan_thing", "@plan_question", "@not_yet"}
_WEIGHTS: Weights = msgspec.json.decode(Path(__file__).with_name("weights.json").read_bytes())


def classify_request(user_texts: Iterable[str]) -> WorkClass:
    """Return the work class of a conversation. `user_texts` is ordered newest first.

    A turn such as "yes, go on" inherits the class of the previous one. Only text from the user
    counts towards `LONG_CONTEXT_CHARS`, so a tool loop keeps its class as it grows.
    """
    best_class: WorkClass = "chat"
    total_chars, best_probability, is_decided = 0, 0.0, False
    for turn_index, prompt in enumerate(iter_user_prompts(user_texts)):
        total_chars += prompt.char_count
        if not is_decided and turn_index < _MAX_SCORED_TURNS:
            probability, work_class = infer_class(prompt)
            best_probability, best_class = max(
                (best_probability, best_class), (probability, work_class)
            )
            is_decided = probability >= _LIKELY_PROBABILITY
        # A question may refer to an earlier document, so for chat the loop continues to sum sizes.
        if (is_decided and best_class != "chat") or (
            total_chars > LONG_CONTEXT_CHARS and (is_decided or turn_index >= _MAX_SCORED_TURNS)
        ):
            break
    # These classes have stricter verdicts, which a long prompt must not bypass.
    has_stricter_verdict = best_class == "planning" or (
        best_class in ("review", "multi-file-refactor")
        and best_probability >= _CONFIDENT_PROBABILITY
    )
    if total_chars > LONG_CONTEXT_CHARS and not has_stricter_verdict:
        return "long-context"
    return best_class


def infer_class(prompt: UserPrompt, weights: Weights = _WEIGHTS) -> tuple[float, WorkClass]:
    """Return the probability and the name of the most probable work class.

    Unmeasured local rungs are denied `planning`, so that class must also reach a threshold.
    """
    features = extract_features(prompt)
    discount = _LIKELY_PROBABILITY / 2 if _INTENT_FEATURES.isdisjoint(features) else 1
    planning_threshold = (
        _CONFIDENT_PROBABILITY if _PLANNING_FEATURES.isdisjoint(features) else _LIKELY_PROBABILITY
    )
    return max(
        (probability * discount, label)
        for probability, label in zip(compute_probabilities(features, weights), LABELS, strict=True)
        if label != "none" and (label != "planning" or probability >= planning_threshold)
    )
