"""The self-check catches planted faults and steps down, raises no false alarm, and costs little."""

import dataclasses
import functools
import os
import random
from unittest import mock

import forests
import oracle
import pytest
import stand_ins
import torch
from self_checks import checking, planted, restart
from shared_cases import every_lookup
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megattn
from megattn import Tiles, Tiling, masks
from megattn.backends import dispatch
from megattn.backends.flex import kernel as flex_kernel
from megattn.backends.pallas import bridges
from megattn.backends.self_check import gate, ladder, trial
from megattn.backends.self_check.outline import Dims, Outline
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.core.tiling import TUNED_PATHS

FIRST, LAST = map(int, os.environ.get("MEGATTN_SEEDS", "0:0").split(":"))


@pytest.fixture
def check(tmp_path):
    with checking(tmp_path) as state:
        yield state


def training(length=256, documents=True, **fields):
    ids = torch.tensor([[0] * 100 + [-1] * 9 + [1] * (length - 109)])
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "q_len": length, "k_len": length, "stats": False}
    sizes |= {"head_size": 128, "value_size": 128, "dtype": torch.bfloat16, "in_padding": torch.nan}
    return oracle.causal_case(**sizes | {"ids": (ids, ids) if documents else None} | fields)


CASES = dict.fromkeys(("tails", "rows of ones", "turned sums", "clearing", "native exp2"), training())
CASES["partial masks"] = training(384, documents=False, heads=4)
CASES["folding"] = training(documents=False, q_len=2)
CASES["gathering"] = oracle.with_selection(training(1024, documents=False), 128, 1, query_block=128)
BRANCH = torch.arange(512) // 128
CASES["several ranges"] = training(512, documents=False)
CASES["several ranges"].mask = masks.causal() & masks.from_mod(
    lambda b, h, i, j: (BRANCH[j] == 0) | (BRANCH[i] == BRANCH[j])
)
CASES["several ranges"].predicate = lambda h, i, j: (j <= i) & ((j < 128) | (i // 128 == j // 128))


@pytest.mark.parametrize("path", TUNED_PATHS)
def test_a_fault_in_a_tuned_path_costs_one_warning_and_the_call_is_right(path, tmp_path):
    for result in ("out", "dq", "dk", "dv", "compile"):
        with checking(tmp_path / result) as check, stand_ins.laid_out_for("v6e"), planted(result, path):
            oracle.check(CASES[path], backend="pallas")
            (warning,) = check.warnings()
        cause = "Mosaic failed to compile" if result == "compile" else f"{result} is "
        assert cause in warning and path in warning and "steps down to the plain configuration" in warning
        assert [part.settings.without for part in check.trials] == [(), TUNED_PATHS]


def break_tails(loops):
    take = loops._take_slice  # A tail then starts one block of keys early.
    return "_take_slice", lambda *x: take(*x[:6], x[6] - (x[6] > 0) * bool(x[7:]), *x[7:])


def break_partial_masks(tile):
    whole = tile.KeySlice
    return "KeySlice", lambda *x: whole(
        *x[:4], range(x[4].start, x[4].stop + bool(x[4]) * (len(x[4]) < x[3] // 128)), x[5]
    )


def break_ones(forward):
    ones = forward.jnp.ones
    return "jnp", mock.Mock(wraps=forward.jnp, float32=forward.jnp.float32, ones=lambda *x: ones(*x) * 1.125)


def break_turned_sums(scores):
    class Flipped(scores.TileScores):
        def turned_queries(self, *arguments):
            return super().turned_queries(*arguments)[:, ::-1]

    return "TileScores", Flipped


def break_folding(forward):
    unfold = forward.unfold
    return "unfold", lambda x, config: unfold(x, config)[:, :: -1 if config.fold_stride else 1]


def break_gathering(tables):
    table = tables.window_table
    return "window_table", lambda starts, size, *rest: table(starts, size - 16, *rest)


def break_exp2(problem):
    return "Problem.exp2", lambda self, x: (2.1 if self.has_native_exp2 else 2.0) ** x


def break_ranges(loops):
    count = loops._range_count  # A tile then misses its last range of keys.
    return "_range_count", lambda tile: (n := count(tile)) - (n > 1)


IN_THE_CODE = {
    "several ranges": ("kernel.loops", break_ranges),
    "native exp2": ("problem", break_exp2),
    "tails": ("kernel.loops", break_tails),
    "partial masks": ("kernel.loops", break_partial_masks),
    "rows of ones": ("kernel.forward", break_ones),
    "turned sums": ("kernel.loops", break_turned_sums),
    "folding": ("kernel.forward", break_folding),
    "clearing": ("kernel.padding", lambda _: ("_clear", lambda *_: None)),
    "gathering": ("gathered.tables", break_gathering),
}


@pytest.mark.parametrize("path", TUNED_PATHS)
def test_the_test_data_reaches_each_tuned_paths_code_and_the_plain_kernel_does_not(path, check):
    name, change = IN_THE_CODE[path]
    module = pytest.importorskip(f"megattn.pallas.{name}")
    target, fault = change(module)
    case = training(1280, heads=4) if path == "tails" else CASES[path]
    with stand_ins.laid_out_for("v6e"), mock.patch(f"{module.__name__}.{target}", fault), own_programs():
        oracle.check(case)
    (warning,) = check.warnings()
    assert "differs from plain attention" in warning and "steps down to the plain configuration" in warning


def test_the_test_data_for_a_tree_has_siblings_to_skip(check):
    loops = pytest.importorskip("megattn.pallas.kernel.loops")
    (q, k, v), (ids, parents) = torch.randn(3, 1, 1, 1024, 16), forests.random_forests(0, 1, 1024)
    with stand_ins.laid_out_for("v6e"), mock.patch.object(loops, *break_ranges(loops)), own_programs():
        got = megattn.attention(q, k, v, masks.causal(), ids, segment_parents=parents)
    torch.testing.assert_close(got, forests.attention_by_path(q, k, v, ids, parents, lambda h, i, j: j <= i))
    assert "several ranges" in check.warnings()[0]


def own_programs():
    """Keeps the programs of a broken kernel apart from those of other tests."""
    return mock.patch.object(bridges, "traced", functools.cache(bridges.traced.__wrapped__))


@pytest.mark.parametrize("result", ["out", "dk", "compile"])
def test_a_fault_in_every_kernel_leads_auto_to_blockwise_and_raises_for_what_was_named(result, check):
    with stand_ins.laid_out_for("v6e"), planted(result):
        for _ in range(2):
            oracle.check(CASES["tails"])
        first, second = check.warnings()
        assert "plain configuration" in first and "'blockwise'" in second and "as long" in first and "as long" in second
        assert len(check.trials) == 2
        for named in ({"backend": "pallas"}, {"tiling": Tiling(*[Tiles(128, 128, 1)] * 2)}):
            with pytest.raises(RuntimeError, match=r"The self-check failed: pallas on v6e .* With backend='auto'"):
                oracle.actual(CASES["tails"], **named)
    assert {part.settings.tiling for part in check.trials[2:]} == {named["tiling"]}


@pytest.mark.parametrize("result", ["lse", "d_captured 0"])
def test_the_statistics_and_a_mods_gradient_are_compared_and_no_kernel_is_tried_twice(result, check):
    case = training(128, documents=False, stats=True, head_size=16, value_size=16, captured={"x": torch.rand(2)})
    case.mods = lambda x: (None, lambda score, b, h, i, j: score * x[h])
    with planted(result), pytest.raises(ladder.SelfCheckError, match=f"{result} is "):
        oracle.actual(case, backend="pallas")
    assert len(check.trials) == 1 and not check.warnings()  # It takes no tuned path, so there is no plainer kernel.


@pytest.mark.stacks("xla", "torch-tpu")
def test_flex_is_checked_too_and_one_check_serves_lengths_that_are_alike(check, monkeypatch):
    monkeypatch.setattr(dispatch, "automatic", lambda _: "flex")
    with stand_ins.flex_as_on_cuda():
        for length in (130, 200, 300):
            oracle.check(training(length, dtype=torch.float32))
        assert [part.operands.q.shape[2] for part in check.trials] == [130, 300] and not check.warnings()

        right = flex_kernel.attend
        monkeypatch.setattr(
            flex_kernel, "attend", lambda call: right(call.with_settings(scale=call.settings.scale * 1.01))
        )
        oracle.check(training(600, dtype=torch.float32))
        (warning,) = check.warnings()
        assert "flex on cpu" in warning and "'blockwise'" in warning
        with pytest.raises(ladder.SelfCheckError):
            oracle.actual(training(600, dtype=torch.float32), backend="flex")


@pytest.mark.parametrize("seed", range(FIRST, LAST) or range(100, 108))
def test_random_configurations_in_bfloat16_raise_no_false_alarm(seed, check):
    """`MEGATTN_SEEDS=0:400` runs more of them."""
    case, rng = oracle.random_case(seed, dtype=torch.bfloat16), random.Random(-seed)
    if rng.random() < 0.2:
        oracle.with_selection(case, rng.choice([3, 16, 128]), rng.choice([1, 4]), rng.choice([1, 64]), seed=seed)
    if seed % 4 == 0:
        runtime, options = stand_ins.flex_as_on_cuda(), {"backend": "flex"}
    else:
        runtime = stand_ins.laid_out_for(rng.choice([None, "v4", "v5e", "v6e"]))
        options = {"backend": "pallas", "dropout": rng.choice([0, 0, 0, 0.3])}
    with runtime:
        oracle.actual(case, **options)
    assert len(check.trials) == 1 and not check.warnings()


AWKWARD = {
    "a score that float32 rounds away": lambda x, n: (None, lambda s, b, h, i, j: s - 1e9 * (i % 2)),
    "large terms that cancel": lambda x, n: (None, lambda s, b, h, i, j: s + 3e3 * j - 3e3 * i + 3e3 * (i - j)),
    "a root of made-up values": lambda x, n: (None, lambda s, b, h, i, j: s * (x[i] - x[j] + 1e-3).sqrt()),
    "a slope that is infinite at 0": lambda x, n: (None, lambda s, b, h, i, j: s.abs().sqrt()),
    "a captured divisor": lambda x, n: (lambda b, h, i, j: (i + j) % n[j] == 0, None),
    "a captured shift": lambda x, n: (lambda b, h, i, j: (i >> n[j]) & 1 == 0, None),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_mod_that_suits_only_the_callers_values_raises_no_false_alarm(name, check):
    captured = {"x": torch.arange(128.0), "n": torch.arange(128) % 3 + 1}
    q, k, v = (torch.randn(1, 1, 128, 16, requires_grad=True) for _ in range(3))
    mask_mod, score_mod = AWKWARD[name](**captured)
    mask = masks.causal() if mask_mod is None else masks.from_mod(mask_mod)
    assert megattn.attention(q, k, v, mask, score_mod=score_mod, backend="pallas").isfinite().all()
    assert len(check.trials) == 1 and not check.warnings()


def test_a_configuration_costs_one_call_of_each_pass_once(check):
    case, calls, call = dataclasses.replace(every_lookup(q_len=40, k_len=60), stats=False), [], bridges._call
    with mock.patch.object(bridges, "_call", lambda *x: calls.append(1) or call(*x)), own_programs():
        oracle.check(case, backend="pallas")
        assert len(calls) == 4 and bridges.traced.cache_info().misses == 2  # The call reuses the check's programs.
        with mock.patch.object(gate, "apart", None):
            oracle.check(case, backend="pallas")
        restart()
        oracle.check(case, backend="pallas")
    assert len(calls) == 8 and len(check.trials) == 1


def test_the_check_holds_nothing_that_grows_with_the_square_of_the_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
            return result

    length = 1 << 16
    x, ids = Dims((1, 1, length, 8), "bfloat16"), Dims((1, length), "int32")
    part = Outline("blockwise", Settings(masks.window(100), 0.3), Operands(x, x, x, ids, ids), trains=True)
    with Largest() as largest:
        outcome = trial.run(part, torch.device("cpu"))
    assert outcome.fault is None and outcome.compared > 400 and largest.size <= 32 * length


@pytest.mark.parametrize("where", [(3,), (0, 5), (1, slice(None), slice(896, 1024)), (4, slice(None), -1)], ids=str)
@pytest.mark.parametrize("result", ["out", "dq"])
def test_a_fault_in_one_row_one_head_one_tile_or_the_last_query_is_found(result, where, monkeypatch):
    def faulty(*arguments):
        found = passes(*arguments)
        found[result][where] *= 1.08
        return found

    passes, q, k = trial.passes, Dims((5, 8, 2048, 16), "bfloat16"), Dims((5, 2, 2048, 16), "bfloat16")
    monkeypatch.setattr(trial, "passes", faulty)
    part = Outline("blockwise", Settings(masks.window(100), 0.25), Operands(q, k, k), trains=True)
    assert [name for name, error in trial.run(part, torch.device("cpu")).errors.items() if error > 1] == [result]


def test_the_switch(check, monkeypatch):
    q = torch.randn(1, 1, 16, 8)
    for value, trials in (("0", 0), ("", 0), ("1", 1)):
        monkeypatch.setenv("MEGATTN_SELF_CHECK", value)
        megattn.attention(q, q, q, backend="pallas")
        assert len(check.trials) == trials
    monkeypatch.setenv("MEGATTN_SELF_CHECK", "off")
    with pytest.raises(ValueError, match="MEGATTN_SELF_CHECK is 'off': set it to 0 or 1"):
        megattn.attention(q, q, q, backend="pallas")
    monkeypatch.delenv("MEGATTN_SELF_CHECK")
    assert [gate.is_on(kind) for kind in ("cuda", "mps", "cpu", "meta")] == [True, True, False, False]
