"""Edit and refactoring tasks, graded by applying the reply's edits and comparing syntax trees."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from random import Random

from attrs import evolve, frozen

from anvil.evidence.tasks.base import CORRECT, TaskGrade

type Files = Mapping[str, str]  # Path -> source text.

_FORMAT_INSTRUCTIONS = """Change nothing else. Reply with one block like this for each change:

path/of/file.py
<<<<<<< SEARCH
the exact lines to find
=======
the lines to put in their place
>>>>>>> REPLACE"""
_NOUNS = ["order", "ticket", "parcel", "invoice", "refund", "booking", "voucher", "permit"]
_MEASURES = ["fee", "weight", "score", "delay", "margin", "rebate"]


class _InvalidEditError(Exception):
    """The edit cannot be applied, or its result is not valid Python."""


@frozen
class EditTask:
    request: str
    original_files: Files
    expected_files: Files

    @property
    def prompt(self) -> str:
        files = "".join(
            f"{path}\n```python\n{text}```\n\n" for path, text in self.original_files.items()
        )
        return f"{files}{self.request} {_FORMAT_INSTRUCTIONS}"

    def grade_reply(self, reply: str) -> TaskGrade:
        try:
            trees = {
                path: _dump_syntax_tree(path, text)
                for path, text in _apply_edits(self.original_files, reply).items()
            }
        except _InvalidEditError as error:
            return TaskGrade("invalid", str(error))
        mismatched_paths = [
            path
            for path, text in self.expected_files.items()
            if trees[path] != _dump_syntax_tree(path, text)
        ]
        if mismatched_paths:
            return TaskGrade("wrong", f"not as asked: {', '.join(mismatched_paths)}")
        return CORRECT


def _apply_edits(original_files: Files, reply: str) -> Files:
    files = dict(original_files)
    blocks = list(_parse_edit_blocks(reply, original_files))
    if not blocks:
        raise _InvalidEditError("no complete SEARCH/REPLACE block")
    for path, search, replacement in blocks:
        if path is None:
            raise _InvalidEditError("a block names none of the files")
        if not search.strip() or search not in files[path]:
            raise _InvalidEditError(f"a SEARCH text is not in {path}")
        files[path] = files[path].replace(search, replacement, 1)
    return files


def _parse_edit_blocks(reply: str, files: Files) -> Iterator[tuple[str | None, str, str]]:
    """Yield each block's path (None if unknown), search text and replacement text."""
    path = next(iter(files)) if len(files) == 1 else None
    sections: list[str] = []
    has_heading = False
    for line in reply.splitlines():
        if re.fullmatch(r"<{5,9} SEARCH\s*", line):
            sections = [""]
        elif len(sections) == 1 and re.fullmatch(r"={5,9}\s*", line):
            sections.append("")
        elif len(sections) == 2 and re.fullmatch(r">{5,9} REPLACE\s*", line):
            yield path, sections[0], sections[1]
            sections, has_heading = [], False
        elif sections:
            sections[-1] += line + "\n"
        elif mentioned_path := min(
            (name for name in files if name in line), key=line.find, default=None
        ):
            # A line that starts with a path takes precedence over prose that mentions another.
            is_heading = not any(map(str.isalpha, line.partition(mentioned_path)[0]))
            if is_heading or not has_heading:
                path, has_heading = mentioned_path, is_heading


def _dump_syntax_tree(path: str, text: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.dump(ast.parse(text))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise _InvalidEditError(f"{path} no longer parses") from None


@frozen
class _FunctionTemplate:
    """A generated function. Several share most lines, so an imprecise SEARCH matches another."""

    name: str
    limit: int
    factor: int
    accumulator: str = "total"
    comparison: str = ">"
    guard: str = ""

    def __str__(self) -> str:
        return (
            f"def {self.name}(items, limit={self.limit}):\n{self.guard}"
            f"    {self.accumulator} = 0\n"
            "    for item in items:\n"
            f"        if item.amount {self.comparison} limit:\n"
            f"            {self.accumulator} += item.amount * {self.factor}\n"
            f"    return {self.accumulator}\n"
        )


def generate_quick_edit_task(rng: Random) -> EditTask:
    noun, limit, factor = rng.choice(_NOUNS), rng.randint(10, 90), rng.randint(2, 9)
    functions = [
        _FunctionTemplate(f"{noun}_{name}", limit, factor) for name in rng.sample(_MEASURES, 4)
    ]
    original, number = rng.choice(functions[1:]), rng.randint(100, 999)
    guard = "    if not items:\n        return None\n"
    request, edited = rng.choice(
        [
            (f"make the default limit {number}", evolve(original, limit=number)),
            (f"multiply by {number} instead of {factor}", evolve(original, factor=number)),
            ("rename the variable `total` to `subtotal`", evolve(original, accumulator="subtotal")),
            (
                "use `>=` so that an amount equal to the limit counts",
                evolve(original, comparison=">="),
            ),
            ("add `if not items: return None` at its start", evolve(original, guard=guard)),
        ]
    )
    source = "\n\n".join(map(str, functions))
    path = f"shop/{noun}s.py"
    return EditTask(
        f"In `{original.name}` only, {request}.",
        {path: source},
        {path: source.replace(str(original), str(edited))},
    )


_LIBRARY_TEMPLATE = """def {name}({amount_rate}):
    return amount * rate // 100


def {twin}(amount, rate):
    return {name}({amount_rate}) + {number}
"""
_CALLER_TEMPLATES = (
    """from shop.rates import {name}


def summarize(rows):
    return [{name}({row_number}) for row in rows]
""",
    """from shop import rates


def preview(amount, rate):
    exact = rates.{name}({amount_rate})
    return exact, rates.{twin}(amount, rate)
""",
    """from shop.rates import {name} as compute


def charge(row):
    return max(compute({row_number}), 1)
""",
    """from shop.rates import {twin}


def estimate(row):
    return {twin}(row.amount, {number})
""",
)


def generate_refactor_task(rng: Random) -> EditTask:
    noun, (measure, new_measure) = rng.choice(_NOUNS), rng.sample(_MEASURES, 2)
    name, number = f"{noun}_{measure}", rng.randint(2, 60)
    paths = [
        f"shop/{module}.py" for module in rng.sample(["api", "cart", "jobs", "mail", "web"], 4)
    ]
    templates = {"shop/rates.py": _LIBRARY_TEMPLATE} | dict(
        zip(paths, rng.sample(_CALLER_TEMPLATES, 4), strict=True)
    )

    def render_project(function_name: str, step: int) -> Files:
        parameters = ", ".join(["amount", "rate"][::step])
        row_number = ", ".join(["row.amount", str(number)][::step])
        substitutions = {"name": function_name, "twin": f"{name}_padded", "number": number}
        return {
            path: text.format(amount_rate=parameters, row_number=row_number, **substitutions)
            for path, text in templates.items()
        }

    renamed = f"{new_measure}_of_{noun}"
    rename, swap = f"Rename `{name}` to `{renamed}`", "swap its two parameters"
    positional = "Keep arguments positional."
    request, expected_files = rng.choice(
        [
            (f"{rename}, and update every use.", render_project(renamed, 1)),
            (
                f"For `{name}`, {swap}, and update every call. {positional}",
                render_project(name, -1),
            ),
            (f"{rename}, {swap}, and update every use. {positional}", render_project(renamed, -1)),
        ]
    )
    return EditTask(
        f"{request} Leave `{name}_padded`'s signature as it is.",
        render_project(name, 1),
        expected_files,
    )
