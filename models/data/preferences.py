"""Reads TRL's records for training on preferences and rewards: pairs of answers, and prompts."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_metal_ops.models.data import records
from jax_metal_ops.models.data.fields import letters, parsed, texts_in, with_plain_keys
from jax_metal_ops.models.data.messages import plain_messages
from jax_metal_ops.models.data.packing import Example
from jax_metal_ops.models.data.text import as_text, listed
from jax_metal_ops.models.data.tokenizer import Tokenizer

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]
_ANSWERS = ("chosen", "rejected")
_PAIR_KEYS = records.KEYS | {key: key for key in _ANSWERS}


class Pair(NamedTuple):
    chosen: Example
    rejected: Example


class Prompt(NamedTuple):
    # Its tokens, up to where the answer begins.
    example: Example
    # As the record has it: a text, or messages.
    given: Any
    columns: dict[str, Any]


def read_pairs(data: Data, tokenizer: Tokenizer, encoding: str | None = None) -> list[Pair]:
    """Each answer is read as the `completion` of its `prompt` would be."""

    def read(record: Any, location: str) -> Pair:
        record = with_plain_keys(_keyed(record, "'prompt', 'chosen' and 'rejected'"), _PAIR_KEYS)
        _require(record, *_ANSWERS)
        answers = [record.pop(key) for key in _ANSWERS]
        if all(records.are_messages(parsed(x)) or isinstance(x, list | tuple) for x in answers):
            # Data sets for both kinds of training repeat the chosen conversation.
            if parsed(record.get("messages")) == parsed(answers[0]):
                del record["messages"]
            answers = _without_shared_turns(record, *map(plain_messages, answers))
        _require(record | dict.fromkeys(_ANSWERS), "prompt")
        if "completion" in record:
            raise ValueError(
                "'completion' would be ignored: the answers are 'chosen' and 'rejected'"
            )
        whole = (record | {"completion": answer} for answer in answers)
        return Pair(*(records.example_of(x, tokenizer, location) for x in whole))

    return records.read_each(data, _PAIR_KEYS, encoding, read)


def read_prompts(data: Data, tokenizer: Tokenizer, encoding: str | None = None) -> list[Prompt]:
    def read(given: Any, location: str) -> Prompt:
        if isinstance(given, str) and not isinstance(data, str | os.PathLike):
            given = {"prompt": given}
        record = with_plain_keys(_keyed(given, "a 'prompt'"), records.ALL_KEYS)
        _require(record, "prompt")
        prompt = record.pop("prompt")
        prompt = parsed(prompt) if records.are_messages(parsed(prompt)) else prompt
        is_text = not isinstance(prompt, list | tuple)
        if is_text and not as_text("prompt", prompt).strip():
            raise ValueError("the prompt is empty")
        if is_text and not (tokenizer.has_chat_template or record.keys() & {"system", "tools"}):
            ids = records.encode_prompt(tokenizer, as_text("prompt", prompt))
        else:
            turns = [{"role": "user", "content": as_text("prompt", prompt)}] if is_text else prompt
            if (messages := plain_messages(turns))[-1]["role"] == "assistant":
                raise ValueError("the prompt ends with the assistant's turn, so nothing is asked")
            ids, _ = tokenizer.chat.encode(records.conversation_of(record, messages), prompt=True)
        columns = {str(key): value for key, value in given.items() if letters(key) != "prompt"}
        example = Example(np.array(ids, np.int32), np.ones(len(ids), bool), location)
        return Prompt(example, prompt, columns)

    return records.read_each(data, records.KEYS, encoding, read)


def _keyed(record: Any, keys: str) -> Any:
    if isinstance(record, str):
        raise ValueError(f"this is plain text, but each record needs {keys}")
    return record


def _require(record: Mapping[str, Any], *keys: str) -> None:
    if missing := [key for key in keys if key not in record]:
        got = f"the keys {listed(record)}" if record else "no key with a value"
        raise ValueError(f"a record needs {' and '.join(map(repr, missing))}; got {got}")


def _without_shared_turns(record: dict[str, Any], chosen: Any, rejected: Any) -> list[Any]:
    """Whole conversations hold their own prompt, which `record` then takes."""
    most = min(len(chosen), len(rejected)) - 1
    count = next((n for n in range(most) if chosen[n] != rejected[n]), most)
    shared, prompt = chosen[:count], record.get("prompt", "")
    if records.are_messages(parsed(prompt)) or isinstance(prompt, list | tuple):
        prompt = record["prompt"] = plain_messages(prompt)
    if shared and set(texts_in(prompt)) <= set(texts_in(shared)):
        prompt = record["prompt"] = shared
        chosen, rejected = chosen[count:], rejected[count:]
    if "user" in (chosen[0]["role"], rejected[0]["role"]) and chosen[0] != rejected[0]:
        raise ValueError(
            "'chosen' and 'rejected' must answer one prompt, but their questions differ"
        )
    # Then a turn that comes before any answer would be said twice.
    has_asked = prompt[-1]["role"] == "user" if isinstance(prompt, list) else bool(prompt)
    openers = {chosen[0]["role"], rejected[0]["role"]}
    if "system" in openers or ("user" in openers and has_asked):
        raise ValueError(
            "'chosen' and 'rejected' are whole conversations, which must start alike and hold "
            "the 'prompt', if there is one"
        )
    return [chosen, rejected]
