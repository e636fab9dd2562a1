"""Fine-tunes a model on texts, preferences or rewards, and evaluates it on texts."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jax_metal_ops import files
from jax_metal_ops.models.checkpoints.trained_tokenizer import remember_tokenizer
from jax_metal_ops.models.data.packing import Packed
from jax_metal_ops.models.data.preferences import Data
from jax_metal_ops.models.data.tokenizer import Tokenizer
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.training import dpo, grpo, tasks, text_objectives
from jax_metal_ops.models.training.config import TrainConfig, count_steps, default_rate
from jax_metal_ops.models.training.history import History, StepReport
from jax_metal_ops.models.training.loss import mean_loss
from jax_metal_ops.models.training.run_folder import RunFolder, open_folder
from jax_metal_ops.models.training.sharding import Sharding
from jax_metal_ops.models.training.trainer import Trainer
from jax_metal_ops.nn.settings import Settings

OBJECTIVES = (*text_objectives.OBJECTIVES, "dpo", "grpo")
# The options that only some objectives take.
OWN_OPTIONS = {
    "beta": ("dpo", "grpo"),
    **dict.fromkeys(("reward", "num_generations", "max_new_tokens"), ("grpo",)),
}


@dataclass(frozen=True)
class Evaluation:
    # In nats: the mean over the targets.
    loss: float
    perplexity: float
    # The tokens that were predicted, and the examples that they are from.
    targets: int
    examples: int
    # Examples that were left out, and that were cut.
    skipped: int
    truncated: int


@dataclass(frozen=True)
class Start:
    """What `finetune` has decided before its first step."""

    config: TrainConfig
    training: Packed
    validation: Packed | None


def finetune(
    model: HybridLM,
    tokenizer: Tokenizer,
    data: Data,
    *,
    objective: str = "next-token",
    beta: float | None = None,
    reward: Callable[..., Any] | None = None,
    num_generations: int | None = None,
    max_new_tokens: int | None = None,
    balance_loss: float = 0.0,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int = 4,
    sequence_length: int | None = None,
    accumulation: int = 1,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    weight_decay: float = 0.0,
    clip_norm: float | None = 1.0,
    seed: int = 0,
    remat: bool = True,
    overlong: str = "skip",
    encoding: str | None = None,
    validation_data: Data | None = None,
    validation_fraction: float = 0.1,
    validate_every: int = 100,
    out: str | os.PathLike[str] | RunFolder | None = None,
    resume: bool = False,
    checkpoint_every: int = 100,
    mesh: Mesh | None = None,
    shard_weights: bool = False,
    on_start: Callable[[Start], None] | None = None,
    on_step: Callable[[StepReport], None] | None = None,
) -> History:
    """Trains the model's LoRA adapter if it has one, and otherwise all its weights, in place.

    Examples are packed into rows, which each epoch visits once in an order set by `seed`. Every
    target of a step counts equally. Arguments not described here are those of `train`.
    `save_pretrained` and `save_adapter` then also save the tokenizer, with the stop tokens and the
    chat template that the model has learned.

    Args:
        data: a file or a list of records, as `read_examples` takes; or a folder with train.jsonl
            and perhaps valid.jsonl, validation.jsonl or val.jsonl.
        objective: also "dpo", on records with a `prompt`, a `chosen` and a `rejected` answer; or
            "grpo", on records with a `prompt`. Their batches hold pairs and prompts.
        beta: how closely those two keep to the reference model: 0.1 and 0 by default.
        reward: for "grpo", `reward(prompts, completions, **other_columns)` gives a number for each
            completion. Each prompt gets `num_generations` (8) of at most `max_new_tokens` (256).
        steps, epochs: the run's length. Give one at most; the default is 3 epochs.
        batch_size: rows per batch.
        sequence_length: tokens per row. By default, the power of two from 128 to 2,048 that holds
            the longest example.
        learning_rate: by default 2e-4 for an adapter, and 2e-5 for all weights; for "dpo" and
            "grpo", a tenth of that.
        remat: recompute each layer in the backward pass, to save memory.
        overlong: "skip", "truncate" or "error", for an example longer than a row. The first two
            give a `DataWarning`.
        validation_data: without it, `validation_fraction` of the examples is held out (rounded
            down, 256 at most), or of a single text, its end. For "grpo" the validation loss is
            minus the mean reward.
        on_start: is told the settings and rows before the first step.

    Returns:
        The report of each step, and the validation loss before the first.
    """
    check = Settings("finetune")
    sharding = Sharding(mesh, shard_weights, check.op)
    sharding.check_batch_size(batch_size)
    check.size("validate_every", validate_every)
    check.one_of("objective", objective, OBJECTIVES)
    for name, objectives in OWN_OPTIONS.items():
        if (value := locals()[name]) is not None and objective not in objectives:
            check.refuse(name, f"be left out unless objective is {' or '.join(objectives)}", value)
    if check.number("validation_fraction", validation_fraction, 0) >= 1:
        check.refuse("validation_fraction", "be below 1", validation_fraction)
    if isinstance(data, str | os.PathLike):
        data = files.user_path(data)
        if (data / "train.jsonl").is_file():
            if validation_data is None:
                named = (data / f"{name}.jsonl" for name in ("valid", "validation", "val"))
                validation_data = next(filter(os.path.isfile, named), None)
            data = data / "train.jsonl"
    inputs = tasks.Inputs(
        *(check, model, tokenizer, data, validation_data, validation_fraction, encoding),
        *(sequence_length, overlong, batch_size, sharding),
    )
    if objective == "dpo":
        task = dpo.dpo_task(inputs, beta)
    elif objective == "grpo":
        task = grpo.grpo_task(inputs, beta, reward, num_generations, max_new_tokens)
    else:
        task = tasks.text_task(inputs, objective)
    task.objective.balance_experts(check, model, balance_loss)

    sequence_length = task.sequence_length
    steps = count_steps(check, steps, epochs, task.count, batch_size, accumulation)
    if learning_rate is None:
        learning_rate = default_rate(model) / (1 if objective in text_objectives.OBJECTIVES else 10)
    config = TrainConfig.from_arguments(check.op, locals())
    parts = model, task.objective, task.source(config)
    trainer = Trainer(*parts, config=config, sharding=sharding, validation=task.validation)
    remat_before, model.remat = model.remat, check.flag("remat", remat)
    try:
        with open_folder(out, check.flag("resume", resume)) as folder:
            if on_start is not None:
                on_start(Start(config, task.training_rows, task.validation_rows))
            remember_tokenizer(model, task.tokenizer)
            return trainer.run(folder, resume, checkpoint_every, validate_every, on_step)
    finally:
        model.remat = remat_before


def evaluate(
    model: HybridLM,
    tokenizer: Tokenizer,
    data: Data,
    *,
    batch_size: int = 4,
    sequence_length: int | None = None,
    overlong: str = "skip",
    encoding: str | None = None,
    mesh: Mesh | None = None,
    shard_weights: bool = False,
) -> Evaluation:
    """The loss and perplexity on the tokens of `data` that `finetune` would learn.

    Plain text is read in pieces of `sequence_length`, each without the context before it.
    """
    check = Settings("evaluate")
    sharding = Sharding(mesh, shard_weights, check.op)
    sharding.check_batch_size(batch_size)
    examples = tasks.read_checked(model, tokenizer, data, encoding)
    rows = tasks.packed(examples, tasks.row_length(check, examples, sequence_length), overlong)
    loss = loss_of(model, rows, batch_size, sharding)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    skipped = len(rows.skipped) + len(rows.without_targets)
    return Evaluation(loss, perplexity, rows.targets, rows.examples, skipped, len(rows.truncated))


def loss_of(
    model: HybridLM, rows: Packed, batch_size: int, sharding: Sharding | None = None
) -> float:
    sharding = sharding or Sharding()
    batches = tasks.in_order(rows, batch_size, sharding)
    return mean_loss(model, text_objectives.NextToken(), batches, sharding)
