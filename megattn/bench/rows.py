"""Measures one row of the benchmark, which is one workload on one chip, run by our kernel and by each peer."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from megattn.bench import peers
from megattn.bench.jobs import Job, MeasurementError, Setting, measure
from megattn.bench.workloads import Workload, target
from megattn.hardware.chips import CHIPS


@dataclass(frozen=True)
class Figure:
    ms: float
    temp_mb: float
    source: str  # "timed", "estimated" or "recorded"
    setting: Setting | None = None


@dataclass(frozen=True)
class Row:
    name: str
    chip: str
    work: Workload
    ours: Figure
    peers: dict[str, Figure]
    absent: dict[str, str]  # for each peer that has no figure, the reason why

    def ratio(self, peer: str) -> float | None:
        return self.peers[peer].ms / self.ours.ms if peer in self.peers else None

    @property
    def best_peer(self) -> Figure | None:
        return min(self.peers.values(), key=lambda figure: figure.ms, default=None)

    @property
    def target(self) -> float | None:
        return target(self.name, self.chip)

    @property
    def met(self) -> bool | None:
        """Whether our speed-up over the best peer reaches the target.

        None if there is no target or a peer is absent.
        """
        if self.target is None or self.absent or self.best_peer is None:
            return None
        return self.best_peer.ms / self.ours.ms >= self.target

    @property
    def lean(self) -> bool | None:
        """Whether we need no more temporary HBM than the best peer.

        Like the records, this rounds to whole megabytes.
        """
        return None if self.best_peer is None else round(self.ours.temp_mb) <= round(self.best_peer.temp_mb)

    @property
    def share_of_peak(self) -> float:
        return self.work.useful_flops() / CHIPS[self.chip].flops / (self.ours.ms / 1e3)

    def as_json(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in ("target", "met", "lean", "share_of_peak")}
        return dataclasses.asdict(self) | {"ratios": {peer: self.ratio(peer) for peer in self.peers}} | derived


def measure_row(name: str, chip: str, work: Workload, timed: bool, recorded: bool) -> Row:
    """Measures our kernel and each peer. With `recorded`, the peers' recorded figures are used and no peer is run."""
    ours = measure(Job(work, chip, timed))
    figures = {peer: _peer_figure(peer, chip, work, timed, recorded) for peer in peers.PEERS}
    found = {peer: figure for peer, figure in figures.items() if isinstance(figure, Figure)}
    absent = {peer: reason for peer, reason in figures.items() if isinstance(reason, str)}
    return Row(name, chip, work, Figure(ours.ms, ours.temp_bytes / 1e6, _source(timed)), found, absent)


def _peer_figure(peer: str, chip: str, work: Workload, timed: bool, recorded: bool) -> Figure | str:
    """Returns the peer's measured or recorded figure, or a string that says why there is none."""
    if not recorded and peers.installed(peer):
        try:
            result, setting = peers.best(peer, chip, work, timed)
        except MeasurementError as error:
            return f"it failed with {str(error).splitlines()[0]}"
        return Figure(result.ms, result.temp_bytes / 1e6, _source(timed), setting)
    if timed:
        return "it is not installed, and its recorded figure is an estimate; scripts/bench.sh installs it"
    if (record := peers.record(peer, chip, work)) is None:
        return "no figure is recorded for this shape, seed and chip; scripts/bench.sh measures one"
    return Figure(record["ms"], record["temp_mb"], "recorded", record["setting"])


def _source(timed: bool) -> str:
    return "timed" if timed else "estimated"
