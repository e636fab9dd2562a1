"""The engine: requests come and go, and each runs as it would alone."""

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from jax_metal_ops._sizes import ceil_div
from jax_metal_ops.models.engine import snapshots
from jax_metal_ops.models.engine.drafts import ModelDraft, NgramDraft
from jax_metal_ops.models.engine.prefix_cache import PrefixCache
from jax_metal_ops.models.engine.request import (
    Request,
    checked_prompt,
    checked_stops,
    is_row_of_ids,
)
from jax_metal_ops.models.engine.sampling import checked_params
from jax_metal_ops.models.engine.scheduler import Scheduler
from jax_metal_ops.models.engine.speculative import Speculative
from jax_metal_ops.models.engine.strategies import Plain, Strategy
from jax_metal_ops.models.model import HybridLM, check_model
from jax_metal_ops.nn.settings import Settings

_MOST_PREFIX_BYTES = 2**30
# Models that share a tokenizer may pad their tables differently.
_SPARE_ROWS = 0.01


class Engine:
    """Continues many prompts together, with continuous batching and a prefix cache.

    A request's tokens depend on its own prompt, settings and seed, and on the weights that the
    model had when it was submitted. Use an engine from one thread at a time.

    Args:
        max_batch: how many requests run at once. The others wait, in order.
        max_length: the most tokens in a request, its prompt and its new tokens together.
        prefix_cache_bytes: the most that snapshots of earlier prompts take; 0 keeps none. By
            default there is room for two full batches of prompts, within 1 GiB.
        draft: for speculative decoding: a smaller model with the same tokenizer, or "ngram", which
            looks for the next tokens earlier in the text. It changes the speed alone.
    """

    def __init__(
        self,
        model: HybridLM,
        *,
        max_batch: int = 8,
        max_length: int = 4096,
        prefix_cache_bytes: int | None = None,
        draft: HybridLM | str | None = None,
    ) -> None:
        check = check_model("Engine", model)
        self._max_batch = check.size("max_batch", max_batch)
        self._max_length = check.size("max_length", max_length)
        if prefix_cache_bytes is not None:
            prefix_cache_bytes = check.within("prefix_cache_bytes", prefix_cache_bytes, 0)
        self._prefix_bytes, self._models = prefix_cache_bytes, [model]
        if isinstance(draft, HybridLM):
            ours, its = model.config.vocab_size, draft.config.vocab_size
            if abs(ours - its) > _SPARE_ROWS * ours:
                check.refuse("draft", f"share the model's vocabulary of {ours}", f"one of {its}")
            self._models.append(draft)
        elif draft is not None and not (isinstance(draft, str) and draft == "ngram"):
            got = repr(draft) if isinstance(draft, str) else type(draft).__name__
            check.refuse("draft", "be a HybridLM, 'ngram' or None", got)
        self._has_draft = draft is not None
        # One for each set of weights that has requests left, so no state passes between them.
        self._schedulers: deque[Scheduler] = deque()
        self._weights: tuple[list[Any], Any] = jax.tree.flatten(None)

    def submit(
        self,
        token_ids: ArrayLike,
        *,
        max_new_tokens: int,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int = 0,
        stop_tokens: Iterable[int] = (),
    ) -> Request:
        """Queues a prompt. The settings are `generate`'s.

        With `max_new_tokens=0`, the prompt is only read into the prefix cache.
        """
        check = Settings("Engine.submit")
        prompt = self._checked_prompt(check, token_ids)
        if len(prompt) + check.within("max_new_tokens", max_new_tokens, 0) > self._max_length:
            raise ValueError(
                f"Engine.submit: a prompt of {len(prompt):,} and {max_new_tokens:,} new tokens do "
                f"not fit the engine's max_length of {self._max_length:,}"
            )
        params = checked_params(check, temperature, top_k, top_p, min_p, repetition_penalty, seed)
        request = Request(prompt, int(max_new_tokens), params, checked_stops(check, stop_tokens))
        self._scheduler_for_current_weights().add(request)
        return request

    def step(self) -> list[Request]:
        """Admits what waits, advances every running request, and returns those that got tokens.

        Raises:
            FloatingPointError: if a request's logits are NaN. That one is done, and the rest go on.
        """
        while len(self._schedulers) > 1 and not self._schedulers[0].is_busy:
            self._schedulers.popleft()
        return self._schedulers[0].step("Engine") if self._schedulers else []

    def run(self) -> None:
        """Steps until no request is left."""
        while any(scheduler.is_busy for scheduler in self._schedulers):
            self.step()

    def cancel(self, request: Request) -> None:
        """The request is done at once, and keeps the tokens that it has."""
        check = Settings("Engine.cancel")
        if not isinstance(request, Request):
            check.refuse("request", "come from submit", type(request).__name__, TypeError)
        for scheduler in self._schedulers:
            if request in scheduler:
                scheduler.cancel(request)
        if not request.done:
            check.refuse("request", "be one of this engine's", "another's")

    def _checked_prompt(self, check: Settings, token_ids: Any) -> np.ndarray:
        try:
            ids = np.asarray(token_ids)
        except ValueError:
            check.refuse("token_ids", "be one list of token ids", "uneven lists", TypeError)
        if not is_row_of_ids(ids):
            got = f"{ids.dtype}{list(ids.shape)}" if ids.ndim else type(token_ids).__name__
            check.refuse("token_ids", "be one list of token ids", got, TypeError)
        return checked_prompt(check, "token_ids", ids, self._models[0].config.vocab_size)

    def _scheduler_for_current_weights(self) -> Scheduler:
        arrays, structure = jax.tree.flatten(self._models)
        if structure != self._weights[1] or not all(map(operator.is_, arrays, self._weights[0])):
            # The copies share the arrays, and keep them when the models take others.
            models = [nnx.clone(model) for model in self._models]
            strategy: Strategy = Plain()
            if self._has_draft:
                strategy = Speculative(ModelDraft() if models[1:] else NgramDraft())
            room = self._max_length + strategy.lookahead
            prefixes = self._prefix_cache(models, room)
            new = Scheduler(models, strategy, self._max_batch, room, prefixes=prefixes)
            self._schedulers = deque([*(old for old in self._schedulers if old.is_busy), new])
            self._weights = arrays, structure
        return self._schedulers[-1]

    def _prefix_cache(self, models: Sequence[HybridLM], room: int) -> PrefixCache | None:
        shapes = jax.eval_shape(lambda: [snapshots.take(x.init_cache(1, room), 0) for x in models])
        block, state = (
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(part))
            for part in zip(*shapes, strict=True)
        )
        budget = self._prefix_bytes
        if budget is None:
            count = 2 * self._max_batch * (ceil_div(room, snapshots.BLOCK) + 1)
            budget = min(count * (block + state), _MOST_PREFIX_BYTES)
        return PrefixCache(budget, block, state) if budget >= block + state else None
