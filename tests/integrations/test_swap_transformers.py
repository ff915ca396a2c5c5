"""Swapped Hugging Face models against the same models with eager attention."""

import copy
import math
import pickle

import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    LEFT_PADDING,
    PADDING,
    POSITIONS,
    TOKENS,
    assert_same,
    build,
    differ,
    generate,
    logits_and_gradients,
    swapped,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.masking_utils import create_causal_mask

import megattn
from megattn import masks
from megattn.backends.pallas.bridges import traced

ONES = torch.ones_like(TOKENS)
ROWS, COLUMNS = torch.arange(10)[:, None], torch.arange(10)


def additive(visible):
    return torch.where(visible, 0.0, torch.finfo(torch.float32).min).expand(3, 1, 10, 10)


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family, backend):
    eager, before = build(family), sum(traced.cache_info()[:2])
    assert_same(logits_and_gradients(swapped(eager, backend=backend)), logits_and_gradients(eager))
    assert (sum(traced.cache_info()[:2]) > before) == (backend == "pallas")


@pytest.mark.parametrize("own", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "llama4_text"])
@pytest.mark.parametrize("layer", [0, 1])
def test_the_other_layers_keep_their_attention_and_their_masks(family, own, layer, monkeypatch):
    stock, calls, attend = build(family, own), [], megattn.attention
    model = swapped(stock, [layer])
    monkeypatch.setattr("megattn.swap.layer.attention", lambda *a, **k: calls.append(1) or attend(*a, **k))
    for real in (PADDING, ONES):
        assert_same(logits_and_gradients(model, real), logits_and_gradients(stock, real))
    assert len(calls) == 2


def test_as_an_attn_implementation(tmp_path):
    eager = build("gemma2")
    eager.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="megattn")
    assert all(layer.swapped for layer in megattn.swap.report(model).layers)
    assert_same(logits_and_gradients(model), logits_and_gradients(eager))
    assert_same(model(TOKENS, position_ids=POSITIONS).logits[:, 4:], eager(TOKENS[:, 4:]).logits)


@pytest.mark.parametrize(
    "changes",
    [{"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}, {"reorder_and_upcast_attn": True}],
)
@pytest.mark.parametrize("layers", [None, [1]])
def test_the_scaling_options_of_gpt2(changes, layers):
    eager = build("gpt2", **changes)
    assert_same(logits_and_gradients(swapped(eager, layers)), logits_and_gradients(eager))


def test_a_sliding_window_of_four_sees_four_keys():
    model = swapped(build("mistral", num_hidden_layers=1))
    attention, hidden = model.model.layers[0].self_attn, torch.zeros(1, 8, 32)
    attend = transformers.AttentionInterface()["megattn"]
    q, v = torch.zeros(1, 1, 8, 8), torch.eye(8)[None, None]
    for mask in (None, transformers.masking_utils.create_sliding_window_causal_mask(model.config, hidden, None, None)):
        out, _ = attend(attention, q, q, v, mask, sliding_window=4)
        assert out[0, 7, 0].tolist() == pytest.approx([0] * 4 + [0.25] * 4)


def test_each_layer_has_its_own_softcap():
    eager = build("gemma2", initializer_range=0.5)
    model = megattn.swap_attention(swapped(eager, [0], softcap=math.inf), [1], softcap=5.0)
    uniform = eager(TOKENS).logits
    for layer, cap in zip(eager.model.layers, (None, 5.0), strict=True):
        layer.self_attn.attn_logit_softcapping = cap
    assert differ(eager(TOKENS).logits, uniform)
    assert_same(logits_and_gradients(model), logits_and_gradients(eager))


def test_autocast_with_the_mixed_dtypes_of_llama():
    eager = build("llama")
    model = swapped(eager)
    with torch.autocast("cpu", torch.bfloat16):
        got = model(TOKENS).logits
    want = eager(TOKENS).logits
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.float(), want, atol=3e-2 * want.abs().max().item(), rtol=0)
    q = torch.zeros(1, 1, 2, 8)
    with pytest.raises(TypeError, match="one dtype"):
        transformers.AttentionInterface()["megattn"](model.model.layers[0].self_attn, q, q, q.bfloat16(), None)


def test_dropout_acts_in_training_only():
    eager = build("gpt2", attn_pdrop=0.5)
    want = eager(TOKENS).logits
    assert_same(swapped(eager)(TOKENS).logits, want)
    assert differ(swapped(eager).train()(TOKENS).logits, want)
    assert_same(swapped(eager, dropout=0.0).train()(TOKENS).logits, want)
    assert_same(swapped(eager, dropout=0.3)(TOKENS).logits, want)


OFFSETS = torch.tensor([0, 4, 10, 14, 20, 24, 30])
DOCUMENTS = {
    "positions": {"use_cache": False},
    "positions and a cache": {"use_cache": True},
    "positions and a mask": {"use_cache": False, "attention_mask": ONES},
    "positions, a mask and a cache": {"use_cache": True, "attention_mask": ONES},
    "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "max_length_q": 6, "max_length_k": 6},
    "segment ids": {"segment_ids": torch.tensor([[7] * 4 + [3] * 6])},
    "seq_idx": {"seq_idx": torch.tensor([[0] * 4 + [1] * 6] * 3)},
}


@pytest.mark.parametrize("layers", [None, [0]])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "llama4_text"])
@pytest.mark.parametrize("kind", DOCUMENTS)
def test_packed_documents_equal_their_runs_alone(kind, family, layers):
    eager = build(family, **({"attention_chunk_size": 3} if family == "llama4_text" else {}))
    # RoPE needs no restart, so there the other descriptions are seen to work by themselves.
    positions = POSITIONS if "positions" in kind or family != "gemma2" else None
    got = swapped(eager, layers)(TOKENS, position_ids=positions, **DOCUMENTS[kind]).logits
    assert_same(got, torch.cat([eager(part).logits for part in TOKENS.split([4, 6], 1)], 1))


