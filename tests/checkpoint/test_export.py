"""`megattn export`, against transformers' own models and against the trainer's."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from published_models import CASES, TEMPLATE, TOKENS, gap, logits, publish, started_from, write_tokenizer
from runs import contents
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, dynamic_module_utils

from megattn import AttentionConfig
from megattn.checkpoint import export, open_pretrained
from megattn.cli import main
from megattn.integrations.transformers import export as writing
from megattn.models.config import ModelConfig

pytestmark = pytest.mark.usefixtures("no_chart")
FORMAT_1 = Path(__file__).parents[1] / "compatibility/format_1"
BYTES = TOKENS % 257
# From these, each case below turns on what it needs. One large step makes the norms and the biases count.
PLAIN = ["model.attention.softcap=null", "model.attention.qk_layernorm=false", "model.layer_pattern=[]"]
SAVED = ["train.steps=1", "train.checkpoint_every=1", "train.batch_size=1", "data.validation_fraction=0"]
SAVED += ["model.init_std=0.1", "train.lr=0.05"]
LOCAL = "layer_pattern=[{window_size: [4,0]},{}]"
GEMMA = "post_norms=true scale_embeddings=true activation=gelu"


@pytest.mark.parametrize("case", CASES)
def test_each_family_comes_back_as_it_was(case, tune, record_property):
    theirs = publish("base", case)
    assert tune("train.steps=1", "train.lr=1e-30", "data.seq_length=16", "data.validation_fraction=0") == 0
    assert main(["export", "out/checkpoints/step-00000001", "hf"]) == 0
    eager = {} if case == "gemma2" else {"attn_implementation": "eager"}  # Gemma 2's export must ask for that itself.
    back = AutoModelForCausalLM.from_pretrained("hf", **eager)
    record_property("error", error := gap(back, theirs))
    assert type(back) is type(theirs) and error < 2e-5
    assert back.config.max_position_embeddings == theirs.config.max_position_embeddings

    settings = json.loads(Path("hf/config.json").read_text())
    del settings["rope_parameters"]  # What is left is what transformers 4 reads.
    Path("hf/config.json").write_text(json.dumps(settings))
    assert gap(AutoModelForCausalLM.from_pretrained("hf", **eager), theirs) < 2e-5


def test_a_real_model_gives_transformers_logits_when_loaded_and_when_exported(tmp_path, record_property):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export.write_model(
        open_pretrained(name), str(tmp_path / "hf"), "bfloat16", None, print
    )  # It is published in that type.
    chat = [{"role": "user", "content": "What is 17 * 3?"}]
    tokens, again = (
        AutoTokenizer.from_pretrained(x).apply_chat_template(chat, return_tensors="pt")["input_ids"]
        for x in (name, tmp_path / "hf")
    )
    assert tokens.equal(again)
    want, back = (
        logits(AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32), tokens) for x in (name, tmp_path / "hf")
    )
    record_property("error", error := (logits(started_from(name), tokens) - want).abs().max().item())
    assert error < 2e-3 and back.equal(want)


def test_an_export_needs_no_origin_and_keeps_its_template_and_generation_config(tune, monkeypatch):
    assert tune() == tune("model.init_from=out", "output_dir=second", "data.seq_length=80") == 0
    want = AutoTokenizer.from_pretrained("base")("Hello")["input_ids"]
    shutil.move("second/checkpoints/step-00000002", "alone")
    for name in ("base", "out", "second"):
        shutil.rmtree(name)
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    assert main(["export", "alone", "hf", "--dtype", "bfloat16"]) == 0

    tokenizer, generation = AutoTokenizer.from_pretrained("hf"), GenerationConfig.from_pretrained("hf")
    assert tokenizer("Hello")["input_ids"] == want and tokenizer.chat_template == TEMPLATE
    assert (generation.top_k, generation.eos_token_id) == (7, [257, 258])
    model, ours = AutoModelForCausalLM.from_pretrained("hf"), started_from("alone")
    assert model.dtype == torch.bfloat16 and model.config.max_position_embeddings == 80
    assert len(list(Path("hf").glob("*.safetensors"))) > 2
    assert gap(AutoModelForCausalLM.from_pretrained("hf", dtype=torch.float32), ours.bfloat16().float()) < 2e-4


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("Llama", "attention.rotary_interleaved=true attention.layernorm_zero_centered_gamma=true"),
        ("Mistral", "attention.window_size=[4,0] tie_embeddings=true"),
        ("Qwen2", f"attention.add_qkv_bias=true {LOCAL}"),
        ("Qwen3", "attention.qk_layernorm=true attention.rotary_interleaved=true attention.output_dropout=0.1"),
        ("Gemma2", f"{GEMMA} attention.softcap=1 logit_softcap=2 {LOCAL}"),
        ("Gemma3", f"{GEMMA} attention.qk_layernorm=true attention.softmax_scale=0.5"),
        ("Megattn", "attention.multi_latent_attention=true attention.num_query_groups=null attention.kv_lora_rank=8"),
        ("Megattn", "attention.chunk_size=4 attention.learnable_sinks=true attention.score_mod=relative_bias"),
    ],
)
def test_a_model_from_scratch_takes_the_class_that_computes_it(kind, keys, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    assert run(*PLAIN, *SAVED, *(f"model.{key}" for key in re.split(r" (?=\w)", keys))) == 0
    assert main(["export", "out/checkpoints/step-00000001", "hf"]) == 0
    output = capsys.readouterr().out
    assert ("No class of transformers computes this model, because of model." in output) == (kind == "Megattn")
    assert ("Load the tokenizer with PreTrainedTokenizerFast" in output) == (kind == "Qwen2")
    model, ours = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True), started_from("out")
    assert type(model).__name__ == f"{kind}ForCausalLM"
    assert gap(model, ours, BYTES) < 2e-4 and gap(started_from("hf"), ours, BYTES) < 2e-4

    tokenizer = AutoTokenizer.from_pretrained("hf", trust_remote_code=True)
    texts = ["é\r\n 你", "a <|endoftext|> b"]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    made = model.generate(**batch, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    for row, text in enumerate(texts):
        tokens = torch.tensor([[256, *text.encode(), made.sequences[row, -2]]])
        torch.testing.assert_close(made.logits[1][row], logits(ours, tokens)[0, -1], atol=2e-4, rtol=0)
        assert tokenizer.decode(batch["input_ids"][row], skip_special_tokens=True) == text


@pytest.mark.parametrize(
    "changes",
    [
        {"rotary_percent": 0.5},
        {"qk_l2_norm": True},
        {"attention_output_gate": True},
        {"qk_layernorm": True, "qk_norm_after_rope": True},
        {"query_temperature": 0.1},  # It starts at position 8,191, so the export's test row cannot show it.
    ],
)
def test_a_setting_that_no_stock_class_has_is_named(changes):
    translation = writing.translate(ModelConfig(2, AttentionConfig(32, 4, **changes), vocab_size=99), 64)
    assert not translation.is_stock and f"model.attention.{list(changes)[-1]}" in translation.unsupported


@pytest.mark.parametrize(
    "changes",
    [
        [{"softmax_scale": 0.3}],
        [{"chunk_size": 4096}],  # The export's test row is too short to show these.
        [{"window_size": [2000, 0]}, {"window_size": [1000, 0]}],
    ],
)
def test_a_setting_that_only_a_swap_has_gets_one(changes):
    config = ModelConfig(2, AttentionConfig(32, 4), vocab_size=99, layer_pattern=changes)
    assert writing.translate(config, 64).is_swapped


def test_a_run_with_a_bfloat16_residual_stream_exports_its_float32_weights(run):
    assert run(*PLAIN, *SAVED, "train.precision=bfloat16", "train.bfloat16_residual=true") == 0
    assert main(["export", "out", "hf"]) == 0
    assert gap(AutoModelForCausalLM.from_pretrained("hf"), started_from("out"), BYTES) < 2e-4


def test_the_tokenizer_starts_a_text_as_the_run_did(run):
    write_tokenizer("words")
    assert run(*PLAIN, *SAVED, "data.tokenizer=words") == main(["export", "out", "hf"]) == 0
    before, after = (AutoTokenizer.from_pretrained(name)("Hello")["input_ids"] for name in ("words", "hf"))
    assert before[0] == 256 and after == [257, *before[1:]]


def test_a_checkpoint_of_the_first_release_exports_without_a_tokenizer(tmp_path, capsys):
    assert main(["export", str(FORMAT_1 / "checkpoints"), str(tmp_path / "hf")]) == 0
    assert "pass --tokenizer NAME" in capsys.readouterr().out and not list(tmp_path.glob("hf/tokenizer*"))
    assert main(["export", str(FORMAT_1 / "checkpoints"), str(tmp_path / "other"), "--tokenizer", "bytes"]) == 1
    assert "--tokenizer bytes has 257 tokens, but the model" in capsys.readouterr().err


def test_a_failed_export_leaves_nothing_and_overwrites_nothing(run, tmp_path, capsys, monkeypatch):
    assert run(*PLAIN, *SAVED, "model.attention.rotary_interleaved=true") == 0
    before = contents(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    for owner, name, fault, code, message in (
        (writing, "rearrange", lambda x, *_, **__: x, 1, "was discarded, because its logits differ"),
        (export, "prove", interrupt, 130, "interrupted"),
        (export, "save_file", fill_the_disk, 1, "free some space there, or set OUT_DIR"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            assert main(["export", "out", "new/hf"]) == code
        assert message in capsys.readouterr().err
    for source, target, message in (("out", "out", "already holds"), ("absent", "hf", "absent is no run")):
        assert main(["export", source, target]) == 1
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before

    Path("hf/.export.partial").mkdir(parents=True)  # This is what a kill leaves.
    Path("hf/.export.partial/model-00001-of-00002.safetensors").touch()
    assert main(["export", "out", "hf"]) == 0
    assert [path.name for path in Path("hf").iterdir() if path.suffix != ".json"] == ["model.safetensors"]


def test_a_function_in_a_loose_file_is_refused(run, capsys):
    Path("near.py").write_text("def near(b, h, q, k):\n    return q - k < 5\n")
    assert run(*SAVED, "model.attention.mask_mod=near.py:near") == 0
    assert main(["export", "out", "hf"]) == 1
    assert "mask_mod is near.py:near" in capsys.readouterr().err and not Path("hf").exists()


LOADING = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer("It's 12 o'clock in Hull.", return_tensors="pt")
    torch.save((inputs.input_ids, model(**inputs).logits.detach()), f"{folder}.pt")
    model.generate(**inputs, max_new_tokens=2)
try:
    transformers.AutoModelForCausalLM.from_pretrained("swap")
except ValueError as error:
    assert "megattn" in str(error)
else:
    sys.exit("A model with a swap was loaded without it.")
"""


@pytest.mark.skipif("MEGATTN_TRANSFORMERS_4" not in os.environ, reason="scripts/test.sh installs transformers 4")
def test_exports_load_in_transformers_4(run, tune):
    for case in CASES:
        publish("base", case)
        assert tune("train.steps=1", f"output_dir=runs/{case}") == main(["export", f"runs/{case}", case]) == 0
    assert run("model.attention.qk_l2_norm=true", "model.attention.qk_layernorm=false") == 0
    assert main(["export", "out", "own"]) == 0
    assert run(*PLAIN, "model.attention.chunk_size=4", "output_dir=chunks") == main(["export", "chunks", "swap"]) == 0
    paths = os.pathsep.join(filter(None, [os.environ["MEGATTN_TRANSFORMERS_4"], os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_MODULES_CACHE": "modules"}
    subprocess.run([sys.executable, "-c", LOADING, *CASES, "own"], env=environment, check=True)
    for folder in (*CASES, "own"):
        tokens, got = torch.load(f"{folder}.pt")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        assert tokens[0].tolist() == tokenizer("It's 12 o'clock in Hull.").input_ids
        torch.testing.assert_close(got, logits(started_from(folder), tokens), atol=1e-4, rtol=0, msg=folder)
