"""Reads the installed package versions, and reports combinations that are known to fail.

The versions come from package metadata, so none of the packages is imported.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

from packaging.version import Version

PACKAGES = ("torch", "torch_xla", "torch-tpu", "jax", "jaxlib", "libtpu", "flax", "triton")
Versions = Mapping[str, str]


class Finding(NamedTuple):
    """One remark about the installation. A problem makes `megattn doctor` fail, and a note only informs."""

    is_problem: bool
    text: str


def installed() -> dict[str, str]:
    found = {}
    for name in PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def findings(versions: Versions, chip: str | None) -> list[Finding]:
    """Returns the problems and notes that apply to these versions. `chip` is the attached TPU, if there is one."""
    problems = [*_pairs(versions), *([] if chip is None else _for_chip(versions, chip))]
    return [Finding(True, text) for text in problems] + [Finding(False, text) for text in _notes(versions)]


def _release(versions: Versions, name: str) -> tuple[int, ...]:
    return Version(versions[name]).release if name in versions else ()


def _pairs(versions: Versions) -> Iterator[str]:
    torch, xla, torch_tpu, jax, jaxlib, libtpu = (_release(versions, name) for name in PACKAGES[:6])
    named = {name: f"{name} {version}" for name, version in versions.items()}
    if xla and torch_tpu:
        yield "torch_xla and torch-tpu need different releases of torch and libtpu: give each its own environment"
    if xla and torch and xla[:2] != torch[:2]:
        yield f"{named['torch_xla']} does not import with {named['torch']}: pip install '.[xla]'"
    if torch_tpu and torch and torch < (2, 11):
        yield f"{named['torch-tpu']} needs torch 2.11 or newer, not {versions['torch']}: pip install '.[torch-tpu]'"
    if torch_tpu and libtpu and libtpu < (0, 0, 50):
        yield (
            f"{named['torch-tpu']} needs libtpu 0.0.50 or newer, not {versions['libtpu']}, which jax[tpu] may have "
            "put there: pip install '.[torch-tpu]'"
        )
    if jax and jaxlib and jax[:2] != jaxlib[:2]:
        yield f"{named['jax']} does not load {named['jaxlib']}: pip install jaxlib=={versions['jax']}"
    if jax and jax < (0, 7, 1):
        yield f"the kernels need jax 0.7.1 or newer, not {versions['jax']}: pip install '.[xla]' or '.[torch-tpu]'"
    if jax >= (0, 8) and libtpu and libtpu <= (0, 0, 21):
        yield f"{named['jax']} writes kernels too new for {named['libtpu']}: pip install '.[xla]' or '.[torch-tpu]'"


def _for_chip(versions: Versions, chip: str) -> Iterator[str]:
    extra = "torch-tpu" if "torch-tpu" in versions else "tpu"
    if "torch_xla" not in versions and "torch-tpu" not in versions:
        yield f"torch cannot reach this TPU {chip}: pip install '.[tpu]' for torch_xla, or '.[torch-tpu]' for TorchTPU"
    elif missing := [name for name in ("jax", "libtpu") if name not in versions]:
        yield f"the kernels need {' and '.join(missing)} on this TPU {chip}: pip install '.[{extra}]'"
    if chip == "tpu7x" and () < _release(versions, "jax") < (0, 10):
        yield f"tpu7x needs jax 0.10 or newer, not {versions['jax']}: in a new environment, pip install '.[torch-tpu]'"


def _notes(versions: Versions) -> Iterator[str]:
    if (_release(versions, "jax"), _release(versions, "libtpu")) == ((0, 7, 1), (0, 0, 21)):
        yield "libtpu 0.0.21 rejects jax 0.7.1's kernels, so megattn has JAX write the older form. You need do nothing."
    if _release(versions, "torch_xla")[:2] == (2, 9):
        yield (
            "with torch_xla 2.9, an XLA backward pass fails with 'device_ready_queues_' if a CPU backward pass ran "
            "before the XLA device was started: call torch_xla.device() first."
        )
    if "torch_xla" in versions and "flax" not in versions:
        yield "backend 'pallas_call_jax' would need flax: pip install '.[call-jax]'"
