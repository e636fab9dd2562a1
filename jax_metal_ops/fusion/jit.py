"""`jit`: `jax.jit` and `nnx.jit`, with the whole function compiled for the GPU."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_metal_ops.fusion.replay import importer_for, replay
from jax_metal_ops.fusion.rules import Importer
from jax_metal_ops.fusion.tracing import (
    has_equinox_modules,
    has_nnx_objects,
    is_array,
    is_nnx_object,
    keeping_ties,
    trace,
    with_ties,
)
from jax_metal_ops.runtime.choice import Implementation, default_implementation
from jax_metal_ops.runtime.mapping import call_compiled

_NUMBERS = (bool, int, float, complex)


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    implementation: Implementation = None,
    **options: Any,
) -> Any:
    """Compiles `fn` for the GPU, in as few submissions as it can. `explain` tells how few.

    It replaces `jax.jit` and `nnx.jit`, also as a decorator, and updates NNX arguments as the
    latter does. Leaves that are neither arrays nor numbers are static, and beside an Equinox module
    numbers are too. With no GPU, XLA runs the function.

    Args:
        implementation: what runs it, and the default of the ops in it.
        options: others of `jax.jit`'s, such as `in_shardings` and `out_shardings`.
    """
    chosen = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    # Given one of a pair, JAX infers the other only if that is None.
    for name, value in chosen.items():
        if items := (value,) if isinstance(value, int | str) else tuple(value or ()):
            options[name] = items
    if fn is None:
        return functools.partial(jit, implementation=implementation, **options)
    if not callable(fn):
        raise TypeError(f"jit: fn must be callable, got {type(fn).__name__}")
    return Jitted(fn, implementation, options)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any
    # 1, 1.0 and True are equal, and compile differently.
    kind: type


class Jitted:
    """What `jit` returns. Its methods are `jax.jit`'s, or `nnx.jit`'s for NNX arguments."""

    def __init__(
        self, fn: Callable[..., Any], implementation: Implementation, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._options, self._needs_numbers = options, False
        donated = _donated(
            fn, options.get("donate_argnums", ()), options.get("donate_argnames", ())
        )

        @functools.wraps(fn, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            given = [leaf.value for leaf in _leaves((args, kwargs)) if isinstance(leaf, _Static)]
            args, kwargs = _unwrapped((args, kwargs))
            with default_implementation(implementation) if implementation else nullcontext():
                result = _run(fn, args, kwargs, donated)
            if has_equinox_modules((args, kwargs, result)):
                return _all_wrapped(result)

            def wrapped(leaf: Any) -> Any:
                """A new number, such as a step's count, becomes an array, as under `jax.jit`."""
                is_new = isinstance(leaf, _NUMBERS) and not any(leaf is old for old in given)
                return leaf if is_new else _wrapped(leaf)

            return jax.tree.map(wrapped, result, is_leaf=is_nnx_object)

        self._traced = traced

    @functools.cached_property
    def _of_arrays(self) -> Any:
        @functools.wraps(self._traced, updated=())
        def of_arrays(*args: Any, **kwargs: Any) -> Any:
            return keeping_ties(self._traced(*args, **kwargs))

        return jax.jit(of_arrays, **self._options)

    @functools.cached_property
    def _of_objects(self) -> Any:
        return sys.modules["flax.nnx"].jit(self._traced, **self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrapped(with_ties(self._apply("__call__", args, kwargs)))

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply("trace", args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrapped(with_ties(self._apply("eval_shape", args, kwargs)))

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply("lower", args, kwargs)

    def _apply(self, method: str, args: Any, kwargs: Any) -> Any:
        leaves = _leaves((args, kwargs))
        has_objects = any(map(is_nnx_object, leaves)) and has_nnx_objects((args, kwargs))
        run = getattr(self._of_objects if has_objects else self._of_arrays, method)
        if all(is_array(leaf) or is_nnx_object(leaf) for leaf in leaves):
            return run(*args, **kwargs)
        # `jax.jit` traces numbers, and Equinox's `filter_jit` does not.
        has_numbers = any(isinstance(leaf, _NUMBERS) for leaf in leaves)
        traces_numbers = has_numbers and not has_equinox_modules((args, kwargs))
        if traces_numbers and not self._needs_numbers:
            traced = jax.tree.map(_wrapped_unless_number, (args, kwargs), is_leaf=is_nnx_object)
            with suppress(TypeError, IndexError):
                return run(*traced[0], **traced[1])
        args, kwargs = _all_wrapped((args, kwargs))
        result = run(*args, **kwargs)
        self._needs_numbers |= traces_numbers
        return result


def _run(fn: Callable[..., Any], args: Any, kwargs: Any, donated: Collection[Any]) -> Any:
    # Under `disable_jit`, and when `debug_nans` looks for the cause, nothing is being traced.
    if not isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
        return fn(*args, **kwargs)
    with trace(fn, args, kwargs) as pure:
        spent = [index for index, owner in enumerate(pure.owners) if owner in donated]
        importer = importer_for(pure.jaxpr, None)
        return pure.finish(_compiled(pure.jaxpr, pure.arrays, importer, spent))


def _donated(fn: Callable[..., Any], positions: Iterable[int], names: Iterable[str]) -> set[Any]:
    """Each by its position and by its name."""
    donated = {*positions, *names}
    for position, name in enumerate(inspect.signature(fn).parameters if donated else ()):
        if donated & {position, name}:
            donated |= {position, name}
    return donated


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, lambda node: isinstance(node, _Static) or is_nnx_object(node))


def _wrapped(leaf: Any) -> Any:
    is_dynamic = is_array(leaf) or is_nnx_object(leaf) or isinstance(leaf, np.generic)
    return leaf if is_dynamic else _Static(leaf, type(leaf))


def _all_wrapped(tree: Any) -> Any:
    return jax.tree.map(_wrapped, tree, is_leaf=is_nnx_object)


def _wrapped_unless_number(leaf: Any) -> Any:
    return leaf if isinstance(leaf, _NUMBERS) else _wrapped(leaf)


def _unwrapped(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, _Static) or is_nnx_object(x))
    return jax.tree.unflatten(structure, [x.value if isinstance(x, _Static) else x for x in leaves])


