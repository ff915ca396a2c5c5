"""DPO from YAML: its data, its losses beside TRL's, and its checkpoints."""

import json
import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest
import transformers
from published_models import publish
from runs import DPO, assert_same_metrics, column, in_a_process, losses, on_call, write_preferences

from megattn.cli import main
from megattn.training import loop

pytestmark = pytest.mark.usefixtures("no_chart")
SHORT = ["train.steps=4", "train.batch_size=2", "train.eval_batches=1", "train.lr=3e-3"]


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def by_trl(folder, forms):
    import trl
    from datasets import Dataset

    found = []
    for records in forms:
        options = {
            "max_steps": 4,
            "learning_rate": 1e-3,
            "lr_scheduler_type": "constant",
            "adam_beta2": 0.95,
            "beta": 0.2,
        }
        options |= {
            "per_device_train_batch_size": len(records),
            "logging_steps": 1,
            "bf16": False,
            "save_strategy": "no",
        }
        model, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32") for _ in "12")
        trainer = trl.DPOTrainer(
            model, reference, trl.DPOConfig(f"{folder}/trl", **options), train_dataset=Dataset.from_list(records)
        )
        trainer.train()
        found.append(
            [
                [x[key] for x in trainer.state.log_history[:4]]
                for key in ("loss", "rewards/margins", "rewards/accuracies")
            ]
        )
    return found


