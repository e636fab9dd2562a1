"""Launches the kernels of shaders/chain.metal."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_metal_ops._sizes import LANES, ceil_div
from jax_metal_ops.fusion.chain import SOURCES, Chain, bits, kind, opcode
from jax_metal_ops.fusion.glue import is_float
from jax_metal_ops.fusion.recording import Recording, region_of
from jax_metal_ops.fusion.view import View, merge_axes
from jax_metal_ops.runtime.plan import Buffer
from jax_metal_ops.runtime.shader import Shader

_THREADS = 256
_EACH_THREAD = 8
# The most terms that one thread adds up, which bounds both the rounding error and the wait.
_MOST_TERMS = 128
_COMBINERS = {"sum": "add", "prod": "mul"}


def _bytes_of(plan: Recording, region: int) -> Buffer:
    return Buffer((plan.region_sizes[region],), np.dtype(np.uint8), region)


def _launch(
    plan: Recording,
    kernel: str,
    chain: Chain,
    out: Buffer,
    out_view: View,
    combine: str,
    **arguments: Any,
) -> None:
    """`out_view` has the chain's shape."""
    views = [out_view, *(i.view for i in chain.instructions if i.view is not None)]
    first, *accesses = merge_axes(views)
    layout = [*first.shape, first.offset, *first.strides]
    regions, code = chain.regions, []
    for instruction in chain.instructions:
        operands = instruction.operands
        if instruction.view is not None:
            access = accesses.pop(0)
            slot = 0 if instruction.region is None else regions.index(instruction.region)
            operands = (len(layout), slot)
            layout += [access.offset, *access.strides]
        elif instruction.literal is not None:
            operands = (len(layout),)
            layout.append((instruction.literal + 2**31) % 2**32 - 2**31)
        code += [opcode(instruction.operation), kind(instruction.dtype), *operands]
        code += [0] * (3 - len(operands))

    shader = Shader(
        "chain",
        CODE=tuple(code),
        STEPS=len(chain.instructions),
        RANK=len(first.shape),
        OUT_KIND=kind(out.dtype),
        COMBINE=opcode(combine),
        THREADS=_THREADS,
        EACH_THREAD=_EACH_THREAD,
    )
    sources: list[Any] = [*(_bytes_of(plan, region) for region in regions), *[None] * SOURCES]
    plan.launch(
        shader,
        kernel,
        threads=_THREADS,
        flops=math.prod(chain.shape) * sum(bool(i.operands) for i in chain.instructions),
        out=_bytes_of(plan, region_of(out)),
        layout=layout,
        **{f"source{slot}": sources[slot] for slot in range(SOURCES)},
        **arguments,
    )


def write(plan: Recording, out: Buffer, chain: Chain, view: View | None = None) -> None:
    """Writes the chain's result to all of `out`, a whole region, or to a view of it."""
    count, dense = math.prod(chain.shape), View.dense(chain.shape)
    with plan.step() as step:
        groups = ceil_div(count, _THREADS * _EACH_THREAD)
        _launch(plan, "map_chain", chain, out, view or dense, "add", groups=groups, count=count)
    if view is None:
        elsewhere = {
            load.region
            for load in chain.instructions
            if load.view
            and not (load.view.is_dense and load.view.offset == 0 and load.dtype == out.dtype)
        }
        whole = {region for region in chain.regions if plan.region_sizes[region] == out.nbytes}
        step.overwritable = frozenset(whole - elsewhere)
        if chain.plain_load and step.overwritable:
            step.copies = (chain.regions[0], region_of(out))


def _identity(name: str, dtype: np.dtype) -> int:
    if name not in ("max", "min"):
        return bits({"sum": 0, "prod": 1, "and": -1, "or": 0}[name], dtype)
    if is_float(dtype):
        return bits(-np.inf if name == "max" else np.inf, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bits(low if name == "max" else high, dtype)


def reduce(plan: Recording, out: Buffer, chain: Chain, name: str, axes: Sequence[int]) -> None:
    """`name` is sum, prod, max, min, and or or. Floats are combined in float32."""
    kept = [axis for axis in range(len(chain.shape)) if axis not in axes]
    length = math.prod(chain.shape) // out.size
    inner = all(chain.shape[axis] == 1 for axis in kept if axes and axis > max(axes))
    most_sharers = _THREADS if inner or out.size < LANES else _THREADS // LANES
    sharers = min(most_sharers, 1 << (ceil_div(length, 4) - 1).bit_length())
    span = sharers * _MOST_TERMS
    parts = ceil_div(length, span)
    wide = np.dtype(np.float32) if is_float(out.dtype) else out.dtype
    results = out if parts == 1 else plan.scratch((out.size, parts), wide)
    chain = chain.moved("transpose", (*kept, *sorted(axes)))
    with plan.step():
        _launch(
            plan,
            "reduce_chain",
            chain,
            results,
            View(chain.shape, (0,) * len(chain.shape)),
            _COMBINERS.get(name, name),
            groups=ceil_div(out.size, _THREADS // sharers) * parts,
            shape={
                "outputs": out.size,
                "length": length,
                "parts": parts,
                "span": span,
                "sharers": sharers,
                "identity": _identity(name, out.dtype),
                "inner": inner,
            },
        )
    if parts > 1:
        reduce(plan, out, Chain.reading(results), name, [1])
