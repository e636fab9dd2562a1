"""Compiles a step of training or decoding in the best way for the implementation in use."""

from collections.abc import Callable
from typing import Any

import jax

from jax_metal_ops._promotion import standard_promotion
from jax_metal_ops._sizes import next_power_of_two, round_up
from jax_metal_ops.fusion.fuse import fused
from jax_metal_ops.runtime.choice import implementation_in_use


def fused_for_implementation(step: Callable[..., Any], donate_argnums: tuple[int, ...]) -> Any:
    """Every GPU back end runs the same compiler, so what is measured on one is what a Mac runs."""
    step = standard_promotion()(step)
    return (
        step
        if implementation_in_use() == "xla"
        else fused(step, donate_argnums, None, everything=True)
    )


def compile_step(step: Callable[..., Any], donate_argnums: tuple[int, ...] = ()) -> Any:
    """Every donated array is updated in place, even one whose old values are never read."""
    fused = fused_for_implementation(step, donate_argnums)
    return jax.jit(fused, donate_argnums=donate_argnums, keep_unused=bool(donate_argnums))


def compiled_size(size: int, step: int) -> int:
    """Up to a power of two or, past `step`, to a multiple of it: few shapes are compiled."""
    return next_power_of_two(size) if size <= step else round_up(size, step)
