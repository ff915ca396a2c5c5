"""What is particular to the blockwise back end: its plan, its memory, tracers and lazy devices."""

import dataclasses
import importlib.util
import math
import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import megattn
from megattn import masks
from megattn.backends.blockwise import plan
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings


def documents(*rows):
    ids = torch.tensor(np.array([np.repeat(np.arange(len(lengths)), lengths) for lengths in rows]))
    return ids, ids


def packed_case(**fields):
    return oracle.causal_case(**{"ids": documents([100, 30, 126], [7, 249]), "options": {"softcap": 5.0}, **fields})


def blockwise(*arguments, **options):
    return megattn.attention(*arguments, backend="blockwise", **options)


@pytest.mark.parametrize("seed", range(100, 130))
def test_any_block_sizes_give_the_same_result(seed, monkeypatch):
    """Small limits force every kind of cut: several spans a strip, parted tiles, split heads and shared rows."""
    rng = np.random.default_rng(seed)
    limits = ([48, 64, 100], [8, 16], [90, 200], [1 << 13, 1 << 20], [1, 1 << 12, 1 << 20])
    sizes = plan._Sizes(*(int(rng.choice(choices)) for choices in limits))
    monkeypatch.setattr(plan, "_sizes", lambda call: sizes)
    case = oracle.random_case(seed, dtype=torch.float64, batch=1 + seed % 3)
    case.sinks = None if case.sinks is None else case.sinks.double()
    oracle.check(case, backend="blockwise")


@pytest.mark.parametrize("scale", [None, 0.0, -0.3])
@pytest.mark.parametrize("q_len", [256, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_plain_calls_on_and_beside_the_fused_path(scale, q_len, dtype):
    for make in (oracle.Case, oracle.causal_case):
        oracle.check(make(stats=False, q_len=q_len, dtype=dtype, options={"scale": scale}), backend="blockwise")


def test_huge_logits_stay_finite():
    results = oracle.actual(packed_case(gain=1e12, options={}), backend="blockwise")
    assert all(x.isfinite().all() for x in results.values())


def test_queries_that_see_nothing_ignore_their_cotangents():
    q, k, v = (x.requires_grad_() for x in oracle.Case().tensors()[:3])
    ids = torch.tensor([[-1] * 100 + [3] * 156, [-1] * 256])
    out, lse, max_logit = megattn.attention_with_stats(q, k, v, segment_ids=ids, backend="blockwise")
    gradients = torch.autograd.grad([out, lse], (q, k, v), [torch.ones_like(out), 1 / lse.exp()])
    for x, blank in [(out, 0), (lse, -math.inf), (max_logit, -math.inf), *((g, 0) for g in gradients)]:
        assert (x.transpose(1, 2)[ids < 0] == blank).all() and x.transpose(1, 2)[ids >= 0].isfinite().all()


@pytest.mark.parametrize("case", [packed_case(), oracle.causal_case(k_len=900, heads=6, stats=False)])
def test_dropout_keeps_the_same_weights_as_the_reference(case):
    results = []
    for backend in ("blockwise", "reference"):
        torch.manual_seed(1)
        results.append(oracle.actual(dataclasses.replace(case, dtype=torch.float64), backend=backend, dropout=0.3))
    oracle.assert_close(*results, torch.float64)


@pytest.mark.parametrize("case", [packed_case(stats=False), oracle.causal_case(stats=False)], ids=["own", "fused"])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 1, 0, 3), (3, 1, 2, 0)])
def test_any_strides(case, order, monkeypatch):
    tensors = [x.permute(order).contiguous().permute(order) for x in case.tensors()[:4]]
    want, d_lse = oracle.expected(case), case.tensors()[4]
    monkeypatch.setattr(oracle.Case, "tensors", lambda self: [*tensors, d_lse])
    oracle.assert_close(oracle.actual(case, backend="blockwise"), want, case.dtype)


def visited(mask, ids, length):
    q = torch.empty(len(ids), 4, length, 1)
    strips = plan.strips(Call(Settings(mask), Operands(q, q[:, :1], q[:, :1], ids, ids)))
    return sum(
        (s.rows.stop - s.rows.start) * (s.queries.stop - s.queries.start) * span.width
        for s in strips
        for span in s.spans
    )


