"""Code reads an engine's capabilities, and does not branch on its name."""

import ast
from pathlib import Path

import pytest

import anvil
from anvil.config import capabilities
from anvil.engines import metadata
from anvil.provisioning import runtimes

PACKAGE_DIRECTORY = Path(anvil.__file__).parent
# The two tables, and the module that recognizes an engine from its responses.
EXEMPT_PATHS = {Path(module.__file__) for module in (capabilities, runtimes, metadata)}
ENGINE_NAMES = {
    *capabilities.ENGINE_PROFILES,
    *runtimes.RUNTIMES,
    *(profile.program for profile in capabilities.ENGINE_PROFILES.values() if profile.program),
}


def has_engine_name(node, constants):
    """Return whether `node` is an engine's name, a collection with one, or a constant of either."""
    match node:
        case ast.Constant(str(text)):
            return text.lower() in ENGINE_NAMES
        case ast.Constant(bytes(data)):
            return data.decode("latin-1").lower() in ENGINE_NAMES
        case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.Dict(items):
            return any(has_engine_name(item, constants) for item in items)
        case ast.Call(ast.Name("frozenset" | "frozendict"), [items]):
            return has_engine_name(items, constants)
        case ast.Name(name):
            return name in constants
    return False


def is_name_comparison(node, constants):
    match node:
        case ast.Compare(comparators=[ast.Constant(None)]):
            return False
        case ast.Compare(left, _, comparators):
            # Any `.engine` counts, since the other operand may be imported from another module.
            return any(
                has_engine_name(operand, constants) or getattr(operand, "attr", None) == "engine"
                for operand in (left, *comparators)
            )
        case ast.MatchValue(value) | ast.Call(
            ast.Attribute(attr="startswith" | "endswith"), [value]
        ):
            return has_engine_name(value, constants)
        case ast.Dict():  # Another table keyed by engine name.
            return has_engine_name(node, constants)
    return False


def find_name_comparisons(source):
    """Return the line numbers at which `source` compares an engine's name."""
    nodes = list(ast.walk(ast.parse(source)))
    constants = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and has_engine_name(node.value, ())
    }
    return [node.lineno for node in nodes if is_name_comparison(node, constants)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('name == "ollama"', [1]),
        ('name not in ("other", "vllm")', [1]),
        ('server != b"llama.cpp"', [1]),
        ('NAMES = {"sglang"}\nname in NAMES', [2]),
        ("target.engine in settings.NAMES", [1]),
        ('match name:\n    case "llamacpp": pass', [2]),
        ('program.endswith("llama-server")', [1]),
        ('{"vllm": 1}[name]', [1]),
        ("tier.engine is None", []),
        ('print("llama.cpp")', []),
    ],
)
def test_the_scan_finds_each_form_of_comparison(source, expected):
    assert find_name_comparisons(source) == expected


def test_no_module_compares_an_engine_name():
    locations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}"
        for path in sorted(set(PACKAGE_DIRECTORY.rglob("*.py")) - EXEMPT_PATHS)
        if not path.is_relative_to(PACKAGE_DIRECTORY / "testing")
        for line_number in find_name_comparisons(path.read_text())
    ]
    assert locations == []
