"""Lets ops take arrays whose types say how they lie on a mesh."""

from collections.abc import Callable
from typing import Any

import jax


def vary_together(tree: Any) -> Any:
    """Under shard_map, marks every array as varying over each mesh axis that any varies over."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def widen(array: jax.Array) -> jax.Array:
        return jax.lax.pcast(array, tuple(sorted(axes - varying(array))), to="varying")

    return jax.tree.map(widen, tree)


def call_with_automatic_axes(function: Callable[[Any], Any], arrays: Any) -> Any:
    """`function(arrays)`, with XLA partitioning whatever a mesh's explicit axes split.

    A result is split like the first split array, along the leading axes whose lengths they share.
    """
    types = map(jax.typeof, jax.tree.leaves(arrays))
    first = next((array for array in types if any(array.sharding.spec)), None)
    if first is None:
        return function(arrays)
    mesh = first.sharding.mesh

    def giving(shardings: Any) -> Callable[[Any], Any]:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)

    def like_first(result: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        ranks = range(result.ndim + 1)
        shared = max(rank for rank in ranks if result.shape[:rank] == first.shape[:rank])
        return jax.NamedSharding(mesh, jax.P(*first.sharding.spec[:shared]))

    results = jax.eval_shape(giving(jax.NamedSharding(mesh, jax.P())), arrays)
    return giving(jax.tree.map(like_first, results))(arrays)
