"""Measure the classifier's accuracy: `python -m benchmarks.classifier PROMPTS`.

PROMPTS has a JSON object with a `label` and a `prompt` on each line. Each prompt is classified
alone ("bare"), and inside every recorded turn of every harness ("wrapped").
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path

from anvil.quality.classifier.classification import classify_request
from benchmarks.verifiers import load_jsonl
from tests.dialects.support import load_recorded_requests
from tests.quality.harness_prompts import classify_in_recorded_request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument(
        "--recordings",
        type=Path,
        help="A directory of HARNESS/turn*.json files to use instead of the tests'.",
    )
    arguments = parser.parse_args()
    recordings = load_recorded_requests()
    turns = {name: recording for name, recording in recordings.items() if "turn" in name}
    if directory := arguments.recordings:
        turns = {}
        for file_path in directory.rglob("turn*.json"):
            recording = json.loads(file_path.read_bytes())
            turns[str(file_path.relative_to(directory))] = recording["path"], recording["body"]

    results, confusion_counts = defaultdict(list), Counter[tuple[str, str]]()
    for row in load_jsonl(arguments.prompts):
        label, prompt = row["label"], row["prompt"]
        predicted = classify_request([prompt])
        results["bare"].append(predicted == label)
        results[f"bare, {label}"].append(predicted == label)
        confusion_counts[label, predicted] += predicted != label
        for name, (path, body) in turns.items():
            is_correct = classify_in_recorded_request(path, body, prompt) == label
            results["wrapped"].append(is_correct)
            results[f"wrapped, {name.partition('/')[0]}"].append(is_correct)
    for name, outcomes in sorted(results.items()):
        correct_count, total_count = sum(outcomes), len(outcomes)
        print(f"{name:32}{correct_count:6} of{total_count:6}{correct_count / total_count:8.1%}")
    for (label, predicted), count in (+confusion_counts).most_common():
        print(f"{label} classified as {predicted}: {count}")


if __name__ == "__main__":
    main()
