"""Fuses and schedules a partitioned program, as a stand-in for the TPU compiler, and finds its time or its memory."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from megattn.estimator.hlo import COLLECTIVES, CONTROL, Computation, Instruction, Program
from megattn.estimator.step.costs import Costs, Seconds, add_to

# These hand on a buffer that exists already.
VIEWS = {"parameter", "constant", "tuple", "get-tuple-element", "opt-barrier", "partition-id", "replica-id"}
IN_PLACE = {"dynamic-update-slice", "scatter"}
_OPAQUE = {*VIEWS, *CONTROL, *COLLECTIVES, "custom-call", "sort"}  # Their operands must lie in HBM.
_ENDING = {*IN_PLACE, "dot", "reduce", "reduce-window", "gather", "rng-bit-generator"}  # Their results do.
Reads = dict[str, float]  # bytes, by the name of a stored value


@dataclass
class Stored:
    """An operation whose result reaches HBM, together with all that is fused into it."""

    op: Instruction
    reads: Reads
    traffic: float
    is_view: bool = False


def with_own_buffers(scope: Computation) -> Computation:
    """XLA merges equal arrays of zeros. Loops write into them, so it later gives each place in a loop its own again."""
    carried = {op.operands[0] for op in scope.values() if op.op == "while"}
    result, taken = Computation(), set[str]()
    for name, op in scope.items():
        if name in carried and op.op == "tuple":
            operands = list(op.operands)
            for place, operand in enumerate(op.operands):
                if operand in taken and scope[operand].op == "broadcast":
                    operands[place] = copy = f"{operand}/{name}/{place}"
                    result[copy] = scope[operand]._replace(name=copy)
                taken.add(operand)
            op = op._replace(operands=tuple(operands))
        result[name] = op
    return result


def fuse(scope: Computation) -> dict[str, Stored]:
    """A cheap operation is computed again for each of its users, unless storing it once moves fewer bytes."""
    users = users_in(scope)
    ends: dict[str, frozenset[str]] = {}  # the stored values that each one would be computed for
    for name in reversed(scope):
        ends[name] = frozenset[str]().union(
            *({x} if scope[x].op in _OPAQUE | _ENDING else ends[x] for x in users[name])
        )

    stored, inlined = dict[str, Stored](), dict[str, Reads]()
    for name, op in scope.items():
        if op.op in _OPAQUE:
            reads = {operand: float(scope[operand].nbytes) for operand in op.operands}
            stored[name] = Stored(op, reads, sum(reads.values()) + op.nbytes, op.op in VIEWS)
            continue
        reads = _reads(op, scope, inlined)
        total, copies = sum(reads.values()), len(ends[name])
        is_needed = not users[name] or any(_must_lie_in_hbm(name, scope[user]) for user in users[name])
        is_cheaper = len(users[name]) > 1 and (copies - 1) * total > (copies + 1) * op.nbytes
        if op.op in ("reshape", "bitcast", "copy") and op.operands[0] in stored:
            stored[name] = Stored(op, reads, 0, is_view=True)
        elif op.op in _ENDING or is_needed or is_cheaper:
            written = scope[op.operands[-1 if op.op == "scatter" else 1]].nbytes if op.op in IN_PLACE else op.nbytes
            stored[name] = Stored(op, reads, total + written * (2 if op.op == "scatter" else 1))
        else:
            inlined[name] = reads
    _join_matmuls(stored)
    return stored


def users_in(scope: Computation) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {name: [] for name in scope}
    for op in scope.values():
        for name in dict.fromkeys(op.operands):
            users[name].append(op.name)
    return users


def _must_lie_in_hbm(name: str, user: Instruction) -> bool:
    return user.op in _OPAQUE or (user.op in IN_PLACE | {"gather"} and user.operands[0] == name)


def _reads(op: Instruction, scope: Computation, inlined: dict[str, Reads]) -> Reads:
    reads: Reads = {}
    for place, name in enumerate(op.operands):
        share = 0.0 if place == 0 and op.op in IN_PLACE else 1.0
        if place == 0 and op.op in ("slice", "dynamic-slice", "gather"):
            share = min(math.prod(op.dimensions) / max(math.prod(scope[name].dimensions), 1), 1)
        for source, size in inlined.get(name, {name: scope[name].nbytes}).items():
            reads[source] = min(reads.get(source, 0) + share * size, scope[source].nbytes)
    return reads


def _join_matmuls(stored: dict[str, Stored]) -> None:
    """Lets a matmul compute the first elementwise operation that needs its result, while that is still on the core."""
    places, readers = {name: place for place, name in enumerate(stored)}, dict[str, list[Stored]]()
    sources = {name: name for name in stored}
    for name, each in stored.items():
        if each.is_view and each.op.op not in VIEWS:
            sources[name] = sources[each.op.operands[0]]
        else:
            for source in {sources[x] for x in each.reads}:
                readers.setdefault(source, []).append(each)
    for name, matmul in stored.items():
        if matmul.op.op != "dot" or name not in readers:
            continue
        first = readers[name][0]
        if first.op.op in _OPAQUE | _ENDING or not first.traffic:
            continue
        large = [sources[x] for x, size in first.reads.items() if 8 * size >= matmul.op.nbytes]
        if large and max(large, key=places.__getitem__) == name:
            matmul.traffic += first.traffic - matmul.op.nbytes * (1 + (len(readers[name]) == 1))
            first.traffic = 0


class _Task(NamedTuple):
    core: Mapping[str, float]
    links: float = 0.0  # seconds that pass beside the core's work


class AnalyticalSchedule:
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
        if problem := op.grouped(scope):
            return _Task({"matmuls": self.costs.of_experts(problem)})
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
