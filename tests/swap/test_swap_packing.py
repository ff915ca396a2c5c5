"""A packed document gives what it gives alone, or the call is refused, whatever else the model is made of."""

import pytest
import torch
import transformers
from tiny_models import GROUPED, PADDING, POSITIONS, TOKENS, assert_same, build, differ, generate, swapped

import megattn
from megattn import masks
from megattn.swap.segment_ids import context_in

ONES = torch.ones_like(TOKENS)
IDS = torch.tensor([[0] * 4 + [1] * 6])
OFFSETS = torch.tensor([0, 4, 10, 14, 20, 24, 30])
PACKED = {
    "segment ids": {"segment_ids": IDS},
    "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
    "positions": {"position_ids": POSITIONS, "use_cache": False},
    "positions and a mask": {"position_ids": POSITIONS, "attention_mask": ONES},
}
STREAMING = masks.window(1) | (masks.causal() & masks.prefix(2))
SMALL = {"intermediate_size": 32}
TUNED = {"no_rope_layers": [1, 0], "floor_scale": 2, "attn_scale": 1.0, "attention_chunk_size": 3}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 3}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_d_ssm": 64, "mamba_chunk_size": 4}


def alone(model):
    return torch.cat([model(part).logits for part in TOKENS.split([4, 6], 1)], 1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama4_text", TUNED),
        ("stablelm", {**SMALL, "num_key_value_heads": 2}),  # it hands no keywords down to its attention
        ("persimmon", SMALL),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2}),
        ("ctrl", {"dff": 32}),
        ("ministral3", {**GROUPED, "rope_parameters": {**YARN, "llama_4_scaling_beta": 1.0}}),
    ],
)
def test_documents_are_parted(family, changes):
    eager = build(family, **changes)
    want = alone(eager)
    for model in (swapped(eager), build(family, "megattn", **changes)):
        for inputs in PACKED.values():
            assert_same(model(TOKENS, **inputs).logits, want)


def test_positions_restart_where_the_model_starts_them_and_skip_padding():
    eager = build("roberta", is_decoder=True, **SMALL)
    real = torch.tensor([[0] + [1] * 9] * 3)
    got = swapped(eager)(TOKENS, attention_mask=real, segment_ids=IDS).logits
    assert_same(got[:, 1:], torch.cat([eager(part).logits for part in TOKENS[:, 1:].split([3, 6], 1)], 1))


def encoder(family, **changes):
    return build(family, auto=transformers.AutoModelForMaskedLM, **SMALL | changes)


@pytest.mark.parametrize(("family", "changes"), [("modernbert", {"local_attention": 4}), ("layoutlm", {})])
def test_an_encoder_that_hands_no_positions_down_parts_its_documents(family, changes):
    eager = encoder(family, **changes)
    assert_same(swapped(eager)(TOKENS, position_ids=POSITIONS, attention_mask=ONES).logits, alone(eager))
    inputs = {"position_ids": torch.arange(10) * PADDING, "attention_mask": PADDING}
    assert_same(*(x(TOKENS, **inputs).logits[PADDING.bool()] for x in (swapped(eager), eager)))


def test_embeddings_that_look_at_other_tokens_are_refused():
    with pytest.raises(ValueError, match=r"MobileBertEmbeddings\) carries state"):
        swapped(encoder("mobilebert", embedding_size=16, intra_bottleneck_size=16))(TOKENS, segment_ids=IDS)
    eager = encoder("esm", token_dropout=True, mask_token_id=2)
    assert_same(swapped(eager)(TOKENS, segment_ids=IDS).logits, alone(eager))
    with pytest.raises(ValueError, match="token_dropout scales"):
        swapped(eager)(TOKENS.index_fill(1, torch.tensor(1), 2), segment_ids=IDS)


def test_experts_with_a_capacity_are_refused_once_a_row_can_exceed_it():
    def run(capacity):
        sizes = {"d_kv": 8, "d_ff": 8, "num_experts": 2, "num_sparse_encoder_layers": 2, "expert_capacity": capacity}
        eager = build("switch_transformers", auto=transformers.AutoModel, num_decoder_layers=1, **sizes).encoder
        want = torch.cat([eager(part)[0] for part in TOKENS.split([4, 6], 1)], 1)
        return swapped(eager)(TOKENS, segment_ids=IDS)[0], want

    assert_same(*run(10))
    with pytest.raises(ValueError, match="shares its experts' capacity"):
        run(9)


