"""The table of TPU generations, which holds all that megattn knows about a chip, and the slices that they form."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from megattn.common.errors import InputError, suggest

MIB, GIB = 1 << 20, 1 << 30
LANES = 128  # the width of a vector register, on every generation
# The shapes that Cloud TPU gives a slice that is named by its size. Its chips lie in a plane or in a box.
_SHAPES = {
    2: ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"),
    3: ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16"),
}


@dataclass(frozen=True)
class CoreRates:
    """The throughput of each part of one core. The kernel estimator uses these rates to turn a schedule into a time."""

    hz: float  # cycles per second, taken as the peak bf16 FLOP/s divided by the FLOP per cycle
    hbm: float  # bytes per second between HBM and the core
    mxu: float  # operand tiles of 8 rows that the matrix units together consume per cycle
    valu: int  # vector operations per cycle
    store: int  # vector stores per cycle
    eup: float  # transcendental operations, such as exp2, per cycle
    load: int = 3  # vector loads per cycle
    dma_unit: int = 32  # a DMA states its size in units of this many bytes
    dma_latency: float = 0.5e-6  # seconds before a DMA starts to move data; this value is an assumption
    xlu: float = 0.25  # registers that cross the lanes per cycle, as in a transposition; also an assumption

    @property
    def per_cycle(self) -> dict[str, float]:
        return {unit: getattr(self, unit) for unit in ("mxu", "valu", "eup", "xlu", "load", "store")}


@dataclass(frozen=True)
class Pipeline:
    """What the estimate from Mosaic's layout passes needs besides. All but the first were fitted to the TPU compiler's
    schedules, as docs/performance.md describes.
    """

    mxus: int  # matrix units in a core
    matmul_latency: float  # cycles from a matmul's last row to its result
    valu: float  # vector operations that really issue in a cycle
    spill: float  # cycles lost for each spilled register


@dataclass(frozen=True)
class StepRates:
    """What the estimate of a whole step assumes. docs/performance.md says where each number comes from."""

    link: float  # bytes per second on one link between two chips, in one direction
    matmul: float  # the share of the rated FLOP/s that a large matmul reaches
    streaming: float  # the share of HBM's bandwidth that an elementwise operation reaches


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int
    vmem: int  # bytes of vector memory in one core
    mxu: int  # the side length of a matrix unit
    cores: int = 1  # the number of cores in one device; a megacore chip has two
    flops: float = 0.0  # the rated bf16 FLOP/s of one device
    # The HBM that the compiler may use, or None for a chip that torch_xla's compiler does not know.
    hbm_gib: float | None = None
    topology: str = ""  # a small slice of this chip that libtpu can describe without the hardware
    pci_id: str = ""
    device_kinds: tuple[str, ...] = ()  # what JAX calls the chip
    aliases: tuple[str, ...] = ()  # other short names, as in Cloud TPU's accelerator types
    rates: CoreRates | None = None  # None if the estimator has no model of the chip
    pipeline: Pipeline | None = None  # likewise
    step: StepRates | None = None  # likewise

    @property
    def usable_vmem(self) -> int:
        return self.vmem - MIB


_ALL = (
    Chip(
        "v4",
        generation=4,
        vmem=16 * MIB,
        mxu=128,
        cores=2,
        flops=275e12,
        hbm_gib=30.75,
        topology="v4:2x2x1",
        pci_id="0x005e",
        device_kinds=("TPU v4",),
    ),
    Chip(
        "v5e",
        generation=5,
        vmem=128 * MIB,
        mxu=128,
        flops=197e12,
        hbm_gib=15.75,
        topology="v5e:2x2",
        pci_id="0x0063",
        device_kinds=("TPU v5 lite", "TPU v5e"),
        aliases=("v5lite", "v5litepod"),
        rates=CoreRates(hz=1.5e9, hbm=0.82e12, mxu=0.5, valu=4, store=1, eup=1),
        pipeline=Pipeline(mxus=4, matmul_latency=71, valu=3.9, spill=0.31),
        step=StepRates(link=45e9, matmul=0.9, streaming=0.8),
    ),
    Chip(
        "v5p",
        generation=5,
        vmem=64 * MIB,
        mxu=128,
        cores=2,
        flops=459e12,
        hbm_gib=95.74,
        topology="v5p:2x2x1",
        pci_id="0x0062",
        device_kinds=("TPU v5", "TPU v5p"),
        aliases=("v5",),
    ),
    Chip(
        "v6e",
        generation=6,
        vmem=128 * MIB,
        mxu=256,
        flops=918e12,
        hbm_gib=31.25,
        topology="v6e:2x2",
        pci_id="0x006f",
        device_kinds=("TPU v6 lite", "TPU v6e"),
        aliases=("v6lite",),
        rates=CoreRates(hz=1.75e9, hbm=1.64e12, mxu=0.5, valu=4, store=2, eup=1),
        pipeline=Pipeline(mxus=2, matmul_latency=189, valu=4, spill=0.12),
        step=StepRates(link=90e9, matmul=0.8, streaming=0.7),
    ),
    Chip(
        "tpu7x",
        generation=7,
        vmem=64 * MIB,
        mxu=256,
        flops=2307e12 / 2,  # each of the chip's two cores is a device of its own
        topology="tpu7x:2x2x1",
        pci_id="0x0076",
        device_kinds=("TPU7x",),
        aliases=("7x", "v7x"),
        rates=CoreRates(hz=2.2e9, hbm=3.7e12, mxu=0.5, valu=4, store=2, eup=1),
    ),
)
CHIPS = {chip.name: chip for chip in _ALL}
NAMES_BY_PCI_ID = {"0x0027": "v3"} | {chip.pci_id: chip.name for chip in _ALL}  # v3 is recognised but not supported
# The Pallas interpreter is treated as a chip with practically unlimited vector memory.
INTERPRETER = Chip("interpreter", generation=0, vmem=1 << 40, mxu=128)


def find_chip(name: str) -> Chip:
    """Looks a chip up by name.

    The name may be megattn's own ("v5e"), a JAX device kind ("TPU v5 lite") or a Cloud TPU accelerator type
    ("v5litepod-4").
    """
    short = str(name).lower().replace(" ", "").removeprefix("tpu").split("-")[0]
    for chip in _ALL:
        if short == chip.name or short in chip.aliases:
            return chip
    raise ValueError(
        f"the Pallas kernel supports {', '.join(CHIPS)}, not {name!r}: on another chip, set backend='blockwise'"
    )


_HBM = {name: chip.hbm_gib for name, chip in CHIPS.items() if chip.hbm_gib is not None}
_NAMES = {name: chip for chip in CHIPS.values() for name in (chip.name, *chip.aliases)}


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
