"""The settings of today's models: what is accepted in which spelling, and what is refused."""

import dataclasses
import pickle

import pytest
from layer_kinds import LATENT, LONGROPE, ORIGINAL, YARN
from omegaconf import OmegaConf

from megattn import AttentionConfig


def make(**settings):
    return AttentionConfig(**{"hidden_size": 32, "num_attention_heads": 4} | settings)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"type": "linear", "factor": 2}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ({"rope_type": "default", "rope_theta": 500}, {"rotary_base": 500}),
        (YARN | {"partial_rotary_factor": 0.5, "beta_fast": None}, {"rope_scaling": YARN, "rotary_percent": 0.5}),
        (YARN | {"factor": None, "max_position_embeddings": 64}, {"rope_scaling": YARN}),
        (OmegaConf.create(LONGROPE), {"rope_scaling": LONGROPE}),
    ],
)
def test_spellings_of_one_scaling_give_one_config(given, same):
    config = make(rope_scaling=given)
    assert {config, pickle.loads(pickle.dumps(config)), dataclasses.replace(config)} == {make(**same)}


def test_a_scaling_cannot_change_behind_the_configs_back():
    config = make(rope_scaling=(given := dict(YARN)))
    given["factor"] = 9
    with pytest.raises(TypeError, match="cannot change"):
        config.rope_scaling["factor"] = 9
    assert config.rope_scaling["factor"] == 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": 2}, "rope_scaling must be a mapping"),
        ({"rope_scaling": {"factor": 2}}, "needs one rope_type"),
        ({"rope_scaling": {"rope_type": "yarn", "type": "linear", "factor": 2}}, "needs one rope_type"),
        ({"rope_scaling": {"rope_type": "linear", "factr": 2}}, "no key factr.*factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "rope_scaling.factor must be"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, f"needs {ORIGINAL}"),
        ({"rope_scaling": YARN | {"rope_theta": 5}, "rotary_base": 6}, "rope_theta is 5.0, but rotary_base is 6"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1]}}, "has 1 numbers.*give 4"),
        ({"rope_scaling": LONGROPE | {"factor": None}}, "needs factor or attention_factor"),
        ({"q_lora_rank": 8}, "needs multi_latent_attention"),
        (LATENT | {"num_query_groups": 2}, "num_query_groups is 2"),
        (LATENT | {"kv_channels": 8}, "kv_channels is 8"),
        ({"qk_norm_after_rope": True}, "needs qk_layernorm or qk_l2_norm"),
        ({"qk_layernorm": True, "qk_l2_norm": True}, "both true"),
        ({"query_temperature_offset": 0}, "needs query_temperature"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        make(**settings)
