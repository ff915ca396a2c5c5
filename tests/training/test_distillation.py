"""From a dense model to a sparse one: converting, distilling, freezing, pooling, the report and the export."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from published_models import TOKENS, edit_json, gap, publish, started_from, write_tokenizer
from runs import TUNE, assert_same_metrics, column, losses, on_call
from tiny_models import build
from transformers import AutoModelForCausalLM

import megattn
from megattn.checkpoint import open_pretrained
from megattn.cli import main
from megattn.data.load import load_data
from megattn.data.retrieval import DEPTHS, haystacks
from megattn.training import conversion, long_context, loop
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime

pytestmark = pytest.mark.usefixtures("no_chart")
SPARSE = ["model.layer_changes.1.window_size=[3,0]", "model.layer_changes.1.first_tokens=2"]
MASK = megattn.masks.window(3) | (megattn.masks.causal() & megattn.masks.prefix(2))
DISTILL = [*SPARSE, "train.distill=0.75", "train.distill_temperature=2", "train.lr=1e-2"]
FREEZE = "train.freeze=['*', '!blocks.[12].attention']"


def documents(first=0, count=2, validation=False):
    data = load_data(load_config("tiny", [*TUNE, "model.init_from=base"]))
    inputs, targets, ids, _ = map(torch.from_numpy, (data.held_out if validation else data.rows).batch(first, count))
    return [
        (x[own == n][None].long(), y[own == n].long())
        for x, y, own in zip(inputs, targets, ids, strict=True)
        for n in own[own >= 0].unique()
    ]


@pytest.mark.parametrize("keys", [[], ["train.loss_chunks=4", "train.accumulation_steps=2", "train.teacher=other"]])
def test_the_first_step_has_the_loss_and_the_gradient_of_two_stock_models(keys, tune, tmp_path):
    other = publish("other", "qwen2", seed=1, vocab_size=264)
    assert tune(*DISTILL, *keys) == 0
    student = megattn.swap_attention(AutoModelForCausalLM.from_pretrained("base"), [1], mask=MASK)
    teacher = other if keys else AutoModelForCausalLM.from_pretrained("base")
    inputs, targets = zip(*documents(), strict=True)
    ours, theirs = (torch.cat([model(x).logits[0, :, :260] for x in inputs]) for model in (student, teacher))
    kl = 4 * torch.nn.functional.kl_div(
        (ours / 2).log_softmax(1), (theirs.detach() / 2).softmax(1), reduction="batchmean"
    )
    loss = 0.75 * kl + 0.25 * (entropy := torch.nn.functional.cross_entropy(ours, torch.cat(targets)))
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(student.parameters())))
    got = [column(tmp_path / "out", key)[0] for key in ("loss", "kl", "cross_entropy", "grad_norm")]
    assert got == pytest.approx([x.item() for x in (loss, kl, entropy, norm)], rel=1e-4)


def test_frozen_weights_are_held_once_stay_as_they_are_and_resume_without_the_teacher(
    tune, tmp_path, monkeypatch, capsys
):
    keys, seen = [*DISTILL, FREEZE, "train.steps=4", "train.checkpoint_every=2", "train.loss_chunks=2"], []
    with monkeypatch.context() as patch:
        on_call(loop, "train_step", 1, lambda *arguments: seen.extend(arguments), patch.setattr)
        assert tune(*keys, "output_dir=whole") == 0
    model, optimizer, *_, objective = seen
    trained = {name for name, _ in model.named_parameters() if re.match(r"blocks\.[12]\.attention\.", name)}
    assert len(optimizer.state) == len(trained) == 8
    for name, weight in model.named_parameters():
        assert (objective.frozen.get_parameter(name) is weight) == (name not in trained)
    before, after = (open_pretrained(name).weights for name in ("base", "whole"))
    assert {name for name in before.shapes if not before.read(name).equal(after.read(name))} == trained
    stored = json.loads(Path("whole/checkpoints/step-00000004/index.json").read_text())["tensors"]
    assert {name.removeprefix("frozen.") for name in stored if name.startswith("frozen.")} == trained

    shutil.copytree("whole", "out")
    shutil.rmtree("out/checkpoints/step-00000004")
    shutil.rmtree("base")
    capsys.readouterr()
    for change, message in (
        ("train.freeze=[]", "train.freeze was"),
        ("train.teacher=whole", 'train.teacher was "base"'),
    ):
        assert tune(*keys, change) == 1 and message in capsys.readouterr().err
    assert tune(*keys) == 0 and losses(tmp_path / "out") == losses(tmp_path / "whole")
    assert main(["eval", "out"]) == 0
    assert f"Validation kl {column(tmp_path / 'out', 'val_kl')[-1]:.6f}" in capsys.readouterr().out


def test_freezing_changes_no_gradient_under_recomputation(tune, tmp_path):
    assert tune(FREEZE, "output_dir=one") == tune(FREEZE, "model.recompute=true", "train.loss_chunks=2") == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("train.distill=1 train.teacher=other", "train.teacher other has another vocabulary"),
        ("train.distill=1 data.tokenizer=bytes", "with 259 tokens against 257"),
        ("train.distill=1 train.teacher=./absent", "train.teacher: "),
        ("train.teacher=other", "train.distill is 0"),
        ("train.distill=1 model.init_from=null", "needs train.teacher or model.init_from"),
        ("train.freeze=[blocks.7]", "'blocks.7', which matches no weight; they are named like embedding.weight"),
        ("train.freeze=['*']", "freezes every weight"),
        ("train.freeze=[norm,'!*']", "freezes no weight"),
        ("model.layer_changes.3.softcap=1", "a layer from 0 to 2"),
        ("model.layer_changes.2.first_tokens=1", "layer_changes.2.first_tokens is 1, which needs"),
        ("model.layer_changes.2.windows=1", "unknown key model.layer_changes.2.windows"),
        ("model.attention.num_query_groups=4", "from 2 to 4, which does not divide it"),
    ],
)
def test_bad_settings_are_refused_before_any_data_is_read(keys, message, tune, capsys):
    shutil.copytree("base", "other")
    tokenizer = json.loads(Path("other/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    edit_json(Path("other/tokenizer.json"), **tokenizer)
    assert tune(*keys.split(), "data.path=absent.jsonl") == 1 and message in capsys.readouterr().err


def test_pooling_takes_the_mean_of_neighbouring_kv_heads(tune):
    dense = publish("wide", num_attention_heads=8, num_key_value_heads=4)
    for name, weight in dense.named_parameters():
        if "k_proj" in name or "v_proj" in name:
            heads = weight.data.unflatten(0, (2, 2, 16))
            heads.copy_(heads.mean(1, keepdim=True))
    assert gap(started_from("wide", "model.attention.num_query_groups=2"), dense) < 1e-4
    assert tune("model.attention.num_query_groups=1", "train.distill=1", "train.freeze=[blocks.0]") == 0


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {1: {"window_size": [3, 0], "first_tokens": 2}, 2: {"window_size": [7, 0]}}),
        ("qwen3", {0: {"chunk_size": 6}, 2: {"selector": {"kind": "moba", "block_size": 4, "blocks": 2}}}),
        ("gemma2", {1: {"window_size": [2, 0], "first_tokens": 1, "softcap": None}}),
    ],
)
def test_a_sparse_model_is_exported_as_its_stock_class_and_generates_with_a_cache(case, changes, tune, capsys):
    theirs = publish("base", case)
    keys = [f"model.layer_changes.{n}={json.dumps(x)}" for n, x in changes.items()]
    assert tune(*keys, "train.steps=1") == main(["export", "out", "hf"]) == 0
    assert "Import megattn before you load it" in capsys.readouterr().out
    back, ours = AutoModelForCausalLM.from_pretrained("hf"), started_from("out")
    assert (
        type(back) is type(theirs)
        and gap(back, ours) < 1e-4 < gap(back, theirs)
        and gap(started_from("hf"), ours) < 1e-5
    )
    options = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True}
    cached, plain = (back.generate(TOKENS[:1, :12], use_cache=x, **options) for x in (True, False))
    assert cached.sequences.equal(plain.sequences) and cached.past_key_values.get_seq_length() == 17


def test_plain_windows_need_no_swap_and_name_a_class_that_vllm_has(tune):
    publish("base", attention_bias=False)
    assert tune("model.layer_changes.1.window_size=[3,0]", "train.steps=1") == main(["export", "out", "hf"]) == 0
    settings = json.loads(Path("hf/config.json").read_text())
    assert settings["architectures"] == ["MinistralForCausalLM", "MistralForCausalLM"] and "megattn" not in settings


def convert(*arguments):
    return main(
        ["convert", *arguments, "data.path=varied.jsonl", "data.seq_length=48", "device=cpu", "--output", "new"]
    )


def test_the_command_writes_a_config_that_trains(tune, tmp_path, capsys):
    assert (
        convert("base", "--window", "4", "--first-tokens", "2", "--layers", "2", "--rows", "2", "sample.tokens=0") == 0
    )
    table = [
        [cell.strip() for cell in x.split("|")[1:-1]] for x in capsys.readouterr().out.splitlines() if x[:1] == "|"
    ]
    chosen = [int(row[0]) for row in table[2:5] if row[5]]
    layers = load_config("new/config.yaml").model.layers()
    assert [n for n, x in enumerate(layers) if x.build_mask() == MASK] == chosen and len(chosen) == 2
    assert table[5][4] == f"{2 / 3 * (1 - 6 / 64):.1%}" and Path("new/layers.png").exists()
    assert main(["train", "new/config.yaml", "train.steps=2", "train.batch_size=2"]) == 0
    assert column(tmp_path / "new/distilled", "kl")[0] == pytest.approx(float(table[5][1]), rel=0.25)
    assert convert("base", "--chunk", "4", "--layers", "1") == 1 and "nothing is overwritten" in capsys.readouterr().err


def test_a_model_that_the_gpt_lacks_is_saved_with_its_swap_and_distils_as_its_class(tune, tmp_path):
    build("gpt2", vocab_size=260, n_positions=512).save_pretrained("gpt")
    write_tokenizer("gpt")
    arguments = "convert gpt data.path=varied.jsonl --moba 4 2 --loss 5 --retrieval --output new"
    assert main(arguments.split()) == 0
    arguments = "train new/config.yaml train.steps=1 train.warmup_steps=0 train.eval_batches=1 sample.tokens=0"
    assert main(arguments.split()) == 0 and "!transformer.h.*.attn" in Path("new/config.yaml").read_text()
    assert column(tmp_path / "new/distilled", "val_kl")[0] > 1e-3
    assert [
        list(x.overrides) for x in megattn.swap.report(AutoModelForCausalLM.from_pretrained("new/model")).layers
    ] == [["selector"]] * 2


def test_a_budget_of_time_takes_as_few_layers_as_meet_it():
    savings = {n: conversion.Saving(share, 0) for n, share in enumerate((0.1, 0.2, 0.1))}
    assert [conversion._count(conversion.Budget(None, None, x), savings, 9) for x in (0.95, 0.85, 0.7)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("base --window 4 --layers 4", "count is 4, but only 3 layers"),
        ("base --window 4 --time 0.01", "--time 0.01 cannot be met"),
        ("base --window 4 --loss -9", "no layer can be changed within max_loss -9"),
        ("base --window 48 --layers 1", "a changed layer would see all of it"),
        ("base --window 4 --layers 1 --length 100", "base takes 64 tokens"),
        ("base --chunk 4 --layers 1 --first-tokens 2", "--first-tokens is for a window"),
        ("./absent --window 4 --layers 1", "./absent cannot be converted"),
    ],
)
def test_a_budget_that_cannot_be_met_writes_no_config(arguments, message, tune, capsys):
    assert convert(*arguments.split()) == 1 and message in capsys.readouterr().err
    assert not Path("new/config.yaml").exists()


def test_the_report_stands_beside_the_origins(tune, capsys):
    assert tune(*SPARSE, "train.steps=1") == 0
    capsys.readouterr()
    assert main(["eval", "out", "--report", "report.png", "--length", "512", "train.loss_chunks=2"]) == 0
    shown = capsys.readouterr().out
    table = {
        x.split("|")[1].strip(): [y.strip() for y in x.split("|")[2:4]] for x in shown.splitlines() if x[:1] == "|"
    }
    inputs, targets = zip(*documents(validation=True), strict=True)
    late = torch.cat([(torch.arange(len(x)) >= 16) & (torch.arange(len(x)) < 32) for x in targets])
    models = [started_from(name).requires_grad_(False) for name in ("base", "out")]
    every = [torch.cat([m(x, 0 * x, torch.arange(x.shape[1])[None])[0] for x in inputs]).log_softmax(1) for m in models]
    each = [torch.nn.functional.nll_loss(x, torch.cat(targets), reduction="none") for x in every]
    assert list(map(float, table["Loss"])) == pytest.approx([x.mean().item() for x in each], abs=1e-4)
    assert list(map(float, table["at positions 16-31"])) == pytest.approx(
        [x[late].mean().item() for x in each], abs=1e-4
    )
    kl = (every[0].exp() * (every[0] - every[1])).sum(1).mean().item()
    assert float(re.search(r"divergence from it is (\S+)", shown)[1]) == pytest.approx(kl, abs=1e-4)
    assert table["Cache for those, in MiB"] == ["0.4", "0.3"] and Path("report.png").exists()


class Copier(torch.nn.Module):
    """Predicts what followed the last eighteen tokens before, if that lies within its reach."""

    new_caches = staticmethod(lambda *_: [])

    def forward(self, tokens, *_, finish):
        text, logits = "".join(map(chr, tokens[0].tolist())), torch.zeros(*tokens.shape, 260)
        for end in range(18, len(text) + 1):
            if (found := text.rfind(text[end - 18 : end], max(end - 1200, 0), end - 1)) >= 0:
                logits[0, end - 1, ord(text[found + 18])] = 20
        return finish(logits, None)

    def logits(self, logits, _):
        return logits


def test_retrieval_shows_how_far_a_model_reaches(tune):
    config = load_config("tiny", [*TUNE, "model.init_from=base", "train.batch_size=1"])
    data = load_data(config)
    tests = {length: haystacks(data.held_out, data.tokenizer, length, 2) for length in (600, 3200)}
    found = long_context.profile(Copier(), data.held_out, 1, tests, Runtime(torch.device("cpu"), config))
    assert found.retrieval == {600: [1] * len(DEPTHS), 3200: [0, 0, 0, 1, 1]}
    text = data.tokenizer.decode(tests[600].batch.targets[0][np.flatnonzero(tests[600].needles[0] == 0)].tolist())
    assert re.match(
        rf"<s>\nThe secret number of the \w+ is{text}\.", data.tokenizer.decode(tests[600].batch.inputs[0].tolist())
    )
