"""Precision, stated limits, and caches under many shapes and threads."""

import functools
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch

import megattn
from megattn import masks
from megattn.backends.custom_op import OpJob
from megattn.backends.pallas import bridges
from megattn.bench import precision
from megattn.core import serialization
from megattn.core.schedule import CACHE_SIZE, schedule
from megattn.core.settings import Settings


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
def test_bfloat16_errs_at_most_twice_as_much_as_plain_attention_in_it(backend):
    for ours, plain in precision.errors(backend, length=512).values():
        assert 0 < ours <= 2 * plain


def test_caches_stay_bounded_over_a_thousand_shapes(monkeypatch):
    monkeypatch.setattr("megattn.pallas.export.compile_for_cpu", lambda program, shapes: list)  # spares the compiler
    x = torch.zeros(1, 1, 1000, 4)
    for length in range(1, 1001):
        part = x[:, :, :length]
        megattn.attention(part[:, :, -1:], part, part, masks.window(length), backend="blockwise")
        bridges.traced(
            serialization.serialize(OpJob(Settings(masks.window(length)), ("q", "k", "v"), "pallas")), (), "cpu"
        )
    caches = (schedule, bridges.traced, serialization.deserialize, serialization._serialize_cached)
    sizes = [cache.cache_info().currsize for cache in caches]
    bridges.traced.cache_clear()
    assert sizes == [CACHE_SIZE] * 4


@pytest.mark.parametrize(("backend", "count"), [("blockwise", 24), ("pallas", 1)])
def test_threads_share_the_caches(backend, count):
    megattn.cache_clear()
    cases = [
        oracle.random_case(200 + seed % count, heads=1, kv_heads=1, q_len=77, k_len=77) for seed in range(3 * count)
    ]
    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(lambda case: oracle.check(case, backend=backend), cases))) == len(cases)


def test_a_sequence_past_the_limit_is_refused_at_once():
    x = torch.zeros(1, 1, 1, 8).expand(1, 1, 2**24 + 1, 8)
    with pytest.raises(ValueError, match=r"at most 16777216 tokens, but q is \(1, 1, 16777217, 8\)"):
        megattn.attention(x, x, x)


def test_a_mask_with_too_many_edges_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr("megattn.core.schedule.MOST_SPANS", 1000)
    x = torch.zeros(1, 1, 4096, 8)
    with pytest.raises(ValueError, match=r"more than 1,000 pieces.* 4,096 keys"):
        megattn.attention(x, x, x, masks.from_mod(lambda b, h, i, j: (i + j) // 100 % 2 == 0))


def test_tables_that_cannot_fit_scalar_memory_name_a_setting_that_does():
    import jax

    import megattn.pallas

    q, ids = jax.ShapeDtypeStruct((64, 1, 2**20, 128), "bfloat16"), jax.ShapeDtypeStruct((64, 2**20), "int32")
    with pytest.raises(ValueError, match=r"64 rows of 1048576 queries.* do not fit scalar memory: shard the batch"):
        jax.eval_shape(lambda q, ids: megattn.pallas.attention(q, q, q, masks.causal(), ids, chip="v5e"), q, ids)


@pytest.mark.parametrize("backend", ["reference", "blockwise", "pallas"])
def test_five_hundred_masks_can_be_joined(backend):
    parts = [masks.window(3 * n) & ~masks.window(3 * n - 1) for n in range(1, 501)]
    mask = functools.reduce(operator.or_, parts[:250]) | functools.reduce(lambda a, b: b | a, parts[250:])
    case = oracle.Case(1, 1, 1, 8, 120 if backend == "pallas" else 1600, 16, 16, mask=pickle.loads(pickle.dumps(mask)))
    case.predicate = lambda h, i, j: ((i - j) % 3 == 0) & (i - j > 0) & (i - j <= 1500)
    oracle.check(case, backend=backend)


def test_operators_that_alternate_without_end_name_the_limit():
    with pytest.raises(ValueError, match=r"at most 330 levels deep in a mask, got 331: regroup"):
        functools.reduce(lambda mask, n: ~(mask | masks.prefix(n)), range(500), masks.causal())
