"""Converts text to tokens and back, either byte by byte or with a Hugging Face tokenizer."""

from __future__ import annotations

import bisect
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from megattn.common.errors import InputError, missing_extra
from megattn.training.data.chat import ChatTemplate

Spans = Sequence[tuple[int, int]]  # where the answers start and end in a text, in characters


class Tokenizer(Protocol):
    vocab_size: int
    separator: int  # this token ends every document
    # With `add_special_tokens`, a document's first token is only an input. Otherwise the separator predicts it.
    add_special_tokens: bool
    template: ChatTemplate | None
    is_parallel: bool  # whether it encodes without holding Python's lock, so that threads help

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a document or an answer."""

    @property
    def fingerprint(self) -> str:
        """A text that is equal for two tokenizers only if they give the same tokens, wherever they are loaded from."""

    def encode(self, texts: Sequence[str], special: bool = False) -> list[np.ndarray]:
        """With `special`, the tokens include those that the tokenizer itself puts around a text."""

    def encode_answers(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the tokens of each text, and for each token whether it overlaps one of the text's spans."""

    def prompt(self, text: str, chat: bool = False) -> list[int]:
        """Returns the tokens after which a model continues `text`, or with `chat` answers it. There is at least one."""

    def decode(self, tokens: Sequence[int]) -> str: ...


def load_tokenizer(name: str, add_special_tokens: bool = False) -> Tokenizer:
    return _Bytes() if name == "bytes" else _HuggingFace(name, add_special_tokens)


def opening(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that stand before a document's text. There may be none."""
    if not tokenizer.add_special_tokens:
        return [tokenizer.separator]
    (bare,), (whole,) = tokenizer.encode(["a"]), tokenizer.encode(["a"], special=True)
    return list(whole.tolist()[: whole.tolist().index(bare[0])])


class _Bytes:
    vocab_size = 257
    separator = 256
    add_special_tokens = False  # Its only special token is the separator, so both ways of starting are the same.
    template: ChatTemplate | None = None
    stop_tokens = frozenset({256})
    fingerprint = "bytes"
    is_parallel = False

    def encode(self, texts: Sequence[str], special: bool = False) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_answers(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[tuple[np.ndarray, np.ndarray]]:
        results = [(tokens, np.zeros(len(tokens), bool)) for tokens in self.encode(texts)]
        for text, answers, (_, is_answer) in zip(texts, spans, results, strict=True):
            for start, end in answers:
                is_answer[len(text[:start].encode()) : len(text[:end].encode())] = True
        return results

    def prompt(self, text: str, chat: bool = False) -> list[int]:
        return [self.separator, *text.encode()]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class _HuggingFace:
    def __init__(self, name: str, add_special_tokens: bool) -> None:
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise missing_extra(f"data.tokenizer {name!r}", "hf", error) from None
        folder = Path(name).expanduser()
        try:
            self._inner = AutoTokenizer.from_pretrained(
                str(folder) if folder.exists() else name, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"data.tokenizer must be bytes, or a Hugging Face tokenizer's name or folder, but {name!r} did not "
                f"load: {str(error).strip().splitlines()[0]}"
            ) from None
        if self._inner.eos_token_id is None:
            raise InputError(f"data.tokenizer {name!r} has no eos_token to end documents with: choose one that has")
        self._name, self.add_special_tokens = name, add_special_tokens
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        self.separator: int = self._inner.eos_token_id
        self.template = ChatTemplate(self._inner) if getattr(self._inner, "chat_template", None) else None
        # The Rust tokenizer is called directly, because several threads may share it and it can skip the offsets. One
        # call through transformers first gives it the settings of such a call: no truncation and no padding.
        self._rust = getattr(self._inner, "backend_tokenizer", None)
        self.is_parallel = self._rust is not None
        self._inner("a")

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset({self.separator, *([] if self.template is None else self.template.stop_tokens)})

    @functools.cached_property
    def fingerprint(self) -> str:
        inner = self._inner
        if self._rust is None:
            options = {key: x for key, x in inner.init_kwargs.items() if isinstance(x, bool | int | float)}
            model = [type(inner).__name__, inner.get_vocab(), options]
        else:
            model = [self._rust.to_str(), self._rust.encode_special_tokens]
        settings = [self.add_special_tokens, inner.special_tokens_map, getattr(inner, "chat_template", None)]
        return hashlib.sha256(json.dumps([model, settings], sort_keys=True, default=str).encode()).hexdigest()

    def encode(self, texts: Sequence[str], special: bool = False) -> list[np.ndarray]:
        if self._rust is None:
            rows = self._inner(list(texts), add_special_tokens=special, verbose=False)["input_ids"]
        else:
            rows = (each.ids for each in self._rust.encode_batch_fast(list(texts), add_special_tokens=special))
        return [np.array(row, np.int32) for row in rows]

    def encode_answers(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[tuple[np.ndarray, np.ndarray]]:
        if self._rust is None:
            raise InputError(
                f"data.tokenizer {self._name!r} cannot tell where its tokens lie in a text, which conversations need: "
                "choose one that has a tokenizer.json"
            )
        results = []
        for encoding, answers in zip(
            self._rust.encode_batch(list(texts), add_special_tokens=False), spans, strict=True
        ):
            is_answer, places, chars = np.zeros(len(encoding), bool), range(len(encoding)), encoding.token_to_chars
            for start, end in answers:
                first = bisect.bisect_right(places, start, key=lambda token, chars=chars: chars(token)[1])  # type: ignore[misc]
                is_answer[first : bisect.bisect_left(places, (end, 0), key=chars)] = True
            results.append((np.array(encoding.ids, np.int32), is_answer))
        return results

    def prompt(self, text: str, chat: bool = False) -> list[int]:
        if chat and self.template is not None:
            try:
                return list(self.encode([self.template.prompt(text)])[0].tolist())
            except ValueError as error:
                raise InputError(f"data.tokenizer {self._name!r}: {error}; correct its template") from None
        return [*opening(self), *self.encode([text])[0].tolist()] or [self.separator]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(list(tokens)))
