"""What the kernels need to know about each TPU generation."""

from __future__ import annotations

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True)
class Chip:
    name: str
    vmem: int  # bytes of vector memory in one core
    mxu: int  # the side of a matrix unit
    cores: int = 1  # behind one device; two on a megacore chip

    @property
    def usable_vmem(self) -> int:
        return self.vmem - MIB


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", 16 * MIB, 128, cores=2),
        Chip("v5e", 128 * MIB, 128),
        Chip("v5p", 64 * MIB, 128, cores=2),
        Chip("v6e", 128 * MIB, 256),
        Chip("tpu7x", 64 * MIB, 256),
    )
}
INTERPRETER = Chip("interpreter", 1 << 40, 128)
_ALIASES = {"v5lite": "v5e", "v5litepod": "v5e", "v5": "v5p", "v6lite": "v6e", "7x": "tpu7x", "v7x": "tpu7x"}


def find_chip(name: str) -> Chip:
    """Takes our names, JAX's device kinds ("TPU v5 lite") and Cloud TPU's accelerator types ("v5litepod-4")."""
    short = str(name).lower().replace(" ", "").removeprefix("tpu").split("-")[0]
    if (chip := CHIPS.get(_ALIASES.get(short, short))) is None:
        raise ValueError(
            f"the Pallas kernel supports {', '.join(CHIPS)}, not {name!r}: on another chip, set backend='blockwise'"
        )
    return chip