def test_llama_4_keeps_documents_apart_through_its_inner_model_and_through_a_cache():
    eager = build("llama4_text", **TUNED)
    model, want = swapped(eager), alone(eager)
    assert_same(model.forward(TOKENS, **PACKED["positions and a mask"]).logits, want)
    for by_ids in (False, True):
        cache, pieces = transformers.DynamicCache(config=model.config), []
        for start, stop in ((0, 6), (6, 8), (8, 10)):
            ids = {"segment_ids": IDS[:, :stop]} if by_ids else {"position_ids": POSITIONS[:, start:stop]}
            pieces.append(model(TOKENS[:, start:stop], cache=cache, **ids).logits)
        assert_same(torch.cat(pieces, 1), want)
    gap = ONES.index_fill(1, torch.tensor(2), 0)
    assert_same(generate(model, real=gap), generate(eager, real=gap))
    assert_same(generate(model), generate(eager))


def test_an_unswapped_layer_of_llama_4_is_refused_only_once_its_temperature_rises():
    with pytest.raises(ValueError, match="attn_temperature_tuning counts along the whole row in layer 1"):
        swapped(build("llama4_text", **TUNED), [0])(TOKENS, segment_ids=IDS)
    eager = build("llama4_text", **TUNED | {"floor_scale": 11})
    assert_same(swapped(eager, [0])(TOKENS, segment_ids=IDS).logits, alone(eager))


def test_checkpointing_recomputes_the_first_call_of_a_loaded_model_with_its_own_documents():
    eager, model = build("llama4_text", **TUNED), build("llama4_text", "megattn", **TUNED).train()
    model.activation_checkpointing_enable()
    (model(TOKENS, **PACKED["positions and a mask"]).logits.sin() + model(TOKENS).logits.cos()).sum().backward()
    (alone(eager).sin() + eager(TOKENS).logits.cos()).sum().backward()
    assert_same(*({name: x.grad for name, x in each.named_parameters()} for each in (model, eager)))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3_next", {}, r"layers\.0\.linear_attn \(Qwen3NextGatedDeltaNet\) carries state"),
        ("falcon_h1", GROUPED | MAMBA, r"layers\.0\.mamba .* carries state"),
        ("lfm2", {**GROUPED, "full_attn_idxs": [1]}, r"layers\.0\.conv .* carries state"),
        (
            "bart",
            {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 8},
            r"embed_positions \(.*\) counts",
        ),
    ],
)
@pytest.mark.parametrize("how", ["swapped", "loaded"])
def test_a_model_that_cannot_part_documents_refuses_them_and_takes_all_else(family, changes, words, how):
    eager = build(family, **changes)
    model = swapped(eager) if how == "swapped" else build(family, "megattn", **changes)
    for kind in ("segment ids", "positions", "positions and a mask"):
        with pytest.raises(ValueError, match=f"packs documents.*{words}.*a row of its own"):
            model(TOKENS, **PACKED[kind])
    want, real = eager(TOKENS, attention_mask=PADDING).logits, PADDING.bool()
    assert_same(model(TOKENS, attention_mask=PADDING, segment_ids=PADDING - 1).logits[real], want[real])
    assert_same(model(TOKENS, segment_ids=-IDS).logits[:, :4], eager(TOKENS[:, :4]).logits)
    assert_same(generate(model), generate(eager))


def test_a_recurrent_layer_also_ignores_a_dense_mask_and_negative_ids_and_a_new_document_in_the_cache():
    model, causal = swapped(build("qwen3_next")), torch.ones(1, 1, 10, 10, dtype=torch.bool).tril()
    cache = model(TOKENS).cache
    for inputs in (
        {"attention_mask": causal & (IDS == IDS.T)},
        {"attention_mask": causal.triu(-2) & (IDS == IDS.T)},
        {"segment_ids": IDS - 1},
        {"position_ids": torch.arange(10)[None], "cache": cache},
    ):
        with pytest.raises(ValueError, match="carries state"):
            model(TOKENS, **inputs)
    assert_same(model(TOKENS, attention_mask=causal).logits, build("qwen3_next")(TOKENS).logits)


def test_a_block_that_was_swapped_alone_refuses_documents_that_the_other_blocks_would_mix():
    model = build("llama")
    megattn.swap_attention(model.model.layers[1])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"only 1 of the \d layers in its config were swapped together"):
            model(TOKENS, segment_ids=IDS)
    assert_same(model(TOKENS, **PACKED["positions"]).logits, alone(build("llama")))


