"""The kernels that fetch selected blocks, as they are laid out for real chips."""

import dataclasses

import jax
import jax.numpy as jnp
import mosaic
import numpy as np
import oracle
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

from megattn import masks
from megattn.bench import selection
from megattn.bench.jobs import measure
from megattn.bench.worker import functions
from megattn.bench.workloads import Workload
from megattn.estimator.kernel.operands import Trace
from megattn.layers.selectors.settings import Selector
from megattn.masks.selection import Selected
from megattn.pallas import attention, passes
from megattn.pallas.gathered import config

STRICT = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")  # It raises on a read out of bounds.


def kernel_names(function, *arguments):
    return [call.name for call in Trace(function, arguments).kernels if "gathered" in call.name]


@pytest.mark.parametrize(
    ("size", "query_block", "most_keys", "heads", "channels", "queries"),
    [
        (128, 1, None, 16, 32, 19),
        (24, 1, 128, 3, 32, 19),
        (200, 16, 256, 2, 32, 19),
        (1, 1, None, 4, 32, 19),
        pytest.param(64, 1, None, 16, 128, 11, id="two bundles share the matrix unit"),
        pytest.param(64, 8, None, 16, 32, 19, id="heads share the mask of eight tokens"),
        pytest.param(64, 32, None, 16, 32, 70, id="the sums are transposed, and not the weights"),
    ],
)
def test_a_chips_layout_reads_nothing_out_of_bounds(
    size, query_block, most_keys, heads, channels, queries, monkeypatch
):
    """With `most_keys`, the keys come in several sections, and some blocks lie across their edges."""
    monkeypatch.setattr(passes, "worth_gathering", lambda problem, _: config.parted(problem.settings.mask))
    if most_keys:
        monkeypatch.setattr(config, "_most_keys", lambda *_: most_keys)
    ids = (torch.arange(333)[None] >= 100).int()
    case = oracle.causal_case(
        batch=1, heads=heads, kv_heads=1, q_len=queries, k_len=333, stats=False, ids=(ids[:, -queries:], ids)
    )
    oracle.with_selection(case, size, 40 if size == 1 else 3, query_block, seed=2)
    q, cotangent = torch.randn(2, 1, heads, queries, channels)
    k, v = torch.randn(2, 1, 1, 333, channels)
    mask = masks.causal() & masks.selected(case.selection.indices.numpy(), size, query_block)

    def attend(q, k, v):
        return attention(q, k, v, mask, tuple(x.numpy() for x in case.ids), chip="v6e", interpret=STRICT)

    jax.clear_caches()
    assert kernel_names(attend, *(jax.ShapeDtypeStruct(x.shape, "float32") for x in (q, k, v)))
    out, pull = jax.vjp(attend, q.numpy(), k.numpy(), v.numpy())
    got = [torch.tensor(np.asarray(x)).double() for x in (out, *pull(jnp.asarray(cotangent.numpy())))]
    jax.clear_caches()
    q, k, v = (x.double().requires_grad_() for x in (q, k, v))
    want = (q @ k.mT / channels**0.5).masked_fill(~case.visible(), -torch.inf).softmax(3).nan_to_num() @ v
    want_gradients = [x.nan_to_num() for x in torch.autograd.grad(want, (q, k, v), cotangent.double())]
    torch.testing.assert_close(got, [want, *want_gradients], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("chip", "length", "selector", "query_block", "gathers"),
    [
        ("v5e", 65536, selection.SELECTOR, 1, True),
        ("v6e", 65536, selection.SELECTOR, 1, True),
        ("v6e", 16384, selection.SELECTOR, 1, False),
        ("v6e", 16384, selection.SELECTOR, 128, True),
        ("v5e", 65536, Selector("moba", 1, 2048), 1, False),
    ],
)
def test_short_rows_and_tiny_blocks_take_the_dense_kernel(chip, length, selector, query_block, gathers):
    work = dataclasses.replace(selection.WORK, length=length)
    indices = jax.ShapeDtypeStruct((1, 1, length // query_block, selector.blocks), jnp.int32)
    job = selection.Job(work, chip, selection=masks.selected(indices, selector.block_size, query_block))
    ((function, arguments),) = functions(job)
    assert len(kernel_names(function, *arguments)) == 2 * gathers


@pytest.mark.parametrize(
    ("chip", "length", "query_block", "by_document"),
    [("v5e", 65536, 1, False), ("v6e", 65536, 1, True), ("v4", 65536, 128, False), ("v6e", 1024, 1, True)],
)
def test_mosaic_lays_the_kernels_out(chip, length, query_block, by_document):
    def both_passes(q, k, indices, ids):
        mask = masks.causal() & Selected(indices, 128, query_block, are_starts=by_document)
        options = {"segment_ids": ids, "softcap": 30.0} if by_document else {}
        out, pull = jax.vjp(lambda q, k, v: attention(q, k, v, mask, chip=chip, **options), q, k, k)
        return out, pull(q)

    shapes = [(1, 16, length, 128), (1, 1, length, 128), (1, 1, length // query_block, 16), (1, length)]
    texts = mosaic.laid_out(chip, both_passes, *map(jax.ShapeDtypeStruct, shapes, ["bfloat16"] * 2 + ["int32"] * 2))
    assert len(texts) >= 2
    assert all("tpu.matmul" in text and ("gathered" in text) == (length > 1024) for text in texts)


@pytest.mark.parametrize(("chip", "query_block"), [("v5e", 1), ("v6e", 128)])
def test_the_estimated_time_follows_the_blocks(chip, query_block):
    work = Workload(heads=16, kv_heads=1, length=32768)
    jobs = (selection.job(work, Selector("moba", 128, n), query_block, chip, False) for n in (4, 8))
    few, many = (measure(job).ms for job in jobs)
    assert few < 0.8 * many
