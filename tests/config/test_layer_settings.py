"""How the trainer takes RoPE scaling, latent attention and zero-centred norms."""

import json
from pathlib import Path

import pytest
from runs import FIXED, column

from megattn.checkpoint.state import first_change
from megattn.cli import main
from megattn.training.run_config import load_config

SCALING = "model.attention.rope_scaling"
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("child", "overrides", "want"),
    [
        ({"factor": 8}, [], YARN | {"factor": 8}),
        ({"type": "yarn", "beta_fast": 16}, [], YARN | {"beta_fast": 16}),
        ({"type": "linear", "factor": 2}, [], LINEAR),
        ({}, [f"{SCALING}={json.dumps(LINEAR)}"], LINEAR),
        ({}, [f"model.attention={json.dumps({'rope_scaling': LINEAR})}"], LINEAR),
        ({}, [f"{SCALING}.rope_type=linear", f"{SCALING}.factor=2"], LINEAR),
        ({}, [f"{SCALING}.factor=2", f"{SCALING}.rope_type=linear"], LINEAR),
        (LINEAR, [f"{SCALING}={json.dumps(YARN)}", f"{SCALING}={json.dumps(LINEAR)}"], LINEAR),
        ({}, [f"model.layer_pattern.0.rope_scaling={json.dumps(x)}" for x in (YARN, LINEAR)], LINEAR),
    ],
)
def test_another_type_of_scaling_replaces_the_mapping_and_keeps_the_base(child, overrides, want, tmp_path):
    for name, parent, scaling in (("base", "tiny", YARN | {"rope_theta": 500}), ("run", "base.yaml", child)):
        keys = {"extends": parent, "model": {"attention": {"rope_scaling": scaling}}}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(keys))
    layer = load_config(str(tmp_path / "run.yaml"), overrides).model.layers()[0]
    assert (layer.rope_scaling, layer.rotary_base) == (want, 500)


def test_a_key_that_a_checkpoint_lacks_must_be_at_its_default():
    gate, flat = "model.layer_pattern.1.attention_output_gate", {f"{SCALING}.{k}": x for k, x in LINEAR.items()}
    assert first_change({}, {gate: False, SCALING: None, "model.init_from": None, "data.later": 1}) is None
    assert first_change({}, {gate: True}) == f"{gate} was false, not true"
    assert (
        first_change({}, flat) == first_change({SCALING: None}, flat) == f"{SCALING} was null, not {json.dumps(LINEAR)}"
    )
    assert first_change(flat, {SCALING: None}) == f"{SCALING} was {json.dumps(LINEAR)}, not null"
    assert first_change(flat, flat) is None and first_change(flat, flat | {f"{SCALING}.beta_fast": 9})


def test_latent_attention_trains_from_yaml_with_either_kind_of_norm_and_resumes_only_unchanged(run, tmp_path, capsys):
    """A zero-centred norm starts as the same function, and has the same gradient."""
    command = ["train", str(Path(__file__).parents[2] / "configs/latent_attention.yaml"), *FIXED, "train.batch_size=2"]
    centred = ["model.attention.layernorm_zero_centered_gamma=true", "train.checkpoint_every=3", "output_dir=centred"]
    assert main(command) == main([*command, *centred]) == 0
    first, _, last = losses = column(tmp_path / "out", "loss")
    assert last < first - 0.05 and column(tmp_path / "centred", "loss") == pytest.approx(losses, abs=1e-5)
    tensors = json.loads(Path("centred/checkpoints/step-00000003/index.json").read_text())["tensors"]
    assert tensors["model.blocks.1.attention.linear_kv_down_proj.weight"]["shape"] == [32 + 16, 32]
    assert main([*command, *centred, f"{SCALING}={json.dumps(LINEAR)}"]) == 1
    assert f"{SCALING} was null, not" in capsys.readouterr().err
