"""The shape of the package: its layers, its docstrings, and what importing it costs."""

import ast
import graphlib
import importlib
import pkgutil
import re

import pytest

import pinlane
from pinlane.system import torch_private
from tests.support import ROOT, run_python

SOURCE = ROOT / "src" / "pinlane"
LAYERS = [
    {"__init__", "__main__", "hooks", "cli", "checking", "integrations", "testing"},
    {"loader"},
    {"cache"},
    {"vision"},
    {"compute"},
    {"sanitizer"},
    {"transfers", "pinning"},
    {"arrays"},
    {"transport"},
    {"processes"},
    {"memory"},
    {"backends"},
    {"accelerator"},
    {"system", "errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
WITHOUT_TORCH = {"transport", "processes", "memory", "accelerator", "system", "errors"}


def imported_names(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these tests"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports():
    """(file, its layer, the dotted name imported), for every import in the package."""
    for path in sorted(SOURCE.rglob("*.py")):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        yield from ((path, layer, name) for name in imported_names(path.read_text()))


def test_imports_go_down_the_layers_only():
    ours = [
        (p, layer, f"{n}.__init__".split(".")[1])
        for p, layer, n in imports()
        if re.match(r"pinlane\b", n)
    ]
    assert len(ours) > 100
    assert [(p, to) for p, layer, to in ours if DEPTH.get(to, 0) < DEPTH[layer]] == []
    assert {layer for _, layer, to in ours if to == "compute"} <= {"compute", "cli"}


def import_graph(files):
    """For each module, those of `files` that it imports, also in a function or only for types."""
    graph = {module: set() for module in files}
    for module, text in files.items():
        for name in imported_names(text):
            while name and name not in files:
                name = name.rpartition(".")[0]
            graph[module] |= {name} - {"", module}
    return graph


def test_no_imports_form_a_cycle():
    files = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path.read_text()
        for path in SOURCE.rglob("*.py")
    }
    graph = import_graph(files)
    assert "pinlane.loader.engine" in graph["pinlane.loader.dataloader"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_folder_of_the_loader_imports_one_that_imports_it():
    loader = SOURCE / "loader"
    folders = {path.parent.name for path in loader.glob("*/__init__.py")} - {"worker", "sharing"}
    graph = {folder: set() for folder in folders}
    for path, _, name in imports():
        if path.is_relative_to(loader) and name.startswith("pinlane.loader."):
            source, target = path.relative_to(loader).parts[0], name.split(".")[2]
            if source != target and {source, target} <= folders:
                graph[source].add(target)
    assert "sampling" in graph["resume"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_cycle_through_a_function_would_be_found():
    files = {"p.a": "def late():\n    from p import b", "p.b": "from p.a import late"}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(files)).prepare()


def test_every_module_and_class_has_a_docstring():
    missing = [
        (str(path.relative_to(SOURCE)), getattr(node, "name", "the module"))
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert missing == []


def test_no_class_name_is_used_twice():
    files = {}
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files.setdefault(node.name, []).append(str(path.relative_to(SOURCE)))
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_lower_layers_import_no_torch_and_nobody_imports_its_private_modules():
    of_torch = [
        (path, layer, name) for path, layer, name in imports() if re.match(r"torch\b", name)
    ]
    assert [path for path, layer, _ in of_torch if layer in WITHOUT_TORCH] == []
    assert [(path, name) for path, _, name in of_torch if "._" in name] == []


def test_private_names_of_torch_are_spelled_only_in_their_table():
    found = [
        (path.name, name)
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"(self\._)?torch(\.\w+)*\._[a-zA-Z]\w*", name := ast.unparse(node))
    ]
    assert found == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", torch_private.NAMES)
def test_private_torch_name_exists_and_is_used(name):
    assert getattr(torch_private, name) is not None
    assert any(f"torch_private.{name}" in path.read_text() for path in SOURCE.rglob("*.py"))


def test_importing_loads_no_torch_and_no_driver():
    run_python("""
        import sys, pinlane, pinlane.hooks, pinlane.testing, pinlane.cli.main
        loaded = {name.split(".")[0] for name in sys.modules}
        assert not loaded & {"torch", "cuda", "dpctl", "pyopencl", "pynvml", "scipy"}, loaded
        assert not [name for name in sys.modules if name.startswith("pinlane.backends")]
    """)


def test_every_module_imports():
    names = [m.name for m in pkgutil.walk_packages(pinlane.__path__, "pinlane.")]
    optional = ("pinlane.integrations.", "pinlane.backends.", "pinlane.__main__")
    with_numba = ("vectors", "kernel", "deferred", "proof", "tail", "pipeline")  # see tests/vision
    optional += tuple(f"pinlane.vision.{name}" for name in with_numba)
    optional += ("pinlane.loader.executors.ray", "pinlane.loader.worker.remote")
    assert all(importlib.import_module(name) for name in names if not name.startswith(optional))
