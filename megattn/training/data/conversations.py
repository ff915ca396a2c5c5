"""Turns a record into a conversation: a list of messages, of which some are answers to learn."""

from __future__ import annotations

import json
import reprlib
from typing import Any, NamedTuple

from megattn.training.data.records import TOOLS, Record
from megattn.training.data_schema import DataSet

Message = dict[str, Any]
_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}  # as ShareGPT and Gemini call them
_EXAMPLE = '{"role": "user", "content": "..."}'


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the indices of the messages that have a loss
    tools: list[Any] | None = None
    is_pair: bool = False  # whether it came as two plain texts, which can do without a chat template


def conversation_of(record: Record, settings: DataSet) -> Conversation:
    """Raises ValueError for a record that is no conversation."""
    *first, last = settings.columns
    tools = _parsed(record.get(TOOLS) or None, TOOLS)
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f"{TOOLS!r} must hold a list of JSON schemas, got {reprlib.repr(tools)}")
    if not first:
        prompt, rest = [], _messages(_parsed(record[last], last), last)
    else:
        if len(first) == 1 and isinstance(record[first[0]], list):
            prompt = _messages(record[first[0]], first[0])
        else:
            parts = [_text(record[name], name) for name in first if record[name] is not None or name == first[0]]
            prompt = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
        if isinstance(record[last], list):
            rest = _messages(record[last], last)
        else:
            rest = [{"role": "assistant", "content": _text(record[last], last)}]
    answers = [number for number, message in enumerate(rest, len(prompt)) if _is_answer(message)]
    is_pair = bool(first) and not any(isinstance(record[name], list) for name in settings.columns)
    return Conversation(prompt + rest, answers, tools or None, is_pair)


def _is_answer(message: Message) -> bool:
    """OpenAI's format gives the weight 0 to an answer that is only context."""
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message has the weight {message['weight']!r}; only 0 and 1 are supported")
    content = message.get("content", "")
    is_filled = (content.strip() if isinstance(content, str) else content) or message.get("tool_calls")
    return bool(message["role"] == "assistant" and message.get("weight", 1) and is_filled)


def _parsed(value: Any, column: str) -> Any:
    """A CSV file can hold a list only as JSON in a cell, and some parquet files do the same."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "[]")
    except ValueError:
        raise ValueError(f"{column!r} must hold a list, or one written as JSON, got {reprlib.repr(value)}") from None


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{column!r} must hold a string or a list of messages, got {reprlib.repr(value)}")
    return value


def _messages(value: Any, column: str) -> list[Message]:
    if not isinstance(value, list):
        raise ValueError(f"{column!r} must hold a list of messages such as {_EXAMPLE}, got {reprlib.repr(value)}")
    return [_message(item, f"message {number} of {column!r}") for number, item in enumerate(value, 1)]


def _message(item: Any, place: str) -> Message:
    message = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if "role" not in message and {"from", "value"} <= message.keys():
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError(f"{place} must look like {_EXAMPLE}, got {reprlib.repr(item)}")
    if (role := _ROLES.get(str(message["role"]).strip().lower())) is None:
        raise ValueError(f"{place} has the role {message['role']!r}; use system, user, assistant or tool")
    if isinstance(content := message.get("content", ""), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"{place} has a part that is not text, and only text can be trained on; remove it")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {place} must be a string, got {reprlib.repr(content)}")
    return message | {"role": role, "content": content}
