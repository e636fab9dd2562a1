"""The short convolution of a block-diffusion preview, which also looks ahead within its block."""

import jax

from jax_metal_ops.ops.arguments import Arguments
from jax_metal_ops.ops.preview_conv import plan, reference
from jax_metal_ops.runtime.choice import Implementation
from jax_metal_ops.runtime.op import Op
from jax_metal_ops.runtime.rows import Rows

MAX_TAPS = 16
# Rows and channels are counted in 32 bits.
_MAX_AXIS = 2**30


def preview_conv(
    x: jax.Array,
    weight: jax.Array,
    right_weight: jax.Array,
    state: jax.Array,
    *,
    valid: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`silu(causal conv over [state | x] + Σ_d right_weight[:, d-1] * x[t+d])`, in float32.

    Rows past the end of the block count as zero. The state is only read.

    Args:
        x: [B,T,C], one block.
        weight: [C,W] with W from 1 to 16. The last tap meets the current row.
        right_weight: [C,W-1], for the rows that follow, nearest first.
        state: [B,W-1,C], the inputs before the block, oldest first.
        valid: [B,T] booleans. A row that is not valid outputs zero, and is zero to the others.
        implementation: "metal", "cuda", "emulator", "xla", or None for the default.

    Returns:
        An array with `x`'s shape and dtype.
    """
    check = Arguments("preview_conv")
    x = check.floats("x", x, "B T C")
    weight = check.floats("weight", weight, "C W")
    radius = weight.shape[1] - 1
    if not 0 <= radius < MAX_TAPS:
        check.refuse("weight", f"have 1 to {MAX_TAPS} taps", radius + 1)
    if max(x.shape[1:]) > _MAX_AXIS:
        check.refuse("x", "have at most 2**30 rows and channels", list(x.shape))
    arrays = {
        "x": x,
        "weight": weight,
        "right_weight": check.floats("right_weight", right_weight, f"C {radius}"),
        "state": check.floats("state", state, f"B {radius} C"),
        "valid": None if valid is None else check.booleans("valid", valid, "B T"),
    }
    return _OP(arrays, implementation)


_OP = Op(
    "preview_conv",
    reference.preview_conv,
    plan.forward,
    plan.backward,
    rows=Rows("x state valid", batch_axis=True),
)
