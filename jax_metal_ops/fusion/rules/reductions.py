"""Reductions and cumulative operations."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_metal_ops.fusion import folds, ir, views
from jax_metal_ops.fusion.ir import BOOL, FLOAT32, INT32, Function, Node, Reduction, apply, where
from jax_metal_ops.fusion.rules.table import Context, Unsupported, rule

OPS = {"sum": "add", "prod": "mul"}
_MOST_OPERANDS = 4


@rule(*(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")))
def _reduce_by(context: Context, x: Node, *, axes: Sequence[int]) -> Node:
    name = context.equation.name.removeprefix("reduce_")
    return folds.reduce_by(OPS.get(name, name), x, axes)


@rule("psum", "pmax", "pmin")
def _collective(context: Context, x: Node, *, axes: Sequence[Any]) -> Node:
    """`vmap` turns its axis's name into a position."""
    if not all(isinstance(axis, int) for axis in axes):
        raise Unsupported("it is over devices")
    name = context.equation.name[1:]
    return folds.reduce_by(OPS.get(name, name), x, axes)


def position_of_extreme(x: Node, axis: int, op: str) -> Node:
    """That of the first "max" or "min" along an axis. A NaN beats every number."""
    (worst,) = folds.monoid(op, x.dtype).identities

    def better(a: Node, i: Node, b: Node, j: Node) -> list[Node]:
        wins, ties = a > b if op == "max" else a < b, a.equals(b)
        if a.is_float:
            a_is_nan, b_is_nan = ~a.equals(a), ~b.equals(b)
            wins, ties = wins | (a_is_nan & ~b_is_nan), ties | (a_is_nan & b_is_nan)
        first = wins | (ties & (i < j))
        return [where(first, a, b), where(first, i, j)]

    combine = ir.function(better, [FLOAT32 if x.is_float else x.dtype, INT32] * 2)
    positions = ir.iota(x.shape, lambda at: at[axis])
    return folds.reduce([x, positions], [axis], Reduction(combine, (worst, 2**31 - 1)))[1]


@rule("argmax", "argmin")
def _arg_extreme(context: Context, x: Node, *, axes: Sequence[int], index_dtype: Any) -> Node:
    return position_of_extreme(x, axes[0], context.equation.name[3:]).astype(context.dtype)


def with_presence(combine: Function) -> Reduction:
    """Gives any combiner an identity: one more operand tells whether a term is there at all."""
    count = len(combine.results)
    if count > _MOST_OPERANDS:
        raise Unsupported(f"it reduces over {_MOST_OPERANDS} arrays together")

    def combined(*terms: Node) -> list[Node]:
        (*a, has_a), (*b, has_b) = terms[: count + 1], terms[count + 1 :]
        triples = zip(folds.substitute(combine, a + b), a, b, strict=True)
        return [*(where(has_a, where(has_b, both, x), y) for both, x, y in triples), has_a | has_b]

    dtypes = [*(x.dtype for x in combine.results), BOOL]
    return Reduction(ir.function(combined, dtypes * 2), (0,) * (count + 1))


def reduce_from(
    starts: Sequence[Node],
    arrays: Sequence[Node],
    present: Node,
    axes: Sequence[int],
    combine: Function,
) -> list[Node]:
    """Combines `starts`, which need be no identities, with the terms that are `present`."""
    reduction = with_presence(combine)
    totals = folds.reduce([*arrays, views.broadcast(present, arrays[0].shape)], axes, reduction)
    results = folds.substitute(reduction.combine, [*starts, ir.constant(True, BOOL), *totals])
    return [views.broadcast(x, totals[0].shape) for x in results[:-1]]


@rule("reduce")
def _reduce(
    context: Context, *operands: Node, computation: Any, jaxpr: Any, dimensions: Sequence[int]
) -> list[Node]:
    count, always = len(operands) // 2, ir.constant(True, BOOL)
    return reduce_from(
        operands[count:], operands[:count], always, dimensions, context.function(jaxpr)
    )


@functools.cache
def _log_sum_exp() -> Reduction:
    def combine(a: Node, b: Node) -> list[Node]:
        # Equal infinities have no difference.
        gap = where(a.equals(b), 0, apply("neg", apply("abs", a - b)))
        return [apply("max", a, b) + apply("log1p", apply("exp", gap))]

    return Reduction(ir.function(combine, [FLOAT32] * 2), (-np.inf,))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(context: Context, x: Node, *, axis: int, reverse: bool) -> Node:
    name = context.equation.name.removeprefix("cum")
    reduction = (
        _log_sum_exp() if name == "logsumexp" else folds.monoid(OPS.get(name, name), x.dtype)
    )
    (result,) = folds.cumulative([views.flip(x, axis) if reverse else x], axis, reduction)
    return (views.flip(result, axis) if reverse else result).astype(x.dtype)
