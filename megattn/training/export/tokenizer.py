"""Writes a run's tokenizer so that transformers encodes a text as the trainer did, with the same first token."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from megattn.common.errors import InputError
from megattn.training.data.template import ChatTemplate
from megattn.training.data.tokenizer import load_tokenizer
from megattn.training.origins import tokenizer_files
from megattn.training.origins.base import Origin

_END = "<|endoftext|>"
_PROBE = " It's 12345 o'clock,\r\n\tdef f(x):  return 'e\u0301\u00e9 \ufb01 \u4f60\u597d \U0001f642'  "


class TokenizerExport:
    """`name` replaces the run's own tokenizer. A run on data that was already tokenized has none."""

    def __init__(self, origin: Origin, name: str | None) -> None:
        data, vocab_size = origin.keys["data"], origin.keys["model"]["vocab_size"]
        self._tokenizer = tokenizer = _open(origin, name)
        self.separator: int = data["separator"] if tokenizer is None else tokenizer.eos_token_id
        self.ids = {"bos_token_id": None, "eos_token_id": self.separator, "pad_token_id": None}
        if tokenizer is not None:
            self.ids = {key: getattr(tokenizer, key) for key in self.ids}
            if (size := max(tokenizer.get_vocab().values()) + 1) > vocab_size:
                raise InputError(
                    f"--tokenizer {name} has {size} tokens, but the model {vocab_size}: name the run's own"
                )
        if name is not None:
            self.separator = origin.identity["data.separator"]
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

    if (automatic := tokenizer_files.from_pretrained(str(folder)))(_PROBE)["input_ids"] == want:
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


def _open(origin: Origin, name: str | None) -> Any:
    if name is None and (packed := origin.packed_tokenizer()) is not None:
        with tokenizer_files.unpacked(packed) as folder:
            return tokenizer_files.from_pretrained(folder)
    if (name := name or origin.keys["data"]["tokenizer"]) is None:
        return None
    try:
        load_tokenizer(name)
    except InputError as error:
        raise InputError(f"{error}. Name the run's tokenizer with --tokenizer") from None
    return tokenizer_files.from_pretrained(name) if tokenizer_files.has_files(name) else _bytes()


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
