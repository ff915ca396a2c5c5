"""Groups the operations of an unfused program, as a stand-in for the TPU compiler's fusion.

It counts which values reach HBM. It knows nothing of layouts, so a transpose or a reshape costs no more than a copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from megattn.estimator.hlo import COLLECTIVES, CONTROL, Computation, Instruction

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
