"""Chat tasks: a short question with one correct answer, and verifiable format instructions."""

import re
from random import Random

from attrs import frozen

from anvil.evidence.tasks.base import CORRECT, TaskGrade

_ITEM_NAMES = ["laptops", "chairs", "badges", "cables", "monitors", "notebooks"]
_WORDS = ["lantern", "compass", "harvest", "meadow", "anchor", "velvet"]
_CLOSINGS = ("that is all", "over to you", "end of note", "thanks for asking")
_MIN_TOTAL = 41


@frozen
class ChatTask:
    question: str
    answer: int
    intermediate_totals: frozenset[int]  # Other totals that a correct explanation may contain.
    bullet_count: int
    required_word: str
    closing_line: str
    forbidden_character: str

    @property
    def prompt(self) -> str:
        return (
            f"{self.question} Give the number in digits, and explain it to a colleague in exactly "
            f'{self.bullet_count} bullet points that each start with "- ". '
            f'Use the word "{self.required_word}" somewhere. '
            f'Never use the character "{self.forbidden_character}". '
            f'After the bullet points, end with this line: "{self.closing_line}"'
        )

    def grade_reply(self, reply: str) -> TaskGrade:
        lines = [line.strip() for line in reply.lower().splitlines() if line.strip()]
        bullet_count = sum(line.startswith("- ") for line in lines)
        if not bullet_count:
            return TaskGrade("invalid", "no bullet points")
        totals = {
            int(digits)
            for digits in re.findall(r"\b\d{2,9}\b(?!%)", reply)
            if int(digits) >= _MIN_TOTAL
        }
        rule_results = {
            "the right number": totals - self.intermediate_totals == {self.answer},
            "the count of bullet points": bullet_count == self.bullet_count,
            "the required word": self.required_word in reply.lower(),
            "the forbidden character": self.forbidden_character not in reply,
            "the closing line": lines[-1].strip('"\u201c\u201d.!*_') == self.closing_line,
        }
        failed_rules = [rule for rule, is_satisfied in rule_results.items() if not is_satisfied]
        return TaskGrade("wrong", f"misses {', '.join(failed_rules)}") if failed_rules else CORRECT


def generate_chat_task(rng: Random) -> ChatTask:
    item_name = rng.choice(_ITEM_NAMES)
    initial, removed, added = rng.randint(50, 90), rng.randint(3, 9), rng.randint(11, 29)
    return ChatTask(
        question=f"We had {initial} {item_name}, gave away {removed} and bought {added} more. "
        "How many do we have now?",
        answer=initial - removed + added,
        intermediate_totals=frozenset({initial, initial - removed, initial + added}),
        bullet_count=rng.randint(2, 5),
        required_word=rng.choice(_WORDS),
        closing_line=rng.choice(_CLOSINGS),
        forbidden_character=rng.choice(",:("),
    )
