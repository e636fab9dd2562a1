"""The launches of the preview convolution."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import ceil_div, previous_power_of_two
from jax_metal_ops.ops.launch import gradient_buffers, pack_width, sum_rows
from jax_metal_ops.runtime.device import TileTable
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

_THREADS = 128
_TIME_TILE = 32
# How many weights a lane may hold. Its windows and sums grow in proportion.
_WEIGHTS_PER_LANE = TileTable(
    simdgroup={"forward": 16, "backward": 16},
    nvidia={"forward": 32, "backward": 16},
)


def _time_tiles(x: jax.Array) -> int:
    return x.shape[0] * ceil_div(x.shape[1], _TIME_TILE)


def _launch(plan: Plan, direction: str, inputs: dict[str, Any], **arguments: Any) -> None:
    x, radius = inputs["x"], inputs["state"].shape[1]
    _, length, channels = x.shape
    affordable = max(_WEIGHTS_PER_LANE[plan.target.device][direction] // (2 * radius + 1), 1)
    pack = pack_width(x, channels, previous_power_of_two(affordable))
    shader = Shader(
        "preview/conv",
        T=x.dtype,
        Weight=inputs["weight"].dtype,
        RightWeight=inputs["right_weight"].dtype,
        State=inputs["state"].dtype,
        MASKED=inputs["valid"] is not None,
        RADIUS=radius,
        PACK=pack,
        TIME_TILE=_TIME_TILE,
        THREADS=_THREADS,
    )
    plan.launch(
        shader,
        f"preview_conv_{direction}",
        groups=_time_tiles(x) * ceil_div(channels, _THREADS * pack),
        threads=_THREADS,
        shape={"length": length, "channels": channels},
        **inputs,
        **arguments,
    )


def forward(plan: Plan, needs: frozenset[str], **inputs: Any) -> tuple[Buffer, None]:
    out = plan.output_like(inputs["x"])
    _launch(plan, "forward", inputs, out=out)
    return out, None


def backward(
    plan: Plan, needs: frozenset[str], out: jax.Array, saved: None, d_out: jax.Array, **inputs: Any
) -> Gradients:
    gradients = gradient_buffers(plan, needs, **inputs)
    summed = {name: sums for name in ("weight", "right_weight") if (sums := gradients[name])}
    tiles = _time_tiles(d_out)
    parts = {name: plan.scratch((tiles, sums.size), jnp.float32) for name, sums in summed.items()}
    _launch(
        plan,
        "backward",
        inputs,
        d_out=d_out,
        d_x=gradients["x"],
        d_state=gradients["state"],
        weight_parts=parts.get("weight"),
        right_weight_parts=parts.get("right_weight"),
        needs={name: name in needs for name in ("x", "weight", "right_weight", "state")},
    )
    for name, sums in summed.items():
        sum_rows(plan, sums, parts[name])
    return gradients
