"""A command does all that it says, and loses nothing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from chats import TURNS, chat, save_tokenizer, write_lines
from runs import FIXED, RUN, VARIED, column, losses, on_call, saved, write_megatron

from megattn.checkpoint import open_pretrained
from megattn.cli import main
from megattn.training import loop

pytestmark = pytest.mark.usefixtures("no_chart")
UNSAVED = [*RUN, "train.checkpoint_every=null"]


def embedding(name):
    return open_pretrained(name).weights.read("embedding.weight")


def test_every_run_keeps_its_last_weights_and_the_next_one_starts_anew(run, whole, tmp_path):
    assert run(*UNSAVED) == 0
    assert torch.equal(embedding("out"), embedding("whole"))
    assert main(["export", "out", "model"]) == 0
    assert run(*UNSAVED, "seed=5", "model.num_layers=1") == 0
    assert not torch.equal(embedding("out"), embedding("whole"))
    assert torch.equal(embedding("out/earlier/1/last"), embedding("whole"))


def test_ctrl_c_saves_and_says_how_to_resume(run, whole, monkeypatch, capsys, tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        on_call(loop, "train_step", 3, lambda *_: os.kill(os.getpid(), signal.SIGINT), patch.setattr)
        assert run(*UNSAVED) == 130
    signal.signal(signal.SIGINT, before)
    assert run(*UNSAVED, re.search(r"To resume, add (\S+)", capsys.readouterr().out)[1]) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert losses(tmp_path / "out") == whole


def test_a_terminal_that_closes_leaves_a_checkpoint(run, tmp_path):
    command = [sys.executable, "-m", "megattn", "train", "tiny", *FIXED, "train.steps=100000"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **streams, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as job:
        while job.poll() is None and not Path("out/metrics.jsonl").exists():
            time.sleep(0.05)
        job.send_signal(signal.SIGHUP)
        job.stdout.close()
        assert job.wait(60) == 129
    assert saved(tmp_path / "out") == losses(tmp_path / "out")[0][-1:]


def test_a_bad_token_late_in_megatron_data_saves_the_steps_before_it(run, capsys, tmp_path):
    documents = np.random.default_rng(0).integers(256, size=(40, 48))
    documents[20, 5] = 999
    write_megatron(tmp_path / "d", [[each] for each in documents.tolist()])
    assert run("data.path=d", "data.validation_fraction=0", "train.batch_size=1", "train.steps=40") == 1
    steps = losses(tmp_path / "out")[0]
    assert re.search(f"is 999, outside.*saved step {steps[-1]} ", capsys.readouterr().err)
    assert open_pretrained("out").name.endswith(f"{steps[-1]:08}")


def test_labels_that_are_corrected_in_place_are_noticed(run, capsys):
    keys = ["data.path=a.jsonl", "data.prompt_key=q", "data.completion_key=a", "train.checkpoint_every=3"]
    for label, code in (("A", 0), ("A", 0), ("B", 1)):
        write_lines("a.jsonl", [{"q": f"Question {n}?", "a": label} for n in range(20)])
        assert run(*keys) == code
    assert "the checksum of the tokens of data.path was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "source"), [("mask_mod", "b, h, i, j: i - j < {}"), ("score_mod", "s, b, h, i, j: s - (i - j) / {}")]
)
def test_an_edit_that_changes_a_mod_is_noticed_and_no_other(key, source, run, capsys):
    for number, remark, code in ((8, "", 0), (8, "# a comment", 0), (9, "", 1)):
        Path("mods.py").write_text(f"mod = lambda {source.format(number)}  {remark}\n")
        for name in [name for name in sys.modules if name.startswith("_megattn_file_")]:
            del sys.modules[name]
        assert run(f"model.attention.{key}=mods.py:mod", "train.checkpoint_every=3") == code
    assert "the values of mods.py:mod" in capsys.readouterr().err


def test_a_finished_run_notices_that_its_template_was_corrected(run, capsys):
    write_lines("a.jsonl", [{"messages": chat(f"Q{n}", "A")} for n in range(9)])
    keys = ["data.path=a.jsonl", "data.messages_key=messages", "data.tokenizer=tok", "train.checkpoint_every=3"]
    for template, code in ((TURNS, 0), (TURNS, 0), (TURNS.replace("| trim", ""), 1)):
        save_tokenizer("tok", template)
        assert run(*keys) == code
    assert "data.tokenizer tok has changed since this run began" in capsys.readouterr().err


def test_an_origin_that_is_still_training_may_prune_its_checkpoint(run, monkeypatch, tmp_path):
    live = [VARIED, "output_dir=live", "train.checkpoint_every=1", "train.keep_checkpoints=1"]
    assert run(*live, "train.steps=1") == run(VARIED, "model.init_from=live", "output_dir=calm") == 0
    on_call(loop, "load_data", 1, lambda *_: run(*live), monkeypatch.setattr)
    assert run(VARIED, "model.init_from=live") == 0
    assert (saved(tmp_path / "live"), losses(tmp_path / "out")) == ([3], losses(tmp_path / "calm"))


def test_eval_measures_a_named_file_whole_and_counts_what_it_leaves_out(run, capsys):
    assert run(*RUN) == 0
    write_lines("b.jsonl", [{"text": f"{n:09}"} for n in range(100)])

    def measure(*keys):
        capsys.readouterr()
        assert main(["eval", "out", "data.validation.b=b.jsonl", *keys]) == 0
        out, err = capsys.readouterr()
        return out.split()[-1], err

    (whole, said), (part, counted) = measure(), measure("train.eval_batches=1")
    assert whole == measure("train.eval_batches=999")[0] != part
    assert "all 1,000 targets of b" in said and "96 of the 1,000 targets of b" in counted


def test_generate_never_drops_the_start_of_a_prompt(run, capsys):
    assert run() == 0
    command = ["generate", "out", "--prompt", "word " * 20, "sample.tokens=2"]
    assert main(command) == 1
    assert "takes 101 tokens, but the model sees at most 48" in (error := capsys.readouterr().err)
    assert main([*command, re.search(r"data.seq_length=\d+", error)[0]]) == 0


def test_an_export_never_samples_the_padding_of_its_vocabulary(run):
    from transformers import AutoModelForCausalLM

    assert run("model.vocab_size=384", "model.attention.softcap=null") == main(["export", "out", "model"]) == 0
    model = AutoModelForCausalLM.from_pretrained("model")
    assert model.generate(torch.full((16, 1), 256), do_sample=True, top_k=0, max_new_tokens=20).max() <= 256


def test_an_exported_tokenizer_has_the_length_that_yarn_gives(tune):
    scaling = "model.attention.rope_scaling={rope_type: yarn, factor: 64, original_max_position_embeddings: 128}"
    assert tune(scaling) == main(["export", "out", "model"]) == 0
    assert json.loads(Path("model/tokenizer_config.json").read_text())["model_max_length"] == 8192


def test_a_run_of_09052f5_resumes_with_the_meaning_that_it_had(tmp_path, monkeypatch):
    """Never rewrite its files. It trained on test splits and a README, and its chunks counted in the row."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "compatibility/reading_1", tmp_path / "stored"))
    command = ["train", "run.yaml", "train.checkpoint_dir=checkpoints"]
    assert main([*command, "train.steps=3"]) == main(command) == 0
    for key, values in json.loads(Path("metrics.json").read_text()).items():
        assert column(Path("out"), key) == pytest.approx(values[2:], rel=1e-5)
