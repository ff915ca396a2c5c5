"""Writes a conversation with a chat template, finds what the model would generate, and verifies that nothing is lost.

An answer is what follows its prompt, through the token that stops generation. Some templates write a turn differently
once others follow it. Such an answer becomes a sequence of its own, so that each is learnt as it would be generated.
"""

from __future__ import annotations

import bisect
import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megattn.data.conversations import REASONING, Conversation, Message

TODAY = datetime.datetime(2025, 1, 1)  # what a template takes for the date, so that the tokens never depend on the day
THINKING = ("<think>", "</think>")  # In an answer these are its structure, which templates look for.
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USER, _ANSWER, _NEXT, _RESULT = "qzUser", "qzAnswer", "qzNext", "qzResult"
_EXCHANGE: list[Message] = [{"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}]
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _SCHEMA}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {"key": _ANSWER}}}
_CALLING: list[Message] = [_EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_TURNS_SHOWN = 3  # Only so many earlier answers, and what precedes the first, are rendered to find an answer.
_MOST_REWRITTEN = 50_000  # the messages in all the sequences that one conversation may become
_WORD = re.compile(r"\w+")
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_UNSPOKEN = ("id", "type", "index")  # A call's bookkeeping, which a template need not write.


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


class Rendered(NamedTuple):
    """One sequence to train on, and the start and the end of each answer in it."""

    text: str
    answers: list[tuple[int, int]]


class _Turn(NamedTuple):
    text: str  # through the token that stops the answer
    start: int  # of the answer
    whole: str  # with whatever the template adds after that token


def sequences(conversation: Conversation, template: ChatTemplate) -> list[Rendered]:
    """Raises a ValueError whose text completes the words "the chat template"."""
    messages, answers = conversation.messages, set(conversation.answers)
    if 0 in answers:
        raise ValueError("has no prompt for message 1, which is an answer: give that message the weight 0")
    # An answer that is only context is looked for too, or a later one with its text could be taken for it.
    places = [n for n, x in enumerate(messages[: max(answers) + 1]) if n and x["role"] == "assistant"]
    shown = [messages[: places[0]] + messages[places[max(n - _TURNS_SHOWN, 0)] : at + 1] for n, at in enumerate(places)]
    shown[-1] = messages[: places[-1] + 1]
    turns = list(_turns(conversation, template, places, shown))
    last = turns[-1]
    whole = last.whole if places[-1] == len(messages) - 1 else template.render([messages], conversation)[0]
    found = [Rendered(whole if whole.startswith(last.text) else last.text, [(last.start, len(last.text))])]
    limit, budget = last.start, _MOST_REWRITTEN
    for index, chat, turn in reversed(list(zip(places, shown, turns, strict=True))[:-1]):
        if (start := _place_in(found[-1].text, limit, turn, is_cut=len(chat) <= index)) is not None:
            limit = start
        elif index in answers:
            if (budget := budget - index) < 0:
                raise ValueError(
                    "writes each answer differently once others follow, and this conversation is too long to write out "
                    f"for each (over {_MOST_REWRITTEN:,} messages in all): cut it into shorter ones"
                )
            if len(chat) <= index:
                (turn,) = _turns(conversation, template, [index], [messages[: index + 1]])
            found.append(Rendered(turn.text, []))
            limit = turn.start
        if index in answers:
            found[-1].answers.insert(0, (limit, limit + len(turn.text) - turn.start))
    return found


def _place_in(text: str, limit: int, turn: _Turn, is_cut: bool) -> int | None:
    """Returns where an answer starts in a longer text, if that has it before `limit`, and after the same context."""
    if not is_cut:
        return turn.start if len(turn.text) <= limit and text.startswith(turn.text) else None
    first = min(agreeing(turn.text, text), turn.start)  # Messages were left out from here on.
    at = text.rfind(turn.text[first:], 0, limit)
    return None if at < 0 else at + turn.start - first


def _turns(
    conversation: Conversation, template: ChatTemplate, places: list[int], chats: list[list[Message]]
) -> Iterator[_Turn]:
    """Each chat ends with the message at its place."""
    prompts = template.render([chat[:-1] for chat in chats], conversation, prompt=True)
    messages, before = conversation.messages, ""
    for index, chat, prompt, through in zip(places, chats, prompts, template.render(chats, conversation), strict=True):
        message, first = messages[index], index
        while first and (first == 1 or messages[first - 1]["role"] != "assistant"):
            first -= 1
        new = prompt[agreeing(before, prompt) :] if before and len(chat) > index else prompt
        for number in range(first, index):
            _require(messages[number], number, prompt if messages[number]["role"] != "tool" else new)
        for name in _names_of(conversation.tools) if first == 0 else ():
            if not _holds(prompt, name):
                raise ValueError(f"leaves out the tool {name!r}, which data.ignore_columns=[tools] would allow")
        text, start = _joined(prompt, through, chat)
        end = _end_of(text, start, template)
        if end is None:
            text = text.rstrip() + template.stops[bool(message.get("tool_calls"))]
        turn = _Turn(text[:end], start, text)
        _require(message, index, turn.text[start:], is_context=index not in conversation.answers)
        before = turn.text
        yield turn


def _joined(prompt: str, through: str, chat: list[Message]) -> tuple[str, int]:
    """Returns the prompt followed by its answer, and where the answer starts."""
    if through.startswith(prompt):
        return through, len(prompt)
    anchor, common = chat[-2]["content"].strip()[-40:], agreeing(prompt, through)
    at = prompt.rfind(anchor)
    if common < at + len(anchor) and anchor and (same := through.rfind(prompt[at:])) >= 0:
        return prompt + through[same + len(prompt) - at :], len(prompt)  # The template has rewritten the context.
    # The prompt ends with something that a finished turn lacks, such as the start of some reasoning.
    asked = through.rfind(anchor, 0, common) if anchor else 0
    if asked < 0 or common < prompt.find(anchor) + len(anchor):
        raise ValueError("writes a prompt that does not lead to its answer")
    content = chat[-1]["content"].strip()
    own = through.find(content, max(common - 20, asked + len(anchor))) if content else -1
    if tag := _OPEN_TAG.search(through, max(common - 30, 0), common):
        common = tag.start()
    start = min(common, own) if own >= 0 else common
    if chat[-1].get(REASONING) or chat[-1].get("tool_calls") or THINKING[1] in content:
        return through, start  # That is the prompt of another mode, in which the model goes on as the turn does.
    is_open = prompt.rfind(THINKING[0], asked) > prompt.rfind(THINKING[1]) and THINKING[1] not in through[start:]
    return prompt + THINKING[1] * is_open + through[start:], len(prompt)


def _end_of(text: str, start: int, template: ChatTemplate) -> int | None:
    """A turn may begin with a token that also stops one, as where the model writes its own header."""
    match = template.stop_pattern.search(text, start + 1)
    return None if match is None else match.end()


def _require(message: Message, index: int, text: str, is_context: bool = False) -> None:
    """Templates may drop the reasoning of an answer that is only context, as they do when they serve the model."""
    content = message["content"].rpartition(THINKING[1])[2] if is_context else message["content"]
    if not _holds(text, content):
        raise ValueError(f"leaves out message {index + 1}, or a part of it")
    if not is_context and not _holds(text, message.get(REASONING, "")):
        raise ValueError(f"leaves out the reasoning of message {index + 1}")
    if not all(_holds(text, piece) for call in message.get("tool_calls", ()) for piece in _pieces(call, _UNSPOKEN)):
        raise ValueError(f"leaves out the tool calls of message {index + 1}")


def _holds(text: str, piece: str) -> bool:
    """A template may write a piece as JSON, change its white space, or take its tags apart. No word may be missing."""
    if piece.strip() in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text or json.dumps(piece)[1:-1] in text:
        return True
    words, at = _WORD.findall(piece.replace(THINKING[0], " ").replace(THINKING[1], " ")), 0
    for word in words:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return bool(words)


def _pieces(value: Any, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the texts and numbers in a call. Each template has its own way to write true, false and null."""
    if isinstance(value, dict | list):
        for item in [x for key, x in value.items() if key not in skipped] if isinstance(value, dict) else value:
            yield from _pieces(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _names_of(tools: list[Any] | None) -> list[str]:
    return [name for tool in tools or () if isinstance(name := tool.get("function", tool).get("name"), str)]
