"""Measures what each layer of a Hugging Face model would lose and save if it were sparse, and writes the choice."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megattn import swap
from megattn.checkpoint import open_pretrained
from megattn.checkpoint.export import staged
from megattn.checkpoint.pretrained import load_hf_tokenizer
from megattn.checkpoint.saved_run import find_checkpoint
from megattn.common.errors import InputError, writing
from megattn.common.tables import markdown
from megattn.config.loader import dump_keys, read_draft
from megattn.config.merging import merged
from megattn.config.schema import FORMAT_VERSION, MeshConfig
from megattn.data.load import load_data
from megattn.data.retrieval import haystacks
from megattn.data.rows import NO_TARGET, Batch, attention_cost
from megattn.layers.config import AttentionConfig
from megattn.swap.choosing import LayerChoice
from megattn.training.metrics import layer_reach
from megattn.training.run_config import completed
from megattn.training.runtimes import start_runtime

_CONFIG, _PLOT, _MODEL = "config.yaml", "layers.png", "model"
_LENGTH = 4096


class Budget(NamedTuple):
    layers: int | None
    loss: float | None
    time: float | None  # as a share of the unchanged model's


class Saving(NamedTuple):
    """What changing one layer saves, as shares of the unchanged model's."""

    time: float
    cache: float


class Conversion:
    """`keys` are those of `model.attention` that a changed layer gets. Making one checks all that needs no weights."""

    def __init__(self, name: str, overrides: Sequence[str], keys: dict[str, Any], folder: Path) -> None:
        from transformers import AutoConfig

        if find_checkpoint(name) is not None:
            raise InputError(f"{name} is a run: write it out with `megattn export`, and convert that folder")
        if held := [path for path in (folder / _CONFIG, folder / _MODEL) if path.exists()]:
            raise InputError(f"{held[0]} exists, and nothing is overwritten: name another --output")
        self.name, self.keys, self.folder = (
            str(path) if (path := Path(name).expanduser()).exists() else name,
            keys,
            folder,
        )
        try:
            self._settings = AutoConfig.from_pretrained(self.name, trust_remote_code=False).get_text_config()
            self._layer = AttentionConfig(2, 1, **keys)
        except (OSError, ValueError) as error:
            raise InputError(f"{name} cannot be converted: {str(error).strip().splitlines()[0]}") from None
        self._longest = getattr(self._settings, "max_position_embeddings", math.inf)

        draft, self._untrainable = read_draft("distill", overrides), None
        self._given = merged(draft.given(), {"model": {"init_from": self.name}})
        if draft.given().get("model", {}).get("init_from", self.name) != self.name:
            raise InputError(f"the model to convert is {name}: remove model.init_from")
        try:
            _ = open_pretrained(self.name).config
        except InputError as error:  # Only its data needs a config.
            if others := sorted(draft.given().keys() - {"data", "device", "seed"}):
                raise InputError(f"{error}. So nothing would use the keys under {others[0]}: remove them") from None
            data = {"tokenizer": self.name, "add_special_tokens": True, "seq_length": min(1024, self._longest)}
            self.config, self._untrainable = replace(read_draft("tiny", overrides), own={"data": data}).build(), error
        else:
            own = {"model": {"init_from": self.name}}
            if self._longest < draft.select("data.seq_length") and "seq_length" not in self._given.get("data", {}):
                own["data"] = {"seq_length": self._longest}  # type: ignore[dict-item]
            self.config, self._given = completed(replace(draft, own=own)), merged(own, self._given)

    def run(self, budget: Budget, rows: int, retrieval: bool, length: int | None) -> None:
        from transformers import AutoModelForCausalLM

        config, length = self.config, length or int(min(_LENGTH, self._longest))
        if max(length, config.data.seq_length) > self._longest:
            raise InputError(f"{self.name} takes {self._longest:,} tokens: lower --length and data.seq_length to that")
        with writing(self.folder, "--output"):
            self.folder.mkdir(parents=True, exist_ok=True)
        data, self._runtime = load_data(config), start_runtime(replace(config, mesh=MeshConfig()))
        batches = [data.rows.batch(row, 1) for row in range(rows)]
        if (longest := max(x.position_ids.max() + 1 for x in batches)) <= (reach := layer_reach(self._layer)) + 1:
            raise InputError(
                f"the longest document in these rows has {longest} tokens, and a changed layer would see all of it: "
                "give longer texts in data.path, or raise data.seq_length or --rows"
            )
        probes = []
        if retrieval and data.tokenizer is not None:
            tests = haystacks(data.rows, data.tokenizer, config.data.seq_length, rows).batch
            probes = [Batch(*(x[row, None] for x in tests)) for row in range(rows)]
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=config.train.precision, trust_remote_code=False
            )
            swap.swap_attention(model.to(self._runtime.device).eval())
            savings = self._savings(model, length, reach)
            choice = swap.choose_layers(
                model,
                list(map(self._inputs, batches)),
                _count(budget, savings, length),
                max_loss=budget.loss,
                layers=list(savings),
                probes=list(map(self._inputs, probes)),
                **self._overrides(),
            )
        except (OSError, ValueError) as error:
            raise InputError(str(error)) from None
        print(_report(choice, savings, length))
        _draw(choice, savings, length, self.folder / _PLOT)
        print(f"The picture is in {self.folder / _PLOT}")
        self._write(model, choice.layers)

    def _overrides(self) -> dict[str, Any]:
        return (
            {"mask": self._layer.build_mask()} if self._layer.selector is None else {"selector": self._layer.selector}
        )

    def _inputs(self, batch: Batch[np.ndarray]) -> dict[str, torch.Tensor]:
        labels = np.where(batch.position_ids > 0, np.roll(batch.targets, 1, 1), NO_TARGET)
        given = {"input_ids": batch.inputs, "segment_ids": batch.segment_ids, "labels": labels}
        return {name: torch.from_numpy(x).long().to(self._runtime.device) for name, x in given.items()}

    @torch.no_grad()
    def _savings(self, model: Any, length: int, reach: float) -> dict[int, Saving]:
        """Times the model with no layer changed and with all, and shares the difference out by the pairs they save."""
        from transformers import Cache

        tokens = torch.arange(length, device=self._runtime.device)[None] % self._settings.vocab_size

        def timed() -> tuple[float, Any]:
            for _ in range(1 if tokens.is_cpu else 2):  # An accelerator compiles in the first.
                start = time.perf_counter()
                output = model.base_model(tokens, use_cache=True)
                output[0].sum().item()
            return time.perf_counter() - start, next(x for x in output.values() if isinstance(x, Cache))

        model.base_model(tokens[:, :16])
        (before, cache), pairs, saved, total = timed(), {}, {}, 0
        for number, layer in enumerate(cache.layers):  # What the cache keeps shows how far a layer looks back.
            kept, size = layer.keys.shape[2], layer.keys.nbytes + layer.values.nbytes
            total, selects = total + size, self._layer.selector is not None
            if reach + 1 < kept and (kept == length or not selects):
                pairs[number] = attention_cost(np.array([length]), [kept]) - attention_cost(np.array([length]), [reach])
                saved[number] = 0 if selects else size * (1 - (reach + 1) / kept)
        if not pairs:
            raise ValueError(f"at {length:,} tokens, no layer of {self.name} would see fewer keys: raise --length")
        swap.swap_attention(model, list(pairs), **self._overrides())
        share = (1 - timed()[0] / before) / sum(pairs.values())
        swap.swap_attention(model, list(pairs), **dict.fromkeys(self._overrides()))
        return {number: Saving(share * pairs[number], saved[number] / total) for number in pairs}

    def _write(self, model: Any, layers: list[int]) -> None:
        if self._untrainable is not None or self.config.model.transformers is not None:
            with staged(str(self.folder / _MODEL)) as folder:
                for part in (swap.swap_attention(model, layers, **self._overrides()), load_hf_tokenizer(self.name)):
                    part.save_pretrained(folder)
            print(f"The model is in {self.folder / _MODEL}, with its swap. Import megattn before you load it.")
        if self._untrainable is not None:
            print(f"There is no config to distil with, because {self._untrainable}")
            return
        own = {"version": FORMAT_VERSION, "extends": "distill", "output_dir": str(self.folder / "distilled")}
        found = swap.report(model).layers
        numbers = sorted({x.number for x in found if x.number is not None})  # A hybrid has gaps.
        changes: dict[str, Any] = {"model": {"layer_changes": {str(numbers.index(n)): self.keys for n in layers}}}
        if self.config.model.transformers is not None:  # `distill` knows only the GPT's names.
            changes["train"] = {"freeze": ["*", *sorted({"!" + re.sub(r"\b\d+\b", "*", x.name) for x in found})]}
        with writing(path := self.folder / _CONFIG, "--output"):
            path.write_text(dump_keys(merged(merged(own, changes), self._given)), encoding="utf-8")
        print(f"To win back some of the loss, run: megattn train {path}")


