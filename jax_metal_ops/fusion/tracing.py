"""Traces a function of pytrees and NNX objects as a pure function of their arrays."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np


@dataclass(frozen=True)
class Traced:
    jaxpr: Any
    # The jaxpr's inputs, and the position or the keyword of the argument that each is from.
    arrays: list[Any]
    owners: list[int | str]
    # From the jaxpr's outputs to the function's result. It also updates the NNX arguments.
    finish: Callable[[Sequence[Any]], Any]


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class _Split:
    """An NNX object as `nnx.split` gives it, which keeps the sharing that flattening would lose."""

    graphdef: Any
    state: Any

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.state,), self.graphdef

    @classmethod
    def tree_unflatten(cls, graphdef: Any, children: tuple[Any]) -> "_Split":
        return cls(graphdef, *children)


class _Tied(NamedTuple):
    tree: Any


@contextlib.contextmanager
def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Traced]:
    """Leaves that are not arrays, of the arguments and of the result, are passed on as they are.

    `fn` gets copies of NNX objects. Those that it changes become outputs, ahead of its result as
    under `nnx.jit`, so that donated inputs and outputs pair up in the same way.
    """
    with _carrying_objects() as objects:
        pure_args, pure_kwargs = objects.split((args, kwargs))
        arrays, with_inputs = _partition((pure_args, pure_kwargs))
        with_outputs = None

        def of_arrays(*arrays: Any) -> list[Any]:
            nonlocal with_outputs
            args, kwargs = objects.merge(with_inputs(arrays), inner=True)
            changed = objects.watch((args, kwargs))
            result = fn(*args, **kwargs)
            outputs, with_outputs = _partition(objects.split((changed(), result)))
            return outputs

        def finish(outputs: Sequence[Any]) -> Any:
            assert with_outputs is not None
            return objects.merge(with_outputs(outputs), inner=False)[1]

        named = [*enumerate(pure_args), *sorted(pure_kwargs.items())]
        owners = [owner for owner, arg in named for _ in _partition(arg)[0]]
        yield Traced(jax.make_jaxpr(of_arrays)(*arrays), arrays, owners, finish)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct | jax.Ref)


def is_nnx_object(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, (nnx.Pytree, nnx.Variable))


def has_nnx_objects(tree: Any) -> bool:
    """Apart from the variables of an `nnx.State`, which is Flax's way to pass plain data."""
    leaves = jax.tree.leaves(
        tree, lambda x: is_nnx_object(x) or _is_instance(x, "flax.nnx", "State")
    )
    return any(map(is_nnx_object, leaves))


def has_equinox_modules(tree: Any) -> bool:
    def is_module(node: Any) -> bool:
        return _is_instance(node, "equinox", "Module")

    return any(map(is_module, jax.tree.leaves(tree, lambda x: is_module(x) or is_nnx_object(x))))


def keeping_ties(tree: Any) -> Any:
    """Splits its NNX modules if they share variables, which `jax.jit` would part."""

    def is_module(node: Any) -> bool:
        return _is_instance(node, "flax.nnx", "Pytree")

    modules = list(filter(is_module, jax.tree.leaves(tree, is_nnx_object)))
    held = jax.tree.leaves(modules, lambda x: _is_instance(x, "flax.nnx", "Variable"))
    variables = [id(x) for x in held if is_nnx_object(x)]
    if len(set(variables)) == len(variables):
        return tree
    with sys.modules["flax.nnx"].split_context() as context:
        return _Tied(_map(lambda node: _Split(*context.split(node)), is_module, tree))


def with_ties(tree: Any) -> Any:
    """Undoes `keeping_ties`."""
    if not isinstance(tree, _Tied):
        return tree
    with sys.modules["flax.nnx"].merge_context() as context:
        return _map(lambda node: context.merge(node.graphdef, node.state), _is_split, tree.tree)


def _is_instance(node: Any, module: str, name: str) -> bool:
    """Imports nothing: no value has the type of a library that is not loaded."""
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def _is_split(node: Any) -> bool:
    return isinstance(node, _Split)


def _partition(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The tree's arrays, and a function that builds it around others."""
    leaves, structure = jax.tree.flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if is_array(leaf)]
    static = [None if is_array(leaf) else leaf for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> Any:
        filled = list(static)
        for place, array in zip(places, arrays, strict=True):
            filled[place] = array
        return jax.tree.unflatten(structure, filled)

    return [leaves[place] for place in places], rebuild


class _NoObjects:
    """Stands in for `_Objects` in a program without Flax, which takes seconds to import."""

    def split(self, tree: Any) -> Any:
        return tree

    def merge(self, tree: Any, inner: bool) -> Any:
        return tree

    def watch(self, tree: Any) -> Callable[[], list[Any]]:
        return list


class _Objects(_NoObjects):
    """Carries NNX objects into a trace and out again, by the protocol of Flax's own transforms."""

    def __init__(self, nnx: Any) -> None:
        self._nnx = nnx

    def split(self, tree: Any) -> Any:
        with self._nnx.split_context(self) as context:
            return _map(lambda node: _Split(*context.split(node)), is_nnx_object, tree)

    def merge(self, tree: Any, inner: bool) -> Any:
        with self._nnx.merge_context(self, inner) as context:
            return _map(lambda node: context.merge(node.graphdef, node.state), _is_split, tree)

    def watch(self, tree: Any) -> Callable[[], list[Any]]:
        """Gives a function that lists the objects of `tree` that have changed since.

        The others are left alone: one that belongs to an outer trace can only be read.
        """
        objects = list(filter(is_nnx_object, jax.tree.leaves(tree, is_nnx_object)))
        before = list(map(self._contents, objects))
        return lambda: [
            node
            for node, (structure, leaves) in zip(objects, before, strict=True)
            if (now := self._contents(node))[0] != structure
            or any(new is not old for new, old in zip(now[1], leaves, strict=True))
        ]

    def _contents(self, node: Any) -> tuple[Any, list[Any]]:
        with self._nnx.split_context() as context:
            leaves, structure = jax.tree.flatten(_Split(*context.split(node)))
        return structure, leaves


def _map(function: Callable[[Any], Any], applies: Callable[[Any], bool], tree: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if applies(x) else x, tree, is_leaf=applies)


@contextlib.contextmanager
def _carrying_objects() -> Iterator[_NoObjects]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        yield _NoObjects()
        return
    objects = _Objects(nnx)
    with nnx.update_context(objects):
        yield objects
