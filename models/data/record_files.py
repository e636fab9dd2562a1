"""Finds the records in a file of JSON, CSV, TSV or Parquet. Each comes after its location."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_metal_ops import files
from jax_metal_ops.models.data.fields import ANSWERS, INPUTS, OUTPUTS, letters
from jax_metal_ops.models.data.text import described, read_text
from jax_metal_ops.models.extra import require

Located = Iterable[tuple[str, Any]]
# A record's keys, as `with_plain_keys` takes them.
Keys = Mapping[str, str]

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_SUFFIXES = {*_JSON_SUFFIXES, *_TABLE_SUFFIXES}
_OTHER_TABLES = (".arrow", ".feather", ".xls", ".xlsx", ".ods", ".numbers")
# Space, commas, the marks of DOS and RFC 7464, comments, and the fences of pasted Markdown.
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|(?://|#).*|```\w*)*")
_STARTS_AS_JSON = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_CURLY_JSON = re.compile(r"[\s\[]*\{\s*[“”][^“”\n]*[“”]\s*:")
_MORE_JSON = re.compile(r'^[^\S\n]*\{\s*"|[}\]][\s,`\x1a]*\Z', re.MULTILINE)
# An object or a list of strings, as JSON or as Python prints it.
_RECORD_LINE = re.compile(r"""[\[{\s]*[\[{]\s*["'].*[\]}],?""")
_LIST_AS_RECORD = (
    "a list does not say what its items are: write each record as an object, such as "
    '{"prompt": ..., "completion": ...} or {"messages": [...]}'
)


class Number(float):
    """A fraction that remembers how the file spelled it, such as 3.10."""

    spelling: str

    @staticmethod
    def read(spelling: str) -> "Number":
        number = Number(spelling)
        number.spelling = spelling
        return number


def located_records(data: Any, read_file: Callable[[Path, str], Located]) -> tuple[str, Located]:
    """What messages call `data`, a path or a list, and its records."""
    if isinstance(data, str | os.PathLike):
        name = repr(os.fspath(data))
        if (path := files.user_path(data)).is_dir():
            raise IsADirectoryError(f"{name} is a folder: name a file in it")
        return name, read_file(path, name)
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        return "the data", ((f"record {number}", record) for number, record in enumerate(data, 1))
    raise TypeError(f"data must be a path or a list of records, got {type(data).__name__}")


def file_records(path: Path, name: str, keys: Keys, encoding: str | None) -> Located:
    """A file of plain text gives one string."""
    # The last that names a format, so "a.csv.jsonl" is JSON and "a.jsonl.bak" too.
    named = (suffix for suffix in map(str.lower, reversed(path.suffixes)) if suffix in _SUFFIXES)
    suffix = next(named, "")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _parquet_records(path, name)
    if path.suffix.lower() in _OTHER_TABLES:
        raise ValueError(f"{name} is a table that we do not read: export it as CSV or Parquet")
    text = read_text(path, encoding=encoding)
    if not text.strip():
        return []
    if text.startswith("{\\rtf"):
        raise ValueError(f"{name} is rich text: save it as plain text")
    if _CURLY_JSON.match(text):
        raise ValueError(f'{name} has curly quotes where JSON needs ": turn smart quotes off')
    if suffix in _TABLE_SUFFIXES or _has_header(text, keys):
        return _table_records(text, name, keys)
    if suffix in _JSON_SUFFIXES or _is_json(text):
        return json_records(text, name, keys, lists_texts=suffix == ".json")
    return [(name, text)]


def json_records(text: str, name: str, keys: Keys, *, lists_texts: bool = False) -> Located:
    """The values in `text`, however they are spread over lines, or the items of its one list.

    A list of strings could be one record, so it is refused unless `lists_texts`.
    """
    values = list(_json_values(text, name))
    is_list = text.startswith("[", _skip_separators(text, 0))
    if len(values) == 1 and not is_list and (wrapped := _wrapped_records(values[0][1], keys)):
        return [(f"{values[0][0]}, item {n}", item) for n, item in enumerate(wrapped, 1)]
    if not lists_texts and is_list and values and isinstance(values[0][1], str):
        raise ValueError(f"{values[0][0]}: {_LIST_AS_RECORD}")
    return values


def _is_json(text: str) -> bool:
    """It starts with a record and has another or ends as one, or half its lines are records."""
    start = _STARTS_AS_JSON.match(text, _skip_separators(text, 0))
    if start and _MORE_JSON.search(text, start.end()):
        return True
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] not in "#/`"]
    records = sum(line[-1] in "]}," and bool(_RECORD_LINE.fullmatch(line)) for line in lines)
    return 2 * records >= len(lines) > 0


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(
        strict=False, object_pairs_hook=_without_repeats, parse_float=Number.read
    )
    position = _skip_separators(text, 0)
    counted, on_line, line = 0, 0, 1
    is_list = in_list = text.startswith("[", position)
    position += is_list
    while (position := _skip_separators(text, position)) < len(text):
        if in_list and text[position] == "]":
            position, in_list = position + 1, False
            continue
        new_lines = text.count("\n", counted, position)
        line, counted, on_line = line + new_lines, position, 1 if new_lines else on_line + 1
        location = f"{name}, line {line}" + (f", record {on_line}" if on_line > 1 else "")
        if text[position] == "[":
            raise ValueError(f"{location}: {_LIST_AS_RECORD}")
        if is_list and not in_list:
            raise ValueError(f"{location}: more follows the list that the file starts with")
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise ValueError(f"{location}: not valid JSON ({cause} at {where})") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{location}: {error}") from None
        if isinstance(record, str) and text.startswith(":", _skip_separators(text, position)):
            raise ValueError(f"{location}: not valid JSON (a key outside any object)")
        yield location, record
    if in_list:
        raise ValueError(f"{name} is cut short: its array is still open after line {line}")


def _wrapped_records(value: Any, keys: Keys) -> list[Any]:
    """The records of an object such as {"data": [...]}, which is no record itself."""
    if not isinstance(value, dict) or _known(value, [*keys, *INPUTS, *OUTPUTS, *ANSWERS]):
        return []
    lists = [item for item in value.values() if isinstance(item, list)]
    if len(lists) != 1 or not lists[0] or not isinstance(lists[0][0], dict):
        return []
    return lists[0] if _known(lists[0][0], keys) else []


def _known(names: Iterable[str], keys: Iterable[str]) -> set[str]:
    return set(map(letters, names)) & set(map(letters, keys))


def _skip_separators(text: str, position: int) -> int:
    separators = _BETWEEN_RECORDS.match(text, position)
    return separators.end() if separators else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return record


def _header(text: str, keys: Keys) -> tuple[str, list[str]]:
    """The delimiter that finds the most keys in the first line, and that line's cells."""
    line = text.lstrip().partition("\n")[0][:4096]
    splits = [(mark, next(csv.reader([line], delimiter=mark))) for mark in ",\t;|"]
    return max(splits, key=lambda split: len(_known(split[1], keys)))


def _lines_above_header(text: str, keys: Keys) -> int:
    """Titles, comments and Excel's `sep=`. A line of several cells may be a record, so it stays."""
    lines = text.split("\n", 20)[:20]
    for number, line in enumerate(lines):
        delimiter, cells = _header(line, keys)
        if _known(cells, keys):
            above = csv.reader((a for a in lines[:number] if a[:1] != "#"), delimiter=delimiter)
            most = min(len(cells) - 1, 1)
            return number if all(sum(map(bool, row)) <= most for row in above) else 0
    return 0


def _has_header(text: str, keys: Keys) -> bool:
    cells = _header(text, keys)[1]
    return len(_known(cells, keys)) > 1 and all(re.fullmatch(r"[\w\" ]*", cell) for cell in cells)


def _table_records(text: str, name: str, keys: Keys) -> Iterator[tuple[str, Any]]:
    """Every cell is text, so "007" and "1.50" stay as they are. An empty one is missing."""
    skipped = _lines_above_header(text, keys)
    text = text.split("\n", skipped)[-1]
    delimiter, cells = _header(text, keys)
    if not _known(cells, keys):
        raise ValueError(
            f"{name} must start with a line that names its columns, such as prompt,completion; "
            f"got {described(text.lstrip().partition(chr(10))[0])}"
        )
    # A space after a comma is part of a text, unless the header has them too.
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    header: list[str] = []
    names: list[str] = []
    while True:
        location = f"{name}, line {skipped + rows.line_num + 1}"
        try:
            if (row := next(rows, None)) is None:
                return
            if row == ["```"] or not "".join(row).strip(" \t\x1a"):
                continue
            # Files joined end to end each have a header, perhaps in another order.
            if not header or _names(row) == names:
                header, names = row, _names(row)
            else:
                yield location, _table_record(header, row)
        except (csv.Error, ValueError) as error:
            raise ValueError(f"{location}: not a valid row ({error})") from None


def _names(row: list[str]) -> list[str]:
    return sorted(filter(None, (cell.strip(" \ufeff").casefold() for cell in row)))


def _table_record(header: list[str], row: list[str]) -> dict[str, str]:
    # pandas writes its index as a first column with no name.
    names = [
        cell.strip().lstrip("\ufeff") or ("" if n else "index") for n, cell in enumerate(header)
    ]
    pairs = [(names[n] if n < len(names) else "", cell) for n, cell in enumerate(row) if cell]
    for key, cell in pairs:
        if not key and cell.strip():
            raise ValueError(f"{described(cell)} is in no column: does its text need quotes?")
    return _without_repeats([(key, cell) for key, cell in pairs if key])


def _parquet_records(path: Path, name: str) -> Located:
    arrow, parquet = require("pyarrow"), require("pyarrow.parquet")
    with path.open("rb") as file:
        try:
            rows = parquet.ParquetFile(file).read().to_pylist(maps_as_pydicts="strict")
        except (arrow.ArrowException, OSError, KeyError) as error:
            raise ValueError(f"{name} is not a valid Parquet file: {error}") from None
    return [(f"{name}, row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1)]


def _without_nulls(value: Any) -> Any:
    """A column's objects all have the same keys, so one tool's call gains another's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