def test_a_model_that_was_switched_back_refuses_segment_ids():
    model = swapped(build("llama"))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="would ignore segment_ids"):
        model(TOKENS, segment_ids=IDS)


@pytest.mark.parametrize(
    ("kind", "limit", "parted"),
    [("dynamic", 6, True), ("dynamic", 5, False), ("longrope", 6, True), ("longrope", 5, False), ("longrope", 3, True)],
)
def test_rope_that_depends_on_the_length_is_refused_only_where_the_documents_disagree(kind, limit, parted):
    rope = {"rope_type": kind, "rope_theta": 10.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": limit, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    eager = build("llama", rope_parameters=rope, max_position_embeddings=limit)
    model, want = swapped(eager), alone(eager)
    if parted:
        assert_same(model(TOKENS, segment_ids=IDS).logits, want)
    else:
        assert differ(eager(TOKENS, **PACKED["positions"]).logits, want)
        with pytest.raises(ValueError, match=f"rope_type '{kind}'.*over {limit} tokens"):
            model(TOKENS, segment_ids=IDS)


def test_a_model_without_attention_cannot_be_loaded_as_megattn():
    with pytest.raises(ValueError, match="MambaModel has no attention for megattn"):
        build("mamba", "megattn")


@pytest.mark.parametrize("mask", [STREAMING, masks.causal() & masks.chunked(3)], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_override_counts_from_the_start_of_each_document(family, mask):
    model = swapped(build(family), mask=mask)
    for inputs in PACKED.values():
        assert_same(model(TOKENS, **inputs).logits, alone(model))
    assert_same(generate(model)[:1], generate(model, TOKENS[:1, 3:], ONES[:1, 3:]))


@pytest.mark.parametrize("given", ["segment_ids", "position_ids", "attention_mask"])
def test_chunks_count_the_keys_that_a_sliding_cache_has_dropped(given):
    model, ids = swapped(build("mistral"), mask=masks.causal() & masks.chunked(3)), torch.tensor([[0] * 2 + [1] * 8])
    cache, pieces = transformers.DynamicCache(config=model.config), []
    for start, stop in ((0, 5), (5, 7), (7, 8), (8, 9), (9, 10)):
        inputs = {"segment_ids": ids[:, :stop], "attention_mask": ids[:, :stop].expand(3, -1)}
        inputs["position_ids"] = torch.tensor([[0, 1, *range(8)]])[:, start:stop]
        pieces.append(model(TOKENS[:, start:stop], cache=cache, **{given: inputs[given]}).logits)
    assert_same(torch.cat(pieces, 1)[:, 2:], model(TOKENS[:, 2:]).logits)


def test_positions_that_branch_off_a_prompt_do_not_overrule_the_mask():
    def shared(b, h, q_idx, kv_idx):
        return (kv_idx <= q_idx) & ((kv_idx < 4) | ((kv_idx < 7) == (q_idx < 7)))

    eager, positions = build("llama"), torch.tensor([[0, 1, 2, 3, 4, 5, 6, 4, 5, 6]])
    model = swapped(eager, mask=masks.from_mod(shared))
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(8, 2, mask=masks.from_mod(shared)))
    for call in (lambda: model(TOKENS, position_ids=positions), lambda: layer(torch.ones(1, 10, 8), None, positions)):
        with pytest.raises(ValueError, match=r"position_ids fall back.*pass segment_ids"):
            call()
    got = model(TOKENS, position_ids=positions, segment_ids=IDS * 0).logits
    assert_same(got[:, 7:], eager(TOKENS[:, [0, 1, 2, 3, 7, 8, 9]]).logits[:, 4:])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_model_of_real_size_is_tried_without_its_weights(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    context = context_in(megattn.swap_attention(model).base_model)
    assert [x.kind for x in context.leaks] == ["positions"] * (family == "gpt2")


def test_a_model_whose_copy_cannot_run_is_tried_itself(monkeypatch):
    monkeypatch.setattr("megattn.swap.stand_in._copied", None)
    for family in ("llama", "gpt2"):
        assert_same(swapped(build(family))(TOKENS, segment_ids=IDS).logits, alone(build(family)))
    with pytest.raises(ValueError, match="carries state"):
        swapped(build("qwen3_next"))(TOKENS, segment_ids=IDS)
