"""mask_mod and score_mod: numbers, gradients of captured tensors, sparsity and refusals."""

import math

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from shared_cases import ON_SCORES, SMALL, every_lookup, every_operation
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import megattn
from megattn import masks, mods
from megattn.backends.blockwise import scores
from megattn.backends.pallas.bridges import traced
from megattn.core.schedule import Axis, schedule
from megattn.formulas.tracing.binding import Binding
from megattn.masks.queries import with_traced_mods

BACKENDS = pytest.mark.parametrize("backend", ["reference", "blockwise", "pallas"])
QKV = [torch.randn(2, 2, 40, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]


def bound(mask, length):
    return with_traced_mods(mask, Binding((1, 1, length, length), torch.device("cpu"), torch.float32).mask_mod)


@BACKENDS
def test_every_kind_of_captured_tensor_gets_its_gradient(backend):
    oracle.check(every_lookup(), backend=backend)


def test_a_table_by_distance_that_is_too_long_to_shear_is_rotated(monkeypatch):
    from megattn.pallas.plan import kernel_config

    candidates = kernel_config._candidates
    monkeypatch.setattr(kernel_config, "_candidates", lambda *x: (each for each in candidates(*x) if not each.sheared))
    case = oracle.Case(1, 1, 1, 200, 300, captured={"table": torch.randn(499)})
    case.mods = lambda table: (None, lambda s, b, h, i, j: s + table[i - j])
    oracle.check(case, backend="pallas", tiling=SMALL)


def test_gradients_are_float32_sums_and_the_same_each_time():
    table = torch.zeros(2, 3, dtype=torch.bfloat16, requires_grad=True)
    q, k, v = (torch.randn(1, 2, 700, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3))

    def gradient(table, backend):
        out = megattn.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, (i - j) % 3], backend=backend)
        return torch.autograd.grad(out.square().sum(), table)[0]

    want = gradient(table.detach().float().requires_grad_(), "reference")
    assert torch.equal(gradient(table, "blockwise"), gradient(table, "blockwise"))
    torch.testing.assert_close(gradient(table, "blockwise").float(), want, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "blockwise"])
@pytest.mark.parametrize("name", ON_SCORES)
def test_operations_mean_what_they_do_in_torch(name, backend):
    case = oracle.Case(q_len=30, k_len=40, mods=lambda: (None, lambda s, b, h, i, j: ON_SCORES[name](s, i - j)))
    oracle.check(case, backend=backend)


def test_every_operation_in_the_kernel():
    oracle.check(every_operation(), backend="pallas")


@BACKENDS
def test_what_a_mod_makes_of_hidden_and_padded_pairs_does_not_matter(backend):
    def with_guard(guard):
        def build(gain):
            return None, lambda s, b, h, i, j: s * gain[h] * torch.log(guard(1.0 + i - j)) + 1 / (130.0 - i)

        return oracle.causal_case(batch=1, q_len=130, k_len=130, captured={"gain": torch.ones(4)}, mods=build)

    got = oracle.actual(with_guard(lambda x: x), backend=backend)  # NaN above the diagonal, and inf at query 130
    oracle.assert_close(got, oracle.expected(with_guard(lambda x: x.clamp(min=1))), torch.float32)


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
def test_a_mask_follows_its_tensor_with_no_new_trace(backend):
    q, k, v = (torch.randn(2, 1, 384, 8) for _ in range(3))
    length = torch.tensor([0, 300])

    def attend(length, backend):
        mask = masks.causal() | masks.from_mod(lambda b, h, i, j: j < length[b])
        return megattn.attention(q, k, v, mask, backend=backend)

    attend(length, backend)
    misses = traced.cache_info().misses
    for same_or_new in (length.copy_(torch.tensor([384, 130])), torch.tensor([256, 7])):
        i, j = torch.arange(384)[:, None], torch.arange(384)
        want = oracle.dense_attention(q, k, v, (j <= i) | (j < same_or_new[:, None, None, None]))[0]
        torch.testing.assert_close(attend(same_or_new, backend), want)
    assert traced.cache_info().misses == misses


