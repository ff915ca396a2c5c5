"""Schedules a partitioned program, as a stand-in for the TPU compiler, and finds its time or its memory."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from megattn.estimator.hlo import COLLECTIVES, CONTROL, Computation, Instruction, Program
from megattn.estimator.step.costs import Costs, Seconds, add_to
from megattn.estimator.step.fusion import IN_PLACE, Stored, fuse, users_in, with_own_buffers


class _Task(NamedTuple):
    core: Mapping[str, float]
    links: float = 0.0  # seconds that pass beside the core's work


class Rehearsal:
    """`kernels` gives the seconds of one call of each kernel.

    The collectives named in `overlapping` run beside the core. Nothing overlaps across the iterations of a loop.
    """

    def __init__(self, costs: Costs, kernels: Mapping[str, float], overlapping: Collection[str]) -> None:
        self.costs, self.program, self.kernels, self.overlapping = costs, costs.program, kernels, overlapping

    def run(self, scope: Computation) -> Seconds:
        scope = with_own_buffers(scope)
        stored, users = fuse(scope), users_in(scope)
        return _schedule(stored, {name: self._task(each, scope, users) for name, each in stored.items()})[0]

    def _task(self, each: Stored, scope: Computation, users: Mapping[str, list[str]]) -> _Task:
        op = each.op
        if op.op in CONTROL:
            slowest = max(map(self.run, self.program.callees(op)), key=lambda spent: sum(spent.values()))
            return _Task({kind: self.program.trips(op) * seconds for kind, seconds in slowest.items()})
        if kernel := op.kernel:
            return _Task({"kernels": self.kernels[kernel]})
        if op.op in COLLECTIVES:
            sent = self._sending(op, scope, users)
            return _Task({}, sent) if op.op in self.overlapping else _Task({"exposed_collectives": sent})
        if each.is_view:
            return _Task({})
        flops = self.costs.flops(op, scope)
        return _Task({"matmuls" if flops else "elementwise": self.costs.roofline(flops, each.traffic)})

    def _sending(self, op: Instruction, scope: Computation, users: Mapping[str, list[str]]) -> float:
        """The partitioner adds over one mesh axis after another. The TPU compiler folds that into one all-reduce."""

        def is_folded(inner: Instruction) -> bool:
            return inner.op == "all-reduce" and [scope[name].op for name in users[inner.name]] == ["all-reduce"]

        chips, inner = self.costs.group_size(op), op
        while is_folded(inner := scope[inner.operands[0]]):
            chips *= self.costs.group_size(inner)
        return 0.0 if is_folded(op) else self.costs.on_links(op, scope, chips)


def temporary_bytes(program: Program, scope: Computation | None = None) -> int:
    """Returns the most bytes that are alive at once, beside the arguments. The results take the arguments' place."""
    stored = fuse(with_own_buffers(scope or program.entry))
    order = _schedule(stored, dict.fromkeys(stored, _Task({})))[1]
    last_use = _last_uses(stored, order, without_results=scope is None)
    changes = [0] * (len(order) + 1)
    for time, name in enumerate(order):
        op = stored[name].op
        inner = max((temporary_bytes(program, callee) for callee in program.callees(op)), default=0)
        for size, end in ((inner, time), (op.nbytes * (name in last_use), last_use.get(name, time))):
            changes[time] += size
            changes[end + 1] -= size
    return max(itertools.accumulate(changes))


def _schedule(stored: Mapping[str, Stored], tasks: Mapping[str, _Task]) -> tuple[Seconds, list[str]]:
    """Keeps the program's order, except that the core turns first to what a collective is waiting for."""
    readers: dict[str, list[str]] = {name: [] for name in stored}
    for name, each in stored.items():
        for source in each.reads:
            readers[source].append(name)
    leads = set[str]()
    for name in reversed(list(stored)):
        is_sent = stored[name].op.op in COLLECTIVES
        if is_sent or any(stored[x].op.op in COLLECTIVES or (x in leads and stored[x].is_view) for x in readers[name]):
            leads.add(name)
    ranks = {name: (name not in leads, place, name) for place, name in enumerate(stored)}
    missing = {name: len(each.reads) for name, each in stored.items()}
    ready, waiting = sorted(ranks[name] for name in stored if not missing[name]), list[tuple[bool, int, str]]()
    spent: Seconds = defaultdict(float)
    order, travelling, arrival = list[str](), "", 0.0

    def finish(name: str) -> None:
        for reader in readers[name]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, ranks[reader])

    while ready or travelling:
        now = sum(spent.values())
        if travelling and (arrival <= now or not ready):
            spent["exposed_collectives"] += max(arrival - now, 0)
            finish(travelling)
            if travelling := heapq.heappop(waiting)[2] if waiting else "":
                order.append(travelling)
                arrival += tasks[travelling].links
        elif not tasks[name := heapq.heappop(ready)[2]].links:
            add_to(spent, tasks[name].core)
            order.append(name)
            finish(name)
        elif travelling:
            heapq.heappush(waiting, ranks[name])
        else:
            order.append(travelling := name)
            arrival = now + tasks[name].links
    return spent, order


def _last_uses(stored: Mapping[str, Stored], order: list[str], without_results: bool) -> dict[str, int]:
    """For each operation that allocates a buffer, returns the place in `order` of the buffer's last use."""
    buffers: dict[str, list[set[str]]] = {}  # for each element of a value, the operations that allocated it
    last_use: dict[str, int] = {}
    for time, name in enumerate(order):
        op = stored[name].op
        if op.op == "tuple":
            buffers[name] = [set[str]().union(*buffers[x]) for x in op.operands]
        elif op.op == "get-tuple-element":
            whole = buffers[op.operands[0]]
            buffers[name] = [whole[min(int(op.attribute("index")), len(whole) - 1)]]
        elif stored[name].is_view or op.op in IN_PLACE or op.op == "while":
            buffers[name] = buffers[op.operands[0]] if op.operands else [set()]
        else:
            buffers[name] = [{name}]
        used = [name] if op.op == "get-tuple-element" else [name, *stored[name].reads]
        last_use |= {owner: time for value in used for element in buffers[value] for owner in element}
    for owner in set[str]().union(*buffers[list(stored)[-1]]) if without_results else ():
        del last_use[owner]
    return last_use
