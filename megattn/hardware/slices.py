"""Parses the `--topology` option into a description of a TPU slice."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from megattn.common.errors import InputError, suggest
from megattn.hardware.chips import CHIPS, GIB

_HBM = {name: chip.hbm_gib for name, chip in CHIPS.items() if chip.hbm_gib is not None}


class Slice(NamedTuple):
    name: str
    chip: str
    chips: int
    hbm: int  # usable bytes on each chip


def find_slice(name: str) -> Slice:
    if not (match := re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", name.lower())):
        raise InputError(f"--topology must be CHIP:SHAPE, such as v6e:8x8 or v5p:4x4x4, got {name!r}")
    if (chip := match[1]) not in _HBM:
        raise InputError(f"--topology names the chip {chip}, which check does not know; {suggest(chip, _HBM)}")
    return Slice(match[0], chip, math.prod(map(int, match[2].split("x"))), int(_HBM[chip] * GIB))
