"""Converts text to tokens and back, either byte by byte or with a Hugging Face tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from megattn.common.errors import InputError, missing_extra


class Tokenizer(Protocol):
    vocab_size: int
    separator: int  # this token ends every document, and is the input that predicts a document's first token

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


def load_tokenizer(name: str) -> Tokenizer:
    return _Bytes() if name == "bytes" else _HuggingFace(name)


class _Bytes:
    vocab_size = 257
    separator = 256

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class _HuggingFace:
    def __init__(self, name: str) -> None:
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
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        self.separator: int = self._inner.eos_token_id

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        rows = self._inner(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [np.array(row, np.int32) for row in rows]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(list(tokens)))