def _count(budget: Budget, savings: dict[int, Saving], length: int) -> int | None:
    if budget.time is None:
        return budget.layers
    left = 1 - np.cumsum(sorted(each.time for each in savings.values()))
    if left[-1] > budget.time:
        raise ValueError(
            f"--time {budget.time} cannot be met: with all {len(savings)} layers changed, {length:,} tokens take "
            f"{left[-1]:.2f} of the time. Raise it or --length, or let the layers see fewer keys"
        )
    return int((left > budget.time).sum()) + 1


def _report(choice: LayerChoice, savings: dict[int, Saving], length: int) -> str:
    lines = [["Layer", "KL", "Added loss", "Time saved", "Cache saved", "Chosen"]]
    together = Saving(*np.sum([savings[number] for number in choice.layers], 0))
    each = [(str(n), cost, savings[n], "yes" * (n in choice.layers)) for n, cost in choice.alone.items()]
    for name, cost, saving, chosen in (*each, ("Together", choice.cost, together, str(len(choice.layers)))):
        lines.append([name, f"{cost.divergence:.4f}", f"{cost.added_loss:+.4f}", *(f"{x:.1%}" for x in saving), chosen])
    return f"Costs are in nats on the measured rows. Savings are for reading {length:,} tokens.\n{markdown(lines)}"


def _draw(choice: LayerChoice, savings: dict[int, Saving], length: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, layers = Figure(figsize=(8, 7), layout="constrained"), list(choice.alone)
    panels = {
        "KL alone (nats)": [x.divergence for x in choice.alone.values()],
        "loss added alone (nats)": [x.added_loss for x in choice.alone.values()],
        "time saved (%)": [100 * savings[number].time for number in layers],
        "cache saved (%)": [100 * savings[number].cache for number in layers],
    }
    for axes, (label, values) in zip(figure.subplots(len(panels), sharex=True), panels.items(), strict=True):
        axes.bar(layers, values, color=["#1f6fb5" if number in choice.layers else "0.7" for number in layers])
        axes.set_ylabel(label, fontsize=9)
    figure.suptitle(f"Blue layers are chosen. Savings are for {length:,} tokens.")
    figure.supxlabel("layer")
    figure.savefig(path, dpi=110)
