"""Specialises attention's tiled kernels for one call, and launches them with what they share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_metal_ops._sizes import FRAGMENT, ceil_div, round_up
from jax_metal_ops.ops.attention.dropout import Dropout
from jax_metal_ops.ops.attention.inputs import Inputs, Options
from jax_metal_ops.ops.attention.tiles import Pass, Tiles, choose_tiles, fit_memory
from jax_metal_ops.ops.launch import dtype_or_float32
from jax_metal_ops.runtime.plan import Plan
from jax_metal_ops.runtime.shader import Shader

AXES = ("batch", "head", "query", "key")
# Each head's lse and delta are padded to a multiple of this many tokens, which every BC divides.
LSE_TOKENS = 64
# A score's threefry hash is about 80 integer instructions. This allows for slow shifts.
_DROPOUT_FLOPS = 400


class TiledKernel(NamedTuple):
    name: str
    shader: Shader
    tiles: Tiles
    # How many threadgroups share the columns of one block of results.
    parts: int


class Launcher:
    """One call's plan, arguments and sizes."""

    def __init__(self, plan: Plan, inputs: Inputs, options: Options) -> None:
        self.plan, self.inputs, self.options = plan, inputs, options
        self.batch, self.queries, self.heads, self.qk_dim = inputs.query.shape
        _, self.keys, self.kv_heads, self.vo_dim = inputs.value.shape
        # The length of the batch x KV head axis.
        self.bh_count = self.batch * self.kv_heads
        # Under GQA, this many query heads, and so this many query rows, attend to one KV head.
        self.gqa_factor = self.heads // self.kv_heads
        self.query_rows = self.queries * self.gqa_factor
        self.itemsize = inputs.query.dtype.itemsize
        self.sink_dtype = dtype_or_float32(inputs.sinks)
        changes_scores = inputs.has_additive_mask or options.softcap is not None
        self.scale_first = changes_scores or not 1e-6 < options.scale < 1e6
        # attention::Params, in shaders/attention/params.h.
        self.params = {
            "batch": self.batch,
            "queries": self.queries,
            "keys": self.keys,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "lse_stride": round_up(self.queries, LSE_TOKENS),
            "scale": options.scale,
            "softcap": options.softcap or 0,
            "bias": strides_of((1,) * 4 if inputs.bias is None else inputs.bias.shape),
            "mask": strides_of((1,) * 4 if inputs.mask is None else inputs.mask.shape),
        }
        # The parameters that `extent_of` takes, in shaders/attention/mask_rules.h.
        self.mask_rules: dict[str, Any] = {
            "query_seq_lengths": inputs.query_seq_lengths,
            "key_value_seq_lengths": inputs.key_value_seq_lengths,
            "query_offset": inputs.query_offset,
            "rules": {
                "queries": self.queries,
                "keys": self.keys,
                "window_left": options.local_window_size[0],
                "window_right": options.local_window_size[1],
                "causal_block_size": options.causal_block_size,
                "offset_count": 0 if inputs.query_offset is None else inputs.query_offset.size,
                "is_causal": options.is_causal,
                "has_query_seq_lengths": inputs.query_seq_lengths is not None,
                "has_key_value_seq_lengths": inputs.key_value_seq_lengths is not None,
            },
        }
        # attention::DropoutParams, in shaders/attention/dropout.h.
        dropout = options.dropout or Dropout(rate=0, is_broadcast=True, is_wide=False)
        mask_shape = dropout.mask_shape(self.batch, self.heads, self.queries, self.keys)
        self.dropout_params = {
            "strides": strides_of(mask_shape),
            "threshold": dropout.threshold,
            "scale": dropout.scale,
            "is_wide": dropout.is_wide,
        }

    def tiles(self, kind: Pass) -> Tiles:
        target, dim = self.plan.target, max(self.qk_dim, self.vo_dim)
        has_options = self.scale_first or self.options.dropout is not None
        return choose_tiles(target.device, kind, dim, self.itemsize, has_options, target.tuned)

    def specialise(
        self,
        stem: str,
        tiles: Tiles,
        *,
        qk_result: bool = False,
        vo_result: bool = False,
        stages_k_alone: bool = False,
        **constants: Any,
    ) -> TiledKernel:
        """`qk_result` says that the kernel computes dQ or dK, and `vo_result` says O or dV."""
        qk_dim, vo_dim, inputs = self.qk_dim, self.vo_dim, self.inputs
        qk_columns = tiles.part_columns(qk_dim) if qk_result else round_up(qk_dim, FRAGMENT)
        vo_columns = tiles.part_columns(vo_dim) if vo_result else round_up(vo_dim, FRAGMENT)
        staged = round_up(qk_dim, qk_columns) + round_up(vo_dim, vo_columns)
        tiles = fit_memory(tiles, qk_columns if stages_k_alone else staged, self.itemsize)
        shader = Shader(
            f"attention/{stem}",
            self.plan.target.device.for_operands(self.itemsize),
            T=inputs.query.dtype,
            Bias=dtype_or_float32(inputs.bias),
            QK_DIM=qk_dim,
            VO_DIM=vo_dim,
            QK_COLUMNS=qk_columns,
            VO_COLUMNS=vo_columns,
            ROWS=tiles.rows,
            SIMDGROUPS=tiles.simdgroups,
            BC=tiles.bc,
            STAGES=tiles.stages,
            SWIZZLED=tiles.swizzled,
            REGISTER_COLUMNS=tiles.register_columns,
            ACCUMULATORS=tiles.accumulators,
            HAS_PADDING=inputs.segment_ids is not None,
            HAS_BIAS=inputs.bias is not None,
            HAS_MASK=inputs.mask is not None,
            HAS_GROUPS=inputs.group_ids is not None,
            HAS_SOFTCAP=self.options.softcap is not None,
            HAS_DROPOUT=self.options.dropout is not None,
            SCALE_FIRST=self.scale_first,
            **constants,
        )
        parts = max(ceil_div(qk_dim, qk_columns), ceil_div(vo_dim, vo_columns))
        return TiledKernel(f"attention_{stem}", shader, tiles, parts)

    def query_blocks(self, tiles: Tiles) -> int:
        return self.bh_count * ceil_div(self.query_rows, tiles.br)

    def costs(
        self, tiles: Tiles, bh_count: int, flops: int, other_flops: int = 0
    ) -> dict[str, Any]:
        """`Plan.launch`'s, for a kernel that spends these on each score."""
        rows = bh_count * round_up(self.query_rows, tiles.rows)
        most = mean = min(self.keys, self.options.key_range + tiles.br)
        if self.options.lookahead == 0 and self.inputs.query_offset is None:
            rising = min(most, self.queries)
            mean = min(
                most, most - rising * (2 * most - rising) // (2 * self.queries or 1) + tiles.bc // 2
            )
        # The longest threadgroups run together, and set a dispatch's pace.
        return {"flops": rows * mean * flops, "paced_flops": rows * most * (flops + other_flops)}

    def launch(
        self,
        kernel: TiledKernel,
        *,
        groups: int,
        inner: int,
        results: int,
        bh_count: int = 0,
        **arguments: Any,
    ) -> None:
        """Launches a kernel whose products for S and dP sum over `inner` columns in all.

        Each part repeats those, and computes its share of the `results` columns. `bh_count` is
        given if the kernel covers only a slice of the batch x KV head axis.
        """
        dropout_flops = 0 if self.options.dropout is None else _DROPOUT_FLOPS * kernel.parts
        flops = 2 * (kernel.parts * inner + results)
        self.plan.launch(
            kernel.shader,
            kernel.name,
            groups=groups * kernel.parts,
            threads=kernel.tiles.threads,
            **self.costs(kernel.tiles, bh_count or self.bh_count, flops, dropout_flops),
            resident_groups=kernel.tiles.resident_groups,
            query=self.inputs.query,
            key=self.inputs.key,
            value=self.inputs.value,
            bias=self.inputs.bias,
            mask=self.inputs.mask,
            group_ids=self.inputs.group_ids,
            params=self.params,
            dropout_key=self.inputs.dropout_key,
            dropout_params=self.dropout_params,
            **arguments,
        )


def strides_of(shape: Sequence[int], order: Sequence[int] = range(4)) -> dict[str, int]:
    """The strides of a [B,H,T,S] array stored in `order`. An axis of length 1 is broadcast."""
    return {
        AXES[axis]: 0 if shape[axis] == 1 else math.prod(shape[a] for a in order[place + 1 :])
        for place, axis in enumerate(order)
    }
