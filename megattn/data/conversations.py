"""Turns a record into a conversation: a list of messages, of which some are answers to learn."""

from __future__ import annotations

import functools
import json
import operator
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from megattn.config.data import DataSet

Message = dict[str, Any]
Record = dict[str, Any]
REASONING = "reasoning_content"
MOST_MESSAGES = 100_000
# The other columns that change what a record means. Each is used or refused, unless `ignore_columns` lists it.
_SYSTEM, _TOOLS, _CONTEXT = ("system", "system_prompt"), ("tools", "functions"), ("input", "context")
_MEDIA, _VERDICTS = ("image", "images", "video", "videos", "audio", "audios"), ("label", "kto_tag")
OTHER_COLUMNS = (*_SYSTEM, *_TOOLS, *_CONTEXT, *_MEDIA, *_VERDICTS, "history", "documents", "chat_template_kwargs")
PROMPTS = ("prompt", "question", "instruction", "query", "conversations")  # beside preferences that have no prompt_key

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant") | {"human": "user"}
_ROLES |= dict.fromkeys(("function", "ipython", "observation", "function_response", "tool_response"), "tool")
_ROLES |= dict.fromkeys(("function_call", "tool_call"), "call")
_PARTS = dict.fromkeys(("text", "input_text", "output_text"), "text") | {"tool_call": "tool_call"}
_PARTS |= dict.fromkeys(("thinking", "reasoning"), "reasoning")
_WEIGHTS = ("weight", "loss_weight", "train", "loss")
_EXAMPLE = '{"role": "user", "content": "..."}'


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the indices of the messages that have a loss
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}  # for the template
    is_pair: bool = False  # whether it came as two plain texts, which can do without a chat template
    is_plain: bool = False  # whether it must do without one
    rejected: Conversation | None = None  # the alternative to which this one is preferred


