"""Short causal convolutions in pure JAX."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_metal_ops.ops.documents.reference import find_documents, zero_padding
from jax_metal_ops.ops.rounding import rounded


@jax.custom_jvp
def _select_bits(chosen: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.where` on the bits, since XLA:CPU passes even a selected bfloat16 through float32."""
    bits = jnp.dtype(f"uint{8 * a.dtype.itemsize}")
    return jnp.where(chosen, a.view(bits), b.view(bits)).view(a.dtype)


@_select_bits.defjvp
def _select_tangent(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _select_bits(*primals), jnp.where(primals[0], tangents[1], tangents[2])


def _round_results(
    y: jax.Array,
    final_state: jax.Array,
    state: jax.Array | None,
    segment_ids: jax.Array | None,
    dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array]:
    """A row with no token gets its initial state back, bit for bit."""
    final_state = final_state.astype(dtype)
    if state is not None and not y.shape[1]:
        final_state = state
    elif state is not None and segment_ids is not None:
        idle = jnp.all(segment_ids < 0, axis=1)
        final_state = _select_bits(idle[:, None, None], state, final_state)
    return zero_padding(y, segment_ids).astype(dtype), final_state


def _convolve(
    x: jax.Array, weight: jax.Array, state: jax.Array | None, segment_ids: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The sums and the final state of a float32 x, both in float32."""
    batch, length, channels = x.shape
    history = weight.shape[1] - 1
    # Position p of the row is entry p + history.
    if state is None:
        inputs = jnp.pad(x, ((0, 0), (history, 0), (0, 0)))
    else:
        inputs = jnp.concatenate([state.astype(x.dtype), x], axis=1)
    taps = [inputs[:, j : j + length] for j in range(history + 1)]
    final_state = inputs[:, length:]

    if segment_ids is not None and length and history:
        documents, extent = find_documents(segment_ids)
        rows, steps = jnp.arange(batch)[:, None], jnp.arange(history)[None]
        # The state moves up to the first document, over any padding.
        inputs = inputs.at[rows, extent.start[:, None] + steps].set(
            inputs[:, :history], unique_indices=True
        )
        is_first = documents.start == extent.start[:, None]
        lowest = jnp.where(is_first, documents.start, documents.start + history)
        t = jnp.arange(length)[None]
        seen = [(t + j >= lowest) & (segment_ids >= 0) for j in range(history + 1)]
        taps = [
            jnp.where(seen[j][:, :, None], inputs[:, j : j + length], 0) for j in range(history + 1)
        ]
        entries = extent.end[:, None] + steps
        shown = entries >= lowest[rows, jnp.maximum(extent.end[:, None] - 1, 0)]
        final_state = jnp.where(shown[:, :, None], inputs[rows, entries], 0)

    weight = weight.astype(jnp.float32)[None, None]
    terms = (tap * weight[..., j] for j, tap in enumerate(taps))
    return sum(terms, jnp.zeros((batch, length, channels), jnp.float32)), final_state


def causal_conv1d(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: jax.Array | None,
    segment_ids: jax.Array | None,
    activation: str | None,
) -> tuple[jax.Array, jax.Array]:
    inputs = zero_padding(x, segment_ids).astype(jnp.float32)
    y, final_state = _convolve(inputs, weight, state, segment_ids)
    if bias is not None:
        y += bias.astype(jnp.float32)[None, None]
    if activation == "silu":
        y = jax.nn.silu(y)
    return _round_results(y, final_state, state, segment_ids, x.dtype)


def gated_short_conv(
    x: jax.Array, weight: jax.Array, state: jax.Array | None, segment_ids: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    b, c, values = jnp.split(zero_padding(x, segment_ids).astype(jnp.float32), 3, axis=-1)
    y, final_state = _convolve(rounded(b * values, x.dtype), weight, state, segment_ids)
    return _round_results(c * y, final_state, state, segment_ids, x.dtype)
