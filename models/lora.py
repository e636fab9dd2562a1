"""Low-rank adapters: small trainable updates to a frozen model's projections."""

import fnmatch
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_metal_ops.nn._quantization import ROUTING
from jax_metal_ops.nn._settings import Settings
from jax_metal_ops.nn.layers import Linear, LowRank

LoRAParam = nnx.LoRAParam
ModulePath = tuple[Any, ...]


def add_lora(
    model: nnx.Module,
    rank: int = 8,
    alpha: float = 16,
    targets: str | Iterable[str] | None = None,
    *,
    rngs: nnx.Rngs | None = None,
) -> None:
    """Adds `alpha / rank * x @ a @ b` to each target projection, in place. `b` starts at zero.

    The new weights are float32 `LoRAParam`s. Differentiate with respect to those alone, and no
    other weight's gradient is computed, unless it is quantised and adapted.

    Args:
        targets: the ends of projections' paths, such as "q_proj", "mlp.down_proj" or
            "layers.3.mixer.*". The default is every mixer and MLP projection. Routed experts are
            never adapted.
        rngs: draws `a`; `nnx.Rngs(0)` by default.
    """
    check = Settings("add_lora")
    rank = check.size("rank", rank)
    scale = check.positive("alpha", alpha) / rank
    chosen = _choose(projections(model), targets)
    for path, layer in chosen.items():
        if layer.lora is not None:
            raise ValueError(f"add_lora: {dotted(path)} has an adapter already; merge it first")
    rngs = nnx.Rngs(0) if rngs is None else rngs
    for layer in chosen.values():
        bound = layer.in_features**-0.5
        a = jax.random.uniform(rngs.params(), (layer.in_features, rank), jnp.float32, -bound, bound)
        layer.lora = LowRank(a, jnp.zeros((rank, layer.out_features), jnp.float32), scale)


def merge_lora(model: nnx.Module) -> None:
    """Adds each adapter to its projection's kernel and removes it, in place.

    The sum is formed in float32 and rounded once to the kernel's dtype. A quantised
    projection keeps the values that it computes with.
    """
    for layer in adapted(model, "merge_lora").values():
        assert layer.lora is not None
        total, dtype = layer.lora.added_to(layer.kernel[...]), layer.kernel.dtype
        rounds_twice = layer.quantize_weights is not None and dtype != total.dtype
        merged = _rounded_to_odd(total, dtype) if rounds_twice else total.astype(dtype)
        layer.kernel.set_value(merged)
        layer.lora = nnx.data(None)


def projections(model: nnx.Module) -> dict[ModulePath, Linear]:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a Flax NNX module, got {type(model).__name__}")
    return {path: layer for path, layer in nnx.iter_modules(model) if isinstance(layer, Linear)}


def adapted(model: nnx.Module, caller: str) -> dict[ModulePath, Linear]:
    """The projections that have an adapter, of which there must be one."""
    layers = {path: layer for path, layer in projections(model).items() if layer.lora is not None}
    if not layers:
        raise ValueError(f"{caller}: the model has no adapter")
    return layers


def dotted(path: ModulePath) -> str:
    return ".".join(map(str, path))


def _rounded_to_odd(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """To 16 bits. An inexact result is odd, so it is never a tie of a narrower format.

    Rounding it further therefore gives what rounding `x` would. This is not jitted, since XLA may
    drop a conversion that is undone.
    """
    nearest = x.astype(dtype)
    widened = nearest.astype(x.dtype)
    truncated = jax.lax.bitcast_convert_type(nearest, jnp.uint16) - (abs(widened) > abs(x))
    return jax.lax.bitcast_convert_type(truncated | (widened != x), dtype)


def _choose(
    layers: dict[ModulePath, Linear], targets: str | Iterable[str] | None
) -> dict[ModulePath, Linear]:
    if targets is None:
        paths = {path for path in layers if not path or path[-1] not in ROUTING}
    else:
        paths = set()
        for target in [targets] if isinstance(targets, str) else targets:
            found = {p for p in layers if fnmatch.fnmatchcase(f".{dotted(p)}", f"*.{target}")}
            if not found:
                names = ", ".join(sorted({dotted(path[-2:]) for path in layers}))
                raise ValueError(f"add_lora: no projection is named {target!r}; there are {names}")
            paths |= found
    if not paths:
        raise ValueError("add_lora: there is no projection to adapt")
    return {path: layer for path, layer in layers.items() if path in paths}
