"""What `finetune` makes of the data for one objective, and that for learning a text."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jax_metal_ops._sizes import next_power_of_two
from jax_metal_ops.models.compiling import compiled_size
from jax_metal_ops.models.data.packing import Example, Packed, check_in_vocabulary, pack
from jax_metal_ops.models.data.preferences import Data
from jax_metal_ops.models.data.records import read_examples
from jax_metal_ops.models.data.tokenizer import Tokenizer
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.training.config import TrainConfig, fingerprint
from jax_metal_ops.models.training.objective import OnTokens
from jax_metal_ops.models.training.sharding import Sharding
from jax_metal_ops.models.training.sources import ShuffledRows, Source, in_batches
from jax_metal_ops.models.training.text_objectives import Batch, text_objective
from jax_metal_ops.nn.settings import Settings

T = TypeVar("T")
SHORTEST_ROW, LONGEST_ROW = 128, 2048
_MOST_HELD_OUT_EXAMPLES, _MOST_HELD_OUT_TOKENS = 256, 65_536
_NARROWEST, _WIDTH_STEP = 64, 1024


class DataWarning(UserWarning):
    """Some examples were skipped or cut."""


@dataclass(frozen=True)
class Inputs:
    """Arguments of `finetune` that every objective reads."""

    check: Settings
    model: HybridLM
    tokenizer: Tokenizer
    data: Data
    validation_data: Data | None
    validation_fraction: float
    encoding: str | None
    sequence_length: int | None
    overlong: str
    batch_size: int
    sharding: Sharding


@dataclass(frozen=True)
class Task:
    objective: OnTokens
    # The tokenizer that suits the trained model.
    tokenizer: Tokenizer
    sequence_length: int
    # The rows, pairs or prompts in an epoch.
    count: int
    source: Callable[[TrainConfig], Source]
    validation: Sequence[Any] | Callable[[HybridLM], float]
    # The texts, or one for each pair or prompt. They say what was skipped or cut.
    training_rows: Packed
    validation_rows: Packed | None


def text_task(inputs: Inputs, objective: str) -> Task:
    check, model, tokenizer = inputs.check, inputs.model, inputs.tokenizer
    examples = read_checked(model, tokenizer, inputs.data, inputs.encoding)
    trained_tokenizer = tokenizer.after_training(examples)
    held_out = []
    if inputs.validation_data is not None:
        held_out = read_checked(model, tokenizer, inputs.validation_data, inputs.encoding)
    length = row_length(check, examples + held_out, inputs.sequence_length)
    loss = text_objective(check, objective, model, length)
    if inputs.validation_data is None:
        examples, held_out = _hold_out_text(examples, inputs.validation_fraction, length)
    training = packed(examples, length, inputs.overlong)
    validation = packed(held_out, length, inputs.overlong) if held_out else None
    for name, rows in (("data", training), ("the validation data", validation)):
        if rows is not None:
            loss.check_text(check, name, rows.input_ids[rows.segment_ids >= 0])
    settings = {
        "data": _describe(training),
        "validation data": validation and _describe(validation),
    }
    count, make_batch = (
        len(training.input_ids),
        functools.partial(_batch, training, inputs.batch_size),
    )
    source = functools.partial(ShuffledRows, count, make_batch, settings=settings)
    batches = in_order(validation, inputs.batch_size, inputs.sharding) if validation else []
    return Task(loss, trained_tokenizer, length, count, source, batches, training, validation)


def read_checked(
    model: HybridLM, tokenizer: Tokenizer, data: Data, encoding: str | None
) -> list[Example]:
    examples = read_examples(data, tokenizer, encoding=encoding)
    check_tokens(model, examples)
    return examples


def check_tokens(model: HybridLM, examples: Iterable[Example]) -> None:
    for example in examples:
        check_in_vocabulary(example.place, example.ids.max(initial=0), model.config.vocab_size)


def row_length(check: Settings, examples: list[Example], asked: int | None) -> int:
    if asked is not None:
        return check.within("sequence_length", asked, 2)
    longest = max(len(example.ids) for example in examples)
    return min(max(next_power_of_two(longest), SHORTEST_ROW), LONGEST_ROW)


def hold_out(items: list[T], is_usable: Callable[[T], Any], fraction: float) -> list[list[T]]:
    """The rest, and those held out: the same for every seed, so that runs can be compared."""
    usable = [index for index, item in enumerate(items) if is_usable(item)]
    count = min(int(fraction * len(usable)), _MOST_HELD_OUT_EXAMPLES)
    chosen = dict.fromkeys(np.random.default_rng(0).permutation(usable)[:count].tolist())
    return [[x for index, x in enumerate(items) if index not in chosen], [items[i] for i in chosen]]


def packed(examples: list[Example], length: int, overlong: str) -> Packed:
    rows = pack(examples, length, overlong=overlong)
    for line in rows.warnings():
        warnings.warn(line, DataWarning, stacklevel=4)
    return rows


def in_order(rows: Packed, batch_size: int, sharding: Sharding) -> list[Batch]:
    count = len(rows.input_ids)
    size = min(batch_size, sharding.round_up(count))
    return in_batches(functools.partial(_batch, rows, size), np.arange(count), size)


def side_by_side(rows: Sequence[Sequence[Example]], size: int) -> Batch:
    """`size` rows, of which each holds its examples as documents. It has one of a few widths."""
    longest = max(sum(len(example.ids) for example in row) for row in rows)
    shape = size, compiled_size(max(longest, _NARROWEST), _WIDTH_STEP)
    batch = Batch(*(np.full(shape, fill, np.int32) for fill in (0, -1, 0)))
    for index, row in enumerate(rows):
        end = 0
        for segment, example in enumerate(row):
            start, end = end, end + len(example.ids)
            batch.input_ids[index, start:end] = example.ids
            batch.segment_ids[index, start:end] = segment
            batch.loss_mask[index, start + 1 : end] = example.loss_mask[1:]
    return batch


def described(examples: Sequence[Example]) -> str:
    arrays = (array for example in examples for array in (example.ids, example.loss_mask))
    return f"{len(examples)} texts, {fingerprint(arrays)}"


def _hold_out_text(examples: list[Example], fraction: float, length: int) -> list[list[Example]]:
    if len(examples) == 1 and (text := examples[0]).divisible:
        count = min(int(fraction * len(text.ids)), _MOST_HELD_OUT_TOKENS)
        if not 0 < count < len(text.ids) - 1:
            return [examples, []]
        # The end begins with a token of context, which is no target there.
        return [
            [dataclasses.replace(text, ids=text.ids[part], loss_mask=text.loss_mask[part])]
            for part in (slice(-count), slice(-count - 1, None))
        ]
    return hold_out(
        examples,
        lambda e: (e.divisible or len(e.ids) <= length) and e.loss_mask[1:].any(),
        fraction,
    )


def _describe(rows: Packed) -> str:
    checksum = fingerprint([rows.input_ids, rows.segment_ids, rows.loss_mask])
    return f"{rows.examples} examples of {rows.tokens} tokens, {checksum}"


def _batch(rows: Packed, size: int, chosen: np.ndarray) -> Batch:
    """It is filled up with rows of padding, so that one shape is compiled."""

    def take(array: np.ndarray, fill: int) -> np.ndarray:
        return np.pad(array[chosen], ((0, size - len(chosen)), (0, 0)), constant_values=fill)

    return Batch(take(rows.input_ids, 0), take(rows.segment_ids, -1), take(rows.loss_mask, 0))
