"""Group relative policy optimisation (Shao et al., arXiv:2402.03300).

Every token of a step counts equally, as in DAPO (Yu et al., arXiv:2503.14476). Each sample trains
one update, so the probability ratio is 1 and needs no clipping.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops.models.compiling import compiled_size
from jax_metal_ops.models.data.packing import Example, Packed
from jax_metal_ops.models.data.preferences import Prompt, read_prompts
from jax_metal_ops.models.engine.engine import Engine
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.training import tasks
from jax_metal_ops.models.training.config import TrainConfig, fingerprint
from jax_metal_ops.models.training.objective import LossTerms, NearReference
from jax_metal_ops.models.training.rewards import Reward
from jax_metal_ops.models.training.sources import ShuffledRows, Steps, in_batches

GENERATIONS, NEW_TOKENS = 8, 256
_MOST_SAMPLED_TOGETHER = 32
_LEAST_DEVIATION = 1e-4
_ROOM_STEP = 256
# Added to the seed, as the trainer's own streams are.
_SAMPLING_STREAM = 3


class Samples(NamedTuple):
    # [B,T]: a prompt and one completion, whose tokens are the targets.
    input_ids: Any
    segment_ids: Any
    loss_mask: Any
    # [B]
    advantages: Any
    rewards: Any


class GRPO(NearReference):
    name = "grpo"

    def loss(self, model: HybridLM, batch: Samples) -> LossTerms:
        losses, balance = self.token_losses(model, batch, reduction="none")
        ratios = jnp.exp(jax.lax.stop_gradient(losses) - losses) * batch.loss_mask
        costs = -batch.advantages[:, None]
        tokens, rows = batch.loss_mask.sum(), (batch.segment_ids[:, 0] >= 0).sum()
        metrics = {"reward": (batch.rewards.sum(), rows), "completion_length": (tokens, rows)}
        if self.beta:
            log_ratios = losses - self.reference_losses(model, batch)
            divergences = jnp.expm1(log_ratios) - log_ratios
            costs, metrics["kl"] = costs + self.beta * divergences, (divergences.sum(), tokens)
        return self.balanced(((ratios * costs).sum(), tokens, metrics), balance)


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """For rewards [prompts, G]: how far each lies from its group's mean, in standard deviations.

    A NaN stands for a completion with no score, which counts for nothing.
    """
    scores = np.ma.masked_invalid(rewards)
    # Taking the least away makes those of a group that is all alike exactly zero.
    shifted = scores - scores.min(axis=1, keepdims=True)
    deviations = shifted.std(axis=1, ddof=1, keepdims=True) + _LEAST_DEVIATION
    return ((shifted - shifted.mean(axis=1, keepdims=True)) / deviations).filled(0)


def _mean_score(rewards: np.ndarray) -> float:
    return 0.0 if np.isnan(rewards).all() else float(np.nanmean(rewards))


@dataclass
class Sampling:
    reward: Reward
    stop_tokens: Sequence[int]
    max_new_tokens: int
    room: int
    max_batch: int

    def __call__(
        self, model: HybridLM, prompts: Sequence[Prompt], seed: Sequence[int]
    ) -> tuple[list[list[int]], np.ndarray]:
        """A completion of each prompt, at temperature 1, and its reward."""
        engine = Engine(model, max_batch=self.max_batch, max_length=self.room)
        seeds = np.random.default_rng(seed).integers(2**32, size=len(prompts)).tolist()
        options: Any = {"max_new_tokens": self.max_new_tokens, "stop_tokens": self.stop_tokens}
        requests = [
            engine.submit(prompt.example.ids, temperature=1, seed=own, **options)
            for prompt, own in zip(prompts, seeds, strict=True)
        ]
        engine.run()
        answers = [request.tokens for request in requests]
        return answers, self.reward(prompts, answers)


@dataclass
class Rollouts:
    """A source that samples G completions of each prompt from the model as it then is."""

    prompts: Sequence[Prompt]
    sample: Sampling
    generations: int
    settings: dict[str, Any]
    config: TrainConfig

    def steps(self, state: Any, current_model: Callable[[], HybridLM]) -> Steps:
        order_state, done = state or (None, 0)
        order = ShuffledRows(len(self.prompts), lambda indices: indices, self.config, {})
        for step, (indices, after) in enumerate(order.steps(order_state, current_model), done + 1):
            prompts = [self.prompts[i] for i in np.concatenate(indices).repeat(self.generations)]
            seed = self.config.seed, _SAMPLING_STREAM, step
            yield (
                self._batches(prompts, *self.sample(current_model(), prompts, seed)),
                (after, step),
            )

    def _batches(
        self, prompts: Sequence[Prompt], answers: list[list[int]], rewards: np.ndarray
    ) -> list[Samples]:
        size = self.config.batch_size
        advantages = advantages_of(rewards.reshape(-1, self.generations)).ravel()
        rewards = np.nan_to_num(rewards, nan=_mean_score(rewards))

        def text(index: int) -> Example:
            prompt = prompts[index].example
            ids = np.concatenate([prompt.ids, answers[index]])
            return Example(ids, np.arange(len(ids)) >= len(prompt.ids), prompt.place)

        def batch(indices: np.ndarray) -> Samples:
            padding = 0, size - len(indices)
            numbers = (np.pad(x[indices], padding).astype("f4") for x in (advantages, rewards))
            return Samples(*tasks.side_by_side([[text(i)] for i in indices], size)[:3], *numbers)

        return in_batches(batch, np.arange(len(prompts)), size)


def grpo_task(
    inputs: tasks.Inputs,
    beta: float | None,
    function: Any,
    generations: int | None,
    max_new_tokens: int | None,
) -> tasks.Task:
    check, tokenizer = inputs.check, inputs.tokenizer
    if not callable(function):
        expected = "be a function (prompts, completions, **other_columns), for 'grpo'"
        check.refuse("reward", expected, type(function).__name__, TypeError)
    generations = check.within(
        "num_generations", GENERATIONS if generations is None else generations, 2
    )
    max_new_tokens = check.optional_size("max_new_tokens", max_new_tokens) or NEW_TOKENS
    if inputs.overlong == "truncate":
        check.refuse(
            "overlong", "be 'skip' or 'error', since a cut prompt asks nothing", "'truncate'"
        )
    prompts, held_out = (
        [] if data is None else read_prompts(data, tokenizer, inputs.encoding)
        for data in (inputs.data, inputs.validation_data)
    )
    examples = [prompt.example for prompt in prompts + held_out]
    tasks.check_tokens(inputs.model, examples)
    length = tasks.row_length(check, examples, inputs.sequence_length)
    if inputs.validation_data is None:
        fraction = inputs.validation_fraction
        prompts, held_out = tasks.hold_out(
            prompts, lambda x: len(x.example.ids) <= length, fraction
        )
    prompts, rows = _kept(prompts, length, inputs.overlong)
    held_out, held_out_rows = _kept(held_out, length, inputs.overlong) if held_out else ([], None)

    longest = max(len(prompt.example.ids) for prompt in prompts + held_out)
    sample = Sampling(
        Reward(function, tokenizer, prompts + held_out),
        tokenizer.stop_tokens,
        max_new_tokens,
        compiled_size(longest + max_new_tokens, _ROOM_STEP),
        min(inputs.batch_size * generations, _MOST_SAMPLED_TOGETHER),
    )

    def minus_reward(model: HybridLM) -> float:
        return -_mean_score(sample(model, held_out, [0, _SAMPLING_STREAM, 0])[1])

    settings = {
        "data": _described(prompts),
        "validation data": _described(held_out),
        "num_generations": generations,
        "max_new_tokens": max_new_tokens,
    }
    source = functools.partial(Rollouts, prompts, sample, generations, settings)
    objective = GRPO(inputs.model, check.number("beta", beta or 0, 0))
    validation = minus_reward if held_out else ()
    return tasks.Task(
        objective, tokenizer, length, len(prompts), source, validation, rows, held_out_rows
    )


def _kept(prompts: list[Prompt], length: int, overlong: str) -> tuple[list[Prompt], Packed]:
    # With one token, a prompt would be reported as having nothing to learn.
    texts = [prompt.example for prompt in prompts]
    texts = [x if len(x.ids) > 1 else Example(x.ids.repeat(2), np.ones(2), x.place) for x in texts]
    return [x for x in prompts if len(x.example.ids) <= length], tasks.packed(
        texts, length, overlong
    )


def _described(prompts: Sequence[Prompt]) -> str:
    columns = json.dumps([x.columns for x in prompts], default=lambda x: type(x).__name__).encode()
    texts = tasks.described([prompt.example for prompt in prompts])
    return f"{texts}, with columns of {fingerprint([np.frombuffer(columns, np.uint8)])}"
