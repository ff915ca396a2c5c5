"""Reads the GPT's weights from a Hugging Face model's safetensors files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megattn.common.errors import InputError
from megattn.models.hf.files import WEIGHTS, WEIGHTS_INDEX, ModelFiles
from megattn.models.hf.names import PREFIX, THEIR_EMBEDDING, THEIR_HEAD, Strand
from megattn.models.weights import EMBEDDING, HEAD, Shapes, Slab, StoredWeights, row_blocks

_FLOATS = ("F16", "BF16", "F32", "F64")
# These are Gemma 3's image encoder, and the frequencies that old checkpoints store and transformers computes anew.
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")
# The language model's prefix differs in a model that was saved without its head, and in each release's Gemma 3.
_ANY_PREFIX = re.compile(r"^(model\.|language_model\.)*")


class _Entry(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class SafetensorsWeights(StoredWeights):
    """Every file and every shape is checked at once, before any weight is read."""

    def __init__(self, files: ModelFiles, shapes: Shapes, strands: dict[str, list[Strand]]) -> None:
        self.location, self.shapes, self._strands = files.name, dict(shapes), dict(strands)
        self._entries = _entries(files)
        if (
            HEAD not in shapes and THEIR_HEAD in self._entries
        ):  # A tied matrix may be stored under either name, or both.
            self._entries.setdefault(THEIR_EMBEDDING, self._entries[THEIR_HEAD])
            self.shapes[HEAD], self._strands[HEAD] = (
                shapes[EMBEDDING],
                [strands[EMBEDDING][0]._replace(name=THEIR_HEAD)],
            )
        wanted = {strand.name: strand.shape for each in self._strands.values() for strand in each}
        for name, shape in wanted.items():
            self._check(name, shape)
        for name in sorted(self._entries.keys() - wanted.keys()):
            raise InputError(
                f"{files.name} has the tensor {self._entries[name].key}, for which the language model of its "
                "config.json has no place: name a plain causal language model"
            )

    def slabs(self, name: str, rows: range) -> Iterator[Slab]:
        shape, start = self.shapes[name], 0
        for turn in range(shape[0] // sum(strand.rows for strand in self._strands[name])):
            for strand in self._strands[name]:
                shift = turn * strand.rows - start
                for block in row_blocks(range(max(rows.start, start), min(rows.stop, start + strand.rows)), shape):
                    values = _read(self._entries[strand.name], block.start + shift, block.stop + shift)
                    yield Slab((block.start, *[0] * len(shape[1:])), values)
                start += strand.rows

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if (entry := self._entries.get(name)) is None:
            raise InputError(f"{self.location} lacks the tensor {name}, which its config.json needs: download it again")
        if entry.dtype not in _FLOATS:
            raise InputError(
                f"{entry.key} in {entry.path} is quantized to {entry.dtype}: name the model that it was made from"
            )
        if entry.shape != shape:
            raise InputError(
                f"{entry.key} in {entry.path} is {list(entry.shape)}, but its config.json needs {list(shape)}: "
                "use the config.json that belongs to these weights"
            )


def _read(entry: _Entry, start: int, stop: int) -> Tensor:
    # The file is mapped anew for each slab, because the pages of an open mapping add up to the whole file.
    with safe_open(entry.path, "pt") as file:
        values: Tensor = file.get_slice(entry.key)[start:stop]
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise InputError(f"{entry.key} in {entry.path} is not finite: download it again, or name another model")
    return values


def _entries(files: ModelFiles) -> dict[str, _Entry]:
    """Returns the language model's tensors, under the names that a plain causal language model gives them."""
    entries: dict[str, _Entry] = {}
    for path in _shards(files):
        try:
            with safe_open(path, "pt") as file:
                parts = {key: file.get_slice(key) for key in file.keys() if not _UNUSED.fullmatch(key)}  # noqa: SIM118
                found = [_Entry(path, key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()]
        except SafetensorError as error:
            raise InputError(
                f"{path} is cut short, or is no safetensors file ({error}): download it again, "
                "with `git lfs pull` if this is a clone"
            ) from None
        for entry in found:
            bare = _ANY_PREFIX.sub("", entry.key)
            if (first := entries.setdefault(bare if bare == THEIR_HEAD else PREFIX + bare, entry)) is not entry:
                raise InputError(f"{entry.key} is in both {first.path} and {path}: download the model again")
    return entries


def _shards(files: ModelFiles) -> Iterator[Path]:
    if (single := files.find(WEIGHTS)) is not None:  # transformers prefers it to an index, too.
        yield single
        return
    if (index := files.read_json(WEIGHTS_INDEX)) is None:
        if files.find("pytorch_model.bin") or files.find("pytorch_model.bin.index.json"):
            raise InputError(
                f"{files.name} has its weights only as pickles, in pytorch_model.bin: convert them with transformers' "
                "from_pretrained and save_pretrained"
            )
        raise InputError(f"{files.name} has neither {WEIGHTS} nor {WEIGHTS_INDEX}: download its weights")
    if not isinstance(index.get("weight_map"), dict):
        raise InputError(f"{WEIGHTS_INDEX} of {files.name} has no weight_map: download it again")
    for name in sorted(set(map(str, index["weight_map"].values()))):
        if (path := files.find(name)) is None:
            raise InputError(f"{files.name} lacks the shard {name}, which its {WEIGHTS_INDEX} lists: download it")
        yield path
