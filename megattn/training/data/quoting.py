"""Keeps a control token that a message quotes as text, while those that the template writes stay tokens.

Before the template runs, each quotation gets another first character. Afterwards the two spellings change places. A
copy of the tokenizer then knows the control tokens only by their other spelling.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from megattn.common.errors import InputError
from megattn.training.data.conversations import Conversation
from megattn.training.data.template import THINKING, pattern_of

_PRIVATE = 0xF0000  # where the characters start that no text holds


class Quoting:
    def __init__(self, rust: Any, markers: set[str]) -> None:
        self._rust, added = rust, rust.get_added_tokens_decoder().items()
        self._tokens = {n: x for n, x in added if (x.special or x.content in markers) and x.content.strip()}
        spellings = [token.content for token in self._tokens.values()]
        self._other = {text: chr(_PRIVATE + ord(text[0]) % 0xFFFE) + text[1:] for text in spellings}
        self.pattern, self._in_answers = pattern_of(spellings), pattern_of(set(spellings) - set(THINKING))
        self._firsts = {text[0] for text in spellings}
        self._other |= {other: text for text, other in self._other.items()}

    def is_quoted_in(self, text: str) -> bool:
        return any(first in text for first in self._firsts) and self.pattern.search(text) is not None

    def hidden(self, conversation: Conversation) -> Conversation | None:
        """Returns the conversation with its quotations respelled, or None if it has none."""

        def hide(value: Any, is_answer: bool = False) -> Any:
            if isinstance(value, str) and self.is_quoted_in(value):
                return (self._in_answers if is_answer else self.pattern).sub(lambda x: self._other[x[0]], value)
            if isinstance(value, dict):
                return {key: hide(x, is_answer or value.get("role") == "assistant") for key, x in value.items()}
            return [hide(x, is_answer) for x in value] if isinstance(value, list) else value

        messages, tools, variables = conversation.messages, conversation.tools, conversation.variables
        if not (tools or variables) and all(len(x) == 2 and not self.is_quoted_in(x["content"]) for x in messages):
            return None
        messages, tools, variables = after = hide(before := [messages, tools, variables])
        return None if after == before else conversation._replace(messages=messages, tools=tools, variables=variables)

    def exchanged(self, text: str) -> str:
        if "\\udb8" in text:
            raise ValueError("escapes a control token that a message quotes, which then cannot be kept as text")
        return self._either.sub(lambda match: self._other[match[0]], text)

    def encode(self, text: str, special: bool = False) -> tuple[Any, np.ndarray]:
        """Returns the encoding of a plain or an exchanged text, and its real tokens."""
        tokenizer, real = self._respelled
        encoding = tokenizer.encode(text, add_special_tokens=special)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # A unigram model has its control tokens among its pieces.
            if token in self._tokens and text[start:end].strip() == self._tokens[token].content:
                raise InputError(
                    f"a text quotes {self._tokens[token].content}, which data.tokenizer cannot encode as plain text: "
                    "remove it, or set data.control_tokens=true to take it for the token"
                )
        return encoding, np.array([real.get(token, token) for token in encoding.ids], np.int32)

    @functools.cached_property
    def _either(self) -> Any:
        return pattern_of(self._other)

    @functools.cached_property
    def _respelled(self) -> tuple[Any, dict[int, int]]:
        from tokenizers import AddedToken

        def like(token: Any, text: str, special: bool) -> Any:
            return AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=special)

        tokenizer, tokens = type(self._rust).from_str(self._rust.to_str()), self._tokens
        tokenizer.add_special_tokens([like(x, x.content, True) for x in tokens.values() if not x.special])
        tokenizer.add_tokens([like(x, self._other[x.content], False) for x in tokens.values()])
        tokenizer.encode_special_tokens = True
        return tokenizer, {tokenizer.token_to_id(self._other[x.content]): number for number, x in tokens.items()}
