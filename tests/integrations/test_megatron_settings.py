"""AttentionConfig from the YAML of NeMo and Megatron."""

from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from megattn import AttentionConfig, masks

NEMO = """
run: {width: 64, never_read: "${oc.env:MEGATTN_NO_SUCH_VARIABLE}"}
model:
  hidden_size: ${run.width}
  num_attention_heads: 8
  num_query_groups: 2
  kv_channels: null
  attention_dropout: 0.0
  bias: false
  qkv_bias: true
  layernorm_epsilon: 1e-6
  position_embedding_type: rope
  rotary_percentage: 0.5
  rotary_base: 1000000
  window_size: [3, 0]
  apply_query_key_layer_scaling: true
  data: {data_prefix: "???"}
"""
SIZES = {"hidden_size": 64, "num_attention_heads": 8, "position_embedding_type": "rope"}


def test_a_nemo_file_its_tree_and_its_block(tmp_path):
    (path := tmp_path / "gpt.yaml").write_text(NEMO)
    want = AttentionConfig(
        64, 8, 2, window_size=(3, 0), add_qkv_bias=True, layernorm_epsilon=1e-6, rotary_base=1e6, rotary_percent=0.5
    )
    for source in (path, str(path), OmegaConf.load(path), OmegaConf.load(path).model):
        assert AttentionConfig.from_megatron(source) == want
    assert want.build_mask().to_dense(8)[7].tolist() == [False] * 4 + [True] * 4
    changed = AttentionConfig.from_megatron(path, window_size=None, rotary_percent=1, backend="reference")
    assert (changed.window_size, changed.rotary_percent, changed.backend) == (None, 1, "reference")


def test_megatrons_layout_and_its_defaults():
    tree = {"language_model": {"hidden_size": 64, "num_attention_heads": 8, "num_query_groups": 1}}
    tree |= {"group_query_attention": False, "position_embedding_type": "learned_absolute"}
    want = AttentionConfig(64, 8, attention_dropout=0.1, add_bias_linear=True, rotary_percent=0)
    assert AttentionConfig.from_megatron(tree) == want


def test_layers_that_differ():
    settings = SIZES | {"window_size": [7, 0], "window_attn_skip_freq": 2, "no_rope_freq": [0, 0, 1]}
    layers = [AttentionConfig.from_megatron(settings, number) for number in (1, 2, 3)]
    assert [(x.window_size, x.rotary_percent) for x in layers] == [((7, 0), 1), (None, 1), ((7, 0), 0)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": None}, "found no hidden_size"),
        ({"position_embedding_type": None}, "position_embedding_type.*pass it as a keyword"),
        ({"position_embedding_type": "yarn"}, "no yarn_rotary_scaling_factor"),
        ({"position_embedding_type": "mrope"}, "got 'mrope'"),
        ({"yarn_rotary_scaling_factor": 4}, "position_embedding_type is rope"),
        ({"multi_latent_attention": True, "rotary_interleaved": True}, "rotary_interleaved"),
        ({"multi_latent_attention": True, "attention_output_gate": True}, "attention_output_gate"),
        ({"seq_len_interpolation_factor": 2, "use_rope_scaling": True}, "both scale RoPE"),
        ({"softmax_type": "off-by-one"}, "off-by-one"),
        ({"qk_layernorm": True}, "needs normalization RMSNorm"),
        ({"window_size": 4}, r"\[W - 1, 0\]"),
        ({"window_size": [3, 0], "window_attn_skip_freq": 2}, "layer_number"),
        ({"window_size": [3, 0], "query_pre_attn_scalar": 16}, "Gemma 2.*layer_number"),
        ({"hidden_size": None, "encoder": SIZES, "decoder": SIZES}, "pass one of those blocks"),
        ({"nope_layer_interval": 4}, "nope_layer_interval.*layer_number"),
        ({"megatron_legacy": True}, "megatron_legacy"),
        ({"heterogeneous_block_specs": True}, "heterogeneous_block_specs"),
        ({"arch": "perceiver"}, "perceiver"),
        ({"normalize_attention_scores": False, "apply_query_key_layer_scaling": True}, "pass softmax_scale"),
    ],
)
def test_settings_that_the_layer_cannot_follow_are_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        AttentionConfig.from_megatron(SIZES | changes)


LEARNED = SIZES | {"position_embedding_type": "learned_absolute"}
ARGUMENTS = LEARNED | {"bert_binary_head": True, "encoder_num_layers": 2, "tokenizer_type": "GPT2BPETokenizer"}
STACK = LEARNED | {"arch": "transformer"}
T5 = OmegaConf.create({"name": "megatron_t5", "model": {"encoder": STACK, "decoder": STACK}})


