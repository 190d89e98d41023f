"""A linear model over a request's cues and word stems, small enough to inspect."""

import math
from collections.abc import Mapping, Sequence
from operator import mul
from typing import Literal

from anvil.config.sections.quality import WorkClass
from anvil.quality.classifier.cues import CueIndex
from anvil.quality.classifier.prompts import UserPrompt

type Label = WorkClass | Literal["none"]
LABELS: tuple[Label, ...] = (
    *("planning", "review", "quick-edit", "multi-file-refactor", "chat", "none"),
)
type Features = dict[str, float]
type Weights = Mapping[str, Sequence[float]]  # For each feature, one weight per label.

_STEM_CHARS = 5
_WORD_VALUE = 0.7
_TYPICAL_WORD_COUNT = 30
# Two cues and a distance: an extra feature is set when the second follows within that many words.
_CUE_PAIRS = (
    ("produce", "plan_thing", 6),
    ("review_verb", "plan_thing", 6),
    ("is_it", "sound", 10),
    ("every", "units", 3),
    ("write_verb", "code_thing", 4),
)


def extract_features(prompt: UserPrompt) -> Features:
    cues = CueIndex(prompt.excerpt)
    stems = {word[:_STEM_CHARS] for word in cues.words}
    # Stem features are scaled down in a long request, which has more words but no more intent.
    length_scale = min(1, math.sqrt(_TYPICAL_WORD_COUNT / (len(stems) or 1)))
    feature_values = dict.fromkeys(stems, _WORD_VALUE * length_scale)
    for index in cues.clause_starts:
        feature_values["^" + cues.words[index][:_STEM_CHARS]] = _WORD_VALUE
    for cue, positions in cues.positions.items():
        feature_values["@" + cue] = 1
        if len(positions) > 1:
            feature_values["@twice " + cue] = _WORD_VALUE
    for first, second, max_distance in _CUE_PAIRS:
        if cues.has_nearby_pair(first, second, max_distance):
            feature_values[f"@{first} {second}"] = 1
    feature_values["@pasted" if prompt.has_pasted_content else "@bare"] = 1
    feature_values[f"@files {min(len(cues.file_names), 3)}"] = 1
    feature_values[f"@length {min(len(cues.words) // 6, 2)}"] = _WORD_VALUE
    return feature_values


def compute_probabilities(feature_values: Features, weights: Weights) -> list[float]:
    """Return the probability of each label, in the order of `LABELS`."""
    known_names = [name for name in feature_values if name in weights]
    values = [feature_values[name] for name in known_names]
    columns = zip(*map(weights.__getitem__, known_names), strict=True)
    odds = [math.exp(sum(map(mul, column, values, strict=False))) for column in columns]
    total = sum(odds)
    return [class_odds / total for class_odds in odds]
