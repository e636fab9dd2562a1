"""Finds the records in JSON, JSON Lines, and their common mixtures."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_metal_ops.models.messages import with_plain_keys

# Space, commas, the marks of DOS and RFC 7464, comments, and the fences of pasted Markdown.
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|(?://|#).*|```\w*)*")


def placed_records(
    data: Any, read_file: Callable[[Path, str], Iterable[tuple[str, Any]]]
) -> tuple[str, Iterable[tuple[str, Any]]]:
    """What messages call `data`, a path or a list, and each of its records after its place."""
    if isinstance(data, str | os.PathLike):
        name = repr(os.fspath(data))
        return name, read_file(Path(data).expanduser(), name)
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        return "the data", ((f"record {number}", record) for number, record in enumerate(data, 1))
    raise TypeError(f"data must be a path or a list of records, got {type(data).__name__}")


def json_records(text: str, name: str, keys: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """The values in `text`, or in the arrays in it, however they are spread over lines.

    Each comes after its place, for messages. `keys` are a record's, as `with_plain_keys` takes
    them, and tell a record from an object that only wraps a list of records.
    """
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    position = counted = on_line = 0
    line, in_array = 1, False
    while (position := _skip_separators(text, position)) < len(text):
        if text[position] == "[]"[in_array]:
            position, in_array = position + 1, not in_array
            continue
        new_lines = text.count("\n", counted, position)
        line, counted, on_line = line + new_lines, position, 1 if new_lines else on_line + 1
        place = f"{name}, line {line}" + (f", record {on_line}" if on_line > 1 else "")
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise ValueError(f"{place}: not valid JSON ({cause} at {where})") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
        if isinstance(record, str) and text.startswith(":", _skip_separators(text, position)):
            raise ValueError(f"{place}: not valid JSON (a key outside any object)")
        if wrapped := _wrapped_records(record, keys):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(wrapped, 1))
        else:
            yield place, record
    if in_array:
        raise ValueError(f"{name} is cut short: its array is still open after line {line}")


def _wrapped_records(value: Any, keys: Mapping[str, str]) -> list[Any]:
    """The records of an object such as {"data": [...]}, which is no record itself."""
    if not isinstance(value, dict):
        return []
    lists = [item for item in value.values() if isinstance(item, list)]
    if len(lists) != 1 or not lists[0] or _has_known_keys(value, keys):
        return []
    return lists[0] if _has_known_keys(lists[0][0], keys) else []


def _has_known_keys(value: Any, keys: Mapping[str, str]) -> bool:
    if not isinstance(value, dict):
        return False
    return bool(with_plain_keys(dict.fromkeys(value, True), keys).keys() & keys.keys())


def _skip_separators(text: str, position: int) -> int:
    separators = _BETWEEN_RECORDS.match(text, position)
    return separators.end() if separators else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return record
