"""Each language's parsers, and the enclosing contexts in which its fragments can be valid."""

import re
import symtable
import tomllib
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from time import thread_time

import msgspec
import tree_sitter
from attrs import frozen

from anvil.quality.verification.cpu_budget import CpuBudgetExceededError

# The CPU time limit of one parse: about eight times what typical code needs.
_SECONDS_PER_PARSE, _SECONDS_PER_BYTE = 0.005, 1e-6

# Returns the zero-based line index of the first error, or None if there is no error.
type SyntaxParser = Callable[[str], int | None]


@frozen
class CodeLanguage:
    name: str
    # The first parser is for this language. The others accept code whose fence is mislabelled.
    parsers: tuple[SyntaxParser, ...]
    comment_pattern: str
    wrappers: tuple[str, ...]  # Enclosing contexts, each with a `%s` for the fragment.
    # A verbose regular expression, applied to code without its strings and comments. It matches
    # valid syntax that the parser does not support, and this language's pseudocode conventions.
    exemption_pattern: str


# These errors indicate Python 2, a fragment, or a nested fence. `SyntaxError` has no error code.
_PYTHON_EXEMPT_ERROR = re.compile(
    r"Missing parentheses in call|unterminated triple|unindent|unexpected indent"
    r"|inconsistent use of tabs|expected 'except'|leading zeros"
)
_PYTHON_EXEMPT_LINE = re.compile(r"\s*(?:print |case\b.*:)")
# An error at one of these keywords indicates a fragment that omits the statement's first clause.
_PYTHON_CLAUSE_LINE = re.compile(r"(\s*)(?:except|finally|elif|else)\b.*:")


def _find_python_error(code: str) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            symtable.symtable(code, "reply", "exec")  # Parses like `ast`, but builds fewer objects.
    except SyntaxError as error:
        is_scope_error = error.text is None and error.lineno is not None
        clause = _PYTHON_CLAUSE_LINE.match(error.text or "")
        if (
            is_scope_error
            or (clause and (error.offset or 0) <= clause.end(1) + 1)
            or _PYTHON_EXEMPT_ERROR.search(error.msg)
            or _PYTHON_EXEMPT_LINE.match(error.text or "")
        ):
            return None
        return (error.lineno or 1) - 1
    except ValueError, MemoryError, RecursionError:
        return 0
    return None


def _find_json_error(code: str) -> int | None:
    try:
        msgspec.json.decode(code)
    except ValueError, RecursionError:
        return 0
    return None


_JSON_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|//.*|#.*|/\*(?s:.*?)(?:\*/|\Z)')
_JSON_VALUE_BOUNDARY = re.compile(r"(?<=[}\]])\s*\n(?=[{\[\"])")


def _find_jsonc_error(code: str) -> int | None:
    """Parse `code` as JSON with comments. A sequence of values is also accepted."""
    uncommented = _JSON_COMMENT.sub(lambda match: match[1] or "", code).strip()
    if uncommented != code.strip():  # The dialects that allow comments allow trailing commas too.
        uncommented = re.sub(r",(?=\s*[}\]])", "", uncommented)
    return _find_json_error(f"[{_JSON_VALUE_BOUNDARY.sub(',', uncommented.removesuffix(','))}]")


def _find_toml_error(code: str) -> int | None:
    try:
        tomllib.loads(code)
    except (ValueError, RecursionError) as error:
        # A duplicate key lists alternatives. `tomllib` identifies that error only in its message.
        has_duplicate_key = re.match(r"Cannot |Duplicate ", str(error))
        # TOML 1.1 allows an inline table to span lines, and to end with a comma.
        has_extended_inline_table = re.search(r"\{[^{}\n]*\n|, *\}", code)
        return None if has_duplicate_key or has_extended_inline_table else 0
    return None


@cache
def _load_grammar(package: str, function_name: str) -> tree_sitter.Language:
    return tree_sitter.Language(getattr(import_module(f"tree_sitter_{package}"), function_name)())


def _find_tree_sitter_error(package: str, function_name: str, code: str) -> int | None:
    source = code.encode(errors="replace") + b"\n"
    parser = tree_sitter.Parser(_load_grammar(package, function_name))
    deadline = thread_time() + _SECONDS_PER_PARSE + _SECONDS_PER_BYTE * len(source)

    def read_chunk(offset: int, _: object) -> bytes:
        """Return the next chunk, or EOF after `deadline`, as error recovery can be quadratic."""
        if thread_time() >= deadline:
            return b""
        # Return complete characters only: EOF within one makes tree-sitter crash the process.
        return source[offset : offset + 256].decode(errors="ignore").encode()

    node = parser.parse(read_chunk).root_node
    if thread_time() >= deadline:
        raise CpuBudgetExceededError
    if not node.has_error:
        return None
    while error_child := next((child for child in node.children if child.has_error), None):
        node = error_child
    return source.count(b"\n", 0, node.start_byte)


