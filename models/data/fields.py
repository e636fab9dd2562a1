"""The keys of records and messages: their spellings, and which of them must not be ignored."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jax_metal_ops.models.data.text import described

# Whether to learn something, as trainers spell it, and the value that says yes.
SWITCHES = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "do_train", "train_on", "learn"), True),
    **dict.fromkeys(("step_loss_mask", "compute_loss", "calculate_loss"), True),
    **dict.fromkeys(("masked", "no_loss"), False),
}
# The names that data sets give to what a model should read, and to what it should write.
INPUTS = frozenset(
    {
        *("system", "prompt", "instruction", "instructions", "input", "inputs", "question"),
        *("query", "context", "contexts", "passage", "history", "documents", "tools", "functions"),
        *("image", "images", "audio", "audios", "video", "videos"),
    }
)
OUTPUTS = frozenset(
    {
        *("completion", "response", "output", "reasoning", "reasoningcontent", "thinking"),
        *("toolcalls", "functioncall", "functioncalls"),
    }
)
# Beside a reply, these are a reference to grade it by. Beside a document, they are its other half.
ANSWERS = frozenset({"answer", "answers", "solution", "target", "targets", "chosen", "responses"})
_PRINTED_MESSAGES = re.compile(r"\s*\[\{'(role|content|from|value)': .*\}\]\s*\Z", re.DOTALL)
# A string, or the place where NumPy, which `datasets` prints through, leaves a comma out.
_NO_COMMA = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?)|\}\s++\{""")


def with_plain_keys(record: Any, spellings: Mapping[str, str]) -> dict[str, Any]:
    """Finds the keys of `spellings` in any case and style, and drops nulls."""
    if not isinstance(record, Mapping):
        raise ValueError(f"expected an object with keys, got {described(record)}")
    known = {letters(spelling): key for spelling, key in spellings.items()}
    plain: dict[str, Any] = {}
    for spelling, value in record.items():
        key = known.get(letters(spelling), str(spelling))
        if value is not None and plain.setdefault(key, value) is not value and plain[key] != value:
            raise ValueError(f"{key!r} is given twice, the second time as {spelling!r}")
    return plain


def pop_switch(fields: dict[str, Any]) -> bool | None:
    """Whether `fields` ask to be learned, or None if they do not say."""
    answers = {}
    for key in [key for key in fields if key in SWITCHES]:
        if (value := as_boolean(fields[key])) is None:
            raise ValueError(f"{key} must be 0 or 1, or a boolean, got {described(fields[key])}")
        answers[value == SWITCHES[key]] = key
        del fields[key]
    if len(answers) > 1:
        raise ValueError(f"{answers[True]!r} asks to learn it, and {answers[False]!r} not to")
    return next(iter(answers), None)


def as_boolean(value: Any) -> bool | None:
    """A table holds its booleans as text."""
    spelled = str(value).strip().lower().removesuffix(".0")
    return {"1": True, "true": True, "0": False, "false": False}.get(spelled)


def parsed(value: Any) -> Any:
    """Tables store nested values as strings of JSON, and pandas stores messages as Python's."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        if _PRINTED_MESSAGES.match(value):
            try:
                return ast.literal_eval(_NO_COMMA.sub(lambda x: x[1] or "}, {", value.strip()))
            except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
                raise ValueError(
                    f"{described(value)} is a list of messages that is neither JSON nor Python: "
                    "save the data as JSONL"
                ) from None
    return value


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Changes each string in a nested value, other than keys. Their classes stay."""
    if isinstance(value, str):
        return value if (changed := change(value)) == value else type(value)(changed)
    if isinstance(value, Mapping):
        items = {key: map_texts(change, item) for key, item in value.items()}
        return type(value)(items) if isinstance(value, dict) else items
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return value


def texts_in(value: Any) -> list[str]:
    """The strings in a nested value that are not blank, stripped."""
    if isinstance(value, str):
        return [value.strip()] if value.strip() else []
    items = value.values() if isinstance(value, Mapping) else value
    is_nested = isinstance(value, Mapping | list | tuple)
    return [text for item in items for text in texts_in(item)] if is_nested else []


@functools.lru_cache(maxsize=1024)
def letters(key: Any) -> str:
    return "".join(filter(str.isalnum, str(key))).casefold()


@functools.lru_cache(maxsize=1024)
def words(key: str) -> tuple[str, ...]:
    """Of a key in snake case or camel case."""
    return tuple(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key))) or (key,)