def conversation_of(record: Record, settings: DataSet) -> Conversation:
    """Raises ValueError for a record that is no conversation. A null column is absent from the record."""
    if settings.has_preferences:
        return _preference(record, settings)
    *first, last = settings.columns
    others = {name: x for name, x in record.items() if name not in settings.columns and x not in ("", [], "[]")}
    _refuse_unused(others, settings)
    before = [{"role": "system", "content": _text(others[name], name)} for name in _SYSTEM if name in others]
    if not first:
        prompt, rest = [], _messages(_parsed(record[last], last), last, settings)
    else:
        if len(first) == 1 and isinstance(value := _as_list(record[first[0]], settings), list):
            prompt = _messages(value, first[0], settings)
        else:
            parts = [_text(record[name], name) for name in first if name in record]
            prompt = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
        if isinstance(value := _as_list(record[last], settings), list | dict):
            rest = _messages(value if isinstance(value, list) else [value], last, settings)
        else:
            rest = [{"role": "assistant", "content": _text(value, last)}]
        if settings.reading > 1 and len(rest) > 1:
            prompt, rest = _without_repeat(prompt, rest)
    is_pair = len(prompt) == len(rest) == 1 and all(
        isinstance(record.get(x, ""), str | int | float) for x in settings.columns
    )

    own = [message for message in (prompt + rest)[:1] if message["role"] == "system"]
    if len({message["content"] for message in before + own}) > 1:
        raise ValueError("it has two different system prompts; keep one, or list its column in data.ignore_columns")
    history = _history(others.get("history", []), settings)
    messages = (before + own)[-1:] + history + (prompt + rest)[len(own) :]
    if len(messages) > MOST_MESSAGES:
        raise ValueError(f"it has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}; cut it into parts")
    start = max(len(messages) - len(rest), 0)
    answers = [number for number, message in enumerate(messages[start:], start) if _is_answer(message, settings)]
    variables = _parsed(others.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' must hold a JSON object, got {reprlib.repr(variables)}")
    variables = variables | ({"documents": _objects(others["documents"], "documents")} if "documents" in others else {})
    tools = [tool for name in _TOOLS if name in others for tool in _objects(others[name], name)]
    if settings.reading > 1:
        tools = [{"type": "function", "function": x} if {"name", "parameters"} <= x.keys() else x for x in tools]
    is_pair = is_pair and len(messages) == 2 and not tools
    return Conversation(messages, answers, tools or None, variables, is_pair, not settings.chat_template)


def _preference(record: Record, settings: DataSet) -> Conversation:
    """Returns the chosen conversation. Only answers from the first difference on count."""
    keys = str(settings.chosen_key), str(settings.rejected_key)
    sides = [_side({name: x for name, x in record.items() if name != b}, a, settings) for a, b in (keys, keys[::-1])]
    shared = [*map(operator.eq, sides[0].messages, sides[1].messages), False].index(False)
    chosen, rejected = (x._replace(answers=[n for n in x.answers if n >= shared] or x.answers[-1:]) for x in sides)
    return chosen._replace(answers=chosen.answers if rejected.answers else [], rejected=rejected)


def _side(record: Record, key: str, settings: DataSet) -> Conversation:
    """Without a prompt_key, the column holds all of its conversation, or all of its text."""
    reading = functools.partial(replace, settings, chosen_key=None, rejected_key=None)
    if settings.prompt_key is not None:
        return conversation_of(record, reading(completion_key=key))
    if is_listed := isinstance(_as_list(record[key], settings), list):
        found = conversation_of(record, reading(messages_key=key, chat_template=True))
    else:
        found = conversation_of(record | {f"no {key}": ""}, reading(prompt_key=f"no {key}", completion_key=key))
    said = "".join(message["content"] for message in found.messages)
    for name in (*PROMPTS, *_CONTEXT):
        asked = record.get(name, "")
        if not (asked.strip() in said if isinstance(asked, str) else is_listed and 0 not in found.answers):
            raise ValueError(
                f"{name!r} holds {reprlib.repr(asked)}, which {key!r} does not repeat; set data.prompt_key={name}, or "
                f"data.ignore_columns=[{name}]"
            )
    return found._replace(is_plain=not (is_listed and settings.chat_template))


def _refuse_unused(others: Record, settings: DataSet) -> None:
    for name, value in others.items():
        if name in _MEDIA:
            problem = "only text can be trained on; remove such records"
        elif name in _VERDICTS and str(value).lower() == "false":
            problem = "that marks the answer as a bad one; remove such records"
        elif name in _CONTEXT and settings.prompt_key is not None:
            problem = (
                f"the prompt would lack it; set data.prompt_key=[{','.join([*list(settings.columns)[:-1], name])}]"
            )
        else:
            continue
        raise ValueError(f"{name!r} holds {reprlib.repr(value)}, but {problem}, or set data.ignore_columns=[{name}]")


def _without_repeat(prompt: list[Message], rest: list[Message]) -> tuple[list[Message], list[Message]]:
    """A list such as `chosen` often holds the whole conversation, the prompt included."""
    said, asked = ([(x["role"], x["content"].strip()) for x in each] for each in (rest, prompt))
    for start in range(len(rest) - len(prompt)):
        if said[start : start + len(prompt)] == asked:
            return rest[: start + len(prompt)], rest[start + len(prompt) :]
    return prompt, rest


def _history(value: Any, settings: DataSet) -> list[Message]:
    """Earlier exchanges, as pairs of texts or as messages. They are only context."""
    items = _parsed(value, "history")
    if isinstance(items, list) and all(isinstance(item, list) and len(item) == 2 for item in items):
        items = [
            {"role": role, "content": x} for pair in items for role, x in zip(("user", "assistant"), pair, strict=True)
        ]
    return _messages(items, "history", settings)


def _is_answer(message: Message, settings: DataSet) -> bool:
    """OpenAI's format gives the weight 0 to an answer that is only context. Other formats have other words for that."""
    weights = [message[name] for name in _WEIGHTS[: 1 if settings.reading == 1 else None] if name in message]
    for weight in weights:
        if weight not in (0, 1):
            raise ValueError(f"a message has the weight {weight!r}; only 0 and 1 are supported")
    is_filled = (
        message["content"].strip() or message.get("tool_calls") or (settings.reading > 1 and message.get(REASONING))
    )
    return bool(message["role"] == "assistant" and all(weights) and is_filled)


def _parsed(value: Any, column: str) -> Any:
    """A CSV file can hold a list only as JSON in a cell, and some parquet files do the same."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "[]")
    except ValueError:
        raise ValueError(f"{column!r} must hold a list, or one written as JSON, got {reprlib.repr(value)}") from None


def _as_list(value: Any, settings: DataSet) -> Any:
    """Returns the messages that a text spells out in JSON, and anything else as it is."""
    if settings.reading > 1 and isinstance(value, str) and value.startswith("[{") and '"role"' in value:
        items = _json_or_text(value)
        if isinstance(items, list) and all(isinstance(x, dict) and x.get("role") in _ROLES for x in items):
            return items
    return value


def _json_or_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _objects(value: Any, column: str) -> list[dict[str, Any]]:
    items = _parsed(value, column)
    items = list(map(_json_or_text, items)) if isinstance(items, list) else [items]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{column!r} must hold a list of JSON objects, got {reprlib.repr(value)}")
    return items


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"{column!r} must hold a string or a list of messages, got {reprlib.repr(value)}")
    return value if isinstance(value, str) else json.dumps(value)


def _messages(value: Any, column: str, settings: DataSet) -> list[Message]:
    if not isinstance(value, list):
        raise ValueError(f"{column!r} must hold a list of messages such as {_EXAMPLE}, got {reprlib.repr(value)}")
    return [_message(_json_or_text(x), f"message {n} of {column!r}", settings.reading) for n, x in enumerate(value, 1)]


def _message(item: Any, place: str, reading: int) -> Message:
    message = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise ValueError(f"{place} must look like {_EXAMPLE}, got {reprlib.repr(item)}")
    if (role := _ROLES.get(named := str(message["role"]).strip().lower())) is None:
        raise ValueError(f"{place} has the role {message['role']!r}; use system, user, assistant or tool")
    content, calls = message.get("content", ""), []
    if role == "call":
        role, content, calls = "assistant", "", _objects(content, place)
    if role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        texts = _texts_of(content, place)
        content, calls = "".join(texts["text"]), [call for text in texts["tool_call"] for call in _objects(text, place)]
        message |= {REASONING: "".join(texts["reasoning"])} if texts["reasoning"] else {}
    message |= {"role": role, "content": _text(content, f"the content of {place}")}
    if reading == 1:
        return message | {"role": named if named in ("function", "ipython") else role}
    calls += [call for key in ("tool_calls", "function_call") for call in _objects(message.pop(key, []), place)]
    if reasoning := message.pop(REASONING, None) or message.pop("thinking", None) or message.pop("reasoning", None):
        message[REASONING] = _text(reasoning, f"the reasoning of {place}")
    return message | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content)


def _texts_of(parts: list[Any], place: str) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = _PARTS.get(part.get("type", "text"))
        text = next((part[key] for key in ("text", "value", "thinking") if isinstance(part.get(key), str)), None)
        if text is None or kind is None:
            raise ValueError(f"{place} has a part that is not text, and only text can be trained on; remove it")
        texts[kind].append(text)
    return texts


def _call(call: Message) -> Message:
    """Returns a call in the form that transformers' templates share, whose arguments are an object and not its JSON."""
    if "name" in call:
        call = {"type": "function", "function": {key: x for key, x in call.items() if key != "id"}} | {
            key: x for key, x in call.items() if key == "id"
        }
    if not isinstance(function := _json_or_text(call.get("function")), dict):
        return call
    arguments = _json_or_text(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call must be a JSON object, got {reprlib.repr(arguments)}")
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}
