"""Reads data files as examples: token ids, and which of them to learn."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_metal_ops.models._json_records import json_records, placed_records
from jax_metal_ops.models.chat_template import shared_length
from jax_metal_ops.models.messages import as_text, listed, plain_messages, with_plain_keys
from jax_metal_ops.models.packing import Example
from jax_metal_ops.models.text import read_text
from jax_metal_ops.models.tokenizer import Tokenizer

_KEYS = {
    **{key: key for key in ("text", "prompt", "completion", "messages", "system", "tools")},
    "chat_template_kwargs": "chat_template_kwargs",
    "conversations": "messages",
    "conversation": "messages",
}
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xls", ".xlsx")
# Under another name, a file holds records if it starts with one, and has another or ends as one.
_STARTS_AS_JSON = re.compile(r'\s*((```\w*|//.*)\n\s*)*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LINE_OF_JSON = re.compile(r'^[^\S\n]*\{\s*"|[}\]][\s,`\x1a]*\Z', re.MULTILINE)


def read_examples(
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any] | str],
    tokenizer: Tokenizer,
    *,
    encoding: str | None = None,
) -> list[Example]:
    """One example for each record of `data`, in order.

    Args:
        data: the path of a file of plain text (one document) or of JSON records; or a list of
            records. A record has `messages` (with optional `tools`), or `prompt` and
            `completion`, or `text`. A string in a list is a `text`.
        encoding: the file's, if it is not UTF-8, UTF-16 or UTF-32.

    Raises:
        OSError: if the file cannot be read.
        ValueError: for a bad record, with its file and line, or if there is no record.
    """
    name, records = placed_records(data, lambda path, name: _read_records(path, name, encoding))
    examples = []
    for place, record in records:
        try:
            examples.append(_example(record, tokenizer, place))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if not examples:
        raise ValueError(f"{name} is empty")
    return examples


def _read_records(path: Path, name: str, encoding: str | None) -> Iterable[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise IsADirectoryError(f"{name} is a folder: name a file in it, such as train.jsonl")
    if suffix in _TABLE_SUFFIXES:
        raise ValueError(f"{name} is a table: export it as JSON Lines, one record a line")
    text = read_text(path, encoding=encoding)
    start = _STARTS_AS_JSON.match(text)
    if suffix in _JSON_SUFFIXES or (start and _LINE_OF_JSON.search(text, start.end())):
        return json_records(text, name, _KEYS)
    return [(name, text)] if text.strip() else []


def _example(record: Any, tokenizer: Tokenizer, place: str) -> Example:
    record = {"text": record} if isinstance(record, str) else with_plain_keys(record, _KEYS)
    is_pair = "prompt" in record and "completion" in record
    is_document = not is_pair and "messages" not in record
    if is_document and ("text" not in record or record.keys() & {"prompt", "completion"}):
        raise ValueError(
            "a record needs 'messages', or 'prompt' and 'completion', or 'text'; got "
            + (f"the keys {listed(record)}" if record else "no key with a value")
        )
    if is_document:
        ids, mask = _continuation(tokenizer, "", as_text("text", record["text"]))
    elif is_pair and not tokenizer.has_chat_template and not record.keys() & {"system", "tools"}:
        prompt, completion = (as_text(key, record[key]) for key in ("prompt", "completion"))
        ids, mask = _continuation(tokenizer, prompt, completion)
    else:
        messages = _pair_messages(record) if is_pair else plain_messages(record["messages"])
        ids, mask = _conversation(tokenizer, messages, record)
    return Example(np.array(ids, np.int32), np.array(mask, bool), place, divisible=is_document)


def _continuation(tokenizer: Tokenizer, prompt: str, rest: str) -> tuple[list[int], list[int]]:
    """`prompt + rest` as a whole document, of which `rest` and the end are learned."""
    if not prompt + rest:
        return [], []
    ids = tokenizer.encode(prompt + rest)
    # A text that was formatted in advance has its BOS token already.
    if ids[:1] == ids[1:2] == tokenizer.encode("")[:1]:
        del ids[:1]
    given = shared_length(tokenizer.encode(prompt), ids) if prompt else 0
    if tokenizer.eos_token is not None and ids[-1:] != [tokenizer.eos_token]:
        ids.append(tokenizer.eos_token)
    return ids, [0] * given + [1] * (len(ids) - given)


def _pair_messages(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    def turns(key: str, role: str) -> list[dict[str, Any]]:
        if isinstance(record[key], list | tuple):
            return plain_messages(record[key])
        return [{"role": role, "content": as_text(key, record[key])}]

    prompt = [{**message, "weight": 0} for message in turns("prompt", "user")]
    return prompt + turns("completion", "assistant")


def _conversation(
    tokenizer: Tokenizer, messages: list[dict[str, Any]], record: Mapping[str, Any]
) -> tuple[list[int], list[int]]:
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the conversation has no assistant turn to learn from")
    if record.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_text("system", record["system"])}, *messages]
    variables = with_plain_keys(record.get("chat_template_kwargs", {}), {})
    if taken := variables.keys() & {"self", "messages", "tools", "add_generation_prompt"}:
        raise ValueError(f"chat_template_kwargs must not set {listed(sorted(taken))}")
    return tokenizer.encode_chat(messages, record.get("tools"), **variables)
