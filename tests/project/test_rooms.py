"""The package keeps to the map in docs/architecture.md: imports lead only downwards, and never in a circle."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOORS = ("__init__", "__main__", "_moved")  # These only lead into the rooms, and no room imports from them.
MAP = (ROOT / "docs/architecture.md").read_text().split("## The map")[1].split("\n## ")[0]
ROOMS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", MAP, re.M)
SOURCES = {
    ".".join(path.relative_to(ROOT / "megattn").with_suffix("").parts): path.read_text()
    for path in sorted((ROOT / "megattn").rglob("*.py"))
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not hasattr(collections.namedtuple("Any", ""), name)


def imports(tree):
    """Each imported name as a dotted path, wherever in the file the import stands."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_members(tree):
    """The private names that the file defines, at its top level, in its classes, or on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def breaches(sources):
    trees = {module: ast.parse(text) for module, text in sources.items() if module.split(".")[0] not in DOORS}
    definers = collections.defaultdict(set)
    for module, tree in trees.items():
        for name in filter(is_private, private_members(tree)):
            definers[name].add(module.split(".")[0])

    for module, tree in trees.items():
        room = module.split(".")[0]
        for path in imports(tree):
            package, other, *inner = [*path.split("."), ""]
            if package != "megattn" or other == room:
                continue
            if other in ROOMS and ROOMS.index(other) > ROOMS.index(room):
                yield f"{module} imports {path} from a later room"
            elif other not in ROOMS and other != "__version__":
                yield f"{module} imports {path} through a door"
            elif any(map(is_private, inner)):
                yield f"{module} imports the private {path}"
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and room not in definers.get(node.attr, {room}):
                yield f"{module} reads {node.attr}, which is private to {min(definers[node.attr])}"


def test_the_map_lists_every_room():
    assert sorted(ROOMS) == sorted({module.split(".")[0] for module in SOURCES} - set(DOORS))


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checks count too."""
    modules = {f"megattn.{name}".removesuffix(".__init__"): text for name, text in SOURCES.items()}
    graph = {
        name: {path if path in modules else path.rpartition(".")[0] for path in imports(ast.parse(text))} - {name}
        for name, text in modules.items()
        if name != "megattn"
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_no_room_imports_upwards_or_uses_what_is_private_to_another():
    assert not list(breaches(SOURCES))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("def f():\n    from megattn.layers import config", "from a later room"),
        ("import megattn.cli", "from a later room"),
        ("from megattn import attention", "through a door"),
        ("from megattn.tiling import Tiles", "through a door"),
        ("from megattn.masks.bands import _Band", "imports the private"),
        ("mask._varies_by_head()", "private to masks"),
    ],
)
def test_a_planted_breach_is_found(line, words):
    (found,) = breaches({"masks.base": SOURCES["masks.base"], "core.planted": line})
    assert words in found


def test_each_folder_of_tests_is_named_after_a_room():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}
    assert folders - set(ROOMS) == {"compatibility", "launch", "project"} and not list(
        (ROOT / "tests").glob("test_*.py")
    )


def test_no_test_imports_another():
    found = [path for file in ROOT.glob("tests/*/*.py") for path in imports(ast.parse(file.read_text()))]
    assert found and not [path for path in found if path.startswith(("test_", "tests."))]
