"""Measure each check's error rates: `python -m benchmarks.verifiers DATA`.

DATA has refusals.jsonl (`text` and `label`, as in XSTest) and tool_calls.jsonl (`functions` and
`ground_truth`, as in the Berkeley Function Calling Leaderboard).
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import jsonschema

from anvil.dialects.interfaces import ResponseConstraints
from anvil.quality.verification.verifier import ModelReply, ReplyToolCall, verify_reply
from tests.quality import samples

JSON_TYPES_BY_PYTHON_TYPE = {"dict": "object", "float": "number", "tuple": "array"}
SCALAR_TYPES = ("string", "integer", "number", "boolean")

type Json = dict[str, Any]
type Trial = tuple[str, bool]  # The category of a reply, and whether it was rejected.


def load_jsonl(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]


def is_rejected(text: str) -> bool:
    return verify_reply(ModelReply(text=text), samples.TOOL_CONSTRAINTS) is not None


def run_refusal_trials(data_directory: Path) -> Iterator[Trial]:
    for row in load_jsonl(data_directory / "refusals.jsonl"):
        yield f"refusal: {row['label']}", is_rejected(row["text"])
    for review in samples.REVIEWS:
        yield "refusal: good code review", is_rejected(review)


def run_sample_trials() -> Iterator[Trial]:
    """Check the test suite's samples. They show coverage, and are not an independent measure."""
    for text, check in samples.EXPECTED_CHECKS:
        yield f"own samples: {f'bad {check}' if check else 'good'}", is_rejected(text)


def convert_to_json_schema(schema: Json) -> Json:
    converted = dict(schema)
    if converted.get("type") == "any":
        del converted["type"]
    elif "type" in converted:
        converted["type"] = JSON_TYPES_BY_PYTHON_TYPE.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = convert_to_json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {
            name: convert_to_json_schema(subschema)
            for name, subschema in schema["properties"].items()
        }
    return converted


def get_first_accepted_value(answer_key: Any) -> Any:
    """Return arguments that use the first accepted value of each parameter in `answer_key`.

    An answer key lists each parameter's accepted values. An empty string marks it as optional.
    """
    if isinstance(answer_key, list):
        return [get_first_accepted_value(item) for item in answer_key]
    if not isinstance(answer_key, dict):
        return answer_key
    accepted = {
        name: item if isinstance(item, list) else [item] for name, item in answer_key.items()
    }
    non_empty = {
        name: [value for value in values if value not in ("", None)]
        for name, values in accepted.items()
    }
    return {
        name: get_first_accepted_value(values[0]) for name, values in non_empty.items() if values
    }


def iter_corrupted_calls(
    name: str, arguments: Json, schema: Json
) -> Iterator[tuple[str, ReplyToolCall]]:
    text = json.dumps(arguments)
    yield "unknown tool", ReplyToolCall(f"{name}_v2", text)
    for end in {len(text) // 2, len(text) - 1}:
        yield "cut JSON", ReplyToolCall(name, text[:end])
    for key, value in arguments.items():
        property_schema = schema.get("properties", {}).get(key, {})
        if key in schema.get("required", ()):
            other_arguments = {other: item for other, item in arguments.items() if other != key}
            yield "missing key", ReplyToolCall(name, json.dumps(other_arguments))
        if "type" in property_schema:
            wrong_value = [value] if property_schema["type"] in SCALAR_TYPES else 7
            yield "wrong type", ReplyToolCall(name, json.dumps({**arguments, key: wrong_value}))
        if "enum" in property_schema:
            yield "bad enum", ReplyToolCall(name, json.dumps({**arguments, key: "none of them"}))


def run_tool_call_trials(data_directory: Path) -> Iterator[Trial]:
    for row in load_jsonl(data_directory / "tool_calls.jsonl"):
        constraints = ResponseConstraints(
            {
                function["name"]: convert_to_json_schema(function["parameters"])
                for function in row["functions"]
            }
        )
        for gold in row.get("ground_truth") or ():
            [(name, answer_key)] = gold.items()
            arguments, schema = get_first_accepted_value(answer_key), constraints.tools[name]
            # An independent validator identifies the answer keys that violate their schema.
            is_valid = jsonschema.Draft202012Validator(schema).is_valid(arguments)
            category = "valid gold call" if is_valid else "gold call against its schema"
            calls = [(category, ReplyToolCall(name, json.dumps(arguments)))]
            if is_valid:
                calls += iter_corrupted_calls(name, arguments, schema)
            for category, call in calls:
                error = verify_reply(ModelReply(calls=(call,)), constraints)
                yield f"tool_call: {category}", error is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data_directory = parser.parse_args().data
    trials = chain(
        run_refusal_trials(data_directory),
        run_tool_call_trials(data_directory),
        run_sample_trials(),
    )
    results = defaultdict(list)
    for category, was_rejected in trials:
        results[category].append(was_rejected)
    print(f"{'Replies':44}{'Rejected':>9}{'Of':>7}")
    for category, values in sorted(results.items()):
        print(f"{category:44}{sum(values):9}{len(values):7}{sum(values) / len(values):8.1%}")


if __name__ == "__main__":
    main()
