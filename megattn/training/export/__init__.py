"""Writes a checkpoint as a folder that transformers loads. It needs neither the run's devices nor its origin."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megattn.common.errors import InputError
from megattn.models.hf import files, writing
from megattn.models.hf.writing import Translation, translate
from megattn.models.weights import StoredWeights
from megattn.training.export.folder import staged
from megattn.training.export.proof import prove
from megattn.training.export.tokenizer import TokenizerExport
from megattn.training.origins.base import Origin
from megattn.training.origins.saved import SavedOrigin, find_checkpoint
from megattn.training.origins.start import published_for

SHARD_BYTES = 2_000_000_000
_OWN_CODE = '''"""This model's classes are part of megattn, which must be installed."""

from megattn.models.hf import modeling


class MegattnConfig(modeling.MegattnConfig):
    pass


class MegattnForCausalLM(modeling.MegattnForCausalLM):
    config_class = MegattnConfig
'''


def export(run: str, out: str, dtype: str, tokenizer: str | None, say: Callable[[str], None]) -> None:
    if (checkpoint := find_checkpoint(run)) is None:
        raise InputError(
            f"{run} is no run and no checkpoint: name a run's output_dir, or a folder such as step-00000100"
        )
    write_model(SavedOrigin(*checkpoint), out, dtype, tokenizer, say)


def write_model(origin: Origin, out: str, dtype: str, tokenizer: str | None, say: Callable[[str], None]) -> None:
    """The folder `out` gets its files only once they have been loaded back and found to compute the same model."""
    published = published_for(origin, tokenizer)
    translation = translate(origin.config, published["max_position_embeddings"], published.get("model_type"))
    say(f"Exporting {origin.name} as {translation.settings['architectures'][0]}, in {dtype}")
    for remark in filter(None, (origin.remark, _remark_on_class(translation))):
        say(remark)

    with staged(out) as folder:
        tokens = TokenizerExport(origin, tokenizer)
        ids = tokens.ids | {key: x for key, x in published.get("token_ids", {}).items() if x is not None}
        _write_settings(folder, translation, dtype, ids, published.get("generation_config"), tokens)
        for remark in tokens.write(
            folder, max(x["max_position_embeddings"] for x in (translation.settings, published))
        ):
            say(remark)
        _write_weights(folder, origin.weights, translation, getattr(torch, dtype))
        error = prove(folder, origin.weights, translation, getattr(torch, dtype))
    say(f"Wrote {out}. Loaded with transformers, its logits on a test row are within {error:.1e} of megattn's.")


def _remark_on_class(translation: Translation) -> str | None:
    if translation.is_stock:
        return None
    cause = " and ".join(translation.obstacles) or "its sizes"
    return (
        f"No class of transformers computes this model, because of {cause}. "
        "It loads where megattn is installed, with trust_remote_code=True."
    )


def _write_settings(
    folder: Path,
    translation: Translation,
    dtype: str,
    ids: dict[str, Any],
    generation: dict[str, Any] | None,
    tokens: TokenizerExport,
) -> None:
    _write_json(folder / files.CONFIG, translation.settings | ids | {"dtype": dtype, "torch_dtype": dtype})
    generation = {key: x for key, x in ids.items() if x is not None} | (generation or {})
    generation.pop("_from_model_config", None)  # It would let config.json override the rest.
    stops = generation["eos_token_id"]
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if unknown := tokens.unknown_ids:  # A vocabulary is often padded, and no text has these.
        generation["suppress_tokens"] = sorted({*(generation.get("suppress_tokens") or ()), *unknown})
    if not set(endings := tokens.stop_tokens) <= set(stops):  # Training teaches the model to end its texts with these.
        generation["eos_token_id"] = list(dict.fromkeys([*stops, *endings]))
    if not translation.is_stock:
        generation.pop("cache_implementation", None)
        generation["use_cache"] = False
        (folder / f"{writing.OWN_MODULE}.py").write_text(_OWN_CODE)
    _write_json(folder / files.GENERATION_CONFIG, generation)


def _write_weights(folder: Path, weights: StoredWeights, translation: Translation, dtype: torch.dtype) -> None:
    """Holds one file's tensors in memory at a time."""
    sizes = {name: dtype.itemsize * torch.Size(shape).numel() for name, shape in weights.shapes.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    weight_map: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        tensors: dict[str, Tensor] = {}
        for name in names:
            parts = translation.convert(name, weights.read(name))
            tensors |= {theirs: part.to(dtype, copy=True).contiguous() for theirs, part in parts}
        try:
            save_file(tensors, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        (folder / file).chmod((folder / files.CONFIG).stat().st_mode)  # safetensors lets only the owner read it.
        weight_map |= dict.fromkeys(tensors, file)
    if split.is_sharded:
        _write_json(folder / files.WEIGHTS_INDEX, {"metadata": split.metadata, "weight_map": weight_map})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