def test_the_kernel_never_reads_tiles_that_a_captured_tensor_empties():
    """NaN in a visited tile would reach the output, even with weights of 0."""
    q, k, v = (torch.randn(2, 1, 512, 8) for _ in range(3))
    document = torch.tensor([[0] * 256 + [1] * 256, [0] * 128 + [1] * 384])
    v[0, :, :256] = v[1, :, :128] = math.nan
    mask = masks.from_mod(lambda b, h, i, j: document[b, i] == document[b, j])
    out = megattn.attention(q, k, v, mask, backend="pallas")
    assert out[0, :, 256:].isfinite().all() and out[1, :, 128:].isfinite().all()


def test_blockwise_scores_little_more_than_a_captured_mask_allows(monkeypatch):
    scored, block = [], scores.Scorer.block
    monkeypatch.setattr(scores.Scorer, "block", lambda *x: scored.append(x[1].shape[1] * x[4].width) or block(*x))
    x, document = torch.randn(1, 1, 4096, 8), torch.arange(4096) // 512
    megattn.attention(x, x, x, masks.from_mod(lambda b, h, i, j: document[i] == document[j]))
    assert sum(scored) == 8 * 512 * 512


def test_a_window_written_as_a_mod_has_the_built_in_ones_tiles():
    axes = Axis.whole(131072, 256), Axis.whole(131072, 128), 0
    mod = masks.from_mod(lambda b, h, i, j: (i >= j) & (i - j <= 1023))
    for got, want in zip(schedule(bound(mod, 131072), *axes), schedule(masks.window(1023), *axes), strict=True):
        np.testing.assert_array_equal(got, want)


NUMBERS = st.recursive(
    st.sampled_from(["i", "j", "(i - j)", "(j - 9)"]),
    lambda x: st.one_of(
        st.builds("({} {} {})".format, x, st.sampled_from("+-*&|^"), x),
        st.builds(
            "({} {})".format, x, st.sampled_from(["// 5", "// -3", "% 8", "% -7", ">> 2", "<< 27", "* 99999999"])
        ),
        st.builds("{}.{}".format, x, st.sampled_from(["abs()", "neg()", "clamp(3, 20)", "abs().sqrt().long()"])),
        st.builds("torch.where({} < 12, {}, {})".format, x, x, x),
        st.builds("({} / 3).floor().long()".format, x),
    ),
    max_leaves=4,
)


@given(NUMBERS, st.sampled_from(["<", "<=", "==", "!="]), NUMBERS, st.sampled_from(["", "* 0.5", ".log()"]))
def test_tiles_called_empty_or_full_are_so(left, comparison, right, change):
    text = f"{left}{change} {comparison} {right}"
    mask = masks.from_mod(eval(f"lambda b, h, i, j: {text}"))
    tiles = mask.to_dense(32).reshape(8, 4, 8, 4)
    offsets, runs = schedule(bound(mask, 32), Axis.whole(32, 4), Axis.whole(32, 4), 0)
    live, full = np.zeros((2, 8, 8), bool)
    for row, (start, stop, full_start, full_stop) in zip(np.repeat(range(8), np.diff(offsets)), runs, strict=True):
        live[row, start:stop], full[row, full_start:full_stop] = True, True
    assert (live >= tiles.any((1, 3))).all() and (full <= tiles.all((1, 3))).all()


