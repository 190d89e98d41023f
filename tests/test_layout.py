"""Rules for the source tree that import-linter's layers do not cover."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import anvil


def test_no_modules_form_an_import_cycle():
    graph = grimp.build_graph("anvil", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # `static_order` raises a `CycleError` that lists the modules of a cycle.
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_no_two_classes_share_a_name():
    name_counts = Counter(
        node.name.lstrip("_")
        for path in Path(anvil.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in name_counts.items() if count > 1] == []
