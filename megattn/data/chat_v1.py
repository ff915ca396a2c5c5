"""Finds a conversation's answers as version 1 of the reading did. Runs that began with that resume with it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from megattn.data.chat import agreeing
from megattn.data.conversations import Conversation, Message

_MARK = "\ue000answer\ue001"  # These characters are private, so that no template or text holds them.


class FirstTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def closing(self) -> str:
        """The text with which the template follows the last answer."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        with contextlib.suppress(ValueError):  # A template may insist on a system message, or on tools.
            return self._render(exchange, None).partition(_MARK)[2]
        return ""

    def render(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text, and the start and the end of each answer in it. Raises ValueError if it cannot."""
        messages, answers, tools = conversation.messages, conversation.answers, conversation.tools
        stops, starts = sorted({len(messages), *(index + 1 for index in answers)}), list(filter(None, answers))
        # A call costs as much as a short rendering, so each kind takes only one.
        through = dict(zip(stops, self._render_all([messages[:stop] for stop in stops], tools), strict=True))
        prompts = self._render_all([messages[:start] for start in starts], tools, add_generation_prompt=True)
        text, before = through[len(messages)], dict(zip(starts, prompts, strict=True))
        return text, [self._span(conversation, index, text, before.get(index), through[index + 1]) for index in answers]

    def _span(
        self, conversation: Conversation, index: int, text: str, prompt: str | None, through: str
    ) -> tuple[int, int]:
        """`prompt` and `through` are the conversation as far as this answer, without it and with it."""
        messages, tools, ending = conversation.messages, conversation.tools, self.closing.rstrip()
        start, end = len(prompt) if prompt is not None and text.startswith(prompt) else None, None
        if text.startswith(through):
            end = len(through.rstrip() if ending else through)  # The model stops before the white space between turns.
        if start is None or end is None:
            # Some templates write a turn differently once others follow it. The answer is then the part of the text
            # that changes with it.
            marked = [*messages[:index], {"role": "assistant", "content": _MARK}, *messages[index + 1 :]]
            before, found, after = self._render(marked, tools).partition(_MARK)
            if found and start is None:
                start = agreeing(before, text)
            if found and end is None:
                end = len(text) - agreeing(after[::-1], text[::-1])
                end += agreeing(ending, text[end:])
        if start is None or end is None or start >= end:
            raise ValueError(f"the chat template leaves out message {index + 1}, which is an answer")
        return start, end

    def _render(self, messages: list[Message], tools: list[Any] | None, **options: bool) -> str:
        return self._render_all([messages], tools, **options)[0]

    def _render_all(self, conversations: list[list[Message]], tools: list[Any] | None, **options: bool) -> list[str]:
        if not conversations:
            return []
        try:
            return list(self._tokenizer.apply_chat_template(conversations, tools=tools, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses the conversation ({error})") from None