def _compiled(
    jaxpr: Any, arrays: Sequence[Any], importer: Importer | None, donated: Collection[int] = ()
) -> list[Any]:
    """The jaxpr's outputs. Under `grad`, its forward and its backward pass are compiled each."""

    def plain(*arrays: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays)

    if importer is None:
        return plain(*arrays)
    if any(isinstance(x, jax.Ref) for x in (*jaxpr.consts, *arrays)):
        # A custom derivative cannot hold their effects.
        return replay(jaxpr, arrays, importer, True, donated)
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        # A custom derivative reaches only arguments, so what the function closes over becomes one.
        lifted = functools.partial(jax.core.eval_jaxpr, jaxpr.jaxpr)
        return _compiled_call(
            lambda consts, xs: lifted(consts, *xs), importer, jaxpr.consts, arrays
        )

    @jax.custom_vjp
    def run(*arrays: Any) -> list[Any]:
        return replay(jaxpr, arrays, importer, True, donated)

    forward = functools.partial(_forward, plain, importer)
    run.defvjp(forward, functools.partial(_backward, jaxpr.in_avals, importer), symbolic_zeros=True)
    # Compiling the mapped function lets ops join the new axis to their rows.
    return call_compiled(run, plain, lambda fn, *xs: _compiled_call(fn, importer, *xs), arrays)


def _forward(fn: Callable[..., list[Any]], importer: Importer, *primals: Any) -> Any:
    """Only what is perturbed is differentiated: the rest need have no derivative."""
    varied = tuple(n for n, x in enumerate(primals) if x.perturbed and _is_inexact(x.value))

    def linearized(*arrays: Any) -> Any:
        def of_varied(*values: Any) -> list[Any]:
            return fn(*(dict(enumerate(arrays)) | dict(zip(varied, values, strict=True))).values())

        return jax.linearize(of_varied, *(arrays[n] for n in varied))

    outputs, linear = _compiled_call(linearized, importer, *(x.value for x in primals))
    return outputs, (linear, _Static(varied, tuple))


def _backward(types: Sequence[Any], importer: Importer, saved: Any, cotangents: Any) -> Any:
    """An unused output is left out, since its zero cotangent times an infinite slope is NaN."""
    linear, varied = saved[0], saved[1].value
    zero = jax.custom_derivatives.SymbolicZero
    used = [n for n, x in enumerate(cotangents) if not isinstance(x, zero) and _is_inexact(x)]

    def transposed(linear: Any, cotangents: list[Any]) -> Any:
        def of_used(*tangents: Any) -> list[Any]:
            return [x for n, x in enumerate(linear(*tangents)) if n in used]

        return jax.linear_transpose(of_used, *(types[n] for n in varied))(cotangents)

    found = _compiled_call(transposed, importer, linear, [cotangents[n] for n in used])
    return tuple(map(dict(zip(varied, found, strict=True)).get, range(len(types))))


def _is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, np.inexact)


def _compiled_call(fn: Callable[..., Any], importer: Importer, *args: Any) -> Any:
    with trace(fn, args, {}) as pure:
        return pure.finish(_compiled(pure.jaxpr, pure.arrays, importer))