@BACKENDS
def test_a_block_mask_keeps_its_own_blocks_in_each_row_and_head(backend):
    partial, full = torch.rand(2, 2, 2, 2, 5, generator=torch.Generator().manual_seed(0)) < 0.4
    lists = [
        x for cells in (partial & ~full, full) for x in (cells.sum(-1).int(), cells.argsort(descending=True).int())
    ]
    block_mask = BlockMask.from_kv_blocks(*lists, (128, 64), lambda b, h, i, j: (i + j) % 3 == h, (200, 300))

    def meaning(b, h, i, j):
        return full[b, h, i // 128, j // 64] | (partial[b, h, i // 128, j // 64] & ((i + j) % 3 == h))

    sizes = {"heads": 2, "kv_heads": 1, "q_len": 200, "k_len": 300}
    got = oracle.actual(oracle.Case(**sizes, mask=masks.from_block_mask(block_mask)), backend=backend)
    oracle.assert_close(got, oracle.expected(oracle.Case(**sizes, mods=lambda: (meaning, None))), torch.float32)


@pytest.mark.parametrize(("q_len", "k_len"), [(256, 256), (200, 256), (5, 300), (40, 40)])
def test_a_created_block_mask_means_its_mod(q_len, k_len):
    block_mask = create_block_mask(lambda b, h, i, j: i >= j - 3, None, None, q_len, k_len, "cpu")
    mask = masks.from_block_mask(block_mask)
    np.testing.assert_array_equal(mask.to_dense(q_len, k_len), np.tri(q_len, k_len, 3, bool))
    with pytest.raises(ValueError, match=rf"for the lengths \({q_len}, {k_len}\), got \(7, 7\)"):
        megattn.attention(*[torch.zeros(1, 1, 7, 8)] * 3, mask)


@pytest.mark.parametrize("heads", [4, 6])
def test_alibi_has_blooms_slopes_and_aligns_with_the_last_key(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    slopes = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    sizes = {"heads": heads, "q_len": 9, "k_len": 30}
    want = oracle.Case(**sizes, mods=lambda: (None, lambda s, b, h, i, j: s - slopes[h] * (i + 21 - j).abs()))
    got = oracle.actual(oracle.Case(**sizes, mods=lambda: (None, mods.Alibi(heads))))
    oracle.assert_close(got, oracle.expected(want), torch.float32)


@pytest.mark.parametrize("sizes", [(32, 128), (10, 50)])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_relative_bias_has_t5s_buckets(bidirectional, sizes):
    from transformers.models.t5.modeling_t5 import T5Attention

    bias, (q, k, v) = mods.RelativeBias(2, *sizes, bidirectional).double(), torch.randn(3, 1, 2, 200, 8).double()
    torch.nn.init.normal_(bias.weight)
    ahead = torch.arange(200) - torch.arange(200)[:, None]
    buckets = T5Attention._relative_position_bucket(ahead, bidirectional, *sizes)
    want = F.scaled_dot_product_attention(q, k, v, bias.weight[buckets].permute(2, 0, 1))
    got = megattn.attention(q, k, v, score_mod=bias)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), bias.weight) for x in (got, want)))


def test_a_config_names_built_ins_and_the_users_functions(tmp_path):
    source = tmp_path / "my mods.py"
    source.write_text("def even(b, h, i, j):\n    return j % 2 == 0\n\ndef double(s, b, h, i, j):\n    return 2 * s\n")

    def layer(**settings):
        torch.manual_seed(0)
        return megattn.SparseSelfAttention(megattn.AttentionConfig(32, 2, **settings))

    x, even = torch.randn(1, 20, 32), masks.blocks(np.indices((20, 20))[1] % 2 == 0, 1)
    named = layer(mask_mod=f"{source}:even", score_mod=f"{source}:double")
    torch.testing.assert_close(named(x), layer(mask=even & masks.causal(), softmax_scale=0.5)(x))
    torch.testing.assert_close(layer(mask_mod="attn_gym.masks:causal_mask", causal=False)(x), layer()(x))
    assert layer(score_mod="alibi").score_mod == mods.Alibi(2)
    learned = layer(score_mod="relative_bias", relative_attention_num_buckets=8)
    learned(x).sum().backward()
    assert dict(learned.named_parameters())["score_mod.weight"].grad.count_nonzero(0).tolist() == [6, 6]
    for settings, words in [
        ({"score_mod": "alibii"}, "one of alibi, relative_bias, or a function named as package.module:function"),
        ({"score_mod": f"{source}:triple"}, "gave no triple"),
        ({"mask_mod": "no_such_module:f"}, "mask_mod is no_such_module:f, which cannot be loaded"),
        ({"relative_attention_num_buckets": 8}, "are for score_mod relative_bias, but score_mod is None"),
    ]:
        with pytest.raises(ValueError, match=words):
            layer(**settings)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


