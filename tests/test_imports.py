"""No module imports itself by any route. import-linter checks the order of the packages; this looks inside them too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The first two name the types of their upward calls, and the third the class that it is a part of.
SEAMS = ("toolkit.core.seams", "toolkit.core.recording", "toolkit.core.tensor_math")


def imports_in(node, package, with_types):
    """Also those inside functions. A name that is imported from a module may itself be one."""
    if isinstance(node, ast.Import):
        yield from ((each.name,) for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{source}.{each.name}", source) for each in node.names)
    elif with_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child, package, with_types)


def check_no_cycle(folder):
    paths = {path.relative_to(folder.parent).with_suffix(""): path for path in folder.rglob("*.py")}
    modules = {".".join(place.parts).removesuffix(".__init__"): place for place in paths}
    graph = {}
    for name, place in modules.items():
        found = imports_in(ast.parse(paths[place].read_bytes()), ".".join(place.parent.parts), name not in SEAMS)
        graph[name] = {next(filter(modules.get, candidates), None) for candidates in found} - {name}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_toolkit_has_no_import_cycle():
    check_no_cycle(ROOT / "toolkit")


def test_an_import_inside_a_function_hides_no_cycle(tmp_path):
    (folder := tmp_path / "package").mkdir()
    (folder / "first.py").write_text("from package.second import value")
    (folder / "second.py").write_text("def value():\n    from . import first")
    with pytest.raises(graphlib.CycleError):
        check_no_cycle(folder)
