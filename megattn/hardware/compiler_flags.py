"""The flags with which libtpu compiles a training step. libtpu reads them once, when it loads."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from packaging.version import Version

from megattn.common.errors import InputError
from megattn.hardware import versions

VARIABLE = "LIBTPU_INIT_ARGS"
# The defaults are those of the public recipe for Llama 3.1 8B on v6e, in AI-Hypercomputer/tpu-recipes of October 2025.
# An operation may use 96 of the 128 MiB of VMEM. The widest matmuls are tiled badly in less.
_OF_CHIP = {"v6e": {"xla_tpu_scoped_vmem_limit_kib": "98304"}}
# The SparseCore adds up the gradients, while the TensorCore goes on with the backward pass. The recipe ran these flags
# only together, and a libtpu of 2026 aborts on the last one. So they are for the libtpu that torch_xla 2.9 pins.
_PINNED_LIBTPU = (0, 0, 21)
_WITH_PINNED_LIBTPU = {
    "v6e": {
        "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": "false",
        "xla_tpu_enable_all_reduce_offload_tracing": "true",
        "xla_tpu_use_tc_device_shape_on_sc": "true",
        "xla_sc_enable_instruction_fusion": "false",
        "xla_sc_disjoint_spmem": "false",
        "xla_sc_disable_megacore_partitioning": "true",
        "2a886c8_chip_config_name": "megachip_tccontrol",
    },
}
_OVERLAPPING = (
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce",
    "xla_tpu_enable_async_collective_fusion_fuse_all_reduce",
)


def check_flags(flags: Mapping[str, object]) -> None:
    for name, value in flags.items():
        if not re.fullmatch(r"\w+", str(name)):
            raise ValueError(f"compiler_flags has the key {name!r}: write a flag's name without dashes, and its value")
        if value is not None and not (isinstance(value, str | int | float) and re.fullmatch(r"\S+", str(value))):
            raise ValueError(f"compiler_flags.{name} must be a number, a word, true, false or null, got {value!r}")


def flags_for(chip: str | None, own: Mapping[str, object] | None) -> dict[str, str]:
    """Returns the chip's flags, as changed by the config's `own` and by those that are in the environment."""
    given = {name: value for name, _, value in (flag.lstrip("-").partition("=") for flag in _words())}
    wanted = {name: str(value).lower() if isinstance(value, bool) else value for name, value in (own or {}).items()}
    for name in given.keys() & wanted.keys():
        if given[name] != str(wanted[name]):
            raise InputError(
                f"train.compiler_flags.{name} is {'null' if wanted[name] is None else wanted[name]}, "
                f"but {VARIABLE} sets it to {given[name]}: remove one of them"
            )
    libtpu = versions.installed().get("libtpu")  # Without one, `megattn check` estimates for the pinned release.
    is_pinned = libtpu is None or Version(libtpu).release[:3] == _PINNED_LIBTPU
    defaults = _OF_CHIP.get(chip or "", {}) | (_WITH_PINNED_LIBTPU.get(chip or "", {}) if is_pinned else {})
    flags = defaults | wanted | given
    return {name: str(value) for name, value in flags.items() if value is not None}


def use_flags(flags: Mapping[str, str]) -> None:
    """Adds to the environment those of the flags that it lacks."""
    named = {flag.lstrip("-").partition("=")[0] for flag in _words()}
    os.environ[VARIABLE] = " ".join([*_words(), *spelled({k: v for k, v in flags.items() if k not in named})])


def spelled(flags: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in flags.items()]


def overlaps_all_reduce(flags: Mapping[str, str]) -> bool:
    """Says whether an all-reduce can run beside the computation. Otherwise the core waits for it."""
    return any(flags.get(name) in ("true", "1", "") for name in _OVERLAPPING)


def _words() -> list[str]:
    return os.environ.get(VARIABLE, "").split()
