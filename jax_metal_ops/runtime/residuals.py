"""Carries what a forward rule knows to its backward rule, in a pytree of one structure.

Calls that share a traced `custom_vjp` may want different gradients. JAX traces the forward rule for
each such set, but gives every backward rule the residuals' structure from the latest. So whatever
differs between the calls must travel in arrays, and static facts in an array's shape.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

Needs = frozenset[str]
MOST_SAVED = 8


class Residuals:
    """Serves one `custom_vjp`, whose inputs have these names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._bits = {name: 1 << place for place, name in enumerate(names)}
        self._contents: dict[int, tuple[Needs, Any]] = {}

    def pack(self, needs: Needs, saved: Any) -> list[jax.Array]:
        arrays, structure = jax.tree.flatten(saved)
        if len(arrays) > MOST_SAVED:
            raise ValueError(f"an op may save {MOST_SAVED} arrays at most, got {len(arrays)}")
        key = sum(self._bits[name] for name in needs)
        self._contents[key] = needs, structure
        label = jnp.zeros((0, key), bool)
        return [label, *arrays, *[label] * (MOST_SAVED - len(arrays))]

    def unpack(self, packed: list[jax.Array]) -> tuple[Needs, Any]:
        label, *arrays = packed
        needs, structure = self._contents[label.shape[1]]
        return needs, structure.unflatten(arrays[: structure.num_leaves])
