"""Launches shaders/windows.metal for gathers, scatters and dynamic slices."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops._sizes import ceil_div
from jax_metal_ops.fusion.glue import is_float, rivals
from jax_metal_ops.fusion.graph import Node
from jax_metal_ops.fusion.recording import Recording
from jax_metal_ops.fusion.view import View
from jax_metal_ops.runtime.plan import Buffer
from jax_metal_ops.runtime.shader import Shader

_THREADS = 256
_MODES = jax.lax.GatherScatterMode


def _layout(
    whole: Buffer,
    indices: Buffer,
    windows: Buffer,
    window_axes: Sequence[int],
    collapsed: Sequence[int],
    indexed: Sequence[int],
    batching: Mapping[int, int],
) -> list[int]:
    """In XLA's terms, with `batching` from the indices' batching axes to the array's."""
    strides = View.dense(whole.shape).strides
    spanned = [a for a in range(len(whole.shape)) if a not in (*collapsed, *batching.values())]
    spans = dict(zip(window_axes, spanned, strict=True))
    index_axes = enumerate(View.dense(indices.shape[:-1]).strides)
    layout = []
    for axis, length in enumerate(windows.shape):
        if axis in spans:
            layout += [length, strides[spans[axis]], 0]
        else:
            index_axis, index_stride = next(index_axes)
            stride = strides[batching[index_axis]] if index_axis in batching else 0
            layout += [length, stride, index_stride]
    widths = {own: windows.shape[axis] for axis, own in spans.items()}
    for axis in indexed:
        layout += [strides[axis], whole.shape[axis] - widths.get(axis, 1)]
    return layout


def _filler(node: Node) -> Any:
    if node.params["fill_value"] is not None:
        return node.params["fill_value"]
    dtype = node.outputs[0].dtype
    if is_float(dtype) or dtype.kind == "b":
        return jnp.nan
    return jnp.iinfo(dtype).min or jnp.iinfo(dtype).max


def copy_windows(
    plan: Recording, node: Node, whole: Buffer, indices: Buffer, windows: Buffer
) -> None:
    """Fills `windows` from `whole`, or `whole` from `windows` if the node is an update."""
    numbers: Any = node.params.get("dimension_numbers")
    mode = node.params.get("mode")
    axes: Any
    arguments: dict[str, Any]
    if node.name == "gather":
        batching = zip(
            numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True
        )
        axes = (
            numbers.offset_dims,
            numbers.collapsed_slice_dims,
            numbers.start_index_map,
            dict(batching),
        )
        arguments = {"clamps": mode is not _MODES.FILL_OR_DROP, "filler": _filler(node)}
    elif node.name == "scatter":
        batching = zip(
            numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True
        )
        indexed = numbers.scatter_dims_to_operand_dims
        axes = numbers.update_window_dims, numbers.inserted_window_dims, indexed, dict(batching)
        arguments = {"clamps": mode is _MODES.CLIP, "rivals": rivals(node)}
    else:
        axes = range(len(whole.shape)), (), range(len(whole.shape)), {}
        arguments = {"clamps": True, "filler" if node.name == "dynamic_slice" else "rivals": 0}

    with plan.step():
        plan.launch(
            Shader(
                "windows",
                T=whole.dtype,
                RANK=len(windows.shape),
                COMPONENTS=indices.shape[-1],
                THREADS=_THREADS,
            ),
            "gather_windows" if "filler" in arguments else "scatter_windows",
            groups=ceil_div(windows.size, _THREADS),
            threads=_THREADS,
            whole=whole,
            indices=indices,
            windows=windows,
            layout=_layout(whole, indices, windows, *axes),
            count=windows.size,
            **arguments,
        )
