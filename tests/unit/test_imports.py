"""Imports point one way: a part of the library uses only the parts below it."""

import ast
import re
from pathlib import Path

import graphlib
import pytest

LIBRARY = Path(__file__).resolve().parents[2] / "plugins" / "tuned_epyc"
# Below these come the modules that lie directly in the library. Parts in one layer do not use each other.
LAYERS = [
    {"machine"},
    {"planning", "host"},
    {"render", "bootloader"},
    {"bridge", "bios"},
    {"workloads", "hypervisors"},
    {"owners"},
    {"keeper"},
    {"reconciler"},
    {"verify", "vm", "jobs", "jitter", "telecom"},
    {"status", "measure"},
    {"compare"},
    {"cli"},
]
RANKS = {part: rank for rank, layer in enumerate(LAYERS, 1) for part in layer}
# Each by its dotted name inside the library.
MODULES = {".".join(path.relative_to(LIBRARY).with_suffix("").parts): path for path in LIBRARY.rglob("*.py")}


def imports(source):
    """The library's modules that the source names, in functions too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return {home(name.removeprefix("tuned_epyc.")) for name in names if name.startswith("tuned_epyc.")}


def home(name):
    """The module that a dotted name is, or is defined in."""
    if not name:
        return "__init__"
    return next((module for module in (name, f"{name}.__init__") if module in MODULES), None) or home(
        name.rpartition(".")[0]
    )


def wrong_way(module, source):
    own = module.split(".")[0]
    others = {name.split(".")[0] for name in imports(source)} - {own}
    return {part for part in others if part in RANKS and RANKS[part] >= RANKS.get(own, 0)}


def test_every_folder_has_a_layer():
    assert {name.split(".")[0] for name in MODULES if "." in name} - set(RANKS) == set()


def test_imports_point_down():
    found = {module: wrong_way(module, path.read_text()) for module, path in MODULES.items()}
    assert {module: parts for module, parts in found.items() if parts} == {}


def test_no_modules_import_each_other():
    graph = {module: imports(path.read_text()) - {module} for module, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_what_runs_in_tuned_is_imported_at_once():
    """The daemon outlives an upgrade. A later import would mix the modules of two releases, or find none."""
    loaded, waiting = set(), {"bridge.hooks"}
    while waiting:
        loaded |= waiting
        waiting = {name for module in waiting for name in imports(MODULES[module].read_text())} - loaded
    nodes = [(module, node) for module in loaded for node in ast.walk(ast.parse(MODULES[module].read_text()))]
    late = [
        (module, node) for module, node in nodes if isinstance(node, (ast.Import, ast.ImportFrom)) and node.col_offset
    ]
    assert "machine.hwloc" in loaded
    assert [module for module, node in late if imports(ast.unparse(node))] == []


def test_the_owners_layer_only_reads():
    changing = r"host\.(write|save|provide|replace|edit|remove|set_|run\b)|os\.(symlink|unlink|open)"
    sources = {name: path.read_text() for name, path in MODULES.items() if name.startswith("owners.")}
    assert sources and [name for name, text in sources.items() if re.search(changing, text)] == []


@pytest.mark.parametrize(
    ("module", "source", "expected"),
    [
        ("planning.plan", "from tuned_epyc.bridge import published", {"bridge"}),
        ("planning.plan", "def f():\n    import tuned_epyc.cli.main", {"cli"}),
        ("planning.plan", "from tuned_epyc.host.system import Host", {"host"}),
        ("bridge.hooks", "from tuned_epyc.reconciler.concerns import irqs", {"reconciler"}),
        ("errors", "from tuned_epyc import machine", {"machine"}),
        ("cli.plan", "from tuned_epyc import errors, planning", set()),
    ],
)
def test_the_check_sees_each_form_of_import(module, source, expected):
    assert wrong_way(module, source) == expected
