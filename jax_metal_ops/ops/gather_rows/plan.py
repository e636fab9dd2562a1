"""The launches of shaders/gather/gather_rows.metal."""

from typing import Any

import jax
import numpy as np

from jax_metal_ops._sizes import ceil_div, next_power_of_two
from jax_metal_ops.ops.launch import pack_width
from jax_metal_ops.ops.packed.array import Weights
from jax_metal_ops.ops.packed.plan import PackedBuffer, unpack_rows, weights_input
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

_THREADS = 128
_WAYS = 8
_BATCH = 32


class _Launcher:
    def __init__(self, plan: Plan, table: jax.Array | Buffer) -> None:
        self.plan = plan
        self.width = table.shape[1]
        pack = pack_width(table, self.width)
        self.across = min(next_power_of_two(self.width // pack), _THREADS)
        self.shader = Shader(
            "gather/gather_rows",
            T=table.dtype,
            PACK=pack,
            ACROSS=self.across,
            THREADS=_THREADS,
            WAYS=_WAYS,
            BATCH=_BATCH,
        )
        # Sorting never touches the table, so one build of it serves them all.
        neutral = {"T": np.float32, "PACK": 1, "ACROSS": 1}
        self.sorter = Shader("gather/gather_rows", **self.shader.constants | neutral)

    def each_row(self, kernel: str, total: int, **arguments: Any) -> None:
        groups = ceil_div(total * self.across, _THREADS)
        self.plan.launch(
            self.shader, kernel, groups=groups, threads=_THREADS, width=self.width, **arguments
        )

    def each_item(self, kernel: str, total: int, **arguments: Any) -> None:
        groups = ceil_div(total, _THREADS)
        self.plan.launch(self.sorter, kernel, groups=groups, threads=_THREADS, **arguments)


def forward(
    plan: Plan, needs: frozenset[str], *, table: Weights, indices: jax.Array
) -> tuple[Buffer, None]:
    (rows, width), count = table.shape, indices.size
    out = plan.output((*indices.shape, width), table.dtype)
    if isinstance(source := weights_input(plan, table), PackedBuffer):
        unpack_rows(plan, out, source, indices)
    else:
        _Launcher(plan, source).each_row(
            "gather_rows",
            count,
            moved_bytes=2 * out.nbytes,
            table=source,
            indices=indices,
            out=out,
            rows=rows,
            count=count,
        )
    return out, None


def _sorted_uses(launcher: _Launcher, indices: jax.Array, rows: int) -> Buffer:
    count = indices.size
    uses, spare = (launcher.plan.scratch((count, 2), np.int32) for _ in range(2))
    launcher.each_item("sort_uses", count, indices=indices, sorted=uses, rows=rows, count=count)
    length = _BATCH
    while length < count:
        launcher.each_item("merge_uses", count, runs=uses, merged=spare, length=length, count=count)
        uses, spare, length = spare, uses, length * _WAYS
    return uses


def backward(
    plan: Plan,
    needs: frozenset[str],
    out: jax.Array,
    saved: None,
    d_out: jax.Array,
    *,
    table: jax.Array,
    indices: jax.Array,
) -> Gradients:
    (rows, width), count = table.shape, indices.size
    launcher = _Launcher(plan, table)
    uses = _sorted_uses(launcher, indices, rows)
    starts = plan.scratch((rows + 1,), np.int32)
    launcher.each_item("find_uses", rows + 1, uses=uses, starts=starts, rows=rows, count=count)

    batch_sums = plan.scratch((count // _BATCH, width), np.float32)
    summands = {"d_out": d_out, "uses": uses, "batch_sums": batch_sums}
    launcher.each_row("sum_batches", count // _BATCH, count=count, **summands)
    d_table = plan.output_like(table)
    launcher.each_row("sum_uses", rows, starts=starts, d_table=d_table, rows=rows, **summands)
    return {"table": d_table}
