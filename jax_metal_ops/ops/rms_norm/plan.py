"""The launches of shaders/norm/rms_norm.metal."""

from typing import Any

import jax

from jax_metal_ops.ops.launch import dtype_or_float32, gradient_buffers, sum_rows
from jax_metal_ops.ops.row_slices import (
    THREADS,
    norm_constants,
    row_layout,
    rows_and_rounds,
    split_weight_gradient,
)
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

_ARRAYS = ("x", "weight", "gate", "residual")


def _shader(
    plan: Plan,
    x: jax.Array,
    weight: jax.Array | None,
    residual: jax.Array | None,
    gate: jax.Array | None = None,
    gate_activation: str = "silu",
    *,
    group_size: int | None = None,
    gate_first: bool = False,
    add_before: bool = False,
    has_d_sum: bool = False,
) -> Shader:
    return Shader(
        "norm/rms_norm",
        T=x.dtype,
        Weight=dtype_or_float32(weight),
        Gate=dtype_or_float32(gate),
        Residual=dtype_or_float32(residual),
        Normed=dtype_or_float32(residual if add_before else x),
        **row_layout(plan, x, group_size),
        NORM_GROUPS=x.shape[-1] // group_size if group_size else 1,
        GATE_FIRST=gate_first,
        HAS_WEIGHT=weight is not None,
        HAS_GATE=gate is not None,
        SILU_GATE=gate_activation == "silu",
        ADD_BEFORE=add_before,
        ADD_AFTER=residual is not None and not add_before,
        HAS_D_SUM=has_d_sum,
    )


def _resident_groups(shader: Shader) -> int:
    """How many backward threadgroups fit on an NVIDIA multiprocessor without spilling."""
    constants = shader.constants
    slices = 4 + 3 * constants["HAS_GATE"] + constants["HAS_D_SUM"]
    floats = slices * constants["PACKS"] * constants["PACK"]
    return 3 if floats <= 64 else 2 if floats <= 120 else 1


def _launch_forward(plan: Plan, shader: Shader, x: jax.Array, **arguments: Any) -> Buffer:
    out = plan.output_like(x)
    rows, rounds = rows_and_rounds(shader, x)
    plan.launch(
        shader,
        "rms_norm_forward",
        groups=rounds * shader.constants["NORM_GROUPS"],
        threads=THREADS,
        x=x,
        out=out,
        rows=rows,
        **arguments,
    )
    return out


def _launch_backward(
    plan: Plan, shader: Shader, gradients: Gradients, normed: jax.Array, **arguments: Any
) -> None:
    rows, rounds = rows_and_rounds(shader, normed)
    groups, steps, parts = split_weight_gradient(plan, rounds, gradients["weight"])
    plan.launch(
        shader,
        "rms_norm_backward",
        groups=groups * shader.constants["NORM_GROUPS"],
        threads=THREADS,
        resident_groups=_resident_groups(shader),
        normed=normed,
        d_x=gradients["x"],
        d_weight_parts=parts,
        d_gate=gradients["gate"],
        d_residual=gradients["residual"],
        rows=rows,
        steps=steps,
        needs={name: buffer is not None for name, buffer in gradients.items()},
        **arguments,
    )
    if gradients["weight"] and parts:
        sum_rows(plan, gradients["weight"], parts)


def forward(
    plan: Plan,
    needs: frozenset[str],
    *,
    eps: float,
    zero_centered: bool,
    **arguments: Any,
) -> tuple[Buffer, None]:
    shader = _shader(plan, **arguments)
    arrays = {name: arguments[name] for name in _ARRAYS}
    norm = norm_constants(eps, zero_centered)
    return _launch_forward(plan, shader, sum=None, norm=norm, **arrays), None


def backward(
    plan: Plan,
    needs: frozenset[str],
    out: jax.Array,
    saved: None,
    d_out: jax.Array,
    *,
    eps: float,
    zero_centered: bool,
    **arguments: Any,
) -> Gradients:
    arrays = {name: arguments[name] for name in _ARRAYS}
    gradients = gradient_buffers(plan, needs, **arrays)
    _launch_backward(
        plan,
        _shader(plan, **arguments),
        gradients,
        arrays["x"],
        weight=arrays["weight"],
        gate=arrays["gate"],
        d_out=d_out,
        d_sum=None,
        norm=norm_constants(eps, zero_centered),
    )
    return gradients


def add_forward(
    plan: Plan, needs: frozenset[str], *, eps: float, zero_centered: bool, **arrays: Any
) -> tuple[tuple[Buffer, Buffer], None]:
    shader = _shader(plan, add_before=True, **arrays)
    total = plan.output_like(arrays["residual"])
    norm = norm_constants(eps, zero_centered)
    return (_launch_forward(plan, shader, gate=None, sum=total, norm=norm, **arrays), total), None


def add_backward(
    plan: Plan,
    needs: frozenset[str],
    outputs: tuple[jax.Array, jax.Array],
    saved: None,
    cotangents: tuple[jax.Array, jax.Array | None],
    *,
    eps: float,
    zero_centered: bool,
    **arrays: Any,
) -> Gradients:
    d_out, d_sum = cotangents
    # Both addends have the same gradient, so one array serves if they have the same dtype.
    shared = {"x", "residual"} <= needs and arrays["x"].dtype == arrays["residual"].dtype
    written = needs - {"residual"} if shared else needs
    gradients = gradient_buffers(plan, written, gate=None, **arrays)
    _launch_backward(
        plan,
        _shader(plan, add_before=True, has_d_sum=d_sum is not None, **arrays),
        gradients,
        outputs[1],
        weight=arrays["weight"],
        gate=None,
        d_out=d_out,
        d_sum=d_sum,
        norm=norm_constants(eps, zero_centered),
    )
    return gradients | {"residual": gradients["x"]} if shared else gradients
