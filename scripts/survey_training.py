"""Trains a tiny model of every causal language model that transformers has, and compares it with the stock class.

    python scripts/survey_training.py [FAMILY ...]

The reference is the stock class with its own attention, on each document alone. A family is right if it gives the
reference's first loss and gradient, learns, resumes exactly, and exports the trained model's logits. The exit status is
1 if any family was accepted and then did not.
"""

from __future__ import annotations

import collections
import contextlib
import io
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from survey_transformers import tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megattn.checkpoint.export import export
from megattn.common.errors import InputError
from megattn.data.load import load_data
from megattn.training.loop import train
from megattn.training.run_config import load_config
from megattn.training.runtimes import start_runtime
from megattn.training.start import config_of

STEPS, ROWS = 4, 2
KEYS = ["device=cpu", "data.tokenizer=bytes", "data.seq_length=48", "data.validation_fraction=0", "sample.tokens=0"]
KEYS += [f"train.steps={STEPS}", f"train.batch_size={ROWS}", "train.accumulation_steps=1", "train.warmup_steps=0"]
KEYS += ["train.lr=3e-3", "train.checkpoint_every=2", "model.model_class=transformers:AutoModelForCausalLM"]


def stock_model(family: str, **changes: Any) -> Any:
    """Its weights are large enough for every part to matter."""
    config = tiny_config(family, vocab_size=264, **changes)
    for name, value in config.to_dict().items():
        if isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    for name, x in model.state_dict(keep_vars=True).items():  # A larger buffer may be a causal mask.
        if x.is_floating_point() and "embed" not in name and (x.requires_grad or x.dim() < 2):
            x.data += torch.randn_like(x) * 0.05
    return model


def errors_of(stock: Any, folder: Path, *more: str) -> dict[str, float]:
    """Returns each error as a multiple of what is allowed. `folder` holds the model, as `stock`."""
    texts = ("ab" * (n % 7) + f" {n % 5} is here" + "!" * (n % 11) for n in range(40))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    paths = [f"model.init_from={folder}/stock", f"data.path={folder}/text.jsonl", f"output_dir={folder}/run"]
    config = load_config("finetune", [*KEYS, *paths, *more])

    def trained() -> list[dict[str, float]]:
        train(start_runtime(config))
        return list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))

    first = trained()
    shutil.rmtree(folder / f"run/checkpoints/step-{STEPS:08}")
    resumed, batch = trained(), load_data(config).rows.batch(0, ROWS)
    (want := loss_alone(stock, batch)).backward()
    norm = float(torch.nn.utils.get_total_norm([x.grad for x in stock.parameters() if x.grad is not None]))

    export(f"{folder}/run", f"{folder}/export", "float32", None, lambda _: None)
    exported = type(stock).from_pretrained(folder / "export", attn_implementation="eager")
    ours = (
        start_runtime(config_of(f"{folder}/run", ["device=cpu"]))
        .build_model(stock.config.get_text_config().vocab_size)
        .eval()
    )
    with torch.no_grad():
        logits = ours(*(torch.from_numpy(x) for x in (batch.inputs, batch.segment_ids, batch.position_ids)))
        apart = max(float((logits[at] - x).abs().max()) for at, x in logits_alone(exported, batch))
        return {
            "loss": abs(first[0]["loss"] - float(want)) / 1e-4,
            "gradient": abs(first[0]["grad_norm"] / norm - 1) / 1e-3,
            "learning": float(loss_alone(exported, batch) / want),
            "resuming": 2.0 * ([x["loss"] for x in first] != [x["loss"] for x in resumed]),
            "export": apart / 2e-3,
        }


def logits_alone(model: Any, batch: Any) -> list[tuple[Any, torch.Tensor]]:
    places = [(row, np.flatnonzero(ids == n)) for row, ids in enumerate(batch.segment_ids) for n in set(ids) - {-1}]
    return [(at, model(torch.from_numpy(batch.inputs[at]).long()[None], use_cache=False).logits[0]) for at in places]


def loss_alone(model: Any, batch: Any) -> torch.Tensor:
    places, logits = zip(*logits_alone(model, batch), strict=True)
    return F.cross_entropy(torch.cat(logits), torch.cat([torch.from_numpy(batch.targets[at]).long() for at in places]))


def verdict(family: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            stock = stock_model(family)
            stock(torch.ones(1, 5, dtype=torch.long), use_cache=False)
            stock.save_pretrained(f"{folder}/stock")
        except Exception as error:
            return "not built", repr(error)
        try:
            with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                errors = errors_of(stock, Path(folder), "model.recompute=true")
        except Exception as error:
            is_early = isinstance(error, InputError) and not Path(folder, "run/metrics.jsonl").exists()
            return "refused" if is_early else "WRONG", repr(error)
    result = "right, unpacked" if "a row of its own" in said.getvalue() else "right"
    return result if all(x < 1 for x in errors.values()) else "WRONG", ", ".join(
        f"{k} {x:.2f}" for k, x in errors.items()
    )


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: collections.Counter[str] = collections.Counter()
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, detail = verdict(family)
        counts[result] += 1
        print(f"{family:28} {result:16} {' '.join(detail.split())}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