TABLE, HUGE = torch.zeros(2, 30), torch.full((40,), 2**40)


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma cannot be lowered for a value that depends on the score"),
        (lambda s, b, h, i, j: s + torch.atan(i * j), "atan cannot be lowered for a value that depends on query and"),
        (lambda s, b, h, i, j: s if i > j else -s, "cannot branch on a traced value.*use torch.where"),
        (lambda s, b, h, i, j: s + [1, 2][h], "no Python number"),
        (lambda s, b, h, i, j: s + math.exp(h), "no Python number"),
        (lambda s, b, h, i, j: s + torch.rand_like(i / 2), "rand_like cannot be lowered"),
        (lambda s, b, h, i, j: s + (i + 1).add_(1), "add_ cannot be lowered"),
        (lambda s, b, h, i, j: s + TABLE, r"shape \(2, 30\) must be indexed down to one number"),
        (lambda s, b, h, i, j: s + TABLE[h].sum(), r"sum works on a whole row of a captured tensor of shape \(2, 30\)"),
        (lambda s, b, h, i, j: s + TABLE[h, j], r"the key index runs to 39, past dimension 1 of a tensor \(2, 30\)"),
        (lambda s, b, h, i, j: s + TABLE[h, i - j], "an index runs past dimension 1"),
        (lambda s, b, h, i, j: s + TABLE[h, s.long()], "indexing cannot be lowered for a value that depends on the"),
        (lambda s, b, h, i, j: s + (HUGE[i] == HUGE[j]), "32 bits wide, and a captured one is not"),
        (lambda s, b, h, i, j: s + (i * 2654435761 + j) % 7, "32 bits wide, got 2654435761"),
        (lambda s, b, h, i, j: None, "must return a value"),
    ],
)
def test_a_refusal_names_the_op_and_the_users_line(score_mod, words):
    with pytest.raises(ValueError, match=words) as caught:
        megattn.attention(*QKV, score_mod=score_mod)
    assert f"test_mods.py, line {score_mod.__code__.co_firstlineno}: (lambda s, b, h, i, j:" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score_mod": lambda s, b, h, i, j: Straight.apply(s)}, "cannot be changed by an autograd.Function"),
        ({"score_mod": lambda b, h, i, j: i > j}, r"must take the arguments of score_mod\(score, b, h"),
        ({"score_mod": "alibi"}, "score_mod must be a function"),
        ({"score_mod": mods.Alibi(8)}, r"got 2 query heads: use Alibi\(2\)"),
        ({"mask": masks.from_mod(lambda b, h, i, j: i - j)}, "must return a boolean, got int"),
    ],
)
def test_other_misuse_is_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        megattn.attention(*QKV, **options)


@BACKENDS
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (3, 1, 0, 2)])
def test_the_output_is_laid_out_like_the_query(order, backend):
    q = QKV[0].permute(order).contiguous().permute(*np.argsort(order))
    k, v = (x[:1].repeat_interleave(2, 2)[:, :, ::2] for x in QKV[1:])  # one row for all, with gaps
    out = megattn.attention(q, k, v, backend=backend)
    assert out.stride() == q.stride()
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v))


def test_mods_run_in_a_compiled_function():
    slopes = torch.tensor([0.1, 0.2], requires_grad=True)

    def loss(q):
        return megattn.attention(q * 2, *QKV[1:], score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()).sum()

    results = [function(QKV[0]) for function in (torch.compile(loss, backend="aot_eager"), loss)]
    torch.testing.assert_close(*((x, torch.autograd.grad(x, slopes)) for x in results))
