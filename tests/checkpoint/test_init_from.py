"""Runs that start from a Hugging Face model or from another run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from published_models import gap, publish, started_from
from runs import TUNE, VARIED, column, losses, on_call, saved

from megattn.cli import main
from megattn.common.errors import InputError
from megattn.config.loader import dump_config
from megattn.training import loop
from megattn.training.run_config import load_config

pytestmark = pytest.mark.usefixtures("no_chart")
FORMAT_1 = Path(__file__).parents[1] / "compatibility/format_1"


def weights_of(step):
    """Reads a checkpoint that one process wrote, without megattn's readers."""
    tensors = json.loads((step / "index.json").read_text())["tensors"]
    values = torch.frombuffer(bytearray((step / "shard-00000.bin").read_bytes()), dtype=torch.float32)
    return {
        name[6:]: values[x["chunks"][0]["start"] // 4 :][: torch.Size(x["shape"]).numel()].view(x["shape"])
        for name, x in tensors.items()
        if name.startswith("model.")
    }


def assert_starts_from(pretrained, step, *overrides):
    torch.testing.assert_close(
        dict(started_from(pretrained, *overrides).state_dict()), weights_of(step), atol=0, rtol=0
    )


def test_the_origin_replaces_a_shipped_model_and_the_users_keys_change_it(tune, tmp_path):
    Path("bare.yaml").write_text("model: {init_from: base}")
    bare = load_config("bare.yaml")
    assert (bare.data.tokenizer, bare.data.add_special_tokens) == ("base", True)
    assert load_config("tiny", ["model.init_from=base"]).model == bare.model
    pod = load_config("gemma2_9b", ["model.init_from=base", "mesh.fsdp=1"])
    assert pod.model.layers() == bare.model.layers() and pod.model.logit_softcap is None
    assert pod.model.recompute and pod.model.scan_layers and (pod.data.tokenizer, pod.data.separator) == ("base", None)

    Path("own.yaml").write_text("extends: tiny\nmodel: {attention: {softcap: 9}}\ndata: {tokenizer: bytes}")
    own = load_config("own.yaml", ["model.init_from=base", "model.attention.rope_scaling.factor=16"])
    layer = own.model.layers()[0]
    assert (layer.softcap, layer.qk_layernorm, layer.window_size, own.data.tokenizer) == (9, False, None, "bytes")
    assert (layer.rope_scaling["factor"], layer.rope_scaling["rope_type"]) == (16, "llama3")
    other = load_config("bare.yaml", ["model.attention.rope_scaling={type: linear, factor: 2}"])
    assert other.model.attention.rope_scaling == {"rope_type": "linear", "factor": 2}
    rebased = load_config("bare.yaml", ["model.attention.rope_scaling={rope_type: default, rope_theta: 9000}"])
    assert (rebased.model.attention.rope_scaling, rebased.model.attention.rotary_base) == (None, 9000)
    Path("saved.yaml").write_text(dump_config(own))
    assert load_config("saved.yaml") == own


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.num_layers=2", "changes model.num_layers from 3 to 2: remove that key"),
        ("model.vocab_size=259", "model.vocab_size from 260 down to 259"),
        ("model.attention.layernorm_zero_centered_gamma=true", "zero_centered_gamma from false to true"),
        (  # Every shape stays the same.
            "model.attention.num_attention_heads=8 model.attention.num_query_groups=4 model.attention.kv_channels=8",
            "num_attention_heads from 4 to 8, .* remove those keys",
        ),
        ("model.tie_embeddings=true", "the output head of base differs"),
        ("model.attention.score_mod=relative_bias", "base has no weight for the model's blocks.0.attention.score_mod"),
    ],
)
def test_a_key_that_the_weights_do_not_fit_is_refused(overrides, message, tune):
    with pytest.raises(InputError, match=message):
        started_from("base", *overrides.split())


def test_what_is_missing_or_too_large_stops_the_run_before_its_first_step(tune, tmp_path, capsys):
    publish("small", vocab_size=258)
    assert tune("model.init_from=small") == 1
    assert "model.vocab_size 258 is below the 259 tokens of data.tokenizer 'small'" in capsys.readouterr().err
    for path in Path("small").glob("tokenizer*"):
        path.unlink()
    assert tune("model.init_from=small") == 1
    assert "small has no tokenizer: set data.tokenizer" in capsys.readouterr().err
    Path("base/model.safetensors").unlink()
    assert tune("data.path=absent.txt") == 1
    assert "base has neither model.safetensors" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_run_resumes_exactly_after_its_origin_has_changed_or_gone(tune, tmp_path, monkeypatch, capsys):
    settings = ["train.steps=4", "train.checkpoint_every=1", "train.keep_checkpoints=2"]
    assert tune(*settings, "output_dir=whole", "model.attention.softcap=5") == 0
    assert "Starting from base\nChanged model.attention.softcap from null to 5.0\n" in capsys.readouterr().out
    settings.append("model.attention.softcap=5")

    def interrupt(*_):
        raise KeyboardInterrupt

    for change in (lambda: publish("base", "gemma2", seed=1), lambda: shutil.rmtree("base")):
        with monkeypatch.context() as patch:
            on_call(loop, "train_step", 2, interrupt, patch.setattr)
            assert tune(*settings) == 130
        change()
    Path("out/checkpoints/step-00000002/tokenizer.zip").write_bytes(b"damaged")
    assert main(["train", "out/resolved.yaml"]) == 0
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")
    assert sorted(path.name for path in Path("out/checkpoints").iterdir()) == ["step-00000003", "step-00000004"]


