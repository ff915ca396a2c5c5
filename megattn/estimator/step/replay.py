"""Plays the TPU compiler's schedule through on one chip's core, its DMA queue and its links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from megattn.estimator.hlo import CONTROL, Computation, Instruction
from megattn.estimator.step.costs import Costs, Seconds, add_to

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "custom-call", "partition-id", "opt-barrier"}


class Replay:
    """`kernels` gives the seconds of one call of each kernel."""

    def __init__(self, costs: Costs, kernels: Mapping[str, float]) -> None:
        self.costs, self.program, self.kernels = costs, costs.program, kernels

    def run(self, scope: Computation) -> Seconds:
        spent: Seconds = defaultdict(float)
        busy = {"elementwise": 0.0, "exposed_collectives": 0.0}  # until when the DMA queue and the links are
        arrivals: dict[str, tuple[str, float]] = {}
        unsent: Seconds = defaultdict(float)  # by chain. A chain advances only during the fusions that belong to it.
        for op in scope.values():
            now = sum(spent.values())
            queued = max(busy["exposed_collectives"] - now, 0)
            if op.op in CONTROL:
                add_to(spent, self._slowest_branch(op), self.program.trips(op))
            elif kernel := op.kernel:
                spent["kernels"] += self.kernels[kernel]
            elif op.op.endswith("-update"):
                arrivals[op.name] = arrivals.get(op.operands[0], ("elementwise", 0))
            elif op.op.endswith("-done"):
                kind, arrival = arrivals.get(op.operands[0], ("elementwise", 0))
                spent[kind] += max(arrival - now, 0)
            elif op.op not in _FREE:
                transfer = self.costs.transfer(op, scope)
                if op.op.endswith("-start"):
                    kind = "exposed_collectives" if transfer else "elementwise"
                    busy[kind] = max(busy[kind], now) + (transfer.seconds if transfer else self.costs.copying(op))
                    arrivals[op.name] = kind, busy[kind]
                elif transfer and transfer.chain and "-start" in op.name:
                    unsent[transfer.chain] = transfer.seconds
                elif transfer and transfer.chain and "-done" in op.name:
                    left = unsent.pop(transfer.chain, 0)
                    spent["exposed_collectives"] += queued + left if left > 0 else 0
                else:
                    flops, seconds = self.costs.flops(op, scope), 0.0
                    if flops or transfer is None or transfer.chain:
                        seconds = self.costs.compilers_own(op) or self.costs.roofline(
                            flops, self.costs.traffic(op, scope)
                        )
                        spent["matmuls" if flops else "elementwise"] += seconds
                    if transfer and transfer.chain:
                        unsent[transfer.chain] -= max(seconds - queued, 0)
                    elif transfer:
                        spent["exposed_collectives"] += max(queued - seconds, 0) + transfer.seconds
        return spent

    def _slowest_branch(self, op: Instruction) -> Seconds:
        return max(map(self.run, self.program.callees(op)), key=lambda spent: sum(spent.values()))
