"""Decides whether a call's selected blocks are worth gathering, and how the kernels are then laid out."""

from __future__ import annotations

import math
from dataclasses import dataclass

from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.hardware.chips import INTERPRETER, LANES, MIB
from megattn.masks.queries import is_causal, layouts_in, reach
from megattn.masks.selection import Parted, parted
from megattn.pallas.plan.kernel_config import round_up
from megattn.pallas.problem import Problem

ALIGNMENT = 16  # A load of bfloat16 keys from VMEM must start at a multiple of this.
LENGTH_BITS = 8  # A window's entry in the table is its first key, shifted by this, plus its length.
_MOST_ROWS = 512  # in a bundle
_KEYS_AT_ONCE = 1152  # eight windows of 128 keys, each with room for a start that is not aligned
FEW_ROWS = 32  # Such a bundle's scores fill few registers, so it takes twice the keys at once.
_TABLE_WORDS = 32 << 10  # for one grid step. Scalar memory holds two such tables.
_RESERVED_VMEM = 8 * MIB  # or an eighth of it, if that is more: for the blocks of queries, and for spilled registers

# The costs are in the time that the dense kernel takes to score a pair for one head, over both passes. The matrix unit
# loads each fetched key anew for every bundle, which takes as long as this many rows do, by the unit's side.
_LEAST_ROWS = {128: 59, 256: 105}
_PER_ROW = 1.6
# The kernels honour these fields of Settings. Any other one that is in use, such as a tiling, needs the dense kernel.
_HONOURED = (
    "mask",
    "scale",
    "softcap",
    "dropout",
    "needs_lse",
    "needs_max",
    "score_mod",
    "captured",
    "split",
    "shard",
    "without",
)


@dataclass(frozen=True)
class GatherConfig:
    """How one pass cuts its queries into bundles, and their blocks into windows."""

    tokens: int  # in a bundle
    rows: int  # in a bundle: a group's heads times its tokens, padded to whole registers
    piece: int  # the most keys of a block that one window holds
    width: int  # of a window. It exceeds `piece` if a block may start anywhere.
    windows: int  # that one iteration of the kernel's loop fetches
    iterations: int  # at most, for a bundle
    together: int  # bundles whose instructions are interleaved, so that one's matmul hides another's softmax
    bundles: int  # in a grid step
    section: int  # keys in VMEM at a time
    sections: int

    @property
    def keys(self) -> int:
        """The keys of one iteration, padded to whole registers."""
        return round_up(self.windows * self.width, LANES)

    @property
    def slots(self) -> int:
        return self.windows * self.iterations

    @property
    def words(self) -> int:
        """A bundle's part of the table: the iterations that it needs, and then an entry for each slot."""
        return 1 + self.slots


def worth_gathering(problem: Problem, operands: Operands) -> Parted | None:
    """Returns the mask's parts if the gathering kernels can take the call, and are expected to beat the dense one."""
    settings = problem.settings
    parts = None if operands.selection is None or "gathering" in settings.without else parted(settings.mask)
    if parts is None or not _can_take(settings, parts, operands):
        return None
    config, group = choose(problem, parts, operands, backward=True), operands.q.shape[1] // operands.k.shape[1]
    if config.bundles * config.words > _TABLE_WORDS:
        return None
    if problem.chip is INTERPRETER:  # It has no matrix unit, so only the number of keys counts.
        return parts if parts.chosen.count * max(parts.chosen.block_size, ALIGNMENT) <= problem.k_len // 2 else None
    fetched = config.keys * (config.iterations + config.sections - 1)
    gathered = fetched * max(_LEAST_ROWS[problem.chip.mxu], _PER_ROW * config.rows) / config.tokens
    seen = problem.k_len - min(problem.q_len, problem.k_len) / 2 * is_causal(settings.mask)
    seen = min(seen, reach(settings.mask) + KEY_BLOCK) if is_causal(settings.mask) else seen
    return parts if gathered * problem.q_len < seen * group * round_up(problem.q_len, KEY_BLOCK) else None


def _can_take(settings: Settings, parts: Parted, operands: Operands) -> bool:
    if settings != Settings(**{name: getattr(settings, name) for name in _HONOURED}) or layouts_in(parts.within):
        return False
    return set(operands.scalars()) <= {"seed"} and all(
        not kind.trained and (kind.along == "query" or (kind.along == "key" and x.shape[1] == 1))
        for kind, x in zip(settings.captured, operands.captured, strict=True)
    )


def choose(problem: Problem, parts: Parted, operands: Operands, backward: bool) -> GatherConfig:
    (_, heads, q_len, _), (_, kv_heads, k_len, _), chosen = operands.q.shape, operands.k.shape, parts.chosen
    group, is_real = heads // kv_heads, problem.chip is not INTERPRETER
    edges = [edge for place in problem.places for piece in place.queries for edge in (piece.start, len(piece))]
    sharing = math.gcd(chosen.query_block, *edges)
    tokens = max(n for n in range(1, max(_MOST_ROWS // group, 1) + 1) if sharing % n == 0 and n <= max(q_len, 1))
    rows = round_up(tokens * group, ALIGNMENT if operands.q.dtype.name == "bfloat16" else 8)

    size = min(chosen.block_size, k_len)
    piece = min(size, KEY_BLOCK)
    is_aligned = chosen.is_aligned and (chosen.block_size % ALIGNMENT == 0 or ALIGNMENT % chosen.block_size == 0)
    width = round_up(piece if is_aligned else piece + ALIGNMENT - 1, ALIGNMENT)
    needed = chosen.count * math.ceil(size / piece)
    iterations = math.ceil(needed / (_KEYS_AT_ONCE * (1 + (rows <= FEW_ROWS)) // width if is_real else 2))

    least = 2 if is_real and problem.chip.vmem >= 128 * MIB else 1
    together = max(min(LANES // rows, 8) if is_real else min(64 // rows, 2), least)
    multiple = math.lcm(together, LANES // math.gcd(rows, LANES))  # A step's notes fill whole lanes.
    bundles = round_up(min(max(1024 // rows, 1) if is_real else 1, math.ceil(q_len / tokens)), multiple)
    sections = math.ceil(k_len / _most_keys(problem, operands, backward))
    section = max(round_up(math.ceil(k_len / sections), KEY_BLOCK), round_up(width, KEY_BLOCK))
    windows = math.ceil(needed / iterations)
    return GatherConfig(tokens, rows, piece, width, windows, iterations, together, bundles, section, sections)


def _most_keys(problem: Problem, operands: Operands, backward: bool) -> int:
    """Returns how many keys fit VMEM, with their values, their notes and the float32 sums of their gradients."""
    item = (2 if operands.q.dtype.name == "bfloat16" else 4) + 4 * backward
    notes = (0 if operands.k_ids is None else operands.k_ids.shape[1]) + len(operands.captured)
    per_key = item * sum(round_up(x.shape[3], LANES) for x in (operands.k, operands.v)) + notes * 4 * LANES // ALIGNMENT
    room = problem.chip.usable_vmem - max(_RESERVED_VMEM, problem.chip.vmem // 8)
    fitting = min(room // per_key, 1 << (30 - LENGTH_BITS))
    return int(fitting // KEY_BLOCK * KEY_BLOCK)