@pytest.mark.parametrize(
    ("source", "causal"),
    [
        ({"name": "megatron_bert", "model": LEARNED | {"bert_binary_head": True}}, False),
        ({"name": "megatron_bert", "model": LEARNED}, False),
        (LEARNED | {"bert_binary_head": False}, False),
        (LEARNED | {"mcore_bert": True}, False),
        (LEARNED | {"target": "nemo.collections.nlp.megatron_bert_model.MegatronBertModel"}, False),
        (SimpleNamespace(**LEARNED, bert_type="huggingface"), False),
        (LEARNED | {"attn_mask_type": "padding"}, False),
        (LEARNED | {"attn_mask_type": SimpleNamespace(name="no_mask")}, False),
        (LEARNED | {"self_attn_mask_type": "AttnMaskType.padding_causal"}, True),
        ({"name": "roberts_run", "model": LEARNED}, True),
        (SimpleNamespace(**ARGUMENTS), True),
        (SimpleNamespace(**ARGUMENTS | {"bert_binary_head": False}), False),
        ({"language_model": LEARNED, "bert_binary_head": True}, True),
        (T5.model.encoder, False),
        (T5.model.decoder, True),
    ],
)
def test_an_encoder_is_bidirectional_and_a_decoder_is_causal(source, causal):
    mask = AttentionConfig.from_megatron(source).build_mask()
    assert mask == (masks.causal() if causal else None)
    assert AttentionConfig.from_megatron(source, causal=not causal).is_causal != causal


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (STACK, "arch belongs to a model that has an encoder"),
        ({"name": "megatron_t5", "model": LEARNED}, "megatron_t5 has an encoder and a decoder"),
        (SimpleNamespace(**LEARNED, encoder_num_layers=12), "encoder_num_layers"),
        (ARGUMENTS | {"decoder_seq_length": 128}, "decoder_seq_length"),
        (ARGUMENTS | {"tokenizer_type": "BertWordPieceLowerCase"}, "tokenizer_type is BertWordPieceLowerCase"),
        (LEARNED | {"attn_mask_type": "arbitrary"}, "attn_mask_type is arbitrary"),
    ],
)
def test_settings_that_leave_the_direction_open_need_a_keyword(source, words):
    with pytest.raises(ValueError, match=f"{words}.*pass causal=False"):
        AttentionConfig.from_megatron(source)
    assert AttentionConfig.from_megatron(source, causal=False).build_mask() is None
    assert AttentionConfig.from_megatron(source, mask=masks.window(1, 1)).build_mask() == masks.window(1, 1)


def test_nemos_gemma_2_keeps_its_settings_in_a_block_and_its_window_in_even_layers():
    custom = {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 50.0}
    tree = {"model": SIZES | {"window_size": [7, 0], "mcore_customization_config": custom}}
    layers = [AttentionConfig.from_megatron(tree, number) for number in (1, 2)]
    assert [(x.softmax_scale, x.softcap, x.window_size) for x in layers] == [(0.25, 50, None), (0.25, 50, (7, 0))]


def test_nemos_llama_4_drops_rope_and_the_norm_in_the_same_layers():
    settings = SIZES | {"nope_layer_interval": 2, "qk_l2_norm": True, "attention_chunk_size": 16}
    layers = [AttentionConfig.from_megatron(settings, number) for number in (1, 2)]
    assert [(x.rotary_percent, x.qk_l2_norm, x.chunk_size) for x in layers] == [(1, True, 16), (0, False, 16)]
    assert layers[0].chunk_by_document
    assert AttentionConfig.from_megatron(settings, 2, chunk_size=None).build_mask() == masks.causal()


NORMED = {"qk_layernorm": True, "normalization": "RMSNorm"}
LLAMA_3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA_3 |= {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("source", "keywords", "field", "want"),
    [
        ({"norm_epsilon": 1e-6}, {}, "layernorm_epsilon", 1e-6),
        ({"disable_bias_linear": True}, {}, "add_bias_linear", False),
        ({"use_mup": True}, {}, "softmax_scale", 1 / 8),
        ({"use_mup": True, "mup_base_head_dim": 4, "kv_channels": 16}, {}, "softmax_scale", 1 / 8),
        ({"normalize_attention_scores": False}, {}, "softmax_scale", 1),
        ({"query_pre_attn_scalar": 16}, {"softmax_scale": 0.5}, "softmax_scale", 0.5),
        ({"group_query_attention": False}, {"num_query_groups": 2}, "num_query_groups", 2),
        ({}, {"learnable_sinks": True}, "learnable_sinks", True),
        (NORMED | {"apply_layernorm_1p": True}, {}, "layernorm_zero_centered_gamma", True),
        ({"scale_factor": 32}, {}, "rope_scaling", LLAMA_3 | {"factor": 32}),
        ({"scale_positional_embedding": True}, {}, "rope_scaling", LLAMA_3),
        ({"scale_positional_embedding": False, "scale_factor": 8}, {}, "rope_scaling", None),
        ({"use_rope_scaling": False, "rope_scaling_factor": 8}, {}, "rope_scaling", None),
        ({"use_rope_scaling": True}, {"rope_scaling": None}, "rope_scaling", None),
        ({"seq_len_interpolation_factor": 2}, {"rope_scaling": LLAMA_3}, "rope_scaling", LLAMA_3),
        ({"multi_latent_attention": True}, {}, "q_lora_rank", 512),
        ({"multi_latent_attention": True, "q_lora_rank": None}, {}, "q_lora_rank", None),
        ({"multi_latent_attention": False, "kv_lora_rank": 32}, {}, "kv_lora_rank", None),
    ],
)
def test_other_spellings_are_read_and_keywords_win(source, keywords, field, want):
    assert getattr(AttentionConfig.from_megatron(SIZES | source, **keywords), field) == want
