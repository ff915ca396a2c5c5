"""Each stand-in equals float64, over the kinds of argument that its original's own tests cover."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from nano_models import GPT, IDS
from oracle import dense_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as stock
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import megattn
from megattn import drop_in

BACKENDS = ["blockwise", "pallas"]
LENGTHS = [(1, 147), (113, 203), (128, 128), (217, 128), (131, 131), (203, 1)]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}  # of the largest value


def compare(ours, theirs, *tensors, dtype=torch.float32):
    """Compares the output and all gradients."""
    tensors, results = [x.to(dtype) for x in tensors], []
    for function, inputs in ((ours, tensors), (theirs, [x.double() for x in tensors])):
        out = function(*(inputs := [x.clone().requires_grad_() for x in inputs]))
        assert out.dtype == inputs[0].dtype
        cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(out.dtype)
        results.append([out, *torch.autograd.grad(out, inputs, cotangent)])
    for got, want in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=TOLERANCES[dtype] * max(want.abs().max().item(), 1))


def flash_reference(q, k, v, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None, softmax_scale=None):
    """Follows flash-attn's README: the mask is aligned to the bottom right corner. Returns out and lse."""
    ahead = torch.arange(k.shape[1]) - (torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1])
    left, right = (side if side >= 0 else math.inf for side in window_size)
    visible, mod = (ahead <= (0 if causal else right)) & (ahead >= -left), None
    if alibi_slopes is not None:
        bias = -alibi_slopes.expand(len(q), -1)[..., None, None] * ahead.abs()
        mod = lambda score, b, h, i, j: score + bias[b, h, i, j]  # noqa: E731
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, _ = dense_attention(q, k, v, visible, softmax_scale, softcap, score_mod=mod)
    return out.transpose(1, 2), lse


def flash_grid(backend, count):
    """The whole grid for blockwise. The interpreter is slow, so pallas takes a sample."""
    grid = list(itertools.product([False, True], [(-1, -1), (30, 7), (-1, 9), (0, -1)], [0, 5.0], [None, 1, 2]))
    rng = random.Random(count)
    for causal, window, softcap, slopes in grid if backend == "blockwise" else rng.sample(grid, 3):
        options = {"causal": causal, "window_size": window, "softcap": softcap}
        sizes = rng.choice([1, 2, 4]), rng.choice([32, 40, 59, 64]), rng.choice(list(TOLERANCES))
        yield options | {"softmax_scale": rng.choice([None, 0.2])}, slopes, *sizes


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("q_len", "k_len"), LENGTHS)
def test_flash_attn_func(backend, q_len, k_len):
    for options, slopes, groups, size, dtype in flash_grid(backend, q_len + k_len):
        options["alibi_slopes"] = slopes and torch.rand((2, 4)[-slopes:]) * 0.3
        compare(
            lambda *x, o=options: drop_in.flash_attn_func(*x, **o, backend=backend),
            lambda *x, o=options: flash_reference(*x, **o)[0],
            torch.randn(2, q_len, 4, size),
            *torch.randn(2, 2, k_len, groups, size),
            dtype=dtype,
        )


def offsets(sizes):
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("q_sizes", "k_sizes"),
    [([70, 0, 1, 130], [70, 0, 1, 130]), ([1, 1, 40, 0], [90, 1, 140, 9]), ([100, 20, 3, 9], [20, 100, 9, 3])],
)
def test_flash_attn_varlen_func(backend, q_sizes, k_sizes):
    ends = offsets(q_sizes), offsets(k_sizes), max(q_sizes), max(k_sizes)
    for options, slopes, groups, size, dtype in flash_grid(backend, sum(q_sizes)):
        slopes = slopes and torch.rand((4, 4)[-slopes:]) * 0.3

        def one_by_one(q, k, v, options=options, slopes=slopes):
            parts = zip(q.split(q_sizes), k.split(k_sizes), v.split(k_sizes), strict=True)
            each = [None] * 4 if slopes is None else slopes.expand(4, 4)
            return torch.cat(
                [
                    flash_reference(*(x[None] for x in part), **options, alibi_slopes=own)[0][0]
                    for part, own in zip(parts, each, strict=True)
                    if len(part[0])
                ]
            )

        options = options | {"alibi_slopes": slopes, "backend": backend}
        compare(
            lambda *x, o=options: drop_in.flash_attn_varlen_func(*x, *ends, **o),
            one_by_one,
            torch.randn(sum(q_sizes), 4, size),
            *torch.randn(2, sum(k_sizes), groups, size),
            dtype=dtype,
        )


