"""Finds a model's files, in a folder or on the Hub, and reads the GPT's weights from its safetensors."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megattn.common.errors import InputError
from megattn.models.config import ModelConfig
from megattn.models.weights import EMBEDDING, HEAD, Shapes, StoredWeights, WeightChunk, row_blocks

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
PREFIX, THEIR_HEAD, THEIR_EMBEDDING = "model.", "lm_head.weight", "model.embed_tokens.weight"
_OUTSIDE = {"embedding.weight": THEIR_EMBEDDING, "norm.weight": "model.norm.weight", "head.weight": THEIR_HEAD}
_IN_A_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.linear_proj": "self_attn.o_proj",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "post_ffn_norm": "post_feedforward_layernorm",
}
_FLOATS = ("F16", "BF16", "F32", "F64")
# These are Gemma 3's image encoder, and the frequencies that old checkpoints store and transformers computes anew.
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")
# The language model's prefix differs in a model that was saved without its head, and in each release's Gemma 3.
_ANY_PREFIX = re.compile(r"^(model\.|language_model\.)*")


class ModelFiles:
    """The files of one model. Those from the Hub all come from the commit of the first one that was asked for."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        self.name, self.folder = name, folder if folder.is_dir() else None
        self._commit: str | None = None

    def find(self, file: str) -> Path | None:
        """Returns the file's local path, or None if the model has no such file."""
        if self.folder is not None:
            return path if (path := self.folder / file).is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._commit))
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is a gated model: accept its terms at {constants.ENDPOINT}/{self.name}, and then run "
                "`hf auth login` or set HF_TOKEN"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.name} is no folder here, and no model on the Hugging Face Hub: check its spelling, or run "
                "`hf auth login` if the model is private"
            ) from None
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HTTPError) as error:
            # A mirror of the Hub answers with a plain 404, and offline the cache stands for the model.
            cause = error.__cause__ or error
            is_absent = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND
            if self._commit is not None and (is_absent or constants.is_offline_mode()):
                return None
            raise InputError(
                f"{self.name} is no folder here, and its {file} did not download "
                f"({_first_line(cause)}): check its spelling, the network and HF_TOKEN"
            ) from None
        self._commit = self._commit or path.parent.name
        return path

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}): download it again") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} holds no JSON object: download it again")
        return values


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


class WeightSource(NamedTuple):
    """One of their tensors. Our weight takes `rows` rows from each of its sources in turn, until they run out."""

    name: str
    rows: int
    shape: tuple[int, ...]


