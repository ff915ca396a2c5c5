"""Chooses how a pass is laid out on a chip: its tiles, its unrolling and what stays in VMEM.

The rules were fitted to the schedules that the TPU compiler produces; docs/architecture.md gives their reasons.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import Operands
from megattn.core.schedule import Axis, schedule
from megattn.core.tiling import Tiles, head_counts
from megattn.hardware.chips import INTERPRETER, MIB
from megattn.masks.bands import Causal
from megattn.masks.queries import captured_by, layouts_in, reach, varies_by_head
from megattn.masks.selection import chosen_in
from megattn.pallas.problem import Problem

STREAM_SLOTS = 3  # one chunk is loading while another is used and a third is written back
_LANES = 128  # in a vector register
HEAD_MULTIPLE = 16  # head sizes are padded to whole packed registers
_COLUMNS = 1024  # queries times heads in a tile: enough work to hide the filling of the pipeline
_NARROW_HEADS = 6  # Heads of up to 64 channels are less work each, so a tile of 256 queries takes so many.
_WINDOW_SLICE = 1280  # A window that fits this many keys takes one slice for each tile.
_MOST_TOKENS = 2 << 20  # With more in a batch, the tables of short tiles would crowd scalar memory.
# These two are by the side of the matrix unit. A square of the backward pass takes about 180 or 90 bundles, so a kernel
# has at most 43,000, and 53,000 fit. Packed documents need a tail of every size up to their largest slice.
_MOST_SQUARES = {128: 232, 256: 480}
_FLOAT32_CODE = 5  # times as many bundles, for the passes of an exact matmul
_PACKED_SLICE = {128: 640, 256: 1024}


@dataclass(frozen=True)
class KernelConfig:
    """How one pass is tiled, unrolled and buffered."""

    block_q: int  # queries in a tile
    heads: int  # query heads in a tile
    group: int  # query heads that share a KV head
    block_kv_sizes: tuple[int, ...]  # the numbers of keys that a key slice can have, largest first
    block_kv_compute: int  # a key slice is unrolled into sub-tiles of this many keys ...
    sub_tile_heads: int  # ... and at most this many query heads
    lookahead: int  # how many sub-tiles' scores are computed ahead of their use
    tiles_per_block: int  # query tiles in one grid step
    length_last: bool  # arrays are [head size, length], so that a narrow head wastes no lanes
    key_buffers: int  # copies of a whole KV head in VMEM; 0 streams it from HBM instead
    split: int  # cores that share one KV head's backward pass
    longest_tail: int = 0  # in keys; a tile may begin with a slice of the exact size of its run's end
    most_squares: int = 0  # of 128 x 128 scores, that a kernel with tails may unroll
    sheared: bool = False  # a table by distance comes as 128 shifted copies, and needs no rotations
    turned_sums: bool = False  # dk and dv are summed as [head size, keys], which fills a matrix unit of side 256
    ones_under_values: bool = False  # the matmul with v also adds up the weights
    partial_masks: bool = True  # a key slice may have the mask on only some of its blocks
    folded: int = 1  # so many query heads share one tile's 128 columns, and count as one head
    fold_stride: int = 0  # the columns of each folded head, a power of two; 0 if the queries are not folded

    @property
    def kv_heads(self) -> int:
        """The number of KV heads in a tile."""
        return max(1, self.heads // self.group)

    @property
    def query_block(self) -> int:
        return self.block_q * self.tiles_per_block

    @property
    def streams(self) -> bool:
        return not self.key_buffers

    @property
    def key_multiple(self) -> int:
        return self.block_kv_sizes[0] if self.streams else KEY_BLOCK


def choose(problem: Problem, operands: Operands, backward: bool) -> KernelConfig:
    """Returns the fastest configuration that fits the chip's VMEM."""
    chip, tiling = problem.chip, problem.settings.tiling
    asked = None if tiling is None else tiling.backward if backward else tiling.forward
    if asked is not None and asked.heads not in (counts := _head_counts(operands)):
        raise ValueError(
            f"Tiles.heads is {asked.heads}, but with {operands.q.shape[1]} query heads and {operands.k.shape[1]} KV "
            f"heads on a device it must be one of {counts}"
        )
    for config in _candidates(problem, operands, backward, asked):
        if problem.settings.rotary is not None and (config.streams or config.fold_stride or config.split > 1):
            continue  # The kernel rotates a whole KV head at once.
        if (needed := _vmem_bytes(problem, operands, backward, config)) <= chip.usable_vmem:
            return config
    raise ValueError(
        f"{asked or 'even the smallest tile'} needs {needed / MIB:.0f} MiB of VMEM for head sizes "
        f"{operands.q.shape[3]} and {operands.v.shape[3]}, and {chip.name} has {chip.vmem // MIB}: "
        + ("choose smaller tiles" if asked else "use smaller heads, or backend='blockwise'")
        + ". A mod's captured values count too, for all keys at once" * bool(operands.captured)
    )


