"""A small training step that reaches `adamw` and every kind of kernel that the compiler writes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jax_metal_ops.fusion.fuse import fuse
from jax_metal_ops.ops.linear import linear
from jax_metal_ops.ops.swiglu import swiglu
from jax_metal_ops.optimizer import adamw
from jax_metal_ops.runtime.call import programs_of
from jax_metal_ops.runtime.choice import Implementation
from jax_metal_ops.runtime.program import Program
from jax_metal_ops.runtime.target import Target
from jax_metal_ops.testing.compare import BOUNDS, Deviation, device_for, normal, relative_error

_RESULTS = ("weights", "sums", "products", "scans", "rows", "tiles")


def _step(implementation: Implementation) -> Callable[[jax.Array, jax.Array], Any]:
    optimizer = adamw(0.1, eps=1e-2, clip_norm=1, implementation=implementation)

    def step(weights: jax.Array, rows: jax.Array) -> Any:
        hidden = swiglu(weights, weights, implementation=implementation)
        gradient = weights.at[rows].set(jnp.tanh(hidden)[rows[::-1]])
        updates, _ = optimizer.update(gradient, optimizer.init(weights), weights)
        # A product with an epilogue, a reduction of each axis, and a loop that holds a product.
        square = jax.nn.gelu(hidden.T @ weights / 8)
        looped, _ = jax.lax.scan(lambda x, _: (jnp.tanh(x @ square), None), hidden, length=2)
        noise = jax.random.uniform(jax.random.key(rows[0]), hidden.shape)
        scanned = jnp.sort(jnp.cumsum(jax.nn.softmax(hidden) * noise, axis=1), axis=0)
        # GEMVs with a prologue, on weights in both layouts.
        row = linear(jax.nn.standardize(hidden[:2]), square, implementation=implementation)
        row = linear(row, weights, transpose_kernel=True, implementation=implementation)
        # And of several rows, on the matrix units.
        wide = jnp.tile(weights, (1, 2))[:8, :64] / 4
        tile = linear(wide[:5], wide, transpose_kernel=True, implementation=implementation)
        tile += linear(wide[3:], jnp.tile(square, (2, 1))[:64, :8], implementation=implementation)
        return optax.apply_updates(weights, updates), hidden.sum(0), looped, scanned, row, tile

    return step


def arguments(dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    return normal(np.random.default_rng(0), (9, 40), dtype), np.array([7, 2, 4], np.int32)


def fused_step(implementation: Implementation) -> Callable[[Any, Any], Any]:
    return fuse(_step(implementation), implementation=implementation)


def programs(dtype: DTypeLike, target: Target) -> list[Program]:
    return programs_of(fused_step(target), *arguments(dtype))


def deviations(dtype: DTypeLike, implementation: Implementation) -> list[Deviation]:
    """The fused step against the same step in pure JAX and float32."""
    weights, rows = arguments(dtype)
    with jax.default_device(device_for(implementation)):
        got = jax.jit(fused_step(implementation))(weights, rows)
        expected = jax.jit(_step("xla"))(weights.astype(np.float32), rows)
    bound, _ = BOUNDS[weights.dtype.name]
    return [
        Deviation(name, relative_error(ours, theirs), bound)
        for name, ours, theirs in zip(_RESULTS, got, expected, strict=True)
    ]
