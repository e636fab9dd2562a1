"""A model with a cache of fixed shape, and the compiled steps that update that cache in place."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_metal_ops.models.compiling import compile_step
from jax_metal_ops.models.engine import snapshots
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.state import Cache
from jax_metal_ops.runtime.choice import implementation_in_use
from jax_metal_ops.runtime.pins import pinned, pinned_in_place

# A pure function (model, cache, *arguments) -> (cache, results).
Step = Callable[..., tuple[Cache, Any]]


class FlatModel:
    """A model's weights and compiled steps. Taking it apart is slow, so runners share one."""

    def __init__(self, model: HybridLM) -> None:
        graph, state = nnx.split(model)
        self.weights, structure = jax.tree.flatten(state)
        self.implementation, self.vocab_size = implementation_in_use(), model.config.vocab_size
        self.compiled, self.new_cache = _compiler(graph, structure, self.implementation)


class Runner:
    def __init__(self, model: FlatModel, rows: int, room: int) -> None:
        self._model, self.weights = model, model.weights
        self.implementation, self.vocab_size = model.implementation, model.vocab_size
        self.cache = model.new_cache(self.weights, rows, room)
        # How much of each row's text `read` has put in the cache.
        self.held = np.zeros(rows, int)
        self._pins = contextlib.ExitStack()
        self._is_new, self._are_weights_pinned, self._is_cache_pinned = True, False, False
        # This runs before the cache is freed, so no wrap outlives its memory.
        weakref.finalize(self, self._pins.close)

    def run(self, step: Step, *arguments: Any) -> Any:
        """Starts `step` on the device. It does not wait."""
        if not self._are_weights_pinned:
            self._pins.enter_context(pinned(self.weights))
            self._are_weights_pinned = True
        # A mixer's first state may be shared, or lie in NumPy's memory. A step's results do not.
        if not self._is_new and not self._is_cache_pinned:
            self._pins.enter_context(pinned_in_place(self.cache))
            self._is_cache_pinned = True
        self.cache, results = self._model.compiled(step)(self.cache, self.weights, *arguments)
        self._is_new = False
        return results

    def unpin(self) -> None:
        self._pins.close()
        self._are_weights_pinned = self._is_cache_pinned = False

    def read(
        self, texts: Sequence[np.ndarray], width: int, step: Step | None = None, *more: Any
    ) -> Any:
        """Extends each row by its text, padded to `width`. `step` takes ids and segment ids."""
        ids = np.full((len(texts), width), -1, np.int32)
        for row, text in enumerate(texts):
            # A draft model may lack the target's spare rows.
            ids[row, : len(text)] = np.minimum(text, self.vocab_size - 1)
            self.held[row] += len(text)
        return self.run(step or write_cache, ids, np.minimum(ids, 0), *more)

    def copy_row(self, row: int, source: "Runner", source_row: int) -> None:
        self.cache = snapshots.with_row(self.cache, row, source.cache, source_row)
        self.held[row], self._is_new = source.held[source_row], False

    def restore(self, length: int, blocks: Sequence[Any], state: Any) -> None:
        """Sets a cache of one row to a snapshot of `length` tokens, or empties it."""
        if length or not self._is_new:
            state = state if length else self._empty_state
            self.cache = snapshots.with_state(self.cache, length, state)
            for index, block in enumerate(blocks):
                self.cache = snapshots.with_block(self.cache, index, block)
            self.held[0], self._is_new = length, False

    @functools.cached_property
    def _empty_state(self) -> Any:
        return snapshots.take(self._model.new_cache(self.weights, 1, self.cache.max_length), 0)[1]


def write_cache(
    model: HybridLM, cache: Cache, ids: jax.Array, segment_ids: jax.Array | None
) -> tuple[Cache, None]:
    """The logits are dropped, so the compiled step holds neither the head nor a sampler."""
    return model.extend(ids, cache, segment_ids, last_only=True)[1], None


@functools.lru_cache(maxsize=8)
def _compiler(graph: Any, structure: Any, implementation: str) -> tuple[Callable[..., Any], ...]:
    """Kept for each implementation, so that a second call with the same model compiles nothing."""

    @functools.cache
    def compiled(step: Step) -> Any:
        def on_model(cache: Cache, weights: list[jax.Array], *arguments: Any) -> tuple[Cache, Any]:
            return step(nnx.merge(graph, structure.unflatten(weights)), cache, *arguments)

        return compile_step(on_model, donate_argnums=(0,))

    # One call, since making a hundred small arrays one by one takes as long as many tokens.
    @functools.partial(jax.jit, static_argnums=(1, 2))
    def new_cache(weights: list[jax.Array], rows: int, room: int) -> Cache:
        return nnx.merge(graph, structure.unflatten(weights)).init_cache(rows, room)

    return compiled, new_cache