def _candidates(problem: Problem, operands: Operands, backward: bool, asked: Tiles | None) -> Iterator[KernelConfig]:
    """Yields configurations, best first. Keeping a KV head in VMEM beats streaming it, and after that a large tile
    beats a small one.
    """
    if not (backward or asked or "folding" in problem.settings.without):
        yield from _for_few_queries(problem, operands)
    preferred = [asked] if asked else _preferred_tiles(problem, operands)
    if any(kind.along == "diagonal" for kind in problem.settings.captured):
        fewer = [n for n in reversed(_head_counts(operands)) if n < preferred[0].heads and not asked]
        for tiles in (preferred[0], *(replace(preferred[0], heads=n) for n in fewer)):
            yield replace(_config(problem, operands, backward, tiles, 1, 1), sheared=True)
    if asked is None and _takes_tails(problem, operands):
        for tiles in _tiles_for_tails(problem, operands, preferred[0]):
            yield _config(problem, operands, backward, tiles, 2, 8 if tiles.query == KEY_BLOCK else 4)
    options = [(tiles, buffers) for tiles in preferred for buffers in (2, 1)]
    options += [(tiles if asked else _for_streaming(problem, operands, tiles), 0) for tiles in preferred]
    if asked is None:
        options += [(Tiles(size, size, 1), 0) for size in (256, 128)]
    for tiles, buffers in options:
        for per_block in (4, 1) if problem.chip is not INTERPRETER else (2,):
            yield _config(problem, operands, backward, tiles, buffers, per_block)


