"""Review tasks: find the one line of a module that contradicts its function's docstring."""

import re
from random import Random

from attrs import frozen

from anvil.evidence.tasks.base import CORRECT, TaskGrade, find_last_json_object

# «correct¦incorrect» marks each site where a bug can be injected. This text is sent to models.
FUNCTION_TEMPLATES = '''
def clamp(value, low, high):
    """The value, or the nearer bound if it lies outside them."""
    if value < low:
        return «low¦high»
    return «min¦max»(value, high)

def mean(numbers):
    """The arithmetic mean, with its fraction; 0 for no numbers."""
    if not numbers:
        return «0¦None»
    return sum(numbers) «/¦//» len(numbers)

def chunks(items, size):
    """All the items, in consecutive lists of at most `size`."""
    starts = range(«0¦1», len(items), size)
    return [items[start : «start + size¦size»] for start in starts]

def unique(items):
    """The items without repeats, in order of first appearance."""
    kept = []
    for item in items:
        if item «not in¦in» kept:
            kept.«append(item)¦insert(0, item)»
    return kept

def count_words(text):
    """How often each word occurs, ignoring case."""
    counts = {}
    for word in «text.lower()¦text».split():
        counts[word] = counts.get(word, «0¦1») + 1
    return counts

def overlaps(start, end, other_start, other_end):
    """Whether two half-open ranges share a point."""
    begins_in_time = start «<¦<=» other_end
    ends_in_time = other_start < end
    return begins_in_time «and¦or» ends_in_time

def backoff(attempt, cap):
    """Seconds to wait: 1 for attempt 0, doubling each time, never above the cap."""
    delay = 2 «**¦*» attempt
    return «min¦max»(delay, cap)

def largest(items, count):
    """The `count` largest items, largest first."""
    ranked = sorted(items, reverse=«True¦False»)
    return ranked[«:count¦count:»]

def running_totals(numbers):
    """The sum so far, after each number."""
    total, totals = 0, []
    for number in numbers:
        total «+=¦=» number
        totals.append(«total¦number»)
    return totals

def with_defaults(options, defaults):
    """A new dict in which options win. Neither argument is changed."""
    merged = «dict(defaults)¦defaults»
    merged.update(options)
    return «merged¦options»

def split_time(seconds):
    """Whole hours, then the minutes and seconds left over."""
    hours, rest = divmod(seconds, «3600¦360»)
    minutes, seconds = divmod(«rest¦seconds», 60)
    return hours, minutes, seconds

def is_sorted(items):
    """Whether no item is smaller than the one before it."""
    for index in range(«1¦2», len(items)):
        if items[index] «<¦<=» items[index - 1]:
            return False
    return True

def page_count(total, per_page):
    """How many pages hold all the items; the last may be partly full."""
    full, rest = divmod(«total, per_page¦per_page, total»)
    return full + (1 if rest «> 0¦> 1» else 0)

def extension(name):
    """What follows the last dot, in lower case; empty if there is no dot."""
    _, dot, suffix = name.«rpartition¦partition»(".")
    return suffix.«lower¦upper»() if dot else ""

def find(items, wanted):
    """The index of the first item equal to `wanted`, or -1."""
    for index, item in enumerate(«items¦items, 1»):
        if item == wanted:
            return index
    return «-1¦0»

def shorten(text, width):
    """The text if it fits; else exactly `width` characters, ending in three dots."""
    if len(text) «<=¦<» width:
        return text
    return text[: width - «3¦2»] + "..."
'''.strip().split("\n\n")
MUTATION_SITE = re.compile("«(.*?)¦(.*?)»")


@frozen
class ReviewTask:
    source: str
    bug_line: int

    @property
    def prompt(self) -> str:
        lines = enumerate(self.source.splitlines(), 1)
        listing = "\n".join(f"{number:2} | {line}".rstrip() for number, line in lines)
        return (
            f"```\n{listing}\n```\n\nReview this module. The docstrings are right, and exactly one "
            'line of code has a bug. End your reply with JSON: {"line": NUMBER, "why": "..."}'
        )

    def grade_reply(self, reply: str) -> TaskGrade:
        reported_line = str((find_last_json_object(reply) or {}).get("line"))
        if not re.fullmatch(r"[0-9]{1,6}", reported_line):
            return TaskGrade("invalid", "no JSON object with a line number")
        if int(reported_line) != self.bug_line:
            return TaskGrade(
                "wrong", f"blames line {reported_line}; the bug is on line {self.bug_line}"
            )
        return CORRECT


def generate_review_task(rng: Random) -> ReviewTask:
    template = "\n\n".join(rng.sample(FUNCTION_TEMPLATES, 6))
    bug = rng.choice(list(MUTATION_SITE.finditer(template)))
    source = MUTATION_SITE.sub(r"\1", template[: bug.start()] + bug[2] + template[bug.end() :])
    return ReviewTask(source, template.count("\n", 0, bug.start()) + 1)
