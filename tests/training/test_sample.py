"""Sampling goes through the layers' caches, and frames its prompt as the run framed its data."""

import json
from pathlib import Path

import pytest
import torch
from chats import chat, save_tokenizer, write_lines
from published_models import publish
from runs import SMALL, column
from transformers import AutoModelForCausalLM, AutoTokenizer

from megattn.cli import main
from megattn.data.tokenizer import load_tokenizer
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime
from megattn.training.sample import _next_logits, generate, prompt_of

pytestmark = pytest.mark.usefixtures("no_chart")


@pytest.mark.parametrize(
    ("text", "passes"), [("ab", [3] + [1] * 7), ("abcdefgh", [9, 1, 1, 1] + [12] * 4), ("abcdefghijk", [12] * 8)]
)
def test_a_sample_takes_each_token_once_and_equals_whole_passes(text, passes):
    keys = [
        "data.seq_length=12",
        "model.init_std=0.3",
        "model.layer_pattern.0.window_size=[3,0]",
        "model.recompute=true",
    ]
    config = load_config("tiny", [*SMALL, *keys, f"sample.prompt={text}", "sample.tokens=8", "sample.temperature=0"])
    runtime, tokenizer, want, seen = (
        Runtime(torch.device("cpu"), config),
        load_tokenizer("bytes"),
        [256, *text.encode()],
        [],
    )
    model = runtime.build_model(257)
    for _ in range(8):
        want.append(int(model(torch.tensor([want[-12:]]), None, None)[0, -1].argmax()))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    tokenizer.decode = list
    assert generate(model, prompt_of(config, tokenizer, config.data.seq_length), tokenizer, runtime) == want[1:]
    assert seen == passes and len(set(want[-8:])) > 3


ORIGINAL = "original_max_position_embeddings: 6, factor: 4"
LONGROPE = f"{{rope_type: longrope, short_factor: [1, 1, 1, 1], long_factor: [2, 5, 9, 14], {ORIGINAL}}}"


@pytest.mark.parametrize(
    ("scaling", "passes"),
    [(LONGROPE, [4, 1, 1, 7, 1, 1]), (f"{{rope_type: dynamic, {ORIGINAL}}}", [4, 1, 1, 7, 8, 9])],
    ids=["longrope", "dynamic"],
)
def test_a_text_whose_length_changes_the_frequencies_still_gets_the_logits_of_whole_passes(scaling, passes):
    config = load_config("tiny", [*SMALL, "model.init_std=0.3", f"model.attention.rope_scaling={scaling}"])
    runtime, tokens, seen = Runtime(torch.device("cpu"), config), [256, 1, 2, 3], []
    model = runtime.build_model(257).eval().requires_grad_(False)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    for logits in _next_logits(model, tokens, 6, runtime.config.data.seq_length, runtime):
        whole = model.forward(torch.tensor([tokens]), None, None)[0, -1]
        torch.testing.assert_close(logits.float(), whole, atol=1e-4, rtol=0)
        tokens.append(int(logits.argmax()))
    assert seen == passes


def test_a_published_model_continues_a_text_as_in_transformers(tmp_path, capsys):
    publish(tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    made = model.generate(**tokenizer("a: b", return_tensors="pt"), max_new_tokens=9, do_sample=False)[0]
    assert main(["generate", str(tmp_path), "--prompt", "a: b", "sample.tokens=9", "sample.temperature=0"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(made[1:]) + "\n"


def test_a_model_tuned_on_conversations_answers_and_stops_here_and_in_transformers(run, tmp_path, capsys):
    """The template ends an answer with a token that is not the tokenizer's end of text."""
    save_tokenizer("tokenizer")
    write_lines("a.jsonl", [{"messages": chat(*pair)} for pair in [("a", "yes"), ("b", "no")] * 8])
    write_lines("b.jsonl", [{"messages": chat("c", "yes")}])
    write_lines("c.jsonl", [{"messages": chat("d", "perhaps")}])
    data = ["data.path=a.jsonl", "data.tokenizer=tokenizer", "data.messages_key=messages", "data.validation_fraction=0"]
    data += ["data.validation.near=b.jsonl", "data.validation.far=c.jsonl", "model.layer_pattern=[]"]
    sample = ["sample.prompt=b", "sample.tokens=9", "sample.temperature=0", "model.attention.softcap=null"]
    assert (
        run(*data, *sample, "train.steps=80", "train.batch_size=2", "train.lr=5e-3", "train.checkpoint_every=80") == 0
    )
    assert Path("out/sample.txt").read_text() == "no"
    capsys.readouterr()
    assert main(["generate", "out", "--prompt", "a"]) == 0
    assert capsys.readouterr().out == "yes\n"
    assert main(["generate", "out", "--prompt", "a", "sample.chat=false"]) == 0
    assert capsys.readouterr().out.startswith("a")

    assert main(["eval", "out"]) == 0
    printed = dict(line.strip().rsplit(" ", 1) for line in capsys.readouterr().out.splitlines())
    logged = {name: column(tmp_path / "out", f"val_loss/{name}")[-1] for name in ("far", "near")}
    logged["Validation loss"] = sum(logged.values()) / 2
    assert {name: float(loss) for name, loss in printed.items()} == pytest.approx(logged, abs=1e-5)

    assert main(["export", "out", "hf"]) == 0
    assert json.loads(Path("hf/generation_config.json").read_text())["eos_token_id"] == [257, 259]
    model, tokenizer = AutoModelForCausalLM.from_pretrained("hf"), AutoTokenizer.from_pretrained("hf")
    asked = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**asked, max_new_tokens=9)[0]).endswith("assistant\nyes<end>")


def test_a_chat_without_a_template_is_refused_before_the_first_step(run, tmp_path, capsys):
    assert run("sample.chat=true", "sample.tokens=2") == 1
    assert "bytes has no chat template: set sample.chat=null" in capsys.readouterr().err
    assert not (tmp_path / "out/metrics.jsonl").exists()
