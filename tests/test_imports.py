"""The package's modules import each other in no circle at run time, and each says what it is."""

import ast
import graphlib
from pathlib import Path

import grimp

PACKAGE = Path(__file__).parents[1] / "autopilot"


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("autopilot", cache_dir=None, exclude_type_checking_imports=True)
    # The package's own `__init__` names the public classes, and imports them only on first use.
    modules = graph.modules - {"autopilot"}
    imports = {
        module: graph.find_modules_directly_imported_by(module) & modules for module in modules
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


def test_every_module_has_a_docstring():
    sources = PACKAGE.rglob("*.py")
    assert [path for path in sources if not ast.get_docstring(ast.parse(path.read_text()))] == []
