"""Folds the small kernel that makes a GEMV's rows, such as a norm, into the GEMV's own."""

import math
from collections.abc import Collection, Sequence

from jax_metal_ops.fusion.grouping import MOST_POINTERS, Kernel, sources_of
from jax_metal_ops.fusion.ir import Node

# Every threadgroup repeats the prologue's work, and keeps the rows in threadgroup memory.
_MOST_ELEMENTS, _MOST_OPERATIONS, _MOST_BYTES = 2**13, 2**19, 2**14


def with_prologues(kernels: Sequence[Kernel], roots: Collection[Node]) -> list[Kernel]:
    # The kernels whose results nothing has read yet, by those results.
    unread: dict[Node, Kernel] = {}
    folded = set()
    for kernel in kernels:
        maker = unread.get(kernel.hero.inputs[0]) if kernel.hero and kernel.is_gemv else None
        for x in kernel.sources:
            for sibling in unread[x].outputs if x in unread else ():
                del unread[sibling]
        if maker and _can_fold(maker, kernel, roots):
            kernel.prologue = maker
            kernel.outputs += maker.outputs
            own = [x for x in kernel.sources if x not in maker.outputs]
            kernel.sources = dict.fromkeys([*maker.sources, *own])
            folded.add(maker)
        elif not kernel.hero:
            unread |= dict.fromkeys(kernel.outputs, kernel)
    return [kernel for kernel in kernels if kernel not in folded]


def _can_fold(maker: Kernel, gemv: Kernel, roots: Collection[Node]) -> bool:
    assert gemv.hero is not None
    elements = math.prod(maker.domain or maker.members[0].shape)
    is_small = elements <= _MOST_ELEMENTS and elements * maker.cost <= _MOST_OPERATIONS
    # A reduction down columns takes too much threadgroup memory.
    fits = gemv.hero.inputs[0].nbytes <= _MOST_BYTES and (maker.domain or [1])[-1] == 1
    arrays = {*maker.sources, *maker.outputs, *gemv.sources, *gemv.outputs}
    # What one threadgroup writes, the others cannot read.
    operands = (x.inputs[0].inputs[1:] if x.op == "result" else x.inputs for x in gemv.members)
    read = sources_of([x for inputs in operands for x in inputs], roots)
    is_apart = read.keys().isdisjoint(maker.outputs)
    return is_small and fits and is_apart and len(arrays) <= MOST_POINTERS
