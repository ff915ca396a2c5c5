"""Parses the `--topology` option into a description of a TPU slice."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from megattn.common.errors import InputError, suggest
from megattn.hardware.chips import CHIPS, GIB

_HBM = {name: chip.hbm_gib for name, chip in CHIPS.items() if chip.hbm_gib is not None}
_NAMES = {name: chip for chip in CHIPS.values() for name in (chip.name, *chip.aliases)}
# The shapes that Cloud TPU gives a slice that is named by its size. Its chips lie in a plane or in a box.
_SHAPES = {
    2: ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"),
    3: ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16"),
}


class Slice(NamedTuple):
    name: str
    chip: str
    chips: int
    hbm: int  # usable bytes on each chip

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(int, self.name.partition(":")[2].split("x")))


def find_slice(name: str) -> Slice:
    if match := re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower()):
        return find_slice(_topology_of(name, match[1], int(match[2])))
    if not (match := re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", name.lower())):
        raise InputError(
            f"--topology must be a slice's name, such as v6e-64, or CHIP:SHAPE, such as v6e:8x8, got {name!r}"
        )
    if (chip := match[1]) not in _HBM:
        raise InputError(f"--topology names the chip {chip}, which check does not know; {suggest(chip, _HBM)}")
    return Slice(match[0], chip, _size(match[2]), int(_HBM[chip] * GIB))


def _topology_of(name: str, kind: str, cores: int) -> str:
    """Translates an accelerator type. Its number counts cores, so v5p-128 has 64 chips."""
    if (chip := _NAMES.get(kind)) is None or chip.name not in _HBM:
        raise InputError(f"--topology names the chip {kind}, which check does not know; {suggest(kind, _HBM)}")
    shapes = {_size(shape) * chip.cores: shape for shape in _SHAPES[chip.topology.partition(":")[2].count("x") + 1]}
    if cores not in shapes:
        raise InputError(
            f"--topology {name} is no slice with a usual shape: use one of the sizes {', '.join(map(str, shapes))}, "
            f"or give the shape, as in {chip.topology}"
        )
    return f"{chip.name}:{shapes[cores]}"


def _size(shape: str) -> int:
    return math.prod(map(int, shape.split("x")))