_HASH_COMMENT, _SLASH_COMMENT = r"#.*", r"//.*|/\*(?s:.*?)(?:\*/|\Z)"
_PLACEHOLDER = (
    r"(?:[A-Z][A-Z\d_]{2,}|str(?:ing)?|number|int(?:eger)?|float|bool(?:ean)?|object|any)\b"
)
_TSX_PARSER = partial(_find_tree_sitter_error, "typescript", "language_tsx")
_SCRIPT_WRAPPERS = (
    *("class _ {\n%s\n}", "_({\n%s\n})", "_(\n%s\n)", "switch (_) {\n%s\n}", "_\n%s", "%s {}"),
    *("if (_) {}\n%s", "try {}\n%s", "interface _ {\n%s\n}", "<_\n%s\n/>"),
    *("%s _", "type _ = %s", "_ %s", "function _(\n%s\n) {}"),
)
_SCRIPT_EXEMPTIONS = r"""
    \bimport\("{2}\)[.>,]|\bexport\ type\ \*|[<,]\ ?(?:in|out)\ [A-Za-z]|\busing\ \w+\ =
    |\b(?:accessor|import\ defer|import\ source)\ |"{2}\ (?:assert|with)\ \{
    |(?<![&=])&(?![&=])[^\n<>]{0,100}+(?:</|$)
"""
PYTHON = CodeLanguage(
    "Python",
    (_find_python_error,),
    _HASH_COMMENT,
    (
        "%s\n" + " " * 40 + "pass",
        *("_(\n%s\n)", "{\n%s\n}", "(_\n%s\n)", "%s\ndef _(): pass", "def _(\n%s\n): pass"),
        *("def %s: pass", "%s: pass"),
    ),
    r"^\ *+(?:cp?def|cimport)\ |^[\w.]++\[.*\]\ ->\ ",  # Cython; a type written with an arrow.
)
JSON = CodeLanguage(
    "JSON",
    (_find_json_error, _find_jsonc_error),
    _SLASH_COMMENT,
    ("{\n%s\n}", '{\n%s\n"":0}'),
    rf"""[:\[]\ *+(?:{_PLACEHOLDER}|[A-Z]\w+\()|["\w]\ \|\ ["\w]""",
)
TOML = CodeLanguage(
    "TOML", (_find_toml_error,), _HASH_COMMENT, ("_ = [\n%s\n]",), rf"=\ *+{_PLACEHOLDER}"
)
JAVASCRIPT = CodeLanguage(
    "JavaScript",
    (partial(_find_tree_sitter_error, "javascript", "language"), _TSX_PARSER),
    _SLASH_COMMENT,
    _SCRIPT_WRAPPERS,
    _SCRIPT_EXEMPTIONS,
)
TYPESCRIPT = CodeLanguage(
    "TypeScript",
    (partial(_find_tree_sitter_error, "typescript", "language_typescript"), _TSX_PARSER),
    _SLASH_COMMENT,
    _SCRIPT_WRAPPERS,
    _SCRIPT_EXEMPTIONS,
)
GO = CodeLanguage(
    "Go",
    (partial(_find_tree_sitter_error, "go", "language"),),
    _SLASH_COMMENT,
    (
        *("func _() {\n%s\n}", "type _ struct {\n%s\n}", "type _ interface {\n%s\n}"),
        *("var _ = T{\n%s\n}", "switch {\n%s\n}", "select {\n%s\n}", "import (\n%s\n)"),
        *("const (\n%s\n)", "if x {} %s", "%s {}", "func _(%s)"),
    ),
    r"\b(?:new|make)\((?:[\d\"&-]|[\w.]+\()|\)\.\Z",
)
RUST = CodeLanguage(
    "Rust",
    (partial(_find_tree_sitter_error, "rust", "language"),),
    _SLASH_COMMENT,
    (
        *("fn f() {\n%s\n}", "struct S {\n%s\n}", "enum E {\n%s\n}", "match x {\n%s\n}"),
        *("fn f() { S {\n%s\n} }", "fn f() { x\n%s\n}", "fn f() { if x {}\n%s\n}", "%s {}"),
        *("%s;", "type T = %s;", "fn f()\n%s\n{}", "fn f(\n%s\n) {}"),
    ),
    r"\b(?:unsafe\ extern|safe\ (?:fn|static))\b|^\#(?:\ |$)|\A\[[\w.-]+\]$",
)

LANGUAGES_BY_TAG = {
    tag: language
    for language, tags in (
        (PYTHON, "python python3 py"),
        (JSON, "json"),
        (TOML, "toml"),
        (JAVASCRIPT, "javascript js jsx mjs cjs"),
        (TYPESCRIPT, "typescript ts tsx"),
        (GO, "go golang"),
        (RUST, "rust rs"),
    )
    for tag in tags.split()
}
