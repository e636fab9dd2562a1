"""A call with its own rule for `vmap`. Unlike `jax.custom_batching`'s, it has a reverse mode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import batching, mlir

Rule = Callable[..., Any]
Axes = tuple[int | None, ...]


def call_with_vmap_rule(function: Callable[[Any], Any], arrays: Any, rule: Rule) -> Any:
    """`function(arrays)`, which must close over no tracer.

    `vmap` calls `rule(arrays, axes, results)` instead, unless a `grad` lies between the two. Each
    axis is 0 or None, `results` are one instance's shapes, and the rule's are mapped along axis 0.
    If it returns None, `function` is mapped as usual.
    """
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(arrays)
    leaves, structure = jax.tree.flatten(arrays)

    def batch(axis: Any, leaves: Sequence[Any], axes: Axes) -> tuple[list[Any], Axes]:
        arrays, in_axes = (jax.tree.unflatten(structure, items) for items in (leaves, axes))
        outputs = jax.tree.leaves(rule(arrays, in_axes, results))
        outputs = outputs or jax.vmap(jaxpr_as_fun(jaxpr), axes)(*leaves)
        return outputs, (0,) * len(outputs)

    outputs = _call_p.bind(*leaves, jaxpr=jaxpr, rule=batch)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def call_compiled(
    compiled: Callable[..., list[Any]],
    source: Callable[..., list[Any]],
    compile_and_call: Callable[..., list[Any]],
    arrays: Sequence[Any],
) -> list[Any]:
    """`compiled(*arrays)`. Under `vmap` it is `compile_and_call(vmap(source), *arrays)`."""

    def batch(axis: Any, leaves: Sequence[Any], axes: Axes) -> tuple[list[Any], Axes]:
        named = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        is_mapped: list[bool] = []

        @jax.custom_batching.custom_vmap
        def watched(outputs: list[Any]) -> list[Any]:
            is_mapped[:] = [False] * len(outputs)
            return outputs

        @watched.def_vmap
        def record(size: int, batched: Any, outputs: list[Any]) -> Any:
            is_mapped[:] = batched[0]
            return outputs, batched[0]

        # A result that the axis does not reach must stay unmapped, as `out_axes=None` demands.
        jax.eval_shape(jax.vmap(lambda *xs: watched(source(*xs)), axes, **named), *leaves)
        out_axes = [0 if mapped else None for mapped in is_mapped]
        return compile_and_call(jax.vmap(source, axes, out_axes, **named), *leaves), tuple(out_axes)

    return _call_p.bind(*arrays, jaxpr=jax.make_jaxpr(compiled)(*arrays), rule=batch)


def _inline(*leaves: Any, jaxpr: Any, rule: Rule) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*leaves)


def _batch(axis: Any, leaves: Sequence[Any], axes: Axes, *, jaxpr: Any, rule: Rule) -> Any:
    # A use of the axis's name is an effect.
    if all(x is None for x in axes) and not jaxpr.effects:
        return _call_p.bind(*leaves, jaxpr=jaxpr, rule=rule), [None] * len(jaxpr.out_avals)
    pairs = zip(leaves, axes, strict=True)
    leaves = [leaf if at is None else jnp.moveaxis(leaf, at, 0) for leaf, at in pairs]
    return rule(axis, leaves, tuple(None if at is None else 0 for at in axes))


class _CallPrimitive(Primitive):
    """Only `vmap` and staging see it. Other transformations get its body, so need no rule."""

    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        # JAX exports neither class.
        if type(trace).__name__ in ("BatchTrace", "DynamicJaxprTrace"):
            return super().bind_with_trace(trace, args, avals, params)
        with set_current_trace(trace):
            return _inline(*args, **params)

    def to_lojax(self, *args: Any, **params: Any) -> Any:
        return _inline(*args, **params)


_call_p = _CallPrimitive("call_with_vmap_rule")
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr, rule: (jaxpr.out_avals, jaxpr.effects))
batching.fancy_primitive_batchers[_call_p] = _batch
mlir.register_lowering(_call_p, mlir.lower_fun(_inline))
