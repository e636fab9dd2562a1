"""The launches of a dense layer: a GEMV for a few rows, and otherwise a GEMM."""

import math

import jax
import numpy as np

from jax_metal_ops._sizes import LANES, ceil_div, next_power_of_two, round_up
from jax_metal_ops.ops.gemm import GemmOperand, GemmPlanner, as_matrix
from jax_metal_ops.ops.launch import gradient_buffers, pack_width, sum_rows
from jax_metal_ops.ops.packed.array import Weights
from jax_metal_ops.ops.packed.plan import PackedBuffer, packed_gemv, weights_input
from jax_metal_ops.runtime.device import TileTable
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

_GEMV_ROWS = 8

_THREADS = 128
_ACROSS = 16
# With transposed weights, each of a simdgroup's sums needs a lane to store it.
_TRANSPOSED_COLUMNS = LANES // _GEMV_ROWS
# The most sums, and packs of weights in flight, that a thread holds.
_SUMS = TileTable(simdgroup=32, nvidia=64)
_LOADS = TileTable(simdgroup=4, nvidia=8)
# Threadgroups per core that keep memory busy.
_RESIDENT = 4
_SHORTEST_SPLIT = 512


def _gemv(
    planner: GemmPlanner, out: Buffer, x: Buffer, weights: GemmOperand, bias: jax.Array | None
) -> None:
    """out = x @ weights + bias."""
    assert isinstance(weights.buffer, Buffer)
    device = planner.plan.target.device
    (rows, inner), columns = x.shape, weights.columns
    padded_rows = next_power_of_two(rows)
    if weights.transposed:
        inner_pack, own_columns = pack_width(weights.buffer, inner), _TRANSPOSED_COLUMNS
        strip, step = _THREADS // LANES * own_columns, LANES * inner_pack
    else:
        inner_pack = math.gcd(_LOADS[device], inner)
        own_columns = pack_width(weights.buffer, columns, _SUMS[device] // padded_rows)
        strip, step = _ACROSS * own_columns, _THREADS // _ACROSS * inner_pack

    strips = ceil_div(columns, strip)
    splits = max(min(planner.cores * _RESIDENT // strips, inner // _SHORTEST_SPLIT), 1)

    def write(parts: Buffer) -> None:
        shader = Shader(
            "gemm/gemv",
            T=x.dtype,
            Weight=weights.buffer.dtype,
            Bias=weights.buffer.dtype if bias is None else bias.dtype,
            Out=parts.dtype,
            THREADS=_THREADS,
            ROWS=padded_rows,
            INNER_PACK=inner_pack,
            COLUMNS=own_columns,
            ACROSS=_ACROSS,
        )
        planner.plan.launch(
            shader,
            "gemv_transposed" if weights.transposed else "gemv",
            groups=splits * strips,
            threads=_THREADS,
            resident_groups=_RESIDENT,
            x=x,
            weights=weights.buffer,
            bias=bias,
            out=parts,
            params={
                "rows": rows,
                "inner": inner,
                "columns": columns,
                "split_length": round_up(ceil_div(inner, splits), step),
                "strips": strips,
                "has_bias": bias is not None,
            },
        )

    planner.split_k(out, splits, write)


def _project(
    planner: GemmPlanner,
    out: Buffer,
    x: Buffer,
    weights: GemmOperand,
    bias: jax.Array | None = None,
) -> None:
    if out.size == 0:
        return
    is_few = x.shape[0] <= _GEMV_ROWS
    if is_few and not isinstance(weights.buffer, PackedBuffer):
        _gemv(planner, out, x, weights, bias)
    elif is_few and isinstance(weights.buffer, PackedBuffer) and weights.transposed:
        packed_gemv(planner.plan, out, x, weights.buffer, bias)
    else:
        planner.multiply(out, GemmOperand(x), weights, bias=bias)


def _sum_over_tokens(plan: Plan, out: Buffer, tokens: Buffer) -> None:
    """A first pass takes several tokens as one long row, which gives more threadgroups work."""
    together = math.gcd(tokens.shape[0], 64)
    if together > 1 and tokens.shape[0] >= 2048:
        partial = plan.scratch((together, out.size), np.float32)
        sum_rows(plan, partial, tokens)
        tokens = partial
    sum_rows(plan, out, tokens)


def forward(
    plan: Plan,
    needs: frozenset[str],
    *,
    x: jax.Array,
    kernel: Weights,
    bias: jax.Array | None,
    transpose_kernel: bool,
) -> tuple[Buffer, None]:
    weights = GemmOperand(weights_input(plan, kernel), transpose_kernel)
    out = plan.output((*x.shape[:-1], weights.columns), x.dtype)
    _project(GemmPlanner(plan, x.dtype), as_matrix(plan, out), as_matrix(plan, x), weights, bias)
    return out, None


def backward(
    plan: Plan,
    needs: frozenset[str],
    out: jax.Array,
    saved: None,
    d_out: jax.Array,
    *,
    x: jax.Array,
    kernel: Weights,
    bias: jax.Array | None,
    transpose_kernel: bool,
) -> Gradients:
    gradients = gradient_buffers(plan, needs, x=x, kernel=kernel, bias=bias)
    planner = GemmPlanner(plan, x.dtype)
    dy = as_matrix(plan, d_out)
    if d_x := gradients["x"]:
        weights = GemmOperand(weights_input(plan, kernel), transpose_kernel)
        _project(planner, as_matrix(plan, d_x), dy, weights.T)
    if d_kernel := gradients["kernel"]:
        inputs = as_matrix(plan, x)
        a, b = (dy, inputs) if transpose_kernel else (inputs, dy)
        planner.multiply(d_kernel, GemmOperand(a).T, GemmOperand(b))
    if d_bias := gradients["bias"]:
        _sum_over_tokens(plan, d_bias, dy)
    return gradients