def test_the_packed_forms_and_the_statistics():
    qkv, ends = torch.randn(1, 9, 3, 2, 8), offsets([9])
    (q, k, v), kv = qkv.unbind(2), qkv[:, :, 1:]
    want, lse = flash_reference(q, k, v, causal=True, softmax_scale=0.3)
    rest = 0.0, 0.3, True, (-1, -1), 0.0, None, True, True
    for out, found, _ in (
        drop_in.flash_attn_qkvpacked_func(qkv, *rest),
        drop_in.flash_attn_kvpacked_func(q, kv, *rest),
    ):
        torch.testing.assert_close((out, found), (want, lse))
    for out, found, _ in (
        drop_in.flash_attn_varlen_qkvpacked_func(qkv[0], ends, 9, *rest),
        drop_in.flash_attn_varlen_kvpacked_func(q[0], kv[0], ends, ends, 9, 9, *rest),
    ):
        torch.testing.assert_close((out, found), (want[0], lse[0]))
    out, found, _ = drop_in.flash_attn_func(q, k[:, :2], v[:, :2], causal=True, return_attn_probs=True)
    assert not out[:, :7].any() and (found[..., :7] == math.inf).all()


def sdpa_reference(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*arguments, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("q_len", "k_len"), LENGTHS)
def test_sdpa(backend, q_len, k_len):
    ahead, keys = torch.arange(k_len) - torch.arange(q_len)[:, None], torch.arange(k_len)
    patterns = [
        {},
        {"is_causal": True, "scale": 0.4},
        {"attn_mask": torch.rand(2, 4, q_len, k_len) > 0.5},
        {"attn_mask": (ahead <= k_len - q_len) & (ahead > k_len - q_len - 20)},
        {"attn_mask": keys < torch.tensor([k_len // 2, 0]).view(2, 1, 1, 1)},
        {"attn_mask": torch.zeros(q_len, k_len).masked_fill(ahead > -3, -math.inf)},
        {"attn_mask": torch.zeros(q_len, k_len).masked_fill(ahead > 0, torch.finfo(torch.float32).min)},
        {"attn_mask": torch.randn(4, q_len, 1)},
        {"attn_mask": causal_upper_left(q_len, k_len)},
    ]
    patterns += [{"attn_mask": causal_lower_right(q_len, k_len)}] * (q_len <= k_len)
    for options in patterns if backend == "blockwise" else random.Random(q_len).sample(patterns, 3):
        exact = {
            n: x.double() if getattr(x, "dtype", 0) == torch.float32 and type(x) is torch.Tensor else x
            for n, x in options.items()
        }
        compare(
            lambda *x, o=options: drop_in.scaled_dot_product_attention(*x, **o, enable_gqa=True, backend=backend),
            lambda *x, o=exact: sdpa_reference(*x, **o, enable_gqa=True),
            torch.randn(2, 4, q_len, 24),
            torch.randn(2, 2, k_len, 24),
            torch.randn(2, 2, k_len, 16),
        )


@pytest.mark.parametrize(
    ("q", "k", "v", "bias"),
    [
        ((), (), (), ()),
        ((3,), (3,), (1,), (3,)),
        ((2, 4), (1, 4), (2, 1), (4,)),
        ((1, 1), (2, 4), (2, 4), (2, 1)),
        ((2, 4), (), (), (1, 4)),
        ((3, 2, 4), (2, 4), (3, 1, 4), (3, 1, 1)),
    ],
)
def test_sdpa_broadcasts_and_gives_a_bias_its_gradient(q, k, v, bias):
    shapes = (*q, 5, 8), (*k, 7, 8), (*v, 7, 6), (*bias, 5, 7)
    compare(drop_in.scaled_dot_product_attention, sdpa_reference, *map(torch.randn, shapes))


def test_sdpa_treats_a_row_of_very_negative_numbers_as_torch_does():
    mask = torch.tensor([[-1e30] * 3, [0, -1e30, 0], [-math.inf] * 3])
    q, k, v = torch.randn(3, 1, 2, 3, 8)
    torch.testing.assert_close(drop_in.scaled_dot_product_attention(q, k, v, mask), sdpa_reference(q, k, v, mask))


@pytest.mark.parametrize("function", [drop_in.scaled_dot_product_attention, drop_in.flash_attn_func])
def test_dropout_drops_its_share(function):
    zeros, values = torch.zeros(1, 64, 64, 64), torch.eye(64)[:, None].expand(1, 64, 64, 64)
    values = values if function is drop_in.flash_attn_func else values.transpose(1, 2)
    weights = function(zeros, zeros, values, dropout_p=0.25)
    assert abs((weights == 0).float().mean() - 0.25) < 0.01 and abs(weights.max() - 1 / 48) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("q_len", "causal"), [(128, False), (128, True), (64, True), (192, True)])
def test_torch_xlas_flash_attention(backend, q_len, causal):
    ids = [torch.arange(n)[None] % 3 - 1 for n in (q_len, 128)]
    visible = ids[0][0, :, None] == ids[1][0]

    def reference(q, k, v, ab):
        mod = lambda score, b, h, i, j: score + 0.3 * ab[b, h, i, j]  # noqa: E731
        return dense_attention(q, k, v, visible.tril() if causal else visible, 0.3, score_mod=mod)[0]

    compare(
        lambda q, k, v, ab: drop_in.flash_attention(q, k, v, causal, *ids, 0.3, ab=ab, backend=backend),
        reference,
        torch.randn(1, 2, q_len, 16),
        *torch.randn(2, 1, 2, 128, 16),
        torch.randn(1, 2, q_len, 128),
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("q_len", [256, 130])
def test_flex_attention_needs_both_the_block_and_the_mod(backend, q_len):
    documents, slopes = torch.arange(256) // 100, torch.rand(2)

    def mask_mod(b, h, i, j):
        return (documents[i] == documents[j]) & (j <= i + h)

    def score_mod(score, b, h, i, j):
        return score + slopes[h] * (j - i) / 8

    listed = torch.tensor([[0, 1], [1, 0]], dtype=torch.int32)[None, None]  # Only the diagonal's blocks count.
    counts = torch.ones(1, 1, 2, dtype=torch.int32)
    block_mask = stock.BlockMask.from_kv_blocks(counts, listed, mask_mod=mask_mod, seq_lengths=(q_len, 256))
    i, j = torch.arange(q_len)[:, None], torch.arange(256)
    visible = mask_mod(0, torch.arange(2)[:, None, None], i, j) & (i // 128 == j // 128)
    compare(
        lambda *x: drop_in.flex_attention(*x, score_mod, block_mask, enable_gqa=True, backend=backend),
        lambda *x: dense_attention(*x, visible, score_mod=score_mod)[0],
        torch.randn(1, 2, q_len, 16),
        *torch.randn(2, 1, 1, 256, 16),
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_torchs_own_with_many_blocks_and_statistics():
    q, k, v = torch.randn(3, 2, 2, 300, 16)
    block_mask = stock.create_block_mask(lambda b, h, i, j: (i - j).abs() < 40 + b, 2, None, 300, 300, "cpu", 4)
    options = {"block_mask": block_mask, "return_aux": stock.AuxRequest(lse=True)}
    torch.testing.assert_close(drop_in.flex_attention(q, k, v, **options), stock.flex_attention(q, k, v, **options))


X, ENDS = torch.zeros(4, 2, 8), offsets([1, 3])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: drop_in.flash_attn_func(X, X, X), r"q must be \[batch, length"),
        (lambda: drop_in.flash_attn_func(*[X[None]] * 3, alibi_slopes=torch.ones(3)), "alibi_slopes must"),
        (lambda: drop_in.flash_attn_func(*[X[None]] * 3, 0.1, return_attn_probs=True), "return_attn_probs cannot"),
        (lambda: drop_in.flash_attn_varlen_func(X, X, X, ENDS, ENDS, 3, 3, block_table=ENDS), "block_table"),
        (lambda: drop_in.flash_attn_varlen_func(X, X, X, ENDS, ENDS, 2, 3), "max_seqlen_q is 2"),
        (lambda: drop_in.flash_attn_varlen_func(X, X, X, ENDS, ENDS * 2, 3, 6), "cu_seqlens_k must rise"),
        (lambda: drop_in.flash_attn_qkvpacked_func(X[None, None]), "qkv must"),
        (lambda: drop_in.scaled_dot_product_attention(X[None], X[None, :2], X[None, :2]), "enable_gqa=True"),
        (lambda: drop_in.flash_attention(*[X[None]] * 3, q_segment_ids=ENDS), "go together"),
        (lambda: drop_in.flash_attention(*[X[None]] * 3, partition_spec=(None, None, "x", None)), "only rows"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def new_offsets_on_xla():
    import torch_xla
    from torch_xla.debug import metrics

    tensors, results = torch.randn(3, 96, 2, 16), []
    steps = [([30, 66], [50, 46]), ([90, 6], [7, 89]), ([1, 95], [48, 48])]
    q, k, v = (x.to("xla") for x in tensors)
    for number, sizes in enumerate(steps):
        if number == 1:
            assert metrics.counter_value("UncachedCompile") > 0
            metrics.clear_all()
        first, second = (offsets(x).to("xla") for x in sizes)
        for ends in (first, second):
            results.append(drop_in.flash_attn_varlen_func(q, k, v, first, ends, 96, 96, causal=True, backend="pallas"))
        torch_xla.sync(wait=True)
    assert metrics.counter_value("UncachedCompile") is None and metrics.metric_data("TransferFromDeviceTime") is None
    assert not metrics.executed_fallback_ops()
    for got, (q_sizes, k_sizes) in zip(results, [(a, x) for a, b in steps for x in (a, b)], strict=True):
        parts = zip(
            *(x[None].split(n, 1) for x, n in zip(tensors, (q_sizes, k_sizes, k_sizes), strict=True)), strict=True
        )
        want = torch.cat([flash_reference(*part, causal=True)[0][0] for part in parts])
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=1e-4)


def partitioned_on_xla():
    import numpy as np
    from torch_xla.distributed.spmd import Mesh

    tensors, mesh = torch.randn(3, 4, 2, 32, 16), Mesh(np.arange(8), (4, 2), ("x", "y"))
    options = {"partition_spec": ("x", 1, None, None), "mesh": mesh, "backend": "pallas"}
    got = drop_in.flash_attention(*(x.to("xla") for x in tensors), True, **options)
    torch.testing.assert_close(got.cpu(), sdpa_reference(*tensors, is_causal=True, scale=1.0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("function", [new_offsets_on_xla, partitioned_on_xla])
def test_on_xla(spmd, function):
    pytest.importorskip("torch_xla")
    spmd(function)


def test_new_offsets_need_no_new_graph():
    torch.compiler.reset()
    graphs, (q, k, v) = [], torch.randn(3, 9, 2, 8)
    run = torch.compile(drop_in.flash_attn_varlen_func, backend=lambda g, _: graphs.append(1) or g, fullgraph=True)
    for sizes in ([4, 5], [8, 1]):
        arguments = q, k, v, offsets(sizes), offsets([3, 6]), 9, 9, 0.0, None, True
        torch.testing.assert_close(run(*arguments), drop_in.flash_attn_varlen_func(*arguments))
    assert len(graphs) == 1


@pytest.mark.stacks("xla", "torch-tpu")
def test_a_redirected_call_breaks_no_graph_in_either_version_of_torch():
    torch.compiler.reset()
    model = torch.compile(megattn.swap_attention(GPT()), backend="aot_eager", fullgraph=True)
    want = torch.cat([GPT()(x)[0] for x in IDS.split([5, 7], 1)], 1)
    torch.testing.assert_close(model(IDS, segment_ids=IDS)[0], want)
