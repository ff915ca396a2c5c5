"""Converts text to tokens and back, either byte by byte or with a Hugging Face tokenizer."""

from __future__ import annotations

import bisect
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from megattn.common.errors import InputError, missing_extra
from megattn.common.imports import installed
from megattn.config.data import DataSet
from megattn.data.chat import THINKING, ChatTemplate, Rendered, pattern_of, sequences
from megattn.data.chat_v1 import FirstTemplate
from megattn.data.conversations import Conversation

_PRIVATE = 0xF0000  # where the characters start that no text holds


class Written(NamedTuple):
    """A conversation as text."""

    sequences: list[Rendered]
    quotes: bool = False  # whether it quotes a control token, and so is in `Quoting`'s spelling
    is_plain: bool = False  # whether no template has written it
    rejected: Written | None = None  # the alternative to which this one is preferred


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
    def vocabulary(self) -> dict[Any, int]:
        """The id of each token."""

    @property
    def fingerprint(self) -> str:
        """A text that is equal for two tokenizers only if they give the same tokens, wherever they are loaded from."""

    def encode(self, texts: Sequence[str], special: bool = False, as_text: bool = False) -> list[np.ndarray]:
        """With `special`, the tokens include those that the tokenizer itself puts around a text.

        With `as_text`, the characters of a control token are encoded like any others.
        """

    def write(self, conversation: Conversation, settings: DataSet) -> Written:
        """Raises ValueError for a conversation that would not be learnt as it is."""

    def encode_answers(self, batch: Sequence[Written]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the tokens of each sequence, and for each token whether it overlaps one of its answers."""

    def prompt(self, text: str, chat: bool = False, as_text: bool = True) -> list[int]:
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


def _as_a_pair(conversation: Conversation) -> Rendered:
    if conversation.is_plain and not conversation.is_pair:
        raise ValueError(
            "this has several messages, a system prompt or tools, which only a chat template can write; leave "
            "data.chat_template true, and give preferences as messages or with data.prompt_key"
        )
    if not conversation.is_pair:
        raise ValueError(
            "this is a conversation, but data.tokenizer has no chat template; set data.tokenizer to one that has, "
            "such as that of the model's instruct version"
        )
    prompt, completion = (message["content"] for message in conversation.messages)
    return Rendered(prompt + completion, [(len(prompt), len(prompt) + len(completion))])


class _Bytes:
    vocab_size = 257
    separator = 256
    add_special_tokens = False  # Its only special token is the separator, so both ways of starting are the same.
    template: ChatTemplate | None = None
    stop_tokens = frozenset({256})
    fingerprint = "bytes"
    is_parallel = False

    @property
    def vocabulary(self) -> dict[Any, int]:
        return {token: token for token in range(self.vocab_size)}

    def encode(self, texts: Sequence[str], special: bool = False, as_text: bool = False) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def write(self, conversation: Conversation, settings: DataSet) -> Written:
        return Written([_as_a_pair(conversation)], is_plain=True)

    def encode_answers(self, batch: Sequence[Written]) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = [written.sequences[0] for written in batch]
        rows = zip(self.encode([pair.text for pair in pairs]), pairs, strict=True)
        return [(row, np.arange(len(row)) >= len(text[: answers[0][0]].encode())) for row, (text, answers) in rows]

    def prompt(self, text: str, chat: bool = False, as_text: bool = True) -> list[int]:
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
        except (OSError, ValueError, ImportError) as error:
            if "tiktoken" in str(error) and not installed("sentencepiece"):
                raise missing_extra(f"data.tokenizer {name!r}", "hf", ImportError("no sentencepiece")) from None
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

    @property
    def vocabulary(self) -> dict[Any, int]:
        return dict(self._inner.get_vocab())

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

    def encode(self, texts: Sequence[str], special: bool = False, as_text: bool = False) -> list[np.ndarray]:
        if self._rust is None:
            options = {"add_special_tokens": special, "split_special_tokens": as_text, "verbose": False}
            return [np.array(row, np.int32) for row in self._inner(list(texts), **options)["input_ids"]]
        rows = [
            np.array(x.ids, np.int32) for x in self._rust.encode_batch_fast(list(texts), add_special_tokens=special)
        ]
        for place, text in enumerate(texts if as_text else ()):
            if self._quoting.is_quoted_in(text):
                rows[place] = self._quoting.encode(text, special)[1]
        return rows

    def write(self, conversation: Conversation, settings: DataSet) -> Written:
        if self._rust is None:
            raise ValueError(
                f"data.tokenizer {self._name!r} cannot tell where its tokens lie in a text, which conversations need: "
                "choose one that has a tokenizer.json"
            )
        if self.template is None or conversation.is_plain:
            pair = _as_a_pair(conversation)
            return Written([pair], not settings.has_control_tokens and self._quoting.is_quoted_in(pair.text), True)
        if settings.reading == 1:
            return Written([Rendered(*self._first_template.render(conversation))])
        hidden = None if settings.has_control_tokens else self._quoting.hidden(conversation)
        try:
            found = sequences(hidden or conversation, self.template)
            if hidden is None:
                return Written(found)
            return Written([each._replace(text=self._quoting.exchanged(each.text)) for each in found], quotes=True)
        except ValueError as error:
            raise ValueError(
                f"the chat template of data.tokenizer {self._name} {error}; change the record, or choose a tokenizer "
                "whose template can write it"
            ) from None

    def encode_answers(self, batch: Sequence[Written]) -> list[tuple[np.ndarray, np.ndarray]]:
        assert self._rust is not None
        every, results = [(each, written.quotes) for written in batch for each in written.sequences], []
        encodings = self._rust.encode_batch(["" if quotes else x.text for x, quotes in every], add_special_tokens=False)
        for encoding, ((text, answers), quotes) in zip(encodings, every, strict=True):
            encoding, tokens = self._quoting.encode(text) if quotes else (encoding, np.array(encoding.ids, np.int32))
            is_answer, places, chars = np.zeros(len(encoding), bool), range(len(encoding)), encoding.token_to_chars
            for start, end in answers:
                first = bisect.bisect_right(places, start, key=lambda token, chars=chars: chars(token)[1])  # type: ignore[misc]
                is_answer[first : bisect.bisect_left(places, (end, 0), key=chars)] = True
            results.append((tokens, is_answer))
        return results

    def prompt(self, text: str, chat: bool = False, as_text: bool = True) -> list[int]:
        if not chat or self.template is None:
            return [*opening(self), *self.encode([text], as_text=as_text)[0].tolist()] or [self.separator]
        asked = Conversation([{"role": "user", "content": text}], [])
        hidden = self._quoting.hidden(asked) if as_text and self._rust is not None else None
        try:
            (prompt,) = self.template.render([(hidden or asked).messages], prompt=True)
            tokens = self._quoting.encode(self._quoting.exchanged(prompt))[1] if hidden else self.encode([prompt])[0]
        except ValueError as error:
            raise InputError(f"the chat template of data.tokenizer {self._name!r} {error}; correct it") from None
        return list(tokens.tolist())

    @functools.cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self._rust, set() if self.template is None else self.template.markers)

    @functools.cached_property
    def _first_template(self) -> Any:
        return FirstTemplate(self._inner)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(list(tokens)))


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