def test_the_first_steps_equal_trls(tmp_path, monkeypatch):
    """One row holds all pairs, so both trainers see the same batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_TORCH_XLA", "0")
    publish("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}|{% endfor %}"
    )
    tokenizer.chat_template += "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
    tokenizer.save_pretrained("base")
    plain = write_preferences(tmp_path / "pairs.jsonl", 6)
    sides = "chosen", "rejected"
    forms = {
        "data.chat_template=false": plain,
        "data.chat_template=true": [
            {"prompt": said(x["prompt"])} | {k: said("", x[k])[1:] for k in sides} for x in plain
        ],
        "data.prompt_key=null": [{k: said("Hi", "Hello", x["prompt"], x[k]) for k in sides} for x in plain],
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wanted = pool.submit(by_trl, str(tmp_path / "base"), list(forms.values())).result()
    keys = "model.init_from=base data.path=pairs.jsonl data.validation_fraction=0 device=cpu sample.tokens=0"
    keys += " train.batch_size=1 train.accumulation_steps=1 train.steps=4 train.dpo_beta=0.2"
    keys += " train.lr=1e-3 train.warmup_steps=0 train.schedule=constant"
    for number, ((key, records), want) in enumerate(zip(forms.items(), wanted, strict=True)):
        write(tmp_path / "pairs.jsonl", records)
        assert (
            main(["train", "dpo", *keys.split(), key, f"output_dir=out{number}", f"train.loss_chunks={number % 2 + 1}"])
            == 0
        )
        loss, margin, accuracy, pairs = (
            column(tmp_path / f"out{number}", x) for x in ("loss", "margin", "accuracy", "pairs")
        )
        assert loss == pytest.approx(want[0], abs=1e-4) and margin == pytest.approx(want[1], abs=1e-3)
        assert accuracy[1:] == pytest.approx(want[2][1:]) and pairs == [6] * 4 and loss[-1] < 0.5


def killed(*overrides):
    on_call(loop, "train_step", 4, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    main(["train", "dpo", *overrides])


def test_a_killed_run_resumes_without_its_origin_and_eval_finds_the_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    publish("base")
    write_preferences(tmp_path / "pairs.jsonl")
    keys = [
        *DPO,
        *SHORT,
        "model.init_from=base",
        "train.accumulation_steps=2",
        "train.checkpoint_every=2",
        "device=cpu",
    ]
    keys += ["data.chat_template=false", "sample.tokens=0", "model.attention.attention_dropout=0.1"]
    assert main(["train", "dpo", *keys, "output_dir=whole"]) == 0
    assert in_a_process(killed, *keys, "output_dir=out") == -signal.SIGKILL
    shutil.rmtree("base")
    assert main(["train", "dpo", *keys, "output_dir=out", "train.dpo_beta=0.5"]) == 1
    assert "train.dpo_beta was 0.1, not 0.5" in capsys.readouterr().err
    assert main(["train", "dpo", *keys, "output_dir=out"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out and losses(tmp_path / "out") == losses(tmp_path / "whole")
    assert main(["eval", "out"]) == 0
    shown = capsys.readouterr().out
    for key in ("loss", "margin", "accuracy"):
        assert f"Validation {key} {column(tmp_path / 'out', f'val_{key}')[-1]:.6f}" in shown
    assert main(["export", "out", "exported"]) == 0


def test_microbatches_chunks_and_recomputation_change_nothing(run, tmp_path):
    write_preferences(tmp_path / "pairs.jsonl")
    assert run(*DPO, *SHORT, "output_dir=one") == 0
    assert run(*DPO, *SHORT, "train.accumulation_steps=2", "train.loss_chunks=4", "model.recompute=true") == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-4, abs=1e-6)
    assert main(["plot", "tiny", *DPO]) == 0


ASKED = "<s>user: Why?</s><s>assistant: "
SHAPES = {
    "texts": ({"prompt": "Why?", "chosen": "So", "rejected": "No"}, "prompt", ASKED),
    "repeated prompt": (
        {"prompt": "Why?", "chosen": said("Why?", "So"), "rejected": said("Why?", "No")},
        "prompt",
        ASKED,
    ),
    "also without its key": (
        {"prompt": "Why?", "chosen": said("Why?", "So"), "rejected": said("Why?", "No")},
        "null",
        ASKED,
    ),
    "system": (
        {"system": "Be", "question": "Why?", "chosen": "So", "rejected": "No"},
        "question",
        "<s>system: Be</s>" + ASKED,
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Why?"}]}
        | {key: {"from": "gpt", "value": x} for key, x in (("chosen", "So"), ("rejected", "No"))},
        "conversations",
        ASKED,
    ),
    "whole texts": ({"chosen": "Human: Why? AI: So", "rejected": "Human: Why? AI: No"}, "null", "<s>Human: Why? AI: "),
    "nothing in common": ({"chosen": "So", "rejected": "No"}, "null", "<s>"),
}


def shown(tmp_path, record, *keys):
    write(tmp_path / "pairs.jsonl", [record])
    return main(["data", "dpo", "model.init_from=base", "data.path=pairs.jsonl", *keys])


def test_preferences_as_people_hold_them(tune, tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.chat_template += "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
    tokenizer.save_pretrained("base")
    for name, (record, key, prompt) in SHAPES.items():
        assert shown(tmp_path, record, f"data.prompt_key={key}") == 0, name
        assert f"Chosen: {prompt}[[So</s>]]\nRejected: {prompt}[[No</s>]]" in capsys.readouterr().out, name


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        (SHAPES["texts"][0], "data.prompt_key=null", "does not repeat; set data.prompt_key=prompt"),
        (SHAPES["whole texts"][0], "", "no key 'prompt'"),
        (SHAPES["texts"][0], "data.rejected_key=null", "set both, or neither"),
        (SHAPES["texts"][0], "data.rejected_key=chosen", "different columns"),
        (SHAPES["texts"][0], "data.completion_key=x", "completion_key and chosen_key both"),
        (SHAPES["texts"][0] | {"input": "More"}, "", "data.prompt_key=[prompt,input]"),
        (SHAPES["texts"][0], "data.chosen_key=null data.rejected_key=null data.prompt_key=null", "the config dpo"),
        (SHAPES["texts"][0], "data.validation.books={path:x,text_key:text}".replace(":", ":\t"), "not for books"),
        (SHAPES["system"][0], "data.prompt_key=question data.chat_template=false", "only a chat template"),
        (
            SHAPES["texts"][0],
            "model.attention.selector={kind:moba,block_size:4,blocks:2}".replace(":", ":\t"),
            "a selector",
        ),
    ],
)
def test_what_dpo_would_misread_is_refused(record, keys, message, tune, tmp_path, capsys):
    assert shown(tmp_path, record, *(x.replace("\t", " ") for x in keys.split(" ") if x)) == 1
    assert message in capsys.readouterr().err
