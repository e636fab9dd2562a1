"""Checks a conversation, and puts its common spellings in the one that chat templates read."""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MESSAGE_KEYS = {
    **{key: key for key in ("role", "content", "name", "weight", *_REASONING)},
    "tool_calls": "tool_calls",
    "tool_call_id": "tool_call_id",
    "from": "role",
    "value": "content",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    """Each message with a known `role` and a string as `content`. Other keys are kept."""
    messages = _parsed(messages)
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of one or more, got {described(messages)}")
    plain = []
    for number, message in enumerate(messages, 1):
        try:
            plain.append(_plain_message(message))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return plain


def plain_tools(tools: Any) -> list[Any] | None:
    tools = _parsed(tools)
    if not tools:
        return None
    return _objects("tools", tools)


def with_plain_keys(record: Any, spellings: Mapping[str, str]) -> dict[str, Any]:
    """Finds the keys of `spellings` in any case and style, and drops nulls."""
    if not isinstance(record, Mapping):
        raise ValueError(f"expected an object with keys, got {described(record)}")
    known = {_letters(spelling): key for spelling, key in spellings.items()}
    plain: dict[str, Any] = {}
    for spelling, value in record.items():
        key = known.get(_letters(spelling), str(spelling))
        if value is not None and plain.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice, the second time as {spelling!r}")
    return plain


def as_text(name: str, value: Any) -> str:
    """Tables export an answer such as 42 as a number. A fraction's spelling is lost by then."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {described(value)}")
    if half := _SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a character, \\u{ord(half[0]):04x}")
    return value


def described(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(keys: Collection[Any]) -> str:
    return ", ".join(map(repr, keys)) or "none"


def _plain_message(message: Any) -> dict[str, Any]:
    message = with_plain_keys(message, _MESSAGE_KEYS)
    if "function_call" in message:
        raise ValueError("function_call is not supported: write it as tool_calls")
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError(f"expected 'role' and 'content', got the keys {listed(message)}")
    role = _ROLES.get(_letters(str(message["role"])))
    if role is None:
        # Many templates would leave the message out.
        raise ValueError(
            f"role must be system, user, assistant or tool, got {described(message['role'])}"
        )
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"weight must be 0 or 1, got {described(message['weight'])}")
    # Templates differ in which of these they read.
    if thoughts := [message[key] for key in _REASONING if key in message]:
        message |= dict.fromkeys(_REASONING[:2], as_text("reasoning", thoughts[0]))
    if calls := _parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = [_plain_call(call) for call in _objects("tool_calls", calls)]
    return {**message, "role": role, "content": _plain_content(role, message.get("content", ""))}


def _plain_content(role: str, content: Any) -> str:
    is_parts = isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and "type" in part for part in content
    )
    if role == "tool" and not is_parts and not isinstance(content, str):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return as_text("content", content)
    for part in content:
        if part["type"] not in ("text", "input_text", "output_text"):
            raise ValueError(f"content must be text, got a part of type {part['type']!r}")
    return "".join(as_text("a part's text", part.get("text")) for part in content)


def _plain_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's files hold the arguments as a string of JSON, and templates expect an object."""
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _plain_call(call["function"])}
    return {key: _parsed(value) if key == "arguments" else value for key, value in call.items()}


def _objects(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        raise ValueError(f"{name} must be a list of objects, got {described(value)}")
    return list(value)


def _parsed(value: Any) -> Any:
    """Tables store nested values as strings of JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


@functools.lru_cache(maxsize=1024)
def _letters(key: Any) -> str:
    return "".join(filter(str.isalnum, str(key))).casefold()
