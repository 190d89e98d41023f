"""Training of weights.json from examples.txt: `python -m anvil.quality.classifier.fit`."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from anvil.quality.classifier.model import LABELS, Features, compute_probabilities, extract_features
from anvil.quality.classifier.prompts import iter_user_prompts

DATA_DIRECTORY = Path(__file__).parent
_EPOCHS = 20
_LEARNING_RATE = 0.15
_WEIGHT_DECAY = 0.3  # Regularization, so that one example cannot determine a word's weight.


def load_examples() -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each example in examples.txt."""
    label = ""
    for line in (DATA_DIRECTORY / "examples.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            label = line.strip("[]")
        elif line and not line.startswith(";"):
            yield label, line.replace("\\n", "\n")


def fit_weights(labeled_examples: list[tuple[str, str]]) -> dict[str, list[float]]:
    """Return the weights of a logistic regression, fitted by seeded stochastic gradient descent."""
    rows = [
        (label, extract_features(next(iter_user_prompts([text]))))
        for label, text in labeled_examples
    ]
    weights = {name: [0.0] * len(LABELS) for _, features in rows for name in features}
    rng = random.Random(0)
    for epoch in range(_EPOCHS):
        learning_rate = _LEARNING_RATE * (1 - epoch / _EPOCHS)
        for label, features in rng.sample(rows, len(rows)):
            _update_weights(weights, label, features, learning_rate)
        for row in weights.values():
            row[:] = [weight * (1 - learning_rate * _WEIGHT_DECAY) for weight in row]
    return {name: [round(weight, 2) for weight in weights[name]] for name in sorted(weights)}


def _update_weights(
    weights: dict[str, list[float]], label: str, features: Features, learning_rate: float
) -> None:
    for index, probability in enumerate(compute_probabilities(features, weights)):
        step = learning_rate * ((LABELS[index] == label) - probability)
        for name, value in features.items():
            weights[name][index] += step * value


if __name__ == "__main__":
    fitted_weights = fit_weights(list(load_examples()))
    lines = (f"{json.dumps(name)}: {row}" for name, row in fitted_weights.items())
    (DATA_DIRECTORY / "weights.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
