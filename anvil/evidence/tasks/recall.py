"""Long-context tasks: recall several facts from a long log that contains similar facts."""

from collections.abc import Mapping
from random import Random

from attrs import frozen

from anvil.evidence.tasks.base import CORRECT, TaskGrade, find_last_json_object

TOKENS_PER_LINE = 12  # Ten short, common words, a full stop and a line break.

_CREWS = ["night", "day", "road", "river", "field", "harbor", "market", "garden"]
_VERBS = ["checked", "moved", "cleaned", "counted", "painted", "opened", "covered", "measured"]
_OBJECTS = ["boxes", "doors", "tables", "wheels", "ropes", "lamps", "pipes", "boards"]
_LOCATIONS = ["bridge", "station", "tower", "gate", "school", "farm", "mill", "wall"]
_VAULTS = ["amber", "cedar", "coral", "falcon", "granite", "maple", "otter", "willow"]


def generate_filler_lines(rng: Random, line_count: int) -> list[str]:
    return [
        f"The {rng.choice(_CREWS)} crew {rng.choice(_VERBS)} the {rng.choice(_OBJECTS)} "
        f"near the old {rng.choice(_LOCATIONS)}."
        for _ in range(line_count)
    ]


@frozen
class RecallTask:
    prompt: str
    codes: Mapping[str, str]

    def grade_reply(self, reply: str) -> TaskGrade:
        answer = find_last_json_object(reply)
        if answer is None:
            return TaskGrade("invalid", "no JSON object")
        reported_codes = {
            name.lower().removesuffix(" vault"): str(code) for name, code in answer.items()
        }
        correct_count = sum(reported_codes.get(vault) == code for vault, code in self.codes.items())
        if correct_count < len(self.codes):
            return TaskGrade("wrong", f"recalls {correct_count} of {len(self.codes)} codes")
        return CORRECT


def generate_recall_task(rng: Random, line_count: int) -> RecallTask:
    """Generate a task that queries the first and last facts, which a truncated prompt loses."""
    vaults = rng.sample(_VAULTS, 7)
    codes = {vault: str(rng.randint(100_000, 999_999)) for vault in vaults}
    queried_vaults = sorted(vaults[::2])
    log = generate_filler_lines(rng, line_count)
    for index, vault in reversed(list(enumerate(vaults))):
        depth = 0.02 + 0.16 * index
        log.insert(int(depth * line_count), f"The code for the {vault} vault is {codes[vault]}.")
    json_template = ", ".join(f'"{vault}": "CODE"' for vault in queried_vaults)
    question = f"Find these vaults' codes in the log above. Reply with JSON: {{{json_template}}}"
    return RecallTask(
        "\n".join([*log, "", question]), {vault: codes[vault] for vault in queried_vaults}
    )
