"""Plans kernels in which each thread holds a slice of a row: shaders/lib/row_slice.h."""

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import ceil_div
from jax_metal_ops.ops.launch import pack_width
from jax_metal_ops.runtime.device import TileTable
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

THREADS = 256
# Columns are counted in 32 bits.
MAX_WIDTH = 2**30
# The most elements of a row that one thread keeps in registers, and the most packs.
_MOST_ELEMENTS = TileTable(simdgroup=16, nvidia=32)
_MOST_PACKS = 8
# Threadgroups enough to fill the GPU a few times. Each writes a row of a weight's gradient.
_MOST_PARTS = TileTable(simdgroup=256, nvidia=1024)
# With fewer rows per thread, writing that part would cost as much as the work that made it.
_FEWEST_ROWS = 4


def row_layout(plan: Plan, x: jax.Array, width: int | None = None) -> dict[str, int]:
    """The constants of a `row_slice::Layout` for x's last axis, or for runs of `width` in it."""
    width = width or x.shape[-1]
    pack = pack_width(x, width)
    packs = width // pack
    most = min(_MOST_ELEMENTS[plan.target.device] // pack, _MOST_PACKS)
    # Two packs per thread or more keep enough loads in flight.
    row_threads = 1
    while row_threads < THREADS and (packs >= 4 * row_threads or packs > most * row_threads):
        row_threads *= 2
    held = min(ceil_div(packs, row_threads), most)
    return {
        "WIDTH": width,
        "PACK": pack,
        "PACKS": held,
        "ROW_THREADS": row_threads,
        "THREADS": THREADS,
    }


def rows_and_rounds(shader: Shader, x: jax.Array) -> tuple[int, int]:
    """A round is as many rows as one threadgroup holds at once."""
    rows = x.size // x.shape[-1]
    return rows, ceil_div(rows, THREADS // shader.constants["ROW_THREADS"])


def norm_constants(eps: float, zero_centered: bool) -> dict[str, float]:
    """The shaders' `rms::Params`."""
    return {"eps": eps, "weight_offset": float(zero_centered)}


def split_weight_gradient(
    plan: Plan, rounds: int, d_weight: Buffer | None, rows_per_round: int = 1
) -> tuple[int, int, Buffer | None]:
    """Threadgroups, the rounds that each takes, and scratch for their parts of `d_weight`."""
    if d_weight is None:
        return rounds, 1, None
    steps = max(
        ceil_div(rounds, _MOST_PARTS[plan.target.device]), ceil_div(_FEWEST_ROWS, rows_per_round)
    )
    groups = ceil_div(rounds, steps)
    return groups, steps, plan.scratch((groups, d_weight.size), jnp.float32)
