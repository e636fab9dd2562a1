"""The interface of a mixer, and the documented methods that are built on it."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._promotion import standard_promotion
from jax_metal_ops.nn.configured import ConfiguredModule
from jax_metal_ops.nn.mixers.blocks import Blocks
from jax_metal_ops.nn.mixers.context import Context, KVCache
from jax_metal_ops.nn.mixers.ring import RingCache
from jax_metal_ops.nn.mixers.slots import map_slots
from jax_metal_ops.nn.settings import Settings, activation_dtype
from jax_metal_ops.ops.documents.reference import zero_padding


def split_heads(x: jax.Array, width: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def merge_heads(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


@runtime_checkable
class BlockDiffusion(Protocol):
    """What a mixer must also define to be part of a block-diffusion model."""

    def mix_block(self, x: jax.Array, context: Context, state: Any) -> jax.Array:
        """Mixes one block per row in both directions, after `state`, which is only read."""

    def mix_copies(self, x: jax.Array, context: Context, blocks: Blocks) -> jax.Array:
        """For training: mixes the clean rows causally, and previews each block of the noisy."""


@runtime_checkable
class SetReadout(Protocol):
    """A mixer that follows `context.group_ids`. Any other stays causal in a set readout."""

    def mix_sets(self, x: jax.Array, context: Context) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixerCache:
    """The state of a mixer that is used alone. In a model, all the mixers share one length."""

    length: jax.Array
    max_length: int = field(metadata={"static": True})
    state: Any


class Mixer(ConfiguredModule):
    """A causal layer that mixes tokens. A subclass defines `build`, `init_state` and `mix`."""

    def init_state(self, batch: int, max_length: int) -> Any:
        """The state before any token: a pytree of arrays, each with the batch first."""
        raise NotImplementedError

    def mix(self, x: jax.Array, context: Context, state: Any) -> tuple[jax.Array, Any]:
        """Mixes x [B,T,features] after the tokens in `state`, and returns y and the new state.

        `state` is None for whole sequences. Padding is zero in x, and must leave the state as it
        is. A row's first document continues the state, and each later one starts from none.
        """
        raise NotImplementedError

    def add_preview(self, decay_history: bool = False) -> None:
        """Adds the weights that `preview` needs, in place. Most mixers need none."""

    def run(self, x: jax.Array, context: Context, state: Any = None) -> tuple[jax.Array, Any]:
        """Calls `mix`, or the optional method that the context asks for, with padding zeroed."""
        x = zero_padding(x, context.segment_ids)
        if context.length is not None:
            self._check_state(x, state)
        if context.blocks is not None or context.valid is not None:
            if not isinstance(self, BlockDiffusion):
                raise TypeError(f"{type(self).__name__} does not support block diffusion")
            if context.blocks is None:
                y = self.mix_block(x, context, state)
            else:
                y = self.mix_copies(x, context, context.blocks)
        elif context.group_ids is not None and isinstance(self, SetReadout):
            y = self.mix_sets(x, context)
        else:
            y, state = self.mix(x, context, state)
        return zero_padding(y, context.segment_ids), state

    @standard_promotion()
    def __call__(
        self,
        x: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """Mixes whole sequences.

        Args:
            x: [B,T,features].
            segment_ids: [B,T]. A run of equal ids is one document. A negative id is padding,
                whose output is zero.
            positions: [B,T], for rotary embeddings. By default each document counts from zero.
                Mixers without rotary embeddings depend on the tokens' order alone.
        """
        check, x, segment_ids = self._inputs("", x, segment_ids)
        positions = check.optional_integers("positions", positions, "B T")
        return self.run(x, Context(segment_ids, positions))[0]

    @standard_promotion()
    def over_sets(
        self, x: jax.Array, group_ids: jax.Array, *, segment_ids: jax.Array | None = None
    ) -> jax.Array:
        """Mixes a shared state, where `group_ids` [B,T] is 0, and questions 1, 2, ... about it.

        Attention without a window takes the set mask and no causality. Every other mixer stays
        causal over the whole document.
        """
        check, x, segment_ids = self._inputs(".over_sets", x, segment_ids)
        group_ids = check.integers("group_ids", group_ids, "B T")
        return self.run(x, Context(segment_ids, group_ids=group_ids))[0]

    def init_cache(self, batch: int, max_length: int) -> MixerCache:
        """An empty cache, a pytree of fixed shapes. Only attention's grows with `max_length`."""
        check = Settings(f"{type(self).__name__}.init_cache")
        batch, max_length = check.within("batch", batch, 0), check.size("max_length", max_length)
        state = self.init_state(batch, max_length)
        return MixerCache(jnp.zeros(batch, jnp.int32), max_length, state)

    @standard_promotion()
    def extend(
        self, x: jax.Array, cache: MixerCache, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, MixerCache]:
        """Mixes tokens that follow those in `cache`, and returns the result and the new cache.

        Padding is skipped wherever it lies. If a row holds several documents, the first continues
        the cached tokens. The new cache holds only the row's last document.
        """
        check, x, segment_ids = self._inputs(".extend", x, segment_ids)
        _check_cache(check, cache, x)
        slots = map_slots(cache.length, cache.max_length, x.shape[1], segment_ids)
        context = Context(segment_ids, slots.positions, cache.length, slots)
        y, state = self.run(x, context, cache.state)
        return y, MixerCache(slots.length, cache.max_length, state)

    @standard_promotion()
    def preview(self, x: jax.Array, cache: MixerCache, valid: jax.Array | None = None) -> jax.Array:
        """Mixes a block of tokens that follows those in `cache`, which is only read.

        The block's rows see each other in both directions, except through `ShortConv`. A row that
        is not `valid` [B,T] keeps its place, outputs zero and is hidden from the others.
        """
        check, x, _ = self._inputs(".preview", x, None)
        valid = jnp.ones(x.shape[:2], bool) if valid is None else valid
        valid = check.booleans("valid", valid, "B T")
        _check_cache(check, cache, x)
        y, _ = self.run(x, Context.previewing(cache.length, valid), cache.state)
        if not isinstance(cache.state, KVCache | RingCache):
            return y
        overflowed = cache.length > cache.max_length
        return jnp.where((overflowed[:, None] & valid)[..., None], jnp.nan, y)

    @property
    def state_dtype(self) -> np.dtype:
        """The dtype of the activations that a state holds."""
        return activation_dtype(self.dtype, self.param_dtype)

    def _check_state(self, x: jax.Array, state: Any) -> None:
        check = Settings(type(self).__name__)
        expected: Any = jax.tree.structure(jax.eval_shape(lambda: self.init_state(len(x), 1)))
        if expected != jax.tree.structure(state):
            check.refuse("cache", "come from init_cache", type(state).__name__, TypeError)
        if activation_dtype(self.dtype, x, self.param_dtype) != self.state_dtype:
            expectation = f"be {self.state_dtype}, as the cache is, unless the module has a dtype"
            check.refuse("x", expectation, x.dtype, TypeError)

    def _inputs(
        self, method: str, x: jax.Array, segment_ids: jax.Array | None
    ) -> tuple[Settings, jax.Array, jax.Array | None]:
        check = Settings(type(self).__name__ + method)
        x = check.floats("x", x, f"B T {self.config.features}")
        return check, x, check.optional_integers("segment_ids", segment_ids, "B T")


def _check_cache(check: Settings, cache: MixerCache, x: jax.Array) -> None:
    if not isinstance(cache, MixerCache):
        check.refuse("cache", "come from init_cache", type(cache).__name__, TypeError)
    if len(cache.length) != len(x):
        check.refuse("x", f"have the cache's batch size, {len(cache.length)}", len(x))
