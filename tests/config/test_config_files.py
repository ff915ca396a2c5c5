import re
from pathlib import Path

import pytest

from megattn import Tiles, Tiling
from megattn.common.errors import InputError
from megattn.config.loader import _all_keys, dump_config, shipped_configs
from megattn.config.schema import RunConfig
from megattn.training.run_config import load_config

TEXT = "extends: tiny\n\noutput_dir: résultats\ntrain:\n  lr: 1e-4\ndata:\n  seq_length: 8_192\n"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
DOUBLING = "extends: tiny\ndata:\n  path:\n  - x\n" + "".join(f"  - {2 * f'${{data.path.{n}}}'}\n" for n in range(50))


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_and_survive_a_round_trip(name, tmp_path):
    config = load_config(name, [r"sample.prompt='cost: \${x}'", "output_dir='1e3'", "data.path=[a.txt,b.txt]"])
    assert config.sample.prompt == "cost: ${x}"
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert dump_config(config).startswith("version: 1\n")
    assert dump_config(load_config("saved.yaml")) == dump_config(config)
    assert load_config("saved.yaml").model.layers() == config.model.layers()


def test_tiling_is_set_from_yaml_and_survives_a_round_trip(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "extends: tiny\nmodel: {attention: {tiling: {backward: {query: 128, key: 256, heads: 2}}}}"
    )
    (tmp_path / "saved.yaml").write_text(dump_config(load_config("run.yaml")))
    assert load_config("saved.yaml").model.layers()[1].tiling == Tiling(backward=Tiles(128, 256, 2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "mon essai é.YML").write_text(TEXT, encoding=encoding, newline="\r\n")
    config = load_config("mon essai é.YML")
    assert (config.output_dir, config.train.lr, config.data.seq_length) == ("résultats", 0.0001, 8192)


def test_overrides_beat_a_file_which_beats_its_parents(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.yaml").write_text("extends: tiny\nseed: 5\ntrain: {steps: 7, eval_every: '${train.steps}'}")
    (tmp_path / "sub/run.yaml").write_text("extends: base.yaml\nseed: 6\nmodel: {attention: {softcap: 5}}")
    overrides = ["train.steps=9", "model.num_layers=3", "model.layer_pattern.0.window_size=[3,0]"]
    config = load_config("sub/run.yaml", overrides)
    assert (config.seed, config.train.steps, config.train.eval_every) == (6, 9, 9)
    assert [(layer.window_size, layer.softcap) for layer in config.model.layers()] == [
        ((3, 0), 5),
        (None, 5),
        ((3, 0), 5),
    ]
    assert config.model.layers()[0].build_mask().to_dense(8)[7].tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: tiny\nseed: 1\nseed: 2", "run.yaml, line 3: found duplicate key seed"),
        ("extends: tiny\ntrain: {stpes: 1}", "run.yaml: unknown key train.stpes; did you mean steps"),
        ("extends: tiny\nmodel: {layer_pattern: [{windw_size: 1}]}", "layer_pattern.0.windw_size; did you mean window"),
        ("extends: tiny\nseed: 010", "line 2: YAML reads 010 as octal"),
        ("extends: tiny\ntrain:\n\tsteps: 1", "run.yaml, line 3: a tab"),
        ("extends:\xa0tiny\nseed: 1", "run.yaml, line 1: a tab or a no-break space"),
        ("extends: tiny\ntrain:", "train must be a mapping"),
        ("extends: tiny\nseed: !!python/object/apply:os.getpid []", "line 2: could not determine a constructor"),
        ("extends: tinny", "extends: tinny is no file.*did you mean tiny"),
        ("extends: run.yaml", "no cycle.*run.yaml -> run.yaml"),
        ("version: 2\nnew_key: 1", "version 2 is newer.*upgrade"),
        ("model: {num_layers: 2}", "model.attention is required"),
        ("", "must be a mapping"),
        ("- seed", "must be a mapping"),
        pytest.param("seed: " + "[" * 5000, "nested over 32 deep", id="deep"),
        pytest.param("#" * 2_000_000, "2000000 bytes", id="large"),
        pytest.param(ALIAS_BOMB, "expansion exceeds", id="aliases"),
        pytest.param(DOUBLING, "data.path.50: .*expand over 1000 times", id="interpolations"),
        pytest.param(f"output_dir: {'x' * 10_000}\nseed: {'${output_dir}' * 900}", "seed: .*characters", id="long"),
        ("extends: tiny\nseed: ${train.steps}\ntrain:\n  steps: ${seed}", "form a cycle"),
    ],
)
def test_a_bad_file_gets_one_line(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as caught:
        load_config("run.yaml")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("steps=5", "did you mean train.steps"),
        ("model.hidden_size=64", "did you mean model.attention.hidden_size"),
        ("train.steps", "write key=value"),
        ("data.path=", "write key=value"),
        ("train.steps=many", "train.steps must be an integer of at least 1, got 'many'"),
        ("train.steps=2.5", "train.steps.*got 2.5"),
        ("train.steps=${nothing}", "train.steps.*nothing"),
        ("train=3", "train must be a mapping"),
        ("data.path=[]", "data.path must be"),
        ("model.num_layers=10_000_000_000", "model.num_layers must be an integer from 1 to 4096"),
        ("device=gpu", "device must be one of auto, cpu, cuda, mps, xla, tpu, got 'gpu'"),
        ("model.attention.softcap=-1", "model.attention.softcap.*got -1"),
        ("model.attention.causal=false", "model.attention.causal is false"),
        ("model.attention.mask=causal", "takes a Python object"),
        ("model.layer_pattern.1.num_query_groups=3", "model.layer_pattern.1.num_query_groups 3 must divide"),
        ("model.layer_pattern.1.hidden_size=64", "layer_pattern.1.hidden_size is 64.*128"),
        ("model.layer_pattern.7.softcap=1", "out of range"),
        ("mesh.context=8 mesh.context_strategy=ulysses", "ulysses needs mesh.tensor 1 x mesh.context 8 to divide"),
        ("mesh.slices=2 mesh.data=1", "mesh.slices 2 must divide mesh.data 1"),
        ("model.scan_layers=true model.num_layers=3", "its 2 entries do not divide num_layers 3"),
        ("model.attention.tiling.forward.query=128", "model.attention.tiling must map"),
        ("model.attention.tiling.forward=4", "model.attention.tiling must map"),
        ("data.tokenizer=null", r"data.separator \(None\) must be"),
        ("data.separator=3", "data.separator is 3, but data.tokenizer bytes has its own"),
        ("output_dir=gs://bucket/run", "a URL goes in train.checkpoint_dir"),
        ("mesh.tensor=3", "mesh.tensor 3 must divide num_attention_heads 4"),
        ("mesh.data=4 train.batch_size=3", "train.batch_size 3 must be a multiple of 4"),
    ],
)
def test_a_bad_override_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", overrides.split())


