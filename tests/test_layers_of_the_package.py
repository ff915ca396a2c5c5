"""Imports run one way, and the light parts of the package load no heavy library."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import megattn

ROOT = Path(megattn.__file__).parent
# A part may import only from the lines above its own.
LAYERS = """
_errors _fields _formula _offline_env tiling
_named _tracing offline
masks
_dropout _ranges _spec mods schedule
_split
pallas parallel
_layout backends
_megatron_settings functional
config
_rotary
module
swap training
_transformers_hook bench check doctor plot
cli
__init__ __main__
"""
RANK = {part: rank for rank, line in enumerate(LAYERS.splitlines()) for part in line.split()}
HOMES = megattn._HOMES | {"__version__": "_errors"}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inside in ((prefix + alias.name).split(".") for alias in node.names):
                if package == "megattn" and inside:
                    yield HOMES.get(inside[0], inside[0])


def test_imports_run_one_way():
    paths = {path: path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    edges = {(own, part) for path, own in paths.items() for part in imported_parts(path) if part != own}
    assert set(paths.values()) == set(RANK) and len(edges) > 50
    assert not {(own, part) for own, part in edges if RANK[part] >= RANK[own]}


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import megattn, megattn.masks; megattn.masks.causal().to_dense(4)", "torch jax torch_xla transformers"),
        ("import megattn.pallas", "torch torch_xla"),
        ("from megattn import SparseSelfAttention", "jax torch_xla transformers matplotlib"),
    ],
)
def test_what_an_import_leaves_unloaded(statement, absent):
    program = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "megattn" in loaded and not set(absent.split()) & set(loaded)
