"""Tails of the exact size, short tiles, and the key blocks that go without a mask."""

import forests
import jax
import mosaic
import numpy as np
import oracle
import pytest
import stand_ins
import torch
from kernel_cases import STRICT, check, packed

import megattn.pallas
from megattn import Tiles, Tiling, masks
from megattn.bench import Workload, estimate
from megattn.bench.mod_costs import traced_passes
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.estimator.kernel.report import MOST_BUNDLES
from megattn.hardware.chips import CHIPS
from megattn.pallas.kernel import launch
from megattn.pallas.plan import kernel_config
from megattn.pallas.plan.slicing import choose_slicing
from megattn.pallas.problem import Problem


def tiling(keys):
    return Tiling(Tiles(128, keys, 2), Tiles(128, keys, 2))


@pytest.fixture
def plans(monkeypatch):
    """The config and the slicing of each pass."""
    made, make_plan = [], launch.make_plan

    def spy(problem, config, *operands):
        plan = make_plan(problem, config, *operands)
        made.append((config, plan.slicing))
        return plan

    monkeypatch.setattr(launch, "make_plan", spy)
    yield made
    jax.clear_caches()


@pytest.fixture
def in_float32(monkeypatch):
    """Lets float32 take tails, since its tolerance shows a single wrong pair."""
    monkeypatch.setattr(kernel_config, "_takes_tails", lambda *_: True)


