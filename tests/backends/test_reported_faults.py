"""Faults that users of other attention kernels have reported, on every back end.

Those that need a mesh, a trainer or a swapped model are tested with these features.
"""

import math

import oracle
import pytest
import torch
from omegaconf import OmegaConf

import megattn
from megattn import masks

BACKENDS = ("reference", "blockwise", "pallas")
ONE_HEAD = {"batch": 1, "heads": 1, "kv_heads": 1, "stats": False}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.mark.parametrize("make", [oracle.Case, oracle.causal_case], ids=["unmasked", "causal"])
@pytest.mark.parametrize("length", [1, 127, 129, 577, 4992])
def test_a_length_that_is_no_multiple_of_the_tile(length, make):  # pytorch/xla#8671
    case = make(**ONE_HEAD, q_len=length, k_len=length, head_size=8, value_size=4)
    want = oracle.expected(case)
    for backend in BACKENDS:
        oracle.assert_close(oracle.actual(case, backend=backend), want, case.dtype)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (80, 80), (96, 96), (256, 256), (192, 128)])
def test_head_sizes(backend, size, value_size):  # jax-ml/jax#30861
    case = oracle.causal_case(**ONE_HEAD, q_len=128, k_len=128, head_size=size, value_size=value_size)
    oracle.check(case, backend=backend)


def test_mixed_dtypes_run_in_autocasts_own(backend):  # pytorch/xla#7177
    q, k, v = torch.randn(3, 1, 1, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = megattn.attention(q, k, v.bfloat16(), backend=backend)
    assert torch.equal(out, megattn.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), backend=backend))
    with pytest.raises(TypeError, match="one dtype"):
        megattn.attention(q, k, v.bfloat16(), backend=backend)


def test_each_layer_has_its_own_softcap(backend):  # huggingface/transformers#31887
    for cap in (1.0, 50.0):
        case = oracle.causal_case(**ONE_HEAD, q_len=64, k_len=64, gain=30.0, options={"softcap": cap})
        oracle.check(case, backend=backend)


def test_a_row_whose_scores_all_sit_at_minus_the_cap(backend):
    q, v = torch.full((1, 1, 8, 8), 100.0), torch.randn(1, 1, 8, 8)
    torch.testing.assert_close(megattn.attention(q, -q, v, softcap=50.0, backend=backend), v.mean(2, True).expand_as(v))


def test_a_window_includes_both_ends_after_a_yaml_round_trip(backend):  # huggingface/transformers#39408
    text = OmegaConf.to_yaml({"hidden_size": 8, "num_attention_heads": 1, "window_size": [3, 0]})
    config, zeros = megattn.AttentionConfig(**OmegaConf.to_container(OmegaConf.create(text))), torch.zeros(1, 1, 8, 8)
    assert config.build_mask() == masks.window(3)
    out = megattn.attention(zeros, zeros, torch.eye(8)[None, None], config.build_mask(), backend=backend)
    assert out[0, 0, 7].tolist() == [0] * 4 + [0.25] * 4


def test_sinks_are_trained(backend):  # Dao-AILab/flash-attention#1895
    case = oracle.Case(batch=1, mask=masks.window(127), sinks=torch.tensor([-2.0, 0, 1, 5]))
    case.predicate = lambda h, i, j: (j <= i) & (i - j < 128)
    assert oracle.expected(case)["d_sinks"].all()
    oracle.check(case, backend=backend)


def test_a_query_that_sees_nothing_gives_zeros(backend):
    x, ids = torch.randn(1, 1, 8, 8, requires_grad=True), torch.full((1, 8), -1)
    out, lse, _ = megattn.attention_with_stats(x, x, x, segment_ids=ids, backend=backend)
    assert not out.any() and (lse == -math.inf).all() and not torch.autograd.grad(out.sum(), x)[0].any()
