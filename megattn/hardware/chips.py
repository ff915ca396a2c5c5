"""The table of TPU generations. Everything that megattn knows about a chip is recorded here."""

from __future__ import annotations

from dataclasses import dataclass

MIB, GIB = 1 << 20, 1 << 30
LANES = 128  # the width of a vector register, on every generation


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


@dataclass(frozen=True)
class StepRates:
    """What the estimate of a whole step assumes. docs/check.md says where each number comes from."""

    link: float  # bytes per second on one link between two chips, in one direction
    matmul: float  # the share of the rated FLOP/s that a large matmul reaches
    streaming: float  # the share of HBM's bandwidth that an elementwise operation reaches
    # Both passes of the kernel, for one head of 128 channels and one tile of 256 queries:
    key_block: float  # seconds for each block of 128 keys that the tile visits
    tile: float  # seconds to start and finish the tile
    forward_share: float
    by_head_size: tuple[float, float, float]  # the relative time for heads of 64, 128 and 256 channels


@dataclass(frozen=True)
class Chip:
    name: str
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
    step: StepRates | None = None  # likewise

    @property
    def usable_vmem(self) -> int:
        return self.vmem - MIB


_ALL = (
    Chip(
        "v4",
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
        vmem=128 * MIB,
        mxu=128,
        flops=197e12,
        hbm_gib=15.75,
        topology="v5e:2x2",
        pci_id="0x0063",
        device_kinds=("TPU v5 lite", "TPU v5e"),
        aliases=("v5lite", "v5litepod"),
        rates=CoreRates(hz=1.5e9, hbm=0.82e12, mxu=0.5, valu=4, store=1, eup=1),
        step=StepRates(45e9, 0.9, 0.8, 0.318e-6, 0.44e-6, 0.31, (0.78, 1, 1.89)),
    ),
    Chip(
        "v5p",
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
        vmem=128 * MIB,
        mxu=256,
        flops=918e12,
        hbm_gib=31.25,
        topology="v6e:2x2",
        pci_id="0x006f",
        device_kinds=("TPU v6 lite", "TPU v6e"),
        aliases=("v6lite",),
        rates=CoreRates(hz=1.75e9, hbm=1.64e12, mxu=0.5, valu=4, store=2, eup=1),
        step=StepRates(90e9, 0.8, 0.7, 0.153e-6, 0.35e-6, 0.415, (0.78, 1, 1.25)),
    ),
    Chip(
        "tpu7x",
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
INTERPRETER = Chip("interpreter", vmem=1 << 40, mxu=128)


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