@pytest.mark.parametrize("key", ["seed", "extends", "version", "train"])
def test_loading_runs_no_code(key, tmp_path, monkeypatch):
    """OmegaConf's own `oc.coerce` imports any module that it is given."""
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    call = "${oc.coerce:planted.X,1}"
    (tmp_path / "base.yaml").write_text(f"{key}: {call}")
    (tmp_path / "run.yaml").write_text("extends: base.yaml\ntrain: {steps: 1}")
    for name, overrides in [("base.yaml", []), ("run.yaml", []), ("tiny", [f"{key}={call}", "train.steps=1"])]:
        with pytest.raises(InputError):
            load_config(name, overrides)
    assert not (tmp_path / "ran").exists()


def test_interpolations_chain_and_read_the_environment(monkeypatch):
    monkeypatch.setenv("BUCKET", "gs://mine")
    config = load_config("tiny", ["output_dir=runs/${seed}", "train.checkpoint_dir=${oc.env:BUCKET}/${output_dir}"])
    assert config.train.checkpoint_dir == "gs://mine/runs/0"


def test_the_manual_lists_every_key_and_its_example_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    listed = {key for cell in re.findall(r"^\| (.*?) \|", page, re.M) for key in re.findall("`(.*?)`", cell)}
    keys = {key.removeprefix("model.attention.") for key in _all_keys(RunConfig, "")}
    assert keys - listed == {"model", "data", "train", "sample", "mesh"}
    (tmp_path / "run.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    assert load_config("run.yaml").output_dir == "runs/seed0"
