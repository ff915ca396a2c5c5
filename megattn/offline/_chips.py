"""The chips that the estimator has a model of."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    topology: str  # a slice that libtpu can describe without having it
    hz: float  # peak bf16 FLOP/s divided by FLOP per cycle
    hbm: float  # bytes/s for one core
    mxu: float  # 8-row operand tiles per cycle, all matrix units together
    valu: int  # vector operations per cycle
    store: int
    eup: float  # transcendentals per cycle
    load: int = 3
    granule: int = 32  # bytes per DMA size unit
    dma_latency: float = 0.5e-6  # assumed


CHIPS = {
    "v5e": Chip("v5e:2x2", 1.5e9, 0.82e12, mxu=0.5, valu=4, store=1, eup=1),
    "v6e": Chip("v6e:2x2", 1.75e9, 1.64e12, mxu=0.5, valu=4, store=2, eup=1),
    "tpu7x": Chip("tpu7x:2x2x1", 2.2e9, 3.7e12, mxu=0.5, valu=4, store=2, eup=1),
}


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise ValueError(f"the estimator has no model of chip {name!r}: choose one of {', '.join(CHIPS)}")
    return CHIPS[name]
