"""What the trainer's tests share."""

import json
import multiprocessing
import struct
import threading

import numpy as np
import pytest

SENTENCE = "the quick brown fox jumps"
SMALL = ["device=cpu", "model.num_layers=2", "model.attention.hidden_size=32", "data.seq_length=48", "train.steps=3"]
FIXED = [*SMALL, "data.path=text.jsonl", "output_dir=out", "sample.tokens=0", "train.warmup_steps=2"]
VARIED = "data.path=varied.jsonl"  # no two rows are alike, so a row that is repeated or skipped shows
RUN = [VARIED, "train.steps=6", "train.checkpoint_every=2", "train.eval_batches=1", "train.batch_size=2"]
RUN += ["model.attention.attention_dropout=0.1", "model.attention.output_dropout=0.1"]
TUNE = ["device=cpu", VARIED, "data.seq_length=48", "output_dir=out", "sample.tokens=0", "train.steps=2"]
TUNE += ["train.batch_size=2", "train.eval_batches=1"]  # These leave the model to model.init_from.
DPO = ["data.path=pairs.jsonl", "data.prompt_key=prompt", "data.chosen_key=chosen", "data.rejected_key=rejected"]
DPO += ["data.seq_length=128", "data.validation_fraction=0.1"]
INDEXER = {"kind": "shared_indexer", "block_size": 8, "blocks": 2, "head_size": 8, "loss_queries": 16}
MOBA = {"kind": "moba", "block_size": 4, "blocks": 3}
SELECTORS = "model.layer_pattern=" + json.dumps([{"selector": INDEXER}, {"selector": MOBA}], separators=",:")


def write_corpora(folder):
    texts = {"text": [SENTENCE] * 100, "varied": [f"{n} cubed is {n**3}. " * (1 + n % 4) for n in range(150)]}
    for name, documents in texts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def write_preferences(path, count=60):
    records = [
        {"prompt": f"{n} cubed is" + " really" * (n % 9), "chosen": f" {n**3}", "rejected": f" {n}, I guess"}
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def column(folder, key):
    return [json.loads(line).get(key) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_metrics(got, want, **tolerance):
    for key in (
        "step",
        "tokens",
        "loss",
        "grad_norm",
        "val_loss",
        "indexer_loss",
        "margin",
        "kl",
        "balancing_loss",
        "max_logit",
    ):
        values, wanted = ([value or 0 for value in column(folder, key)] for folder in (got, want))
        assert values == pytest.approx(wanted, **tolerance), f"{key}: {values} against {wanted}"


def losses(folder):
    return [column(folder, key) for key in ("step", "loss", "grad_norm", "val_loss")]


def saved(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/step-????????/index.json"))


def wait_for_saves():
    for thread in threading.enumerate():
        if thread.name == "megattn-save":
            thread.join()


def on_call(owner, name, number, action, patch=setattr):
    """Runs `action` just before the function's call of that number. Before a step, it lets a save finish first."""
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            if name == "train_step":
                wait_for_saves()
            action(*args)
        return original(*args, **kwargs)

    patch(owner, name, wrapper)


def in_a_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megattn.training.loop", "torch._dynamo"])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def contents(folder):
    """Everything under the folder, with the bytes of each file."""
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_records(path, texts, key="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({key: text}) + "\n" for text in texts))


def write_megatron(prefix, documents, dtype=np.uint16):
    """As Megatron's IndexedDatasetBuilder does. Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    count, code = len(sequences), {np.uint16: 8, np.int32: 4}[dtype]
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences)])[:-1]
    edges = np.cumsum([0, *map(len, documents)])
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, len(edges))
    index += struct.pack(f"<{count}i{count}q{len(edges)}q", *map(len, sequences), *offsets, *edges)
    prefix.with_name(f"{prefix.name}.idx").write_bytes(index)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))
