"""Stable sorting: count each element's rank in a short run, then merge runs by binary search."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_metal_ops._sizes import previous_power_of_two
from jax_metal_ops.fusion import folds, ir, views
from jax_metal_ops.fusion.index import Index, Indices
from jax_metal_ops.fusion.ir import BOOL, INT32, Node, View, apply, where
from jax_metal_ops.fusion.rules.elementwise import ordered_bits
from jax_metal_ops.fusion.rules.table import MOST_ELEMENTS, Context, Unsupported, rule

# Counting takes a comparison for each pair in a run, but saves a dispatch for each doubling.
_MOST_COMPARISONS = 2**27
_SHORTEST_RUN = 32
_MOST_KEYS = 6


def _precedes(a: Sequence[Node], b: Sequence[Node]) -> Node:
    """In lexicographic order."""
    *pairs, last = zip(a, b, strict=True)
    return functools.reduce(
        lambda later, pair: (pair[0] < pair[1]) | (pair[0].equals(pair[1]) & later),
        reversed(pairs),
        last[0] < last[1],
    )


def _placed(x: Node, ranks: Node) -> Node:
    """Puts each element of a row at its rank."""

    def locate(at: Indices, rank: Index) -> Indices:
        return at[0], rank

    # A target that is not stored is left uninitialised.
    inputs = ir.Node("constant", (), x.shape, x.dtype, 0), x, ir.constant(True, BOOL), ranks
    return ir.kernel("scatter", inputs, View(locate, (x.shape[1] - 1,)), [(x.shape, x.dtype)])[0]


def argsort(keys: Sequence[Node]) -> Node:
    """The positions [rows, length] that sort each row of integer keys."""
    rows, length = keys[0].shape
    run = min(max(_MOST_COMPARISONS // (rows * length), _SHORTEST_RUN), length)
    if rows * length * run > MOST_ELEMENTS:
        raise Unsupported("it sorts over 2**26 elements; split the batch")
    run = length if run == length else previous_power_of_two(run)
    keys = [views.stored(key) for key in keys]
    order = _sorted_runs(keys, run)
    while run < length:
        order = _placed(order, _merged_ranks(keys, order, run))
        run *= 2
    return order


def _sorted_runs(keys: Sequence[Node], run: int) -> Node:
    shape = keys[0].shape
    positions = ir.iota(shape, lambda at: at[1])
    starts = ir.iota(shape, lambda at: at[1] // run * run)

    def in_run(at: Indices) -> Indices:
        return at[0], at[1] // run * run + at[2]

    pairs = (*shape, run)
    # Past the end there are only elements that precede none.
    others = [
        views.filled_view(x, pairs, in_run, np.iinfo(x.dtype).max) for x in [*keys, positions]
    ]
    own = [views.reshape(x, *shape, 1) for x in [*keys, positions]]
    ranks = folds.reduce_by("add", _precedes(others, own).astype(INT32), [2])
    return _placed(positions, starts + ranks)


def _merged_ranks(keys: Sequence[Node], order: Node, run: int) -> Node:
    """Where each element goes when sorted runs are merged in pairs."""
    shape = order.shape
    own = [*(views.take_along(key, order, 1) for key in keys), order]
    other = ir.iota(shape, lambda at: (at[1] // (2 * run) * 2 + 1 - at[1] // run % 2) * run)
    # The end of the other run's elements that precede this one.
    end, limit = other, apply("min", other + run, shape[1])
    for bit in reversed(range(run.bit_length())):
        probe = views.take_along(order, end + ((1 << bit) - 1), 1)
        candidate = [*(views.take_along(key, probe, 1) for key in keys), probe]
        further = end + (1 << bit)
        end = where((further <= limit) & _precedes(candidate, own), further, end)
    return ir.iota(shape, lambda at: at[1] // (2 * run) * (2 * run) + at[1] % run) + (end - other)


def _as_rows(x: Node, axis: int) -> Node:
    return views.reshape(views.move_axis(x, axis, -1), -1, x.shape[axis])


def _from_rows(rows: Node, like: Node, axis: int) -> Node:
    others = [n for a, n in enumerate(like.shape) if a != axis % len(like.shape)]
    return views.move_axis(views.reshape(rows, *others, -1), -1, axis)


@rule("sort")
def _sort(
    context: Context, *operands: Node, dimension: int, is_stable: bool, num_keys: int
) -> list[Node]:
    def canonical(x: Node) -> Node:
        """JAX sorts both zeros as one, and every NaN last."""
        return where(x.equals(x), where(x.equals(0), 0, x), np.nan) if x.is_float else x

    if num_keys > _MOST_KEYS:
        raise Unsupported(f"it sorts by over {_MOST_KEYS} keys")
    rows = [_as_rows(x, dimension) for x in operands]
    order = argsort([ordered_bits(canonical(x)) for x in rows[:num_keys]])
    return [_from_rows(views.take_along(x, order, 1), operands[0], dimension) for x in rows]


@rule("top_k")
def _top_k(context: Context, x: Node, *, k: int, axis: int | None, is_stable: Any) -> list[Node]:
    axis = -1 if axis is None else axis
    rows = _as_rows(x, axis)
    best = views.slice_axis(argsort([~ordered_bits(rows)]), 1, 0, k)
    return [_from_rows(y, x, axis) for y in (views.take_along(rows, best, 1), best)]
