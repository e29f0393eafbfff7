"""Rules for the source as a whole."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter

import grimp

from tests.support.paths import ROOT

PACKAGES = ("router", "actors", "messages")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside a function or under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # or `CycleError`


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (path for name in PACKAGES for path in (ROOT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_test_module_is_imported():
    """Helpers live in modules of their own."""
    graph = grimp.build_graph("tests", cache_dir=None)
    tests = (each for each in graph.modules if each.rpartition(".")[2].startswith("test_"))
    assert [each for each in tests if graph.find_modules_that_directly_import(each)] == []
