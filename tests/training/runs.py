"""What the trainer's tests share."""

import json

import pytest

SENTENCE = "the quick brown fox jumps"
SMALL = ["device=cpu", "model.num_layers=2", "model.attention.hidden_size=32", "data.seq_length=48", "train.steps=3"]
FIXED = [*SMALL, "data.path=text.jsonl", "output_dir=out", "sample.tokens=0", "train.warmup_steps=2"]
VARIED = "data.path=varied.jsonl"  # no two rows are alike, so a row that is repeated or skipped shows


def write_corpora(folder):
    texts = {"text": [SENTENCE] * 100, "varied": [f"{n} cubed is {n**3}. " * (1 + n % 4) for n in range(150)]}
    for name, documents in texts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def column(folder, key):
    return [json.loads(line).get(key) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_metrics(got, want, **tolerance):
    for key in ("step", "tokens", "loss", "grad_norm", "val_loss"):
        values, wanted = ([value or 0 for value in column(folder, key)] for folder in (got, want))
        assert values == pytest.approx(wanted, **tolerance), f"{key}: {values} against {wanted}"