def test_padding_within_and_around_packed_documents():
    eager = build("llama")
    real, positions = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 1, 0, 0]]), torch.tensor([[1, 0, 1, 0, 2, 0, 1, 2, 0, 0]])
    got = swapped(eager)(TOKENS[:1], attention_mask=real, position_ids=positions).logits
    for document in ([1, 2, 4], [5, 6, 7]):
        assert_same(got[:, document], eager(TOKENS[:1, document]).logits)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("real", [None, ONES], ids=["no mask", "all ones"])
@pytest.mark.parametrize("cuts", [(4, 10), (2, 7, 8, 10)])
def test_documents_stay_apart_when_fed_through_a_cache_in_pieces(static, real, cuts):
    eager = build("gemma2")
    model = swapped(eager)
    cache = transformers.StaticCache(model.config, 12) if static else transformers.DynamicCache(config=model.config)
    pieces = []
    for start, stop in zip((0, *cuts), cuts, strict=False):
        inputs = {"position_ids": POSITIONS[:, start:stop], "attention_mask": None if real is None else real[:, :stop]}
        with torch.no_grad():
            pieces.append(model(TOKENS[:, start:stop], cache=cache, **inputs).logits)
    assert_same(torch.cat(pieces, 1)[:, 4:], eager(TOKENS[:, 4:]).logits)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("layers", [None, [1]])
@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text"])
def test_generate(family, layers, cache):
    eager = build(family, **({"sliding_window": 12} if family == "qwen2" else {}))  # that one fills on the way
    assert_same(generate(swapped(eager, layers), cache_implementation=cache), generate(eager))


@pytest.mark.parametrize("layers", [None, [0, 2]])
def test_gemma_4_with_layers_that_share_keys(layers):
    """Those layers compute only the queries whose logits are kept."""
    eager = build("gemma4_text")
    model = swapped(eager, layers)
    assert_same(logits_and_gradients(model), logits_and_gradients(eager))
    for cache in (None, "static"):
        assert_same(generate(model, cache_implementation=cache), generate(eager))
    alone = torch.cat([eager(part).logits for part in TOKENS.split([4, 6], 1)], 1)
    assert_same(model(TOKENS, position_ids=POSITIONS, logits_to_keep=7).logits, alone[:, 3:])
    narrow = swapped(eager, layers, mask=masks.causal() & masks.chunked(3))
    assert_same(narrow(TOKENS, logits_to_keep=2).logits, narrow(TOKENS).logits[:, 8:])


def test_generate_on_pallas_traces_once_for_all_steps_of_a_static_cache():
    eager, before = build("llama"), traced.cache_info().misses
    assert_same(generate(swapped(eager, backend="pallas"), cache_implementation="static"), generate(eager))
    assert traced.cache_info().misses - before <= 2  # the prompt, and a step


@pytest.mark.parametrize("options", [{"real": PADDING}, {"num_beams": 2}], ids=["right padding", "beams"])
def test_other_ways_to_generate(options):
    eager = build("gemma2")
    assert_same(generate(swapped(eager), **options), generate(eager, **options))


def tilt(score, b, h, q_idx, kv_idx):
    return score + 0.1 * (h + 1) * (q_idx % 3) * (kv_idx % 4)