def _for_few_queries(problem: Problem, operands: Operands) -> Iterator[KernelConfig]:
    """Yields the configurations for decoding, in which one tile holds all the queries of a KV head.

    The time then goes into reading the keys. If some may be skipped, they are streamed, since a whole KV head would be
    fetched regardless.
    """
    (_, heads, q_len, _), (_, kv_heads, k_len, _), mask = operands.q.shape, operands.k.shape, problem.settings.mask
    group, stride = heads // kv_heads, 1 << (q_len - 1).bit_length()
    captured = zip(operands.captured, problem.settings.captured, strict=True)
    if (
        group * stride > KEY_BLOCK
        or (group == 1 and k_len < 2048)  # Several KV heads share a step of the grid instead.
        or varies_by_head(mask)
        or layouts_in(mask)
        or operands.selection is not None
        or not all(kind.along == "query" or (kind.along == "key" and x.shape[1] == 1) for x, kind in captured)
    ):
        return
    most = 256 if problem.chip is INTERPRETER else 4096 if operands.q.dtype.name == "bfloat16" else 1024
    # A chunk must divide the length, or padding would copy all the keys.
    chunks = [size for size in (most // 2, most // 4, most // 8) if size >= KEY_BLOCK and k_len % size == 0]
    streamed = [(size, 0) for size in chunks if k_len >= 4 * size][:1]
    may_skip = operands.q_ids is not None or bool(captured_by(mask)) or reach(mask) < k_len / 2
    resident = [(most, 2)]
    for keys, buffers in streamed + resident if may_skip else resident + streamed:
        config = _config(problem, operands, False, Tiles(KEY_BLOCK, keys, 1), buffers, 1)
        yield replace(config, group=1, folded=group, fold_stride=stride, ones_under_values=False, longest_tail=0)


def _preferred_tiles(problem: Problem, operands: Operands) -> list[Tiles]:
    """Returns tiles of about `_COLUMNS` columns. The first has as many heads as can share a tile, and the others have
    fewer KV heads.
    """
    q_len, group = operands.q.shape[2], operands.q.shape[1] // operands.k.shape[1]
    if problem.chip is INTERPRETER:  # It pays for each line of an unrolled body, and gains nothing by unrolling.
        return [Tiles(KEY_BLOCK, 2 * KEY_BLOCK, max(n for n in _head_counts(operands) if n <= 2))]
    counts = [n for n in _head_counts(operands) if n <= 4 or (n <= min(group, 7) and group % 4)]
    counts = [n for n in reversed(counts) if n >= min(group, counts[-1])]
    mask = problem.settings.mask
    sparse = operands.q_ids is not None or (mask is not None and q_len < 4096)
    is_bfloat16 = operands.q.dtype.name == "bfloat16"

    def queries(heads: int) -> int:
        wanted = 256 if heads > 2 or (sparse and heads == 2) else 512
        return min(wanted, round_up(q_len, KEY_BLOCK))

    def keys(heads: int) -> int:
        """The code has two copies of the largest slice, and one of each smaller size."""
        squares = heads * queries(heads) / KEY_BLOCK * (operands.q.shape[3] + operands.v.shape[3]) / (2 * _LANES)
        most = _MOST_SQUARES[problem.chip.mxu] / squares / (1 if is_bfloat16 else _FLOAT32_CODE)
        return KEY_BLOCK * max(n for n in (1, 2, 4, 8)[: 4 if is_bfloat16 else 2] if n == 1 or 3 * n - 1 <= most)

    return [Tiles(queries(heads), keys(heads), heads) for heads in counts]


def _for_streaming(problem: Problem, operands: Operands, tiles: Tiles) -> Tiles:
    """Each tile fetches its keys anew, so one with few columns would wait for HBM."""
    is_narrow = tiles.query * tiles.heads < _COLUMNS and problem.chip is not INTERPRETER
    return (
        replace(tiles, query=min(512, round_up(operands.q.shape[2], KEY_BLOCK)))
        if is_narrow and tiles.heads < 3
        else tiles
    )


def _takes_tails(problem: Problem, operands: Operands) -> bool:
    """Tails multiply the copies of the loop's body. So they are for the small bodies on which they were fitted."""
    settings, size = problem.settings, max(operands.q.shape[3], operands.v.shape[3])
    is_plain = settings.score_mod is None and not settings.dropout and operands.selection is None
    is_fitted = problem.chip is not INTERPRETER and problem.chip.cores == 1 and "tails" not in settings.without
    return is_fitted and is_plain and operands.q.dtype.name == "bfloat16" and size <= _LANES


def _tiles_for_tails(problem: Problem, operands: Operands, usual: Tiles) -> list[Tiles]:
    """Returns tiles that beat the usual ones if both buffers of keys fit. A short tile computes fewer hidden pairs."""
    (batch, heads, q_len, _), mask = operands.q.shape, problem.settings.mask
    if usual.query * usual.heads != _COLUMNS or layouts_in(mask) or any(len(x.keys) > 1 for x in problem.places):
        return []
    if operands.q_ids is not None or captured_by(mask):
        keys = _PACKED_SLICE[problem.chip.mxu]
    elif (found := _reach_and_density(problem))[0] + KEY_BLOCK <= _WINDOW_SLICE:
        keys = _WINDOW_SLICE
    else:
        is_dense = found[1] and not problem.places
        if is_dense and _is_narrow(operands) and heads == operands.k.shape[1]:
            return [replace(usual, heads=max(n for n in _head_counts(operands) if n <= _NARROW_HEADS))]
        return [replace(usual, key=2 * usual.key)] if is_dense and problem.chip.mxu == 2 * _LANES else []
    short = Tiles(KEY_BLOCK, keys, _COLUMNS // KEY_BLOCK)
    has_heads = heads >= 4 * operands.k.shape[1] and short.heads in _head_counts(operands)
    return [short] * (has_heads and batch * q_len <= _MOST_TOKENS) + [replace(usual, key=keys)]


def _reach_and_density(problem: Problem) -> tuple[float, bool]:
    """Returns how far a query looks back at most, and whether it sees all keys or all earlier ones.

    A mask_mod states neither, but its runs show both.
    """
    mask, lengths = problem.settings.mask, (problem.q_len, problem.k_len)
    if mask is None or isinstance(mask, Causal) or reach(mask) < math.inf or varies_by_head(mask):
        return reach(mask), mask is None or isinstance(mask, Causal)
    axes = [Axis.whole(round_up(length, KEY_BLOCK), KEY_BLOCK) for length in lengths]
    own, causal = (schedule(each, axes[0], axes[1], lengths[1] - lengths[0]) for each in (mask, Causal()))
    if (is_causal := np.array_equal(own.runs, causal.runs)) or np.diff(own.offsets).max() > 1:
        return math.inf, is_causal
    return KEY_BLOCK * (int(np.diff(own.runs[:, :2]).max(initial=0)) - 1), False


def _is_narrow(operands: Operands) -> bool:
    return bool(max(operands.q.shape[3], operands.v.shape[3]) <= _LANES // 2)


def _head_counts(operands: Operands) -> list[int]:
    return head_counts(operands.q.shape[1], operands.k.shape[1])


def _config(
    problem: Problem, operands: Operands, backward: bool, tiles: Tiles, buffers: int, per_block: int
) -> KernelConfig:
    (batch, heads, q_len, size), (_, kv_heads, k_len, value_size) = operands.q.shape, operands.v.shape
    chip, group, without = problem.chip, heads // kv_heads, problem.settings.without
    largest = min(tiles.key, round_up(k_len, KEY_BLOCK))
    if not buffers and any(len(place.keys) > 1 for place in problem.places):
        largest = math.gcd(largest, k_len)  # Padding would take the positions of another shard's keys.
    halves = [KEY_BLOCK << n for n in reversed(range((largest // KEY_BLOCK - 1).bit_length()))]
    longest_tail = largest if largest <= _WINDOW_SLICE else 1024
    half_fills = chip.mxu == 2 * _LANES and size == value_size == _LANES
    # That sum is of rounded weights, and of those that dropout has left. It cannot serve a caller who wants lse.
    is_sum_free = operands.q.dtype.name == "bfloat16" and not (problem.settings.dropout or problem.settings.needs_lse)
    ones = half_fills and is_sum_free and not backward and problem.settings.score_mod is None
    ones = ones and "rows of ones" not in without
    block_kv_compute, sub_tile_columns, lookahead = (256, 256, 5) if ones else _unrolling(problem, backward)
    sub_tile_heads = min(max(1, sub_tile_columns // tiles.query), group, tiles.heads)
    if not backward and chip is not INTERPRETER:  # Narrow sub-tiles need as many scores on their way as wide ones.
        lookahead = (lookahead + 1) * max(sub_tile_columns // (sub_tile_heads * tiles.query), 1) - 1
    kv_head_blocks = batch * kv_heads // max(1, tiles.heads // group)
    return KernelConfig(
        block_q=tiles.query,
        heads=tiles.heads,
        group=group,
        block_kv_sizes=(largest, *halves),
        block_kv_compute=block_kv_compute,
        sub_tile_heads=sub_tile_heads,
        lookahead=lookahead,
        tiles_per_block=max(n for n in range(1, per_block + 1) if math.ceil(q_len / tiles.query) % n == 0),
        length_last=bool(size % _LANES or value_size % _LANES),
        key_buffers=buffers,
        split=chip.cores if backward and kv_head_blocks % chip.cores and group % (chip.cores * tiles.heads) == 0 else 1,
        longest_tail=longest_tail if buffers and _takes_tails(problem, operands) else 0,
        most_squares=_MOST_SQUARES[chip.mxu] * (3 if _is_narrow(operands) else 2) // 2,
        turned_sums=half_fills and backward and "turned sums" not in without,
        ones_under_values=ones,
        partial_masks="partial masks" not in without,
    )


def _unrolling(problem: Problem, backward: bool) -> tuple[int, int, int]:
    """Returns a sub-tile's keys and columns, and the lookahead."""
    if problem.chip is INTERPRETER:
        return 256, 256, 1
    if problem.chip.mxu == 128:
        return (128, 512, 2) if backward else (128, 1024, 1)
    return (256, 256, 3) if backward else (256, 512, 4)


def _vmem_bytes(problem: Problem, operands: Operands, backward: bool, config: KernelConfig) -> int:
    """Returns an upper estimate of the VMEM needed. Buffers are counted exactly, with an allowance for spilled
    registers.
    """
    item = 2 if operands.q.dtype.name == "bfloat16" else 4
    sizes = sum(round_up(x.shape[3], HEAD_MULTIPLE) for x in (operands.q, operands.v))
    columns, row = config.heads * config.block_q, 8 * 4  # a row of int32 or float32 takes eight sublanes
    words = sum(round_up(math.ceil(each.shape[1] / 32), 8) * 4 for each in layouts_in(problem.settings.mask))
    if operands.selection is not None:  # It takes a bit for each key.
        copies = len(chosen_in(problem.settings.mask)) * min(config.kv_heads, operands.selection.shape[1])
        words += copies * round_up(operands.k.shape[2], max(config.key_multiple, 256)) // 8

    statistics = 2 + (backward and problem.settings.has_relative_lse(operands.q.dtype))
    per_query = config.heads * ((1 + backward) * sizes * item + statistics * row) + row + words
    per_key = config.kv_heads * sizes * item + row * (operands.k_ids is not None)
    gradient = backward * config.kv_heads * sizes
    if config.streams:
        keys = STREAM_SLOTS * config.block_kv_sizes[0] * (per_key + 4 * gradient)
    else:
        keys = round_up(operands.k.shape[2], KEY_BLOCK) * (
            config.key_buffers * (per_key + item * gradient) + 4 * gradient
        )
    sub_tile = config.block_kv_compute * config.sub_tile_heads * config.block_q * 4
    spills = (config.lookahead + 2) * sub_tile * (2 + backward) * item // 2 + (
        config.block_kv_sizes[0] + columns
    ) * sizes * 2 * item
    spills += config.turned_sums * columns * sizes * item + config.ones_under_values * columns * HEAD_MULTIPLE * 4
    if operands.angles is not None:  # These are the angles, the rotated k and q, and dq in float32.
        length, size = round_up(operands.k.shape[2], config.query_block), operands.q.shape[3]
        keys += length * (config.key_buffers * 4 * operands.angles.shape[1] + config.kv_heads * size * item)
        keys += config.heads * config.query_block * size * (item + 4 * backward)
    captured = _captured_bytes(problem, operands, backward, config)
    return 2 * (config.query_block * per_query + captured) + keys + columns * (sizes * 4 + 3 * row) + spills


def _captured_bytes(problem: Problem, operands: Operands, backward: bool, config: KernelConfig) -> int:
    keys = round_up(operands.k.shape[2], config.key_multiple)
    diagonals = (problem.q_len + problem.k_len + 4 * config.query_block) * (
        KEY_BLOCK // 2 if config.sheared else 1
    )  # one buffer
    words = {"query": config.query_block, "key": keys, "pair": config.query_block * keys, "diagonal": diagonals}
    return sum(
        4 * words[kind.along] * (min(x.shape[1], config.heads) + (backward and kind.trained) * config.heads)
        for x, kind in zip(operands.captured, problem.settings.captured, strict=True)
    )


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
