"""The gated delta rule's oracle and inputs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_metal_ops.ops.delta_rule.api import gated_delta_rule
from jax_metal_ops.testing.compare import Case, normal


def oracle(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    initial_state: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    scale: float | None = None,
    l2norm_qk: bool = False,
    corrects: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """The definition, a token at a time. Unless it `corrects`, it is gated linear attention."""
    batch, length, heads, value_width = v.shape
    key_heads, key_width = k.shape[2:]
    scale = key_width**-0.5 if scale is None else scale

    def token(carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
        before, started, previous_id = carry
        *floats, own_id = inputs
        real = own_id >= 0
        q, k, v, g, beta = (jnp.where(real, x, 0) for x in floats)
        if l2norm_qk:
            q, k = (x / jnp.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
        q, k = (jnp.repeat(x, heads // key_heads, axis=0) for x in (q, k))
        state = jnp.where(started & (own_id != previous_id), 0, before)
        state = jnp.exp(g).reshape(heads, -1, 1) * state
        error = v - (k[:, :, None] * state).sum(1) if corrects else v
        state = state + k[:, :, None] * (beta[:, None] * error)[:, None]
        out = jnp.where(real, scale * (q[:, :, None] * state).sum(1), 0)
        return (jnp.where(real, state, before), started | real, own_id), out

    def row(state: jax.Array, *tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        (state, _, _), out = jax.lax.scan(token, (state, False, jnp.int32(-1)), tokens)
        return out, state

    if initial_state is None:
        initial_state = jnp.zeros((batch, heads, key_width, value_width), v.dtype)
    if segment_ids is None:
        segment_ids = jnp.zeros((batch, length), jnp.int32)
    return jax.vmap(row)(initial_state, q, k, v, g, beta, segment_ids)


def case(
    dtype: DTypeLike,
    batch: int = 1,
    length: int = 37,
    heads: int = 2,
    key_heads: int | None = None,
    key_width: int = 16,
    value_width: int = 16,
    *,
    per_channel: bool = False,
    state: bool = True,
    segment_ids: Sequence[Sequence[int]] | np.ndarray | None = None,
    l2norm_qk: bool = False,
    scale: float | None = None,
    decay: float = 0.1,
    max_beta: float = 1,
    gate_dtype: DTypeLike = jnp.float32,
    state_dtype: DTypeLike = jnp.float32,
) -> Case:
    """`decay` is the mean of -g. Keys have unit length, unless the op is to normalise them."""
    rng = np.random.default_rng(0)
    tokens = (batch, length, heads)
    q, k = rng.standard_normal((2, batch, length, key_heads or heads, key_width))
    if not l2norm_qk:
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
    g = -rng.exponential(decay, (*tokens, key_width) if per_channel else tokens)
    arrays = {
        "q": q.astype(dtype),
        "k": k.astype(dtype),
        "v": normal(rng, (*tokens, value_width), dtype),
        "g": g.astype(gate_dtype),
        "beta": rng.uniform(0, max_beta, tokens).astype(gate_dtype),
    }
    if state:
        arrays["initial_state"] = normal(rng, (batch, heads, key_width, value_width), state_dtype)
    if segment_ids is not None:
        arrays["segment_ids"] = np.asarray(segment_ids, np.int32)
    return Case(gated_delta_rule, oracle, arrays, {"scale": scale, "l2norm_qk": l2norm_qk})


def samples(dtype: DTypeLike) -> list[Case]:
    ids = [[-1] * 2 + [0] * 21 + [1] * 44 + [-1] * 3]
    return [
        case(dtype, 1, 19, 2, 1, 8, 8),
        case(dtype, 1, 70, 2, 1, 20, 19, per_channel=True, segment_ids=ids, l2norm_qk=True),
        case(dtype, length=3, heads=1, key_width=8, value_width=8),
        case(dtype, 1, 5, 2, 1, 20, 19, per_channel=True, segment_ids=[ids[0][21:26]]),
        # So long that it is scanned in segments.
        case(dtype, length=1290, heads=1, key_width=8, value_width=8, decay=0.002, max_beta=0.05),
        # Only in float32 are keys so wide that a scan loads its operands one at a time.
        case(jnp.float32, 1, 19, 1, 1, 256, 8, per_channel=True),
    ]


def extremes(dtype: DTypeLike) -> list[Case]:
    """The narrowest and widest heads, and those whose scans most nearly fill their memory."""
    tightest: dict[bool, tuple[int, ...]] = {False: (192, 256), True: (128, 256)}
    if jnp.dtype(dtype) == jnp.float32:
        tightest = {False: (96, 224, 256), True: (64, 144, 256)}
    return [
        case(dtype, 1, 2, 2, 1, width, width, per_channel=per_channel, l2norm_qk=True)
        for per_channel, widths in tightest.items()
        for width in (1, *widths)
    ]