@pytest.mark.parametrize("rename", [lambda ids: ids, lambda ids: (ids * 7 % 11) << 40], ids=["sorted", "shuffled"])
def test_blocks_across_documents_are_skipped_in_each_row(rename):
    rows = [[500] * 8 + [96], [3000, 1096], [410] * 9 + [406]]
    useful = sum(n * (n + 1) // 2 for row in rows for n in row)
    assert useful <= visited(masks.causal(), rename(documents(*rows)[0]), 4096) < 1.15 * useful


def test_padding_and_hidden_keys_are_skipped():
    assert visited(None, torch.full((2, 1024), -1), 1024) == 0
    assert visited(masks.window(255), torch.zeros(1, 8192, dtype=torch.int32), 8192) < 1.3 * 256 * 8192


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("softcap", [None, 20.0], ids=["fused", "own"])
def test_no_tensor_grows_with_the_square_of_the_length(softcap):
    q, k, v = (torch.randn(1, heads, 4096, 4, requires_grad=True) for heads in (2, 1, 1))
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with hooks, LargestTensor() as largest:
        blockwise(q, k, v, masks.causal(), softcap=softcap).sum().backward()
    assert 0 < largest.size < 4096 * 4096 // 4 and 0 < sum(saved) < 8 * q.numel()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    case, gradients = packed_case(), []

    def attend(*qkv):
        return blockwise(*qkv, case.mask, case.ids, dropout=0.2)

    for run in (attend, lambda *qkv: checkpoint(attend, *qkv, use_reentrant=reentrant)):
        torch.manual_seed(0)
        qkv = [x.requires_grad_() for x in case.tensors()[:3]]
        run(*qkv).square().sum().backward()
        gradients.append([x.grad for x in qkv])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_autocast_keeps_scores_in_float32_in_both_passes():
    case = packed_case(dtype=torch.bfloat16, gain=8.0, options={})
    with torch.autocast("cpu", torch.bfloat16):
        got = oracle.actual(case, backend="blockwise")
    torch.testing.assert_close(got, oracle.actual(case, backend="blockwise"), rtol=0, atol=0)


def test_compiles_whole_and_follows_new_ids_and_masks(monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(megattn.attention_with_stats, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(megattn, "attention_with_stats", compiled)
    for left in (20, 90):
        case = packed_case(mask=masks.window(left), predicate=lambda h, i, j, left=left: (j <= i) & (i - j <= left))
        oracle.check(case, backend="blockwise")
    with torch.compiler.set_stance("fail_on_recompile"):
        oracle.check(dataclasses.replace(case, ids=documents([200, 56], [1, 255])), backend="blockwise")
    oracle.check(packed_case(options={"softcap": 2.0}), backend="blockwise")


def test_the_fused_path_compiles_whole(monkeypatch):
    monkeypatch.setattr(megattn, "attention", torch.compile(megattn.attention, fullgraph=True, backend="aot_eager"))
    oracle.check(oracle.causal_case(stats=False), backend="blockwise")


def test_meta_tensors_need_no_values():
    q, k, v = (torch.empty(2, heads, 5000, 8, device="meta", requires_grad=True) for heads in (4, 2, 2))
    ids = torch.empty(2, 5000, dtype=torch.int32, device="meta")
    blockwise(q, k, v, masks.window(100), ids, dropout=0.1).sum().backward()
    assert [x.grad.shape for x in (q, k, v)] == [q.shape, k.shape, v.shape]


@pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs the xla extra")
def test_on_xla_new_ids_cause_no_compile_and_no_host_read():
    """In a new process, because autograd serves only the devices that it knew at its first backward pass."""
    subprocess.run([sys.executable, __file__], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


def check_on_xla():
    from torch_xla.debug import metrics

    for lengths in ([100, 500], [333, 267], [599, 1]):
        case = packed_case(q_len=600, k_len=600, ids=documents(lengths, lengths[::-1]))
        metrics.clear_all()
        got = oracle.actual(case, "xla", backend="blockwise")
        assert not metrics.executed_fallback_ops() and metrics.metric_data("TransferFromDeviceTime") is None
        assert (metrics.metric_data("CompileTime") is None) == (lengths[0] != 100)
        oracle.assert_close(got, oracle.expected(case), case.dtype)


if __name__ == "__main__":
    check_on_xla()
