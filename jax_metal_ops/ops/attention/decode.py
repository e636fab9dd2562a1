"""The forward pass for a few queries: Flash-Decoding (Dao et al. 2023), with split-K over keys."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import LANES, ceil_div, next_power_of_two, previous_power_of_two
from jax_metal_ops.ops.attention.launcher import Launcher
from jax_metal_ops.ops.launch import dtype_or_float32, pack_width
from jax_metal_ops.runtime.device import TileTable
from jax_metal_ops.runtime.plan import Buffer
from jax_metal_ops.runtime.shader import Shader

# With more query rows for each KV head, arithmetic sets the pace, and the tiled kernel is faster.
VECTOR_ROWS = 16
# A cache this short is read in less time than a second dispatch would take.
_UNSPLIT_KEYS = 128
_MIN_SPLIT = 32
_SIMDGROUPS = 4
_COMBINE_THREADS = 128


class _Budget(NamedTuple):
    # A lane's registers for Q, O and the keys and values in flight. Addresses and scores take more.
    registers: int
    # The keys are split until there are about this many threadgroups: a few for each that fits.
    groups: int
    most_splits: int
    resident_groups: int


_BUDGETS = TileTable(simdgroup=_Budget(92, 384, 64, 1), nvidia=_Budget(104, 1584, 128, 3))

# Kernel parameters, by name, that several launches share.
Buffers = dict[str, Any]


def epilogue(
    out: Buffer,
    stats: Buffer | None,
    residual: Buffer | None = None,
    sinks: jax.Array | None = None,
) -> Buffers:
    """The parameters of a forward kernel's epilogue."""
    optional = {"stats": stats, "residual": residual, "sinks": sinks}
    return {"out": out, **optional, "has": {name: x is not None for name, x in optional.items()}}


def suits_vector_kernel(call: Launcher) -> bool:
    inputs = call.inputs
    by_token = (inputs.segment_ids, inputs.group_ids, inputs.dropout_key)
    return call.query_rows <= VECTOR_ROWS and all(x is None for x in by_token)


def vector_attention(call: Launcher, results: Buffers) -> None:
    """Launches shaders/attention/decode.metal, which says what its sizes mean."""
    inputs, budget = call.inputs, _BUDGETS[call.plan.target.device]
    pack = pack_width(inputs.query, call.qk_dim, call.vo_dim)
    # Eight columns for each lane, until a head needs the whole simdgroup.
    subgroup = min(max(next_power_of_two(ceil_div(max(call.qk_dim, call.vo_dim), 8)), 8), LANES)
    qk, vo = (ceil_div(dim, subgroup * pack) * pack for dim in (call.qk_dim, call.vo_dim))
    per_key = ceil_div((qk + vo) * call.itemsize, 4)
    rows = previous_power_of_two((budget.registers - per_key) // (qk + vo))
    rows = min(rows, next_power_of_two(call.query_rows), 4)
    keys = min(
        previous_power_of_two((budget.registers - rows * (qk + vo)) // per_key), subgroup // rows, 4
    )
    row_groups = min(next_power_of_two(ceil_div(call.query_rows, rows)), _SIMDGROUPS)
    blocks = call.bh_count * ceil_div(call.query_rows, rows * row_groups)
    reach = min(call.keys, call.options.key_range + call.queries)
    splits = min(budget.groups // blocks, budget.most_splits, reach // _MIN_SPLIT)

    def attend(results: Buffers, splits: int) -> None:
        shader = Shader(
            "attention/decode",
            T=inputs.query.dtype,
            Bias=dtype_or_float32(inputs.bias),
            Out=results["out"].dtype,
            Sink=call.sink_dtype,
            QK_DIM=call.qk_dim,
            VO_DIM=call.vo_dim,
            PACK=pack,
            Word=jnp.uint32 if pack * call.itemsize >= 4 else jnp.uint16,
            SUBGROUP=subgroup,
            ROWS=rows,
            KEYS=keys,
            SIMDGROUPS=_SIMDGROUPS,
        )
        call.plan.launch(
            shader,
            "attention_decode",
            groups=blocks * splits,
            threads=_SIMDGROUPS * LANES,
            flops=2 * call.bh_count * call.query_rows * reach * (call.qk_dim + call.vo_dim),
            resident_groups=budget.resident_groups,
            query=inputs.query,
            key=inputs.key,
            value=inputs.value,
            bias=inputs.bias,
            mask=inputs.mask,
            params=call.params,
            options={
                "splits": splits,
                "row_groups": row_groups,
                "has_bias": inputs.bias is not None,
                "has_mask": inputs.mask is not None,
            },
            **call.mask_rules,
            **results,
        )

    split_keys(call, attend, results, splits if reach > _UNSPLIT_KEYS else 1)


def split_keys(
    call: Launcher, attend: Callable[[Buffers, int], None], results: Buffers, splits: int
) -> None:
    """A few queries cannot fill the GPU, so `attend` takes slices of the keys, to be combined."""
    if splits <= 1:
        attend(results, 1)
        return
    plan, rows = call.plan, call.inputs.query.shape[:3]
    partial_out = plan.scratch((*rows, splits, call.vo_dim), jnp.float32)
    partial_stats = plan.scratch((*rows, splits, 2), jnp.float32)
    attend(epilogue(partial_out, partial_stats), splits)
    dtypes = {"T": results["out"].dtype, "Sink": call.sink_dtype}
    plan.launch(
        Shader("attention/combine", **dtypes, THREADS=_COMBINE_THREADS),
        "attention_combine",
        groups=math.prod(rows) * ceil_div(call.vo_dim, _COMBINE_THREADS),
        threads=_COMBINE_THREADS,
        partial_out=partial_out,
        partial_stats=partial_stats,
        splits=splits,
        heads=call.heads,
        vo_dim=call.vo_dim,
        **results,
    )