def sources_of(name: str, shape: tuple[int, ...], config: ModelConfig) -> list[WeightSource]:
    """Returns the tensors of a stock class that make up our weight. Only linear_qkv has more than one."""
    if name in _OUTSIDE:
        return [WeightSource(_OUTSIDE[name], shape[0], shape)]
    _, number, inner = name.split(".", 2)
    module, _, leaf = inner.rpartition(".")
    block = f"{PREFIX}layers.{number}"
    if module == "attention.linear_qkv":
        layer = config.attention  # In a stock class all layers have the same heads.
        heads = {"q": layer.num_attention_heads // layer.kv_heads, "k": 1, "v": 1}
        rows = {f"{block}.self_attn.{x}_proj.{leaf}": count * layer.head_size for x, count in heads.items()}
        return [WeightSource(theirs, count, (count * layer.kv_heads, *shape[1:])) for theirs, count in rows.items()]
    if module == "ffn_norm" and not config.post_norms:  # Llama names this norm after what comes before it.
        module = "post_attention_norm"
    return [WeightSource(f"{block}.{_IN_A_BLOCK[module]}.{leaf}", shape[0], shape)]


def own_sources_of(name: str, shape: tuple[int, ...]) -> list[WeightSource]:
    """Like `sources`, for a model that was exported in megattn's own class."""
    return [WeightSource(PREFIX + name, shape[0], shape)]


class Entry(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class SafetensorsWeights(StoredWeights):
    """Every file and every shape is checked at once, before any weight is read."""

    def __init__(self, files: ModelFiles, shapes: Shapes, sources: dict[str, list[WeightSource]]) -> None:
        self.location, self.shapes, self._strands = files.name, dict(shapes), dict(sources)
        self._entries = _entries(files)
        if (
            HEAD not in shapes and THEIR_HEAD in self._entries
        ):  # A tied matrix may be stored under either name, or both.
            self._entries.setdefault(THEIR_EMBEDDING, self._entries[THEIR_HEAD])
            self.shapes[HEAD], self._strands[HEAD] = (
                shapes[EMBEDDING],
                [sources[EMBEDDING][0]._replace(name=THEIR_HEAD)],
            )
        wanted = {source.name: source.shape for each in self._strands.values() for source in each}
        for name, shape in wanted.items():
            self._check(name, shape)
        for name in sorted(self._entries.keys() - wanted.keys()):
            raise InputError(
                f"{files.name} has the tensor {self._entries[name].key}, for which the language model of its "
                "config.json has no place: name a plain causal language model"
            )

    def read_chunks(self, name: str, rows: range) -> Iterator[WeightChunk]:
        shape, start = self.shapes[name], 0
        for turn in range(shape[0] // sum(source.rows for source in self._strands[name])):
            for source in self._strands[name]:
                shift = turn * source.rows - start
                for block in row_blocks(range(max(rows.start, start), min(rows.stop, start + source.rows)), shape):
                    values = read_entry(self._entries[source.name], slice(block.start + shift, block.stop + shift))
                    yield WeightChunk((block.start, *[0] * len(shape[1:])), values)
                start += source.rows

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if (entry := self._entries.get(name)) is None:
            raise InputError(f"{self.location} lacks the tensor {name}, which its config.json needs: download it again")
        check_entry(entry, shape)


def check_entry(entry: Entry, shape: tuple[int, ...]) -> None:
    if entry.dtype not in _FLOATS:
        raise InputError(
            f"{entry.key} in {entry.path} is quantized to {entry.dtype}: name the model that it was made from"
        )
    if entry.shape != shape:
        raise InputError(
            f"{entry.key} in {entry.path} is {list(entry.shape)}, but its config.json needs {list(shape)}: "
            "use the config.json that belongs to these weights"
        )


def read_entry(entry: Entry, rows: slice = slice(None)) -> Tensor:
    # The file is mapped anew for each chunk, because the pages of an open mapping add up to the whole file.
    with safe_open(entry.path, "pt") as file:
        values: Tensor = file.get_slice(entry.key)[rows] if entry.shape else file.get_tensor(entry.key)[None]
    if values.numel() and not all(bound.isfinite() for bound in values.aminmax()):
        raise InputError(f"{entry.key} in {entry.path} is not finite: download it again, or name another model")
    return values


def entries_of(files: ModelFiles) -> Iterator[Entry]:
    for path in _shards(files):
        try:
            with safe_open(path, "pt") as file:
                parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                found = [Entry(path, key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()]
        except SafetensorError as error:
            raise InputError(
                f"{path} is cut short, or is no safetensors file ({error}): download it again, "
                "with `git lfs pull` if this is a clone"
            ) from None
        yield from found


def _entries(files: ModelFiles) -> dict[str, Entry]:
    """Returns the language model's tensors, under the names that a plain causal language model gives them."""
    entries: dict[str, Entry] = {}
    for entry in (entry for entry in entries_of(files) if not _UNUSED.fullmatch(entry.key)):
        bare = _ANY_PREFIX.sub("", entry.key)
        if (first := entries.setdefault(bare if bare == THEIR_HEAD else PREFIX + bare, entry)) is not entry:
            raise InputError(f"{entry.key} is in both {first.path} and {entry.path}: download the model again")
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
