"""The launches of shaders/norm/rope.metal, and of the gradient of its frequencies."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import ceil_div, next_power_of_two
from jax_metal_ops.ops.launch import dtype_or_float32, gradient_buffers, pack_width, sum_rows
from jax_metal_ops.ops.row_slices import (
    THREADS,
    norm_constants,
    split_weight_gradient,
)
from jax_metal_ops.runtime.device import TileTable
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

# The most heads that share one evaluation of the sines. More would leave a short input few threads.
_BLOCK_HEADS = 8
# Tokens that share one float32 part of the frequencies' gradient.
_TIME_TILE = 16
_HEADS_AT_ONCE = TileTable(simdgroup=1, nvidia=2)


def _prepare(
    plan: Plan,
    x: jax.Array,
    *,
    positions: jax.Array,
    inv_freq: jax.Array,
    norm_weight: jax.Array | None,
    eps: float,
    zero_centered: bool,
    interleaved: bool,
) -> tuple[Shader, int, dict[str, Any]]:
    """The shader, its rounds of head blocks, and the arguments that both kernels take."""
    heads, width = x.shape[2:]
    pack = pack_width(x, width, inv_freq.size)
    slots = ceil_div(width, 2 * pack)
    row_threads = min(next_power_of_two(slots), THREADS)
    shader = Shader(
        "norm/rope",
        T=x.dtype,
        Frequency=inv_freq.dtype,
        Weight=dtype_or_float32(norm_weight),
        WIDTH=width,
        PACK=pack,
        PACKS=2 * ceil_div(slots, row_threads),
        ROW_THREADS=row_threads,
        THREADS=THREADS,
        HAS_WEIGHT=norm_weight is not None,
        PAIRS=inv_freq.size,
        INTERLEAVED=interleaved,
        AT_ONCE=_HEADS_AT_ONCE[plan.target.device],
    )
    head_blocks = ceil_div(heads, _BLOCK_HEADS)
    sizes = {
        "tokens": positions.size,
        "heads": heads,
        "head_blocks": head_blocks,
        "block_heads": ceil_div(heads, head_blocks),
    }
    arguments = {
        "x": x,
        "positions": positions,
        "inv_freq": inv_freq,
        "norm_weight": norm_weight,
        "sizes": sizes,
        "norm": norm_constants(eps, zero_centered),
    }
    return shader, ceil_div(positions.size * head_blocks, THREADS // row_threads), arguments


def _rotate(plan: Plan, x: jax.Array, direction: int, **inputs: Any) -> Buffer:
    shader, rounds, arguments = _prepare(plan, x, **inputs)
    out = plan.output_like(x)
    plan.launch(
        shader,
        "rope_rotate",
        groups=rounds,
        threads=THREADS,
        out=out,
        resident_groups=3 if shader.constants["PACKS"] == 2 else 1,
        direction=direction,
        **arguments,
    )
    return out


def forward(
    plan: Plan, needs: frozenset[str], *, x: jax.Array, **inputs: Any
) -> tuple[Buffer, None]:
    return _rotate(plan, x, 1, **inputs), None


def backward(
    plan: Plan,
    needs: frozenset[str],
    out: jax.Array,
    saved: None,
    d_out: jax.Array,
    *,
    x: jax.Array,
    **inputs: Any,
) -> Gradients:
    gradients: Gradients = {}
    if "inv_freq" in needs:
        gradients["inv_freq"] = _frequency_gradient(plan, out, d_out, **inputs)
    if inputs["norm_weight"] is not None and needs & {"x", "norm_weight"}:
        gradients |= _norm_backward(plan, needs, d_out, x, **inputs)
    elif "x" in needs:
        gradients["x"] = _rotate(plan, d_out, -1, **inputs)
    return gradients


def _frequency_gradient(
    plan: Plan,
    out: jax.Array,
    d_out: jax.Array,
    *,
    positions: jax.Array,
    inv_freq: jax.Array,
    interleaved: bool,
    **_: Any,
) -> Buffer:
    heads, width = out.shape[2:]
    parts = plan.scratch((ceil_div(positions.size, _TIME_TILE), inv_freq.size), jnp.float32)
    plan.launch(
        Shader(
            "norm/rope_frequencies",
            T=out.dtype,
            THREADS=THREADS,
            TIME_TILE=_TIME_TILE,
            INTERLEAVED=interleaved,
        ),
        "rope_frequency_gradient",
        groups=ceil_div(parts.size, THREADS),
        threads=THREADS,
        out=out,
        d_out=d_out,
        positions=positions,
        parts=parts,
        sizes={"tokens": positions.size, "heads": heads, "width": width, "pairs": inv_freq.size},
    )
    gradient = plan.output_like(inv_freq)
    sum_rows(plan, gradient, parts)
    return gradient


def _norm_backward(
    plan: Plan, needs: frozenset[str], d_out: jax.Array, x: jax.Array, **inputs: Any
) -> Gradients:
    gradients = gradient_buffers(plan, needs, x=x, norm_weight=inputs["norm_weight"])
    shader, rounds, arguments = _prepare(plan, x, **inputs)
    rows_per_round = arguments["sizes"]["block_heads"]
    groups, steps, parts = split_weight_gradient(
        plan, rounds, gradients["norm_weight"], rows_per_round
    )
    plan.launch(
        shader,
        "rope_norm_backward",
        groups=groups,
        threads=THREADS,
        resident_groups=2 if shader.constants["PACKS"] == 2 else 1,
        d_out=d_out,
        d_x=gradients["x"],
        d_weight_parts=parts,
        steps=steps,
        needs_x="x" in needs,
        needs_weight="norm_weight" in needs,
        **arguments,
    )
    if gradients["norm_weight"] and parts:
        sum_rows(plan, gradients["norm_weight"], parts)
    return gradients
