"""Trains a model to answer questions by set readout."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jax_metal_ops.models.data.tokenizer import Tokenizer
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.readout.questions import QuestionData, read_questions
from jax_metal_ops.models.readout.rows import (
    MAX_LENGTH,
    QUESTIONS_PER_ROW,
    QuestionRows,
    Row,
    RowShape,
    check_vocabulary,
    fill_rows,
    padded,
)
from jax_metal_ops.models.readout.scoring import readout_loss
from jax_metal_ops.models.training.config import TrainConfig, count_steps, default_rate, fingerprint
from jax_metal_ops.models.training.history import History, StepReport
from jax_metal_ops.models.training.objective import LossTerms, Objective
from jax_metal_ops.models.training.run_folder import RunFolder
from jax_metal_ops.models.training.sharding import Sharding
from jax_metal_ops.models.training.sources import MakeBatch, ShuffledRows, in_batches
from jax_metal_ops.models.training.trainer import Trainer
from jax_metal_ops.nn.settings import Settings


class SetReadout(Objective):
    def loss(self, model: HybridLM, batch: QuestionRows) -> LossTerms:
        return readout_loss(model, batch, "sum"), (batch.answers >= 0).sum(), {}

    def count_tokens(self, batch: QuestionRows) -> int:
        return int((batch.group_ids >= 0).sum())

    def chance_loss(self, model: HybridLM) -> float:
        """No question has more options than there are tokens."""
        return math.log(model.config.vocab_size)

    def settings(self) -> dict[str, Any]:
        """Its runs are known by their data, so they store no objective's name."""
        return {}


def train_readout(
    model: HybridLM,
    tokenizer: Tokenizer,
    data: QuestionData,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int = 8,
    max_length: int = MAX_LENGTH,
    questions_per_row: int = QUESTIONS_PER_ROW,
    accumulation: int = 1,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    weight_decay: float = 0.0,
    clip_norm: float | None = 1.0,
    seed: int = 0,
    validation_data: QuestionData | None = None,
    validate_every: int | None = None,
    out: str | os.PathLike[str] | RunFolder | None = None,
    resume: bool = False,
    checkpoint_every: int = 100,
    mesh: Mesh | None = None,
    shard_weights: bool = False,
    on_step: Callable[[StepReport], None] | None = None,
) -> History:
    """Trains the model's LoRA adapter if it has one, and otherwise all its weights, in place.

    The loss is `readout_loss`, on the rows that `decide` would make of the same questions. Each
    epoch visits them once, in an order set by `seed`. Arguments not described here are `train`'s.

    Args:
        data, validation_data: each a file or a list of records, as `read_questions` takes. Every
            question needs its `answer`.
        steps, epochs: the run's length. Give one at most; the default is 3 epochs.
        batch_size: rows per batch.
        max_length, questions_per_row: as for `pack_questions`.
        learning_rate: by default 2e-4 for an adapter, 2e-5 for a model that was loaded, and 3e-3
            for a new one.
    """
    check = Settings("train_readout")
    sharding = Sharding(mesh, shard_weights, check.op)
    sharding.check_batch_size(batch_size)

    def answered_rows(data: QuestionData) -> list[Row]:
        sets = read_questions(data)
        for asked in sets:
            for number, question in enumerate(asked.questions, 1):
                if question.answer is None:
                    raise ValueError(f"{asked.place}, question {number}: 'answer' is missing")
        rows = fill_rows(check, tokenizer, sets, max_length, questions_per_row)
        check_vocabulary(rows, model.config.vocab_size)
        return rows

    training = answered_rows(data)
    held_out = [] if validation_data is None else answered_rows(validation_data)
    sequence_length = RowShape.holding(training).tokens
    steps = count_steps(check, steps, epochs, len(training), batch_size, accumulation)
    if learning_rate is None:
        learning_rate = default_rate(model, is_new=not model.origin)
    config = TrainConfig.from_arguments(check.op, locals())
    settings = {"data": _describe(training), "validation data": _describe(held_out)}
    source = ShuffledRows(len(training), _batch_maker(training, batch_size), config, settings)
    order = np.arange(len(held_out))
    batches = in_batches(_batch_maker(held_out, batch_size), order, batch_size) if held_out else []
    trainer = Trainer(
        model, SetReadout(), source, config=config, sharding=sharding, validation=batches
    )
    return trainer.run(out, resume, checkpoint_every, validate_every, on_step)


def _describe(rows: Sequence[Row]) -> str:
    checksum = fingerprint(
        array for row in rows for array in padded([row], 1, RowShape.holding([row]))
    )
    return f"{sum(len(row.questions) for row in rows)} questions in {len(rows)} rows, {checksum}"


def _batch_maker(rows: Sequence[Row], size: int) -> MakeBatch:
    """Every batch is padded to hold the largest rows, so that one shape is compiled."""
    shape = RowShape.holding(rows)
    return lambda chosen: padded([rows[index] for index in chosen], size, shape)
