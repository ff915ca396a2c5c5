"""Writes a checkpoint as a folder that transformers loads. It needs nothing else of the run."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megattn.checkpoint.adapters import adapter_of, merged_weights
from megattn.checkpoint.pretrained import Pretrained, has_tokenizer_files, load_hf_tokenizer, published_for, unpacked
from megattn.checkpoint.saved_run import SavedRun, find_checkpoint
from megattn.common.errors import InputError, writing
from megattn.common.locks import locked
from megattn.data.chat import ChatTemplate
from megattn.data.tokenizer import load_tokenizer
from megattn.integrations.transformers.class_export import ClassExport
from megattn.integrations.transformers.export import OWN_MODULE, Translation, translate
from megattn.integrations.transformers.export_check import prove
from megattn.integrations.transformers.weights import CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX
from megattn.models.weights import StoredWeights

SHARD_BYTES = 2_000_000_000
_OWN_CODE = '''"""This model's classes are part of megattn, which must be installed."""

from megattn.integrations.transformers import modeling


class MegattnConfig(modeling.MegattnConfig):
    pass


class MegattnForCausalLM(modeling.MegattnForCausalLM):
    config_class = MegattnConfig
'''
_END = "<|endoftext|>"
_PROBE = " It's 12345 o'clock,\r\n\tdef f(x):  return 'e\u0301\u00e9 \ufb01 \u4f60\u597d \U0001f642'  "
_SETTING, _LOCK, _STAGE = "OUT_DIR", ".export.lock", ".export.partial"


def export(
    run: str, out: str, dtype: str, tokenizer: str | None, say: Callable[[str], None], adapter: bool = False
) -> None:
    if (checkpoint := find_checkpoint(run)) is None:
        raise InputError(
            f"{run} is no run and no checkpoint: name a run's output_dir, or a folder such as step-00000100"
        )
    if not adapter:
        return write_model(SavedRun(*checkpoint), out, dtype, tokenizer, say)
    if tokenizer is not None:
        raise InputError("an adapter has no tokenizer of its own: leave out --tokenizer or --adapter")
    settings, tensors = adapter_of(SavedRun(*checkpoint))
    with staged(out) as folder:
        settings.save_pretrained(folder)
        save = {name: x.to(getattr(torch, dtype)) for name, x in tensors.items()}
        _save(save, folder / "adapter_model.safetensors", folder / "adapter_config.json")
    say(f"Wrote {out}, an adapter that peft loads onto {settings.base_model_name_or_path}.")


def write_model(
    pretrained: Pretrained, out: str, dtype: str, tokenizer: str | None, say: Callable[[str], None]
) -> None:
    """The folder `out` gets its files only once they have been loaded back and found to compute the same model."""
    published, config = published_for(pretrained, tokenizer), replace(pretrained.config, lora=None)
    translation: Translation | ClassExport
    if config.transformers is None:
        translation = translate(config, published["max_position_embeddings"], published.get("model_type"))
    else:
        translation = ClassExport(config)
    merging = ", with its adapters merged" * (pretrained.config.lora is not None)
    say(f"Exporting {pretrained.name} as {translation.settings['architectures'][0]}, in {dtype}{merging}")
    for remark in filter(None, (pretrained.remark, _remark_on_class(translation))):
        say(remark)

    with staged(out) as folder:
        tokens, weights, kind = (
            TokenizerExport(pretrained, tokenizer),
            merged_weights(pretrained),
            getattr(torch, dtype),
        )
        ids = tokens.ids | {key: x for key, x in published.get("token_ids", {}).items() if x is not None}
        _write_settings(folder, translation, dtype, ids, published.get("generation_config"), tokens)
        length = max(x.get("max_position_embeddings") or 0 for x in (translation.settings, published))
        for remark in tokens.write(folder, length):
            say(remark)
        _write_weights(folder, weights, translation, kind)
        if isinstance(translation, ClassExport):
            proof = translation.prove(folder, weights, kind)
        else:
            error = prove(folder, weights, translation, kind)
            proof = f"Loaded with transformers, its logits on a test row are within {error:.1e} of megattn's."
    say(f"Wrote {out}. {proof}")


def _remark_on_class(translation: Translation | ClassExport) -> str | None:
    if translation.is_swapped:
        return (
            "No class of transformers has this attention, so the model has a swap. Import megattn before you load it."
        )
    if isinstance(translation, ClassExport) or translation.is_stock:
        return None
    cause = " and ".join(translation.unsupported) or "its sizes"
    return (
        f"No class of transformers computes this model, because of {cause}. "
        "It loads where megattn is installed, with trust_remote_code=True."
    )


def _write_settings(
    folder: Path,
    translation: Translation | ClassExport,
    dtype: str,
    ids: dict[str, Any],
    generation: dict[str, Any] | None,
    tokens: TokenizerExport,
) -> None:
    own = {} if isinstance(translation, ClassExport) else ids  # Some classes compute with their config's token ids.
    _write_json(folder / CONFIG, translation.settings | own | {"dtype": dtype, "torch_dtype": dtype})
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
        (folder / f"{OWN_MODULE}.py").write_text(_OWN_CODE)
    _write_json(folder / GENERATION_CONFIG, generation)


def _write_weights(
    folder: Path, weights: StoredWeights, translation: Translation | ClassExport, dtype: torch.dtype
) -> None:
    """Holds one file's tensors in memory at a time."""
    groups: dict[str, list[str]] = {}
    for name in weights.shapes:
        groups.setdefault(translation.group_of(name), []).append(name)
    sizes = {key: dtype.itemsize * sum(math.prod(weights.shapes[x]) for x in names) for key, names in groups.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    weight_map: dict[str, str] = {}
    for file, keys in split.filename_to_tensors.items():
        tensors: dict[str, Tensor] = {}
        for key in keys:
            tensors |= translation.tensors({name: weights.read(name) for name in groups[key]}, dtype)
        weight_map |= dict.fromkeys(tensors, file)
        _save(tensors, folder / file, folder / CONFIG)
    if split.is_sharded:
        _write_json(folder / WEIGHTS_INDEX, {"metadata": split.metadata, "weight_map": weight_map})


def _save(tensors: dict[str, Tensor], path: Path, like: Path) -> None:
    for name, x in tensors.items():  # safetensors refuses views of one tensor.
        tensors[name] = x.clone(memory_format=torch.contiguous_format)
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(like.stat().st_mode)  # safetensors lets only the owner read it.


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


class TokenizerExport:
    """`name` replaces the run's own tokenizer. A run on data that was already tokenized has none."""

    def __init__(self, pretrained: Pretrained, name: str | None) -> None:
        data, vocab_size = pretrained.keys["data"], pretrained.keys["model"]["vocab_size"]
        self._tokenizer = tokenizer = _open(pretrained, name)
        self.separator: int = data["separator"] if tokenizer is None else tokenizer.eos_token_id
        self.ids = {"bos_token_id": None, "eos_token_id": self.separator, "pad_token_id": None}
        if tokenizer is not None:
            self.ids = {key: getattr(tokenizer, key) for key in self.ids}
            if (size := max(tokenizer.get_vocab().values()) + 1) > vocab_size:
                raise InputError(
                    f"--tokenizer {name} has {size} tokens, but the model {vocab_size}: name the run's own"
                )
        if name is not None:
            self.separator = pretrained.identity["data.separator"]
            if tokenizer.convert_ids_to_tokens(self.separator) not in tokenizer.get_added_vocab():
                raise InputError(
                    f"the run ended its documents with token {self.separator}, which is no special token of "
                    f"--tokenizer {name}: name the tokenizer that made the run's data"
                )
        self.unknown_ids = [] if tokenizer is None else sorted({*range(vocab_size)} - {*tokenizer.get_vocab().values()})
        has_template = getattr(tokenizer, "chat_template", None)
        self.stop_tokens = [self.separator, *(ChatTemplate(tokenizer).stop_tokens if has_template else [])]
        self._starts_with_separator = not data["add_special_tokens"] or data["tokenizer"] == "bytes"

    def write(self, folder: Path, length: int) -> list[str]:
        """Saves the tokenizer beside its model's config.json, and returns what the user should know."""
        if (tokenizer := self._tokenizer) is None:
            return ["The checkpoint names no tokenizer, so none is written. To add one, pass --tokenizer NAME."]
        remarks, want = [], tokenizer(_PROBE)["input_ids"]
        separated = [self.separator, *tokenizer(_PROBE, add_special_tokens=False)["input_ids"]]
        if self._starts_with_separator and want != separated:
            token, want = _start_with(tokenizer, self.separator), separated
            remarks.append(f"The exported tokenizer puts {token} before each text, as the run did.")
        tokenizer.model_max_length = length
        tokenizer.save_pretrained(folder)
        _suit_both_releases(folder / "tokenizer_config.json")
        return remarks + _check_copy(folder, want)


def _suit_both_releases(path: Path) -> None:
    """Respells what transformers 5 writes, so that transformers 4 reads it in the same way."""
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])  # Release 4 would add token_type_ids.
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _check_copy(folder: Path, want: list[int]) -> list[str]:
    """Beside some models, such as Qwen2, AutoTokenizer splits text by that family's rules, whatever the files say."""
    from transformers import PreTrainedTokenizerFast

    if (automatic := load_hf_tokenizer(str(folder)))(_PROBE)["input_ids"] == want:
        return []
    if PreTrainedTokenizerFast.from_pretrained(folder)(_PROBE)["input_ids"] != want:
        raise InputError(
            "the export was discarded, because transformers' copy of the tokenizer encodes a test text differently. "
            "The checkpoint is unharmed: try another release of transformers, and report this"
        )
    return [
        f"Beside this model AutoTokenizer takes {type(automatic).__name__}, which encodes some texts differently from "
        "the run. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained."
    ]


def _open(pretrained: Pretrained, name: str | None) -> Any:
    if name is None and (packed := pretrained.packed_tokenizer()) is not None:
        with unpacked(packed) as folder:
            return load_hf_tokenizer(folder)
    if (name := name or pretrained.keys["data"]["tokenizer"]) is None:
        return None
    try:
        load_tokenizer(name)
    except InputError as error:
        raise InputError(f"{error}. Name the run's tokenizer with --tokenizer") from None
    return load_hf_tokenizer(name) if has_tokenizer_files(name) else _bytes()


def _bytes() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    inner = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([_END])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=_END, eos_token=_END, pad_token=_END, split_special_tokens=True
    )
    _start_with(tokenizer, tokenizer.eos_token_id)
    return tokenizer


def _start_with(tokenizer: Any, token_id: int) -> str:
    from tokenizers.processors import TemplateProcessing

    token = str(tokenizer.convert_ids_to_tokens(token_id))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[token, "$A"], pair=[token, "$A", token, "$B"], special_tokens=[(token, token_id)]
    )
    return token


@contextlib.contextmanager
def staged(out: str) -> Iterator[Path]:
    """Yields a hidden folder inside `out`, whose files move up if the block succeeds. config.json moves last."""
    if "://" in out:
        raise InputError(f"{_SETTING} {out} must be a local folder: export to one, and copy that")
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{_SETTING} {out} is a file: name a new or empty folder")
    with writing(folder, _SETTING), locked(folder / _LOCK, _SETTING):
        if held := sorted({path.name for path in folder.iterdir()} - {_LOCK, _STAGE}):
            raise InputError(f"{_SETTING} {out} already holds {held[0]}, and nothing is overwritten: name a new folder")
        stage = folder / _STAGE
        if stage.exists():  # An export was killed here.
            shutil.rmtree(stage)
        stage.mkdir()
        try:
            yield stage
            for path in filter(Path.is_file, stage.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
