"""The launches of the short convolutions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import ceil_div, previous_power_of_two, round_up
from jax_metal_ops.ops.documents.plan import find_documents
from jax_metal_ops.ops.launch import dtype_or_float32, gradient_buffers, sum_rows
from jax_metal_ops.runtime.device import TileTable
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

_THREADS = 128


class _TimeTiling(NamedTuple):
    # The most floats in a thread's window: taps times channels.
    window: int
    # How many tokens a thread loads before it uses the first.
    unroll: int
    # A time tile is as long as it can be while this many threads have work, within these bounds.
    busy_threads: int
    shortest: int
    longest: int


# Backward time tiles are longer, since each writes a part of the weight's gradient.
_TILINGS = TileTable(
    simdgroup={
        "forward": _TimeTiling(16, 4, 2**15, 8, 32),
        "backward": _TimeTiling(16, 2, 2**15, 32, 256),
    },
    nvidia={
        "forward": _TimeTiling(16, 8, 2**18, 8, 32),
        "backward": _TimeTiling(16, 4, 2**18, 32, 256),
    },
)


class _Launch:
    """One pass over the tokens: how they are divided among threads, and what both kernels take."""

    def __init__(
        self,
        plan: Plan,
        direction: str,
        *,
        gated: bool,
        x: jax.Array,
        weight: jax.Array,
        state: jax.Array | None,
        segment_ids: jax.Array | None,
        bias: jax.Array | None = None,
        activation: str | None = None,
    ) -> None:
        (batch, length, _), (channels, taps) = x.shape, weight.shape
        tiling = _TILINGS[plan.target.device][direction]
        fitting = previous_power_of_two(tiling.window // taps)
        pack = math.gcd(fitting, 16 // x.dtype.itemsize, channels)
        # The gated form loads three packs for each token.
        unroll = tiling.unroll // 2 if gated else tiling.unroll
        tokens = batch * length * (channels // pack) // tiling.busy_threads
        tile_length = round_up(min(max(tokens, tiling.shortest), tiling.longest), unroll)
        time_tiles = ceil_div(length, tile_length)
        documents, extents = find_documents(plan, segment_ids)

        self.time_tiles = batch * time_tiles
        self.constants = {
            "T": x.dtype,
            "Weight": weight.dtype,
            "Bias": dtype_or_float32(bias),
            "TAPS": taps,
            "PACK": pack,
            "THREADS": _THREADS,
            "UNROLL_TOKENS": unroll,
            "GATED": gated,
            "SILU": activation == "silu",
            "HAS_BIAS": bias is not None,
            "HAS_STATE": state is not None and taps > 1,
            "PACKED": segment_ids is not None,
        }
        self.arguments: dict[str, Any] = {
            "groups": ceil_div(self.time_tiles * (channels // pack), _THREADS),
            "threads": _THREADS,
            "resident_groups": 4,
            "x": x,
            "weight": weight,
            "bias": bias,
            "state": state,
            "documents": documents,
            "extents": extents,
            "sizes": {
                "batch": batch,
                "length": length,
                "channels": channels,
                "time_tiles": time_tiles,
                "tile_length": tile_length,
            },
        }


def forward(plan: Plan, needs: frozenset[str], **inputs: Any) -> tuple[tuple[Buffer, Buffer], None]:
    x, (channels, taps) = inputs["x"], inputs["weight"].shape
    out = plan.output((*x.shape[:2], channels), x.dtype)
    final_state = plan.output((x.shape[0], taps - 1, channels), x.dtype)
    launch = _Launch(plan, "forward", **inputs)
    shader = Shader("conv/forward", **launch.constants)
    plan.launch(shader, "conv_forward", out=out, final_state=final_state, **launch.arguments)
    return (out, final_state), None


def backward(
    plan: Plan,
    needs: frozenset[str],
    outputs: tuple[jax.Array, jax.Array],
    saved: None,
    cotangents: tuple[jax.Array, jax.Array | None],
    **inputs: Any,
) -> Gradients:
    d_out, d_final_state = cotangents
    names = ("x", "weight", "bias", "state")
    gradients = gradient_buffers(plan, needs, **{name: inputs.get(name) for name in names})
    launch = _Launch(plan, "backward", **inputs)
    summed = {name: out for name in ("weight", "bias") if (out := gradients[name])}
    tiles = launch.time_tiles
    parts = {name: plan.scratch((tiles, out.size), jnp.float32) for name, out in summed.items()}
    has_d_final = d_final_state is not None and d_final_state.size > 0
    plan.launch(
        Shader("conv/backward", HAS_D_FINAL=has_d_final, **launch.constants),
        "conv_backward",
        d_out=d_out,
        d_final_state=d_final_state,
        d_x=gradients["x"],
        d_weight_parts=parts.get("weight"),
        d_bias_parts=parts.get("bias"),
        d_state=gradients["state"],
        needs={name: name in needs for name in names},
        **launch.arguments,
    )
    for name, out in summed.items():
        sum_rows(plan, out, parts[name])
    return gradients
