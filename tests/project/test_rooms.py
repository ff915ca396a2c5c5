"""The package keeps to the map in docs/architecture.md: rooms import only downwards, and only what is not private."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOORS = ("__init__", "__main__", "_old_paths")  # These only lead into the rooms, and no room imports from them.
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


def test_the_map_lists_every_room_and_there_are_at_most_twenty():
    assert sorted(ROOMS) == sorted({module.split(".")[0] for module in SOURCES} - set(DOORS))
    assert len(ROOMS) <= 20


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


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, text in SOURCES.items():
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef) and not is_private(node.name):
                homes[node.name].append(module)
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}


def test_each_folder_of_tests_is_named_after_a_room():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}
    assert folders - set(ROOMS) == {"compatibility", "launch", "project"} and not list(
        (ROOT / "tests").glob("test_*.py")
    )
