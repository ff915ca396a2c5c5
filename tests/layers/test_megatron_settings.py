"""AttentionConfig from the YAML of NeMo and Megatron."""

import pytest
from omegaconf import OmegaConf

from megattn import AttentionConfig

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
        ({"position_embedding_type": "yarn"}, "got 'yarn'"),
        ({"multi_latent_attention": True}, "multi_latent_attention"),
        ({"seq_len_interpolation_factor": 2}, "seq_len_interpolation_factor is 2"),
        ({"softmax_type": "off-by-one"}, "off-by-one"),
        ({"qk_layernorm": True}, "needs normalization RMSNorm"),
        ({"window_size": 4}, r"\[W - 1, 0\]"),
        ({"window_size": [3, 0], "window_attn_skip_freq": 2}, "layer_number"),
    ],
)
def test_settings_that_the_layer_cannot_follow_are_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        AttentionConfig.from_megatron(SIZES | changes)
