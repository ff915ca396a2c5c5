"""SparseSelfAttention against a float64 layer written out head by head and document by document."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megattn import AttentionConfig, SparseSelfAttention, masks
from megattn.core.positions import positions_from_segments

LENGTH = 21
IDS = torch.tensor([[5] * 6 + [0] * 12 + [-1] * 3, [2] * 4 + [9] * 8 + [2] * 9])  # padding, and a split document


def make_layer(**settings):
    torch.manual_seed(0)
    config = AttentionConfig(**{"hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2, **settings})
    layer = SparseSelfAttention(config).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def make_hidden(batch=2, length=LENGTH):
    return torch.randn(batch, length, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def counted(ids):
    return [[row[:index].count(value) for index, value in enumerate(row)] for row in ids]


def rope(x, positions, settings):
    """Each pair of channels is a complex number, multiplied by one of unit length."""
    channels = int(x.shape[1] * settings.get("rotary_percent", 1))
    out = x.clone()
    for pair in range(channels // 2):
        a, b = (2 * pair, 2 * pair + 1) if settings.get("rotary_interleaved") else (pair, pair + channels // 2)
        angle = positions.double() / settings.get("rotary_base", 10000) ** (2 * pair / channels)
        turned = torch.complex(x[:, a], x[:, b]) * torch.exp(1j * angle)
        out[:, a], out[:, b] = turned.real, turned.imag
    return out


def reference_row(layer, settings, sees, hidden, ids, positions):
    groups, size = settings.get("num_query_groups", 2) or 4, settings.get("kv_channels", 8)
    per_group, length = 4 // groups, len(hidden)
    fused = hidden @ layer.linear_qkv.weight.T
    if settings.get("add_qkv_bias") or settings.get("add_bias_linear"):
        fused = fused + layer.linear_qkv.bias
    slots = fused.split(size, dim=1)
    at = counted([ids])[0] if settings.keys() & {"chunk_size", "mask"} and "causal" not in settings else range(length)
    pairs = list(zip(at, ids, strict=True))
    visible = torch.tensor([[bool(sees(i, j) and a == b >= 0) for j, b in pairs] for i, a in pairs])
    heads = []
    for head in range(4):
        first = head // per_group * (per_group + 2)
        q, k, v = slots[first + head % per_group], slots[first + per_group], slots[first + per_group + 1]
        if settings.get("qk_layernorm"):
            epsilon = settings.get("layernorm_epsilon", 1e-5)
            q = q / (q.square().mean(1, keepdim=True) + epsilon).sqrt() * layer.q_layernorm.weight
            k = k / (k.square().mean(1, keepdim=True) + epsilon).sqrt() * layer.k_layernorm.weight
        scores = rope(q, positions, settings) @ rope(k, positions, settings).T
        scores = scores * settings.get("softmax_scale", size**-0.5)
        if cap := settings.get("softcap"):
            scores = cap * (scores / cap).tanh()
        weights = scores.exp() * visible
        sink = layer.sinks[head].exp() if settings.get("learnable_sinks") else 0
        heads.append(weights @ v / (weights.sum(1, keepdim=True) + sink + ~visible.any(1, keepdim=True)))
    out = torch.cat(heads, 1) @ layer.linear_proj.weight.T
    return out + layer.linear_proj.bias if settings.get("add_bias_linear") else out


def causal(i, j):
    return j <= i


@pytest.mark.parametrize(
    ("settings", "sees"),
    [
        ({}, causal),
        ({"num_query_groups": None, "rotary_percent": 0, "backend": "reference"}, causal),
        ({"num_query_groups": 1, "kv_channels": 12, "softmax_scale": 0.1, "add_qkv_bias": True}, causal),
        ({"rotary_interleaved": True, "rotary_percent": 0.5, "rotary_base": 50, "add_bias_linear": True}, causal),
        ({"rotary_percent": 0.5, "qk_layernorm": True, "layernorm_epsilon": 0.1}, causal),
        ({"softcap": 1.5, "learnable_sinks": True}, causal),
        ({"window_size": [3, 0]}, lambda i, j: i - 3 <= j <= i),
        ({"window_size": (3, -1)}, lambda i, j: i - 3 <= j <= i),
        ({"window_size": (-1, 2), "causal": False}, lambda i, j: j <= i + 2),
        ({"window_size": (2, -1), "causal": False}, lambda i, j: j >= i - 2),
        ({"causal": False}, lambda i, j: True),
        ({"chunk_size": 5}, lambda i, j: j <= i and i // 5 == j // 5),
        ({"mask": masks.causal() | masks.prefix(4)}, lambda i, j: j <= i or j < 4),
        ({"mask": masks.window(2, 2), "causal": True}, lambda i, j: i - 2 <= j <= i),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_output_and_gradients_match_the_reference(settings, sees):
    layer, hidden = make_layer(**settings), make_hidden().requires_grad_()
    rows = zip(hidden, IDS.tolist(), torch.tensor(counted(IDS.tolist())), strict=True)
    want = torch.stack([reference_row(layer, settings, sees, *row) for row in rows])
    got = layer(hidden, IDS)
    torch.testing.assert_close(got, want)
    leaves, cotangent = [hidden, *layer.parameters()], torch.randn_like(want)
    torch.testing.assert_close(
        torch.autograd.grad(got, leaves, cotangent), torch.autograd.grad(want, leaves, cotangent)
    )


def test_positions_with_gaps_are_used_as_given_and_stay_one_document():
    layer, hidden, positions = make_layer(), make_hidden(1), torch.arange(LENGTH) ** 2
    want = reference_row(layer, {}, causal, hidden[0], [0] * LENGTH, positions)
    torch.testing.assert_close(layer(hidden, position_ids=positions[None])[0], want)


def test_packed_positions_alone_keep_documents_apart():
    layer, hidden = make_layer(), make_hidden(length=10)
    packed = layer(hidden, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5]]))
    torch.testing.assert_close(packed, torch.cat([layer(hidden[:, :4]), layer(hidden[:, 4:])], 1))


@given(st.lists(st.sampled_from([-1, 0, 1, 7, 2**40]), min_size=1, max_size=70))
def test_positions_count_within_each_document(ids):
    assert positions_from_segments(torch.tensor([ids, ids[::-1]])).tolist() == counted([ids, ids[::-1]])


@pytest.mark.parametrize("setting", ["attention_dropout", "output_dropout"])
def test_dropout_acts_only_in_training(setting):
    layer, plain = make_layer(**{setting: 0.5}), make_layer()(make_hidden())
    assert (layer(make_hidden()) - plain).abs().mean() > 0.1
    torch.testing.assert_close(layer.eval()(make_hidden()), plain)


@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16_keeps_far_positions_exact(autocast):
    layer, hidden = make_layer(qk_layernorm=True, softmax_scale=4.0), make_hidden()
    positions = torch.arange(LENGTH)[None] + 50_000
    want = layer(hidden, position_ids=positions)
    dtype = torch.float32 if autocast else torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got = layer.to(dtype)(hidden.to(dtype), position_ids=positions)
    assert got.dtype == torch.bfloat16
    assert (got - want).norm() < 0.03 * want.norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_attention_heads": 5}, "num_attention_heads 5 must divide hidden_size 32"),
        ({"num_query_groups": 3}, "num_query_groups 3 must divide num_attention_heads 4"),
        ({"num_query_groups": 0}, "num_query_groups must be an integer of at least 1.*got 0"),
        ({"hidden_size": 32.0}, "hidden_size must be an integer.*got 32.0"),
        ({"softcap": -1}, "softcap must be a positive.*got -1"),
        ({"softcap": float("nan")}, "softcap.*got nan"),
        ({"softcap": True}, "softcap.*got True"),
        ({"attention_dropout": 1}, "attention_dropout.*below 1, got 1"),
        ({"window_size": 128}, r"window_size must be a pair \[left, right\].*got 128"),
        ({"window_size": (4, 4)}, r"window_size \[4, 4\].*set causal to false"),
        ({"kv_channels": 7}, "head size 7 is 7 channels"),
        ({"qk_layernorm": "no"}, "qk_layernorm must be true or false, got 'no'"),
        ({"backend": "flash"}, "backend must be one of.*'flash'"),
        ({"mask": "causal"}, "mask must be a Mask"),
        ({"mask": masks.per_head([masks.causal()] * 3)}, "3 masks for 4 query heads"),
    ],
)
def test_bad_settings_are_refused_by_value(settings, message):
    with pytest.raises(ValueError, match=message):
        make_layer(**settings)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"hidden": torch.zeros(2, LENGTH, 16)}, r"\[batch, length, 32\], got \(2, 21, 16\)"),
        ({"segment_ids": IDS[:, :5]}, r"segment_ids must have shape \(2, 21\).*got \(2, 5\)"),
        ({"segment_ids": IDS >= 0}, "segment_ids must be a tensor of integers, got torch.bool"),
        ({"position_ids": IDS.float()}, "position_ids must be a tensor of integers, got torch.float32"),
    ],
)
def test_bad_inputs_are_refused_by_value(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_layer()(**{"hidden": make_hidden(), **inputs})


def test_configs_and_the_command_line_load_without_torch():
    code = "import sys, megattn.cli, megattn.layers.config, megattn.cli.train; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nan_in_a_padded_token_reaches_no_weight():
    layer = SparseSelfAttention(AttentionConfig(32, 4, qk_layernorm=True, add_bias_linear=True))
    clean, ids = torch.randn(1, 6, 32), torch.tensor([[-1, 0, 0, 0, 0, -1]])
    spoiled = clean.masked_fill(ids[..., None] < 0, torch.nan)
    got, want = layer(spoiled, ids)[:, 1:5], layer(clean[:, 1:5])
    torch.testing.assert_close(
        *((x, torch.autograd.grad(x.square().sum(), list(layer.parameters()))) for x in (got, want))
    )