OVERRIDES = {
    "window": ({"mask": masks.window(2)}, lambda i, j: (j <= i) & (i - j <= 2)),
    "chunks": ({"mask": masks.causal() & masks.chunked(3)}, lambda i, j: (j <= i) & (i // 3 == j // 3)),
    "score_mod": ({"score_mod": tilt}, lambda i, j: (j <= i) & (i - j < 4)),
}


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("name", OVERRIDES)
def test_overrides_see_true_positions_while_generating(name, family, cache):
    overrides, allows = OVERRIDES[name]
    eager = build(family)
    got = generate(swapped(eager, **overrides), real=ONES, cache_implementation=cache)

    i, j = torch.arange(13)[:, None], torch.arange(13)
    visible = j <= i if (name, family) == ("score_mod", "llama") else allows(i, j)
    bias = tilt(0, 0, torch.arange(4)[:, None, None], i, j) if name == "score_mod" else torch.zeros(1, 1, 1)
    tokens = torch.cat([TOKENS, got.index_fill(-1, torch.tensor(2), -math.inf).argmax(-1)[:, :3]], 1)
    assert_same(got, eager(tokens, attention_mask=torch.where(visible, bias, -1e30)[None]).logits[:, 9:])


def test_a_mask_override_replaces_the_pattern_and_keeps_the_padding():
    eager = build("mistral")
    visible = ((COLUMNS <= ROWS) | (PADDING.cumsum(1) <= 5)[:, None, None]) & PADDING.bool()[:, None, None]
    got = logits_and_gradients(swapped(eager, mask=masks.causal() | masks.prefix(5)))
    assert_same(got, logits_and_gradients(eager, attention_mask=additive(visible)))


def test_an_override_wider_than_the_sliding_cache_is_refused():
    eager = build("mistral")
    model = swapped(eager, mask=masks.causal())
    with pytest.raises(ValueError, match=r"causal\(\) looks back further than the 3 keys.*DynamicCache"):
        generate(model)
    assert_same(generate(model, cache=transformers.DynamicCache()), generate(build("mistral", sliding_window=None)))


DENSE = {
    "documents": additive((COLUMNS <= ROWS) & ((COLUMNS < 4) == (ROWS < 4))),
    "padding alone": torch.where(PADDING.bool(), 0.0, -math.inf)[:, None, None],
    "irregular": additive(
        (torch.rand(3, 1, 10, 10, generator=torch.Generator().manual_seed(0)) < 0.5) | (COLUMNS == ROWS)
    ),
    "bias": additive(COLUMNS <= ROWS) + torch.randn(1, 4, 10, 10, generator=torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize("kind", DENSE)
def test_four_dimensional_masks(kind):
    eager = build("mistral")
    want = logits_and_gradients(eager, attention_mask=DENSE[kind])
    assert_same(logits_and_gradients(swapped(eager), attention_mask=DENSE[kind]), want)
    if kind != "bias":
        assert_same(logits_and_gradients(swapped(eager), attention_mask=DENSE[kind] == 0), want)


def test_a_dense_mask_that_changes_in_place_is_read_again():
    eager, dense = build("llama"), additive(COLUMNS <= ROWS).clone()
    model = swapped(eager)
    model(TOKENS, attention_mask=dense)
    dense[:, :, 4:, :4] = -1e30
    assert_same(model(TOKENS, attention_mask=dense).logits, eager(TOKENS, attention_mask=dense).logits)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda b, h, q, k: k < 5},
        {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0},
        {"and_mask_function": lambda b, h, q, k: k > q - 3},
        {"block_sequence_ids": torch.tensor([[-1] * 4 + [0] * 3 + [-1] * 3] * 3)},
    ],
    ids=["or", "and", "and a window", "blocks"],
)
def test_overlays_on_the_mask_function(overlay):
    def run(model):
        mask = create_causal_mask(model.config, torch.zeros(3, 10, 32), LEFT_PADDING, None, **overlay)
        return logits_and_gradients(model, LEFT_PADDING, attention_mask=mask)

    eager = build("llama")
    assert differ(run(eager)["logits"], logits_and_gradients(eager, LEFT_PADDING)["logits"])
    assert_same(run(swapped(eager)), run(eager))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_decoder_asked_to_be_bidirectional(family):
    eager = build(family)
    want = logits_and_gradients(eager, is_causal=False)
    assert differ(want["logits"], logits_and_gradients(eager)["logits"])
    assert_same(logits_and_gradients(swapped(eager), is_causal=False), want)


def test_an_encoder():
    eager = build("bert", auto=transformers.AutoModelForMaskedLM, intermediate_size=32)
    assert_same(logits_and_gradients(swapped(eager)), logits_and_gradients(eager))


SEQ2SEQ = {
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 1},
}


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_cross_attention_and_position_biases(family):
    eager = build(family, auto=transformers.AutoModelForSeq2SeqLM, **SEQ2SEQ[family])
    model, inputs = swapped(eager), {"decoder_input_ids": TOKENS.flip(1)}
    assert_same(logits_and_gradients(model, **inputs), logits_and_gradients(eager, **inputs))
    for cache in (None, "static"):
        assert_same(generate(model, cache_implementation=cache), generate(eager))
    with pytest.raises(ValueError, match="mask override is for self-attention"):
        swapped(eager, mask=masks.causal())


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size] + [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)])
        return result