def slices(slicing, unit, run, is_parted=False, is_last=True):
    """Follows a run by the rule in Slicing's docstring. Yields each slice's blocks, and those that get no mask."""
    start, stop, full_start, full_stop = run
    if is_last and slicing.tails and (size := (stop - start - 1) % unit + 1) in slicing.tails:
        stop -= size
        yield range(stop, stop + size), [stop + n for n in slicing.tails[size]]
    while start + slicing.largest <= stop:
        blocks = range(start, start := start + slicing.largest)
        is_full = full_start <= blocks.start and blocks.stop <= full_stop
        assert slicing.has_masked or slicing.has_unmasked
        yield blocks, blocks if not slicing.has_masked or (is_full and slicing.has_unmasked) else []
    for size, full in slicing.smaller.items():
        for _ in range(min((stop - start) // size, 99 if is_parted and slicing.repeats(size) else 1)):
            yield range(start, start + size), [start + n for n in full]
            start += size


def test_any_runs_are_covered_once_and_only_full_blocks_go_without_a_mask():
    random, with_tails = np.random.default_rng(0), 0
    for _ in range(1000):
        largest, unit = [(1, 1), (3, 3), (6, 6), (8, 8), (10, 10), (12, 8), (16, 8)][random.integers(7)]
        sizes = (largest, *(n for n in (8, 4, 2, 1) if n < largest))
        config = kernel_config.KernelConfig(
            *(128, 8, 4, tuple(128 * n for n in sizes), 128, 4, 1, 1, False, 2, 1),
            longest_tail=128 * unit,
            most_squares=264,
        )
        starts, lengths = random.integers(0, 9, 6), random.choice(random.integers(1, 40, random.integers(1, 5)), 6)
        insets = random.integers(0, random.integers(1, 5), (2, 6))
        runs = np.stack([starts, starts + lengths, starts + insets[0], starts + lengths - insets[1]], 1)
        is_narrowed = random.random() < 0.3
        is_parted = is_narrowed and random.random() < 0.5
        slicing = choose_slicing(config, runs, is_narrowed, one_run_each=True, is_parted=is_parted)
        with_tails += bool(slicing.tails)
        assert not slicing.tails or slicing.unrolled * 8 <= 264
        for start, stop, full_start, full_stop in runs.tolist():
            if is_narrowed:
                start = random.integers(start, stop)
                full_start, full_stop = max(full_start, random.integers(40)), min(full_stop, random.integers(50))
            is_last = not is_parted or random.random() < 0.5
            taken = list(slices(slicing, unit, (start, stop, full_start, full_stop), is_parted, is_last))
            assert sorted(n for blocks, _ in taken for n in blocks) == list(range(start, stop))
            assert all(full_start <= n < full_stop for _, unmasked in taken for n in unmasked)
    assert 300 < with_tails < 1000


@pytest.mark.usefixtures("in_float32")
def test_tails_of_packed_documents_read_nothing_out_of_bounds(plans, capfd):
    """One tile is all padding, and the last document is long enough for a slice that needs no mask."""
    case = packed(1000, heads=2, kv_heads=2, head_size=16, value_size=16, in_padding=np.nan)
    case.ids = (torch.tensor([[0] * 120 + [-1] * 140 + [1] * 730 + [-1] * 10]),) * 2
    check(case, chip="v5e", tiling=tiling(384), interpret=STRICT)
    assert "RACE" not in capfd.readouterr().out
    assert [(list(x.tails), x.has_unmasked, x.smaller) for _, x in plans] == [([1, 2, 3], True, {})] * 2


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize(
    ("chip", "left", "q_len", "k_len", "tails"),
    [("v5e", 383, 1530, 1530, {4: [1, 2]}), ("v6e", 2000, 900, 644, {1: [], 2: [0], 3: [0, 1], 4: [0, 1, 2]})],
    ids=["a window's first tiles are shorter", "some tiles see no key"],
)
def test_a_static_mask_is_applied_only_at_the_edges(chip, left, q_len, k_len, tails, plans):
    case = oracle.Case(batch=1, heads=2, kv_heads=1, q_len=q_len, k_len=k_len, head_size=16, value_size=16)
    case.mask, case.predicate = masks.window(left), lambda h, i, j: (j <= i) & (i - j <= left)
    check(case, chip=chip, tiling=tiling(512), interpret=STRICT if q_len != k_len else True)
    assert [{size: list(full) for size, full in x.tails.items()} for _, x in plans] == [tails] * 2


def trace(chip, mask, has_ids, heads=32, kv_heads=8, length=8192, size=128, run=jax.eval_shape):
    def gradients(q, k, ids):
        def total(*x):
            return megattn.pallas.attention(*x, mask, ids if has_ids else None, chip=chip).sum()

        return jax.grad(total, (0, 1, 2))(q, k, k)

    shapes = [((1, n, length, size), "bfloat16") for n in (heads, kv_heads)] + [((1, length), "int32")]
    return run(gradients, *(jax.ShapeDtypeStruct(*each) for each in shapes))


@pytest.mark.parametrize(
    ("chip", "mask", "has_ids", "tiles", "tails"),
    [
        ("v5e", masks.causal(), True, (128, 640, 8), [1, 2, 3, 4, 5]),
        ("v6e", masks.window(1023), False, (128, 1280, 8), [9]),
        ("v6e", masks.causal(), False, (256, 2048, 4), [2, 4, 6, 8]),
        ("v5p", masks.causal(), True, (256, 1024, 4), []),
    ],
    ids=["documents", "window", "causal", "two cores"],
)
def test_the_layout_of_llama_3s_heads(chip, mask, has_ids, tiles, tails, plans):
    trace(chip, mask, has_ids)
    assert [((x.block_q, x.block_kv_sizes[0], x.heads), list(y.tails)) for x, y in plans] == [(tiles, tails)] * 2


@pytest.mark.parametrize(
    ("mod", "mask"),
    [(lambda b, h, i, j: j <= i, masks.causal()), (lambda b, h, i, j: (j <= i) & (i - j < 1024), masks.window(1023))],
)
def test_a_mask_mod_gets_the_tiles_of_the_mask_that_it_equals(mod, mask):
    q, k = (jax.ShapeDtypeStruct((1, heads, 8192, 128), "bfloat16") for heads in (32, 8))
    settings = traced_passes(Workload(), Settings(masks.from_mod(mod)), None).settings, Settings(mask)
    first, second = (
        kernel_config.choose(Problem(each, CHIPS["v6e"], 32, 8192, 8192), Operands(q, k, k), True) for each in settings
    )
    assert first == second


@pytest.mark.parametrize("shape", ["heads=2,kv_heads=1,head_dim=256", "heads=7,kv_heads=1"])
def test_wide_tiles_keep_the_code_within_instruction_memory(shape):
    report = estimate(Workload.parse(f"{shape},length=4096"), "v5e")
    assert max(kernel.bundles for _, kernel in report.kernels) < 0.85 * MOST_BUNDLES


def test_narrow_heads_fill_a_tile_and_are_scored_further_ahead(plans):
    trace("v5e", masks.causal(), False, 12, 12, 1024, 64)
    assert [(x.heads, x.lookahead, list(y.tails)) for x, y in plans] == [(6, 7, [2, 4, 6, 8]), (6, 2, [2, 4, 6, 8])]


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize(("chip", "size", "softcap"), [("v5e", 16, None), ("v6e", 128, 30.0)])
def test_a_tile_takes_over_the_sums_a_few_heads_at_a_time(chip, size, softcap, plans, capfd):
    case = packed(512, heads=4, kv_heads=2, head_size=size, value_size=size, options={"softcap": softcap})
    check(case, chip=chip, tiling=Tiling(*[Tiles(128, 256, 4)] * 2), interpret=STRICT)
    assert "RACE" not in capfd.readouterr().out
    assert [(x.tiles_per_block, x.sub_tile_heads, list(y.tails)) for x, y in plans] == [(4, 2, [1, 2])] * 2


def test_mosaic_lays_out_short_tiles_with_tails(plans):
    texts = trace("v6e", masks.window(127), True, 8, 2, 1024, run=lambda *x: mosaic.laid_out("v6e", *x))
    assert ["tpu.matmul" in text for text in texts] == [True, True]
    assert [(x.heads, x.tiles_per_block, list(y.tails)) for x, y in plans] == [(8, 8, [1, 2])] * 2


@pytest.mark.usefixtures("in_float32")
def test_only_a_tiles_last_range_has_a_tail(plans, monkeypatch):
    """The code has no room for slices of four blocks, so those of two repeat. The padding holds NaN."""
    monkeypatch.setitem(kernel_config._MOST_SQUARES, 128, 40)
    ids = torch.tensor([0, -1, 1, 2, 3, 4]).repeat_interleave(torch.tensor([1100, 30, 300, 400, 260, 150]))[None]
    parents, wide = (
        torch.tensor([[-1, 0, 0, 2, 2]]),
        [x.requires_grad_() for x in torch.randn(3, 1, 2, 2240, 16).double()],
    )
    want = forests.attention_by_path(*wide, ids, parents, lambda h, i, j: j <= i)
    own = [x.detach().float().masked_fill(ids[..., None] < 0, np.nan).requires_grad_() for x in wide]
    with stand_ins.laid_out_for("v5e"):
        got = megattn.attention(
            *own, masks.causal(), ids, segment_parents=parents, backend="pallas", tiling=tiling(640)
        )
        forests.assert_close(forests.with_gradients(got, *own), forests.with_gradients(want, *wide))
    assert [(list(x.tails), list(x.smaller)) for _, x in plans] == [([1, 2, 3, 4, 5], [2, 1])] * 2
