"""Huge biases, and padding that holds anything, give the float64 oracle's results on every back end.

`MEGATTN_SEEDS=0:1000` runs the property test on that range of seeds, in place of its few usual ones.
"""

import contextlib
import math
import os

import oracle
import pytest
import stand_ins
import torch
import torch.nn.functional as F
from extreme_cases import LOWEST, extreme_case

import megattn
from megattn import masks

pytestmark = pytest.mark.stacks("xla", "torch-tpu")
SEEDS = {"reference": range(40), "blockwise": range(80), "flex": range(12), "pallas": range(8)}
if "MEGATTN_SEEDS" in os.environ:
    SEEDS = dict.fromkeys(SEEDS, range(*map(int, os.environ["MEGATTN_SEEDS"].split(":"))))


@pytest.fixture(params=SEEDS)
def backend(request):
    with stand_ins.flex_as_on_cuda() if request.param == "flex" else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize(("backend", "seed"), [(x, seed) for x in SEEDS for seed in SEEDS[x]], indirect=["backend"])
def test_features_shapes_and_extreme_values_together(backend, seed):
    oracle.check(extreme_case(seed), backend=backend)


def test_a_row_of_huge_biases_is_an_even_mean(backend):
    for value in (-1e9, LOWEST, 1e30):
        bias, zeros, v = torch.zeros(4, 4), torch.zeros(1, 1, 4, 16), torch.ones(1, 1, 4, 16, requires_grad=True)
        bias[3] = value
        out = megattn.attention(zeros, zeros, v, score_mod=lambda s, b, h, i, j, x=bias: s + x[i, j], backend=backend)
        torch.testing.assert_close(out, v)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], v)


@pytest.mark.parametrize("backend", ["blockwise", "flex", "pallas"])
def test_the_lowest_bias_without_gradients_equals_sdpa(backend):
    (q, k, v), bias = torch.randn(3, 1, 2, 40, 16), torch.zeros(40, 40)
    bias[:, :7] = bias[:5] = LOWEST
    bias[4, 9] = torch.finfo(torch.bfloat16).min
    out = megattn.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[i, j], backend=backend)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, bias))


def test_a_sink_as_low_as_the_keys_counts_as_one_more_key(backend):
    q, v = torch.zeros(1, 2, 3, 16), torch.ones(1, 2, 3, 16)
    low = torch.tensor([-1e9, LOWEST])
    out = megattn.attention(q, q, v, sinks=low, score_mod=lambda s, b, h, i, j: s + low[h], backend=backend)
    torch.testing.assert_close(out, v * 3 / 4)


@pytest.mark.parametrize("mask", [None, masks.window(9, 9)], ids=str)
@pytest.mark.parametrize("size", [500.0, 1e4])
def test_huge_equal_products_share_their_gradient(backend, mask, size):
    q, v = torch.full((1, 1, 4, 16), size), torch.ones(1, 1, 4, 16, requires_grad=True)
    out = megattn.attention(q, q, v, mask, backend=backend)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], v)


@pytest.mark.parametrize("function", [torch.log1p, torch.sqrt])
def test_nan_at_a_hidden_distance_reaches_no_trained_table(backend, function):
    (q, k, v), table = torch.randn(3, 1, 1, 32, 16), torch.ones(65, requires_grad=True)

    def gradient(least):
        def mod(s, b, h, i, j):
            return s - table[i - j + 32] * function((i - j).clamp(min=least).float())

        out = megattn.attention(q, k, v, masks.causal(), score_mod=mod, backend=backend if least else "reference")
        return torch.autograd.grad(out.square().sum(), table)

    torch.testing.assert_close(gradient(-99), gradient(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("value", [math.nan, "max"])
def test_padding_reaches_no_token_and_no_gradient(backend, value):
    ids = torch.tensor([[0] * 129 + [-1] * 2 + [1] * 169, [-1] * 140 + [0] * 159 + [-1], [0] * 300])
    sizes = {"batch": 3, "heads": 2, "kv_heads": 1, "q_len": 300, "k_len": 300, "sinks": torch.zeros(2)}
    oracle.check(oracle.causal_case(**sizes, ids=(ids, ids), in_padding=value), backend=backend)


def test_nan_that_a_mod_reads_at_a_padded_token_reaches_nothing(backend):
    def mods(x):
        return lambda b, h, i, j: x[b, i] - x[b, j] < 1, lambda s, b, h, i, j: s * x[b, j] - (x[b, i] - x[b, j]).abs()

    ids, x = torch.tensor([[-1] * 3 + [0] * 140 + [-1] * 7]), torch.linspace(0, 2, 150)[None]
    case = oracle.Case(1, 1, 1, 150, 150, ids=(ids, ids), captured={"x": x}, mods=mods)
    want, case.captured = oracle.expected(case), {"x": x.masked_fill(ids < 0, math.nan)}
    oracle.assert_close(oracle.actual(case, backend=backend), want, case.dtype)


def test_the_callers_padded_tokens_are_left_as_they_were(backend):
    x = torch.randn(1, 1, 4, 16)
    x[:, :, 3] = math.nan
    out = megattn.attention(x.requires_grad_(), x, x, segment_ids=torch.tensor([[0, 0, 0, -1]]), backend=backend)
    assert x[:, :, 3].isnan().all() and out.isfinite().all() and not out[:, :, 3].any()


def test_nan_in_a_real_token_is_not_hidden(backend):
    x = torch.randn(1, 1, 4, 16)
    x[:, :, 0] = math.nan
    out = megattn.attention(x.requires_grad_(), x, x, segment_ids=torch.tensor([[0, 0, 0, -1]]), backend=backend)
    assert out[:, :, :3].isnan().all()