@pytest.mark.parametrize("layers", [None, [0]])
def test_only_a_partly_swapped_model_builds_a_square_mask(layers):
    length, model = 2048, swapped(build("gemma2", num_attention_heads=2), layers)
    tokens, positions = torch.ones(1, length, dtype=torch.long), torch.arange(length)[None] % 700
    with torch.no_grad(), LargestTensor() as largest:
        model(tokens, position_ids=positions, use_cache=False)
        model(tokens, position_ids=positions, attention_mask=(torch.arange(length) < 2000)[None])
    assert (largest.size >= length**2) == (layers is not None)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"head_mask": torch.ones(2, 4)}, "passed head_mask"),
        ({"segment_ids": torch.zeros(3, 9, dtype=torch.long)}, r"segment_ids must have shape \(3, 10\)"),
        ({"segment_ids": torch.zeros(3, 10)}, "segment_ids must be a tensor of integers"),
        ({"cu_seq_lens_q": OFFSETS}, "cu_seq_lens_k is missing"),
        ({"cu_seq_lens_q": OFFSETS * 2, "cu_seq_lens_k": OFFSETS * 2}, "at most the 30 tokens"),
        ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS[::2]}, "must equal cu_seq_lens_k"),
        ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "segment_ids": ONES}, "pass only one"),
        ({"attention_mask": torch.zeros(3, 1, 10, 9)}, r"broadcasts to \(3, 4, 10, 10\)"),
        ({"attention_mask": torch.ones(3, 1, 10, 10, dtype=torch.long)}, "boolean or additive"),
    ],
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_what_a_call_cannot_honour_is_refused(family, inputs, words):
    eager = build(family)
    model = swapped(eager)
    with pytest.raises((ValueError, TypeError), match=words):
        model(TOKENS, **inputs)
    assert_same(model(TOKENS).logits, eager(TOKENS).logits)


def test_a_family_that_computes_with_its_mask_is_refused():
    with pytest.raises(ValueError, match="computes with its dense attention mask"):
        build("bloom", "megattn")(TOKENS)


def test_a_single_block_swapped_alone_reads_the_masks_of_its_model():
    eager = build("llama")
    model = copy.deepcopy(eager)
    megattn.swap_attention(model.model.layers[1])
    assert [layer.swapped for layer in megattn.swap.report(model).layers] == [False, True]
    assert_same(logits_and_gradients(model), logits_and_gradients(eager))
    assert_same(generate(model, cache_implementation="static"), generate(eager))


@pytest.mark.parametrize("way", ["from_config", "set_attn_implementation", "pickle"])
def test_naming_the_implementation_is_a_whole_swap(way):
    """GPT-2 has learned positions, which only a whole swap restarts."""
    config = transformers.GPT2Config(vocab_size=13, n_embd=8, n_layer=2, n_head=2, initializer_range=0.5)
    named = {"attn_implementation": "sdpa" if way == "set_attn_implementation" else "megattn"}
    model = transformers.AutoModelForCausalLM.from_config(config, **named).eval()
    if way == "set_attn_implementation":
        model.set_attn_implementation("megattn")
    model = pickle.loads(pickle.dumps(model)) if way == "pickle" else model
    tokens, ids = torch.arange(12)[None], torch.tensor([[0] * 5 + [1] * 7])
    packed = torch.compile(model, backend="eager", fullgraph=True)(tokens, segment_ids=ids, use_cache=False).logits
    torch.testing.assert_close(packed[:, 5:], megattn.swap.restore(model)(tokens[:, 5:]).logits, atol=1e-4, rtol=0)


def test_a_config_that_was_switched_behind_the_models_back_is_refused():
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=13, n_embd=8, n_layer=1, n_head=2))
    model.config._attn_implementation = "megattn"
    with pytest.raises(ValueError, match=r"never switched to it.*set_attn_implementation"):
        model(torch.arange(5)[None])