def test_a_run_never_resumes_in_place_of_starting_from_other_weights(tune, run, tmp_path, capsys):
    assert tune() == 0
    assert saved(tmp_path / "out") == [2]  # though train.checkpoint_every is not set
    shutil.copytree("base", "other")
    assert tune("model.init_from=other") == 1
    assert 'model.init_from was "base", not "other"' in capsys.readouterr().err
    shutil.copytree(FORMAT_1, "old")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("old")
        assert main(["train", "run.yaml", "model.init_from=checkpoints", "train.checkpoint_dir=checkpoints"]) == 1
    assert 'model.init_from was null, not "checkpoints"' in capsys.readouterr().err


def test_a_new_phase_takes_the_weights_and_nothing_else(run, tmp_path):
    assert run(VARIED, "train.checkpoint_every=1", "train.checkpoint_dir=out/kept", "model.recompute=true") == 0
    shutil.move("out", "first")
    for name, step in (("first", 3), ("first/kept", 3), ("first/kept/step-00000002", 2)):
        assert_starts_from(name, tmp_path / f"first/kept/step-{step:08}")
    assert not load_config("tiny", ["model.init_from=first"]).model.recompute

    longer = ["data.seq_length=96", "model.attention.rope_scaling={rope_type: linear, factor: 2}", "train.lr=1e-30"]
    assert main(["train", "tiny", *TUNE, "model.init_from=first", *longer, "model.layer_pattern=[]"]) == 0
    assert column(tmp_path / "out", "step") == [1, 2] and column(tmp_path / "out", "tokens")[0] == 2 * 96
    assert_starts_from("out", tmp_path / "first/kept/step-00000003")
    assert gap(started_from("out"), started_from("first"), torch.arange(90)[None]) > 1e-4


def test_a_checkpoint_in_a_bucket_brings_its_tokenizer(tune, tmp_path):
    assert tune(bucket := f"train.checkpoint_dir=memory://{tmp_path.name}/kept") == 0
    assert tune("model.init_from=out", "output_dir=before") == 0
    shutil.rmtree("base")
    assert tune(f"model.init_from={bucket.partition('=')[2]}", "output_dir=after") == 0
    assert losses(tmp_path / "after") == losses(tmp_path / "before")


def test_a_checkpoint_of_the_first_release_is_an_origin():
    assert_starts_from(FORMAT_1 / "checkpoints", FORMAT_1 / "checkpoints/step-00000002", "sample.tokens=0")
    config = load_config("tiny", [f"model.init_from={FORMAT_1}/checkpoints", "sample.tokens=0"])
    assert config.model.layers() == load_config(str(FORMAT_1 / "run.yaml")).model.layers()


def test_an_unfit_checkpoint_is_refused_and_never_replaced_by_an_older_one(run, tmp_path):
    assert run("output_dir=unsaved", "train.steps=1") == run("train.checkpoint_every=1") == 0
    (tmp_path / "unsaved/last").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="holds no finished checkpoint"):
        started_from("unsaved")
    newest = tmp_path / "out/checkpoints/step-00000003"
    content = (newest / "shard-00000.bin").read_bytes()
    for damaged, fault in ((b"\1" + content[1:], "fails its checksum"), (content[:99], "is cut short")):
        (newest / "shard-00000.bin").write_bytes(damaged)
        with pytest.raises(InputError, match=f"step-00000003 is damaged .shard-00000.bin {fault}"):
            started_from("out")
    (newest / "index.json").unlink()
    with pytest.raises(InputError, match=r"to use an earlier one, name .*step-00000002"):
        started_from("out")


def test_counting_a_model_for_check_needs_only_its_config(tmp_path):
    from megattn.estimator.step.trace import model_of

    theirs = publish(tmp_path / "whole", "gemma3", num_hidden_layers=4)
    (tmp_path / "bare").mkdir()
    shutil.copy(tmp_path / "whole/config.json", tmp_path / "bare")
    ours = model_of(load_config("llama3_8b", [f"model.init_from={tmp_path}/bare"]))
    assert sum(x.numel() for x in ours.parameters()) == theirs.num_parameters()
