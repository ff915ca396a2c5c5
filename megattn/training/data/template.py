"""Runs a tokenizer's chat template. Made-up conversations show how it ends an answer, and which forms it takes."""

from __future__ import annotations

import bisect
import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from megattn.training.data.conversations import Conversation, Message

TODAY = datetime.datetime(2025, 1, 1)  # what a template takes for the date, so that the tokens never depend on the day
THINKING = ("<think>", "</think>")  # In an answer these are its structure, which templates look for.
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USER, _ANSWER, _NEXT, _RESULT = "qzUser", "qzAnswer", "qzNext", "qzResult"
_EXCHANGE: list[Message] = [{"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}]
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _SCHEMA}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {"key": _ANSWER}}}
_CALLING: list[Message] = [_EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_CALLING += [{"role": "tool", "content": _RESULT, "name": "look", "tool_call_id": _CALL["id"]}]


def pattern_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the texts, and prefers the longest. With no texts it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def agreeing(one: str, other: str) -> int:
    """Returns the number of characters with which both texts begin."""
    if other.startswith(one):
        return len(one)
    return bisect.bisect(range(1, len(one) + 1), False, key=lambda count: not other.startswith(one[:count]))


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {x.content: number for number, x in tokenizer.added_tokens_decoder.items() if x.content.strip()}
        self._tokens = pattern_of(self._added.keys() - set(THINKING))
        self._sources: dict[bool, str] = {}

    def render(self, chats: list[list[Message]], like: Conversation | None = None, prompt: bool = False) -> list[str]:
        """Renders several lists of messages with the tools and variables of `like`. Raises ValueError if it cannot."""
        tools, variables = (None, {}) if like is None else (like.tools, like.variables)
        chats = [[self._suited(message) for message in chat] for chat in chats] if any(self._forms) else chats
        return self._render(chats, tools, prompt, **variables)

    @functools.cached_property
    def stops(self) -> tuple[str, str]:
        """The tokens at which generation stops after an answer, and after a call of a tool."""
        eos = str(self._tokenizer.eos_token)
        last = self._after(_ANSWER, _EXCHANGE)
        between = self._after(_ANSWER, [*_EXCHANGE, {"role": "user", "content": _NEXT}]).partition(_NEXT)[0]
        for closing in (last[: agreeing(last, between)], last):
            if found := self._tokens.findall(closing):
                stop = eos if eos in found else found[0]
                ends = self._tokens.findall(self._after(_ANSWER, _CALLING[:2], _TOOLS))
                return stop, ends[-1] if ends and {stop, eos}.isdisjoint(ends) else stop
        # Nothing ends the last answer. The model is then stopped when it begins the next turn.
        of_call = self._after(_ANSWER, _CALLING, _TOOLS).partition(_RESULT)[0]
        of_call = of_call.removeprefix(self._after(_ANSWER, _CALLING[:2], _TOOLS))
        opening, after_call = (self._tokens.match(text.lstrip()) for text in (between, of_call))
        return opening[0] if opening else eos, (after_call or opening or [eos])[0]

    @functools.cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        return pattern_of({*self.stops, str(self._tokenizer.eos_token)})

    @property
    def stop_tokens(self) -> list[int]:
        return [self._added[stop] for stop in dict.fromkeys(self.stops) if stop in self._added]

    @functools.cached_property
    def markers(self) -> set[str]:
        """The added tokens that the template puts around turns. Not every tokenizer calls them special."""
        turns = [{"role": "system", "content": _RESULT}, *_EXCHANGE, {"role": "user", "content": _NEXT}]
        return set(self._tokens.findall(self._after("", turns) or self._after("", turns[1:]))) | set(self.stops)

    @functools.cached_property
    def _forms(self) -> tuple[bool, bool]:
        """Whether the template needs a content as a list of parts, and whether it needs arguments as JSON text."""

        def tried(messages: list[Message], tools: Any, *forms: bool) -> str:
            with contextlib.suppress(ValueError):
                return self._render([[self._suited(message, forms) for message in messages]], tools, False)[0]
            return ""

        parts = _ANSWER not in tried(_EXCHANGE, None, False, False) and _ANSWER in tried(_EXCHANGE, None, True, False)
        as_object, as_text = (tried(_CALLING[:2], _TOOLS, parts, form) for form in (False, True))
        arguments = {"key": _ANSWER}
        return parts, json.dumps(arguments) in as_text and (_ANSWER not in as_object or repr(arguments) in as_object)

    def _suited(self, message: Message, forms: tuple[bool, ...] = ()) -> Message:
        as_parts, as_text = forms or self._forms
        if as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if as_text and message.get("tool_calls"):
            message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
        return message

    def _after(self, mark: str, messages: list[Message], tools: Any = None) -> str:
        """Returns what follows the last `mark`. It is empty if the template does not take these messages."""
        try:
            text = self.render([messages], Conversation(messages, [], tools))[0]
        except ValueError:
            return ""
        return text[text.rindex(mark) + len(mark) :] if mark and mark in text else "" if mark else text

    def _render(self, chats: list[list[Message]], tools: Any, prompt: bool, /, **variables: Any) -> list[str]:
        if not chats:
            return []
        options = {"tools": tools, "add_generation_prompt": prompt, "tokenize": False}
        try:
            return list(
                self._tokenizer.apply_chat_template(chats, chat_template=self._source(tools), **options, **variables)
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"refuses the conversation ({error})") from None

    def _source(self, tools: Any) -> str:
        if (has_tools := tools is not None) not in self._sources:
            source = self._tokenizer.get_chat_template(None, tools)
            source = _DATE.sub(lambda call: json.dumps(TODAY.strftime(call[2]), ensure_ascii=False), source)
            if re.search(r"strftime_now\s*\(", source):
                raise ValueError(
                    "it asks for the date in a format that is not written out, so each day gives other tokens"
                )
            self._sources[has_tools] = source
        return self._sources[has_tools]


def _with_arguments_as_text(call: Message) -> Message:
    function = call.get("function", {})
    if not isinstance(function.get("arguments"), dict):
        return call
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
