import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import random_mask

import megattn
from megattn import masks
from megattn.core.schedule import CACHE_SIZE, Axis, schedule


def tile_kinds(tables, columns):
    """0 for skipped, 1 for partial and 2 for full."""
    kinds = np.zeros((len(tables.offsets) - 1, columns), int)
    for row in range(len(kinds)):
        for start, stop, full_start, full_stop in tables.runs[tables.offsets[row] : tables.offsets[row + 1]]:
            assert start <= full_start <= full_stop <= stop
            kinds[row, start:stop] += 1
            kinds[row, full_start:full_stop] += 1
    return kinds


def exact_kinds(dense, q_tile, k_tile):
    rows, columns = range(0, dense.shape[-2], q_tile), range(0, dense.shape[-1], k_tile)
    tiles = [[dense[..., i : i + q_tile, j : j + k_tile] for j in columns] for i in rows]
    return np.array([[int(tile.any()) + int(tile.all()) for tile in row] for row in tiles])


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(1, 300), st.integers(1, 300), st.integers(4, 64), st.integers(4, 64))
def test_masks_match_their_definitions_and_tables_never_lose_a_pair(seed, q_len, k_len, q_tile, k_tile):
    mask, predicate = random_mask(random.Random(seed), 3, k_len)
    h, i, j = np.ogrid[:3, :q_len, :k_len]
    dense = np.broadcast_to(predicate(h, i + k_len - q_len, j), (3, q_len, k_len))
    np.testing.assert_array_equal([mask.to_dense(q_len, k_len, head=head) for head in range(3)], dense)

    exact = exact_kinds(dense, q_tile, k_tile)
    tables = schedule(mask, Axis.whole(q_len, q_tile), Axis.whole(k_len, k_tile), k_len - q_len, range(3))
    kinds = tile_kinds(tables, exact.shape[1])
    assert ((kinds == exact) | (kinds == 1)).all()


@pytest.mark.parametrize(
    "mask",
    [
        masks.causal(),
        masks.window(100, 30),
        masks.chunked(96),
        masks.prefix(70),
        masks.causal() & masks.window(130),
        ~masks.causal(),
        masks.blocks(np.random.default_rng(0).random((11, 11)) < 0.4, 48),
    ],
    ids=repr,
)
def test_tables_of_plain_masks_are_exact(mask):
    exact = exact_kinds(mask.to_dense(500), 32, 16)
    np.testing.assert_array_equal(tile_kinds(schedule(mask, Axis.whole(500, 32), Axis.whole(500, 16), 0), 32), exact)


def test_a_long_window_is_planned_in_little_memory():
    tracemalloc.start()
    tables = schedule(masks.causal() & masks.window(1023), Axis.whole(1 << 20, 256), Axis.whole(1 << 20, 128), 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tables.runs) == 4096
    assert tables.live_tiles == 2 + 4 + 6 + 8 + 4092 * 10
    assert peak < 32e6  # one byte a tile would already be more


def test_equal_masks_share_a_read_only_entry_of_a_bounded_cache():
    megattn.cache_clear()
    axis = Axis.whole(64, 16)
    first, second = (schedule(masks.window(9) | masks.blocks(np.eye(4), 16), axis, axis, 0) for _ in range(2))
    assert first is second
    assert megattn.cache_info()[:2] == (1, 1)
    with pytest.raises(ValueError, match="read-only"):
        first.runs[0, 0] = 1
    for left in range(1000):
        schedule(masks.window(left), axis, axis, 0)
    assert megattn.cache_info().currsize == CACHE_SIZE


def test_masks_that_differ_are_unequal():
    a, b = masks.causal(), masks.prefix(4)
    assert len({a & b, a | b, ~a, a, b, masks.chunked(4), masks.window(4), masks.window(0, 4)}) == 8


def test_a_layout_is_copied():
    layout = np.eye(2, dtype=bool)
    mask = masks.blocks(layout, 1)
    layout[:] = True
    np.testing.assert_array_equal(mask.to_dense(2), np.eye(2))


def test_a_rectangular_layout_counts_from_the_first_query():
    layout = np.array([[1, 0, 0], [0, 1, 1]])
    np.testing.assert_array_equal(masks.blocks(layout, 2).to_dense(4, 6), np.kron(layout, np.ones((2, 2))))


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: masks.window(-1), ValueError, "left must be at least 0, got -1"),
        (lambda: masks.window(2.5), TypeError, "2.5"),
        (lambda: masks.chunked(0), ValueError, "got 0"),
        (lambda: masks.prefix(True), TypeError, "True"),
        (lambda: masks.blocks(np.ones((2, 2, 2)), 4), ValueError, r"\(2, 2, 2\)"),
        (lambda: masks.blocks([[0, 3]], 4), ValueError, "got 3"),
        (lambda: masks.per_head([masks.causal(), None]), TypeError, "None for head 1"),
        (lambda: masks.causal() and masks.prefix(1), TypeError, "combine masks with &"),
    ],
)
def test_bad_masks_are_refused(build, error, words):
    with pytest.raises(error, match=words):
        build()
