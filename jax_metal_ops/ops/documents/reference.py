"""Where packed documents start and end, in pure JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Span(NamedTuple):
    """The tokens with start <= t < end."""

    start: jax.Array
    end: jax.Array


def find_documents(segment_ids: jax.Array) -> tuple[Span, Span]:
    """Each token's document [B,T], and each row's extent [B].

    Padding at t has the empty document (t, t). A row's extent runs from the start of its first
    document to the end of its last, and is (0, 0) if it has none.
    """
    length = segment_ids.shape[1]
    t = jnp.arange(length, dtype=jnp.int32)
    real = segment_ids >= 0
    opens = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    closes = segment_ids != jnp.roll(segment_ids, -1, axis=1)
    start = jax.lax.cummax(jnp.where(opens, t, 0), axis=1)
    end = jax.lax.cummin(jnp.where(closes, t + 1, length), axis=1, reverse=True)
    last = jnp.max(jnp.where(real, t + 1, 0), axis=1, initial=0)
    first = jnp.min(jnp.where(real, t, length), axis=1, initial=length)
    documents = Span(jnp.where(real, start, t), jnp.where(real, end, t))
    return documents, Span(jnp.minimum(first, last), last)


def zero_padding(x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    """Keeps padding's values and cotangents, which may be NaN, out of the weights' gradients."""
    return x if segment_ids is None else jnp.where(segment_ids[..., None] >= 0, x, 0)
