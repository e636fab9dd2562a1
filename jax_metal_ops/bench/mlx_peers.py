"""MLX's versions of the ops. Each gets its inputs in the layout that it prefers, untimed."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops.bench.contender import Arrays, Contender, Entrant
from jax_metal_ops.runtime.choice import default_platform

INSTALL = "pip install 'mlx>=0.32.5'"


def installed() -> bool:
    return importlib.util.find_spec("mlx") is not None


def _unchanged(*arrays: jax.Array) -> Arrays:
    return list(arrays)


def _peer(
    function: Callable[..., list[Any]],
    their_inputs: Callable[..., Arrays] = _unchanged,
    swap_outputs: Callable[..., Arrays] = _unchanged,
) -> dict[str, Entrant]:
    """`function` takes `mlx.core` and the inputs, and returns a list of outputs.

    `their_inputs` is differentiated to bring MLX's gradients back to ours. `swap_outputs` changes
    between its layouts and ours, in either direction.
    """

    def enter(inputs: Arrays, cotangents: Arrays) -> Contender:
        mx = importlib.import_module("mlx.core")

        # Through float32, since NumPy has no bfloat16 of its own.
        def to_mlx(x: jax.Array) -> Any:
            return mx.array(np.asarray(x).astype(np.float32)).astype(getattr(mx, x.dtype.name))

        def from_mlx(x: Any) -> jax.Array:
            return jnp.asarray(np.array(x.astype(mx.float32)))

        converted, pull_back = jax.vjp(their_inputs, *inputs)
        arrays = [to_mlx(x) for x in converted]
        d_outputs = [to_mlx(x) for x in swap_outputs(*cotangents)] if cotangents else []
        mx.eval(arrays, d_outputs)

        def outputs(*arrays: Any) -> list[Any]:
            return function(mx, *arrays)

        def started(*results: list[Any]) -> Any:
            # MLX is lazy: a result that nobody asks for is never computed.
            mx.async_eval(*results)
            return results

        def wait(results: Any) -> None:
            mx.eval(results)
            mx.synchronize()

        def to_jax(results: Any) -> Arrays:
            ours = swap_outputs(*map(from_mlx, results[0]))
            if len(results) == 1:
                return ours
            pairs = zip(results[1], converted, strict=True)
            return [*ours, *pull_back([from_mlx(d_x).astype(x.dtype) for d_x, x in pairs])]

        return Contender(
            lambda: started(outputs(*arrays)),
            lambda: started(*mx.vjp(outputs, arrays, d_outputs)),
            wait,
            to_jax,
        )

    # Beside JAX's CUDA platform, MLX would be timed on another device.
    return {"MLX": enter} if default_platform() == "cpu" and installed() else {}


def attention(**options: Any) -> dict[str, Entrant]:
    def attend(mx: Any, q: Any, k: Any, v: Any) -> list[Any]:
        return [mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, **options)]

    def heads_first(*arrays: jax.Array) -> Arrays:
        return [x.swapaxes(1, 2) for x in arrays]

    return _peer(attend, heads_first, heads_first)


def delta_rule() -> dict[str, Entrant]:
    """It takes the decay itself, no scale, and a [V,K] state. A state in gives a state out."""

    def update(mx: Any, *inputs: Any) -> list[Any]:
        output, state = mx.fast.gated_delta_update(*inputs)
        return [output, state] if len(inputs) == 6 else [output]

    def their_inputs(*inputs: jax.Array) -> Arrays:
        q, k, v, g, beta, *state = inputs
        return [q * q.shape[-1] ** -0.5, k, v, jnp.exp(g), beta, *(x.mT for x in state)]

    return _peer(update, their_inputs, lambda output, *state: [output, *(x.mT for x in state)])


def rms_norm() -> dict[str, Entrant]:
    return _peer(lambda mx, x, weight: [mx.fast.rms_norm(x, weight, 1e-6)])


def matmul() -> dict[str, Entrant]:
    return _peer(lambda mx, x, kernel: [mx.matmul(x, kernel)])


def copy() -> dict[str, Entrant]:
    # MLX would give a plain copy the same buffer.
    return _peer(lambda mx, x: [mx.maximum(x, mx.finfo(x.dtype).min)])
