"""Small pieces that the launch plans share."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import LANES, ceil_div
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader


def pack_width(array: jax.Array | Buffer, *lengths: int) -> int:
    """The most elements of `array`, up to 16 bytes, that divide each of `lengths`."""
    return math.gcd(16 // array.dtype.itemsize, *lengths)


def gradient_buffers(plan: Plan, needs: frozenset[str], **inputs: Any) -> dict[str, Buffer | None]:
    """An output like each input whose gradient is needed, and None for the others."""
    return {
        name: plan.output_like(array) if name in needs and array is not None else None
        for name, array in inputs.items()
    }


def sum_rows(plan: Plan, out: Buffer, rows: jax.Array | Buffer) -> None:
    """Fills `out` with the sum of `rows`, which is taken as [anything, out.size]."""
    threads = 256
    plan.launch(
        Shader("utility/sum_rows", In=rows.dtype, Out=out.dtype, THREADS=threads),
        "sum_rows",
        groups=ceil_div(out.size, LANES),
        threads=threads,
        rows=rows,
        out=out,
        row_count=rows.size // max(out.size, 1),
        columns=out.size,
    )


def dtype_or_float32(array: jax.Array | None) -> Any:
    """A shader names the type of an absent array too."""
    return jnp.float32 if array is None else array.dtype
