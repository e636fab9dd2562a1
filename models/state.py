"""What a model remembers of the tokens so far. Each row is independent of the others."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_metal_ops._promotion import standard_promotion
from jax_metal_ops.models.layer import States
from jax_metal_ops.nn.mixers.context import KVCache, Rewindable
from jax_metal_ops.nn.mixers.ring import RingCache
from jax_metal_ops.nn.mixers.slots import SlotMapping
from jax_metal_ops.nn.settings import Settings


class Rollback(NamedTuple):
    """What a rewindable `extend` leaves, so that any prefix of its tokens can be accepted."""

    # [B,T], as in SlotMapping.
    rank: jax.Array
    document: jax.Array
    # [B]: how many of the tokens are still held, and the fewest that can be.
    held: jax.Array
    fewest: jax.Array
    # For each layer, the `Rewindable.replay` of each recurrent mixer.
    replays: tuple[dict[str, Any], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """`HybridLM.init_cache` makes one. Its methods return new caches.

    Attributes:
        length: int32 [B], the tokens in each row, or `max_length + 1` once it has overflowed.
        max_length: the room in each row.
        layers: the mixers' states, whose layout is private.
        rollback: private, and None unless the last `extend` was rewindable.
    """

    length: jax.Array
    max_length: int = field(metadata={"static": True})
    layers: tuple[States, ...]
    rollback: Rollback | None = None

    @standard_promotion()
    def rewind(self, count: jax.Array | int) -> "Cache":
        """The cache as if each row's last `count` [B] real tokens had never been given.

        They must all come from the last `extend`, which must have been rewindable. Going further
        raises ValueError or, under `jit`, marks the row as overflowed.
        """
        check, rollback = Settings("Cache.rewind"), self.rollback
        if rollback is None:
            raise ValueError("Cache.rewind: the last extend must have had rewindable=True")
        count = check.integers("count", count, str(len(self.length)) if jnp.ndim(count) else "")
        held = rollback.held - count
        overflowed = self.length > self.max_length
        too_far = ~overflowed & ((count < 0) | (held < rollback.fewest))
        if _known_to_hold(too_far):
            most = (rollback.held - rollback.fewest).tolist()
            check.refuse("count", f"be 0 to {most}, within the last extend", count.tolist())

        length = jnp.where(overflowed | too_far, self.max_length + 1, self.length - count)
        accepted = jnp.where(rollback.rank < held[:, None], rollback.document, -1)
        layers = tuple(
            states | {path: replay(accepted) for path, replay in replays.items()}
            for states, replays in zip(self.layers, rollback.replays, strict=True)
        )
        return Cache(length, self.max_length, layers, rollback._replace(held=held))

    def committed(self) -> "Cache":
        """Without what `rewind` needs, so it has the pytree structure that `init_cache` gives."""
        return dataclasses.replace(self, rollback=None)

    def take(self, rows: Any) -> "Cache":
        """A copy of these rows [N], in this order. A row may be taken more than once."""
        rows, outside = self._rows(Settings("Cache.take"), rows)
        taken = jax.tree.map(lambda x: x[rows], self.committed())
        return dataclasses.replace(
            taken, length=jnp.where(outside, self.max_length + 1, taken.length)
        )

    def put(self, rows: Any, source: "Cache") -> "Cache":
        """This cache with the N rows of `source` in `rows` [N], which must all differ.

        `source` may have less room, as a snapshot has. Nothing of the old rows remains.
        """
        check = Settings("Cache.put")
        rows, outside = self._rows(check, rows)
        if not isinstance(source, Cache) or _layout(source) != _layout(self):
            check.refuse("source", "be a cache of the same model", "another value", TypeError)
        check.shaped("source.length", source.length, "N")
        check.within("source.max_length", source.max_length, 1, self.max_length)
        if _known_to_hold(jnp.diff(jnp.sort(rows)) == 0):
            check.refuse("rows", "all differ", rows.tolist())
        rows = jnp.where(outside, len(self.length), rows)
        length = jnp.where(source.length > source.max_length, self.max_length + 1, source.length)
        new = Cache(length, self.max_length, _resized(source, self.max_length))
        return jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop"), self.committed(), new)

    def snapshot(self, row: int) -> "Cache":
        """A copy of one row with no spare room, to keep and `put` back later.

        Its shape depends on the row's length, so it cannot be made under `jit`.
        """
        taken = self.take([row])
        length = int(taken.length[0])
        if length > self.max_length:
            raise ValueError(f"Cache.snapshot: row {row} has overflowed")
        return Cache(taken.length, max(length, 1), _resized(taken, max(length, 1)))

    def _rows(self, check: Settings, rows: Any) -> tuple[jax.Array, jax.Array]:
        """The rows, and which of them do not exist. That can be refused only outside `jit`."""
        rows = check.integers("rows", rows, "N")
        outside = (rows < 0) | (rows >= len(self.length))
        if _known_to_hold(outside):
            check.refuse("rows", f"be 0 to {len(self.length) - 1}", rows.tolist())
        return rows, outside


def rewindable_cache(slots: SlotMapping, max_length: int, layers: tuple[States, ...]) -> Cache:
    """Separates the states that a rewindable pass returned from the means to rewind them."""
    for number, states in enumerate(layers):
        for path, state in states.items():
            if not isinstance(state, Rewindable | KVCache | None):
                raise TypeError(
                    f"layers.{number}.{path} cannot be rewound: its mix returned no Rewindable"
                )
    recurrent = [{path: x for path, x in s.items() if isinstance(x, Rewindable)} for s in layers]
    replays = tuple({path: x.replay for path, x in found.items()} for found in recurrent)
    layers = tuple(
        states | {path: x.state for path, x in found.items()}
        for states, found in zip(layers, recurrent, strict=True)
    )
    # A document that began in the call has overwritten the keys of those before it.
    earlier = slots.document.max(axis=1, initial=0) > 0
    fewest = jnp.where(earlier, slots.count - slots.length + 1, 0)
    rollback = Rollback(slots.rank, slots.document, slots.count, fewest, replays)
    return Cache(slots.length, max_length, layers, rollback)


def _known_to_hold(condition: jax.Array) -> bool:
    return not isinstance(condition, jax.core.Tracer) and bool(condition.any())


def _resized(cache: Cache, room: int) -> tuple[States, ...]:
    """The states, with each KV cache cut or padded with zeros to `room` slots."""

    def resize(state: Any) -> Any:
        if not isinstance(state, KVCache | RingCache):
            return state
        # A ring that is smaller than its window has not come round yet.
        slots = min(room, state.window) if isinstance(state, RingCache) else room
        padding = ((0, 0), (0, max(slots - state.keys.shape[1], 0)), (0, 0), (0, 0))
        return jax.tree.map(lambda x: jnp.pad(x[:, :slots], padding), state)

    return tuple({path: resize(x) for path, x in states.items()} for states in cache.layers)


def _layout(cache: Cache) -> Any:
    """What two caches of one model have in common, whatever their batch and room."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: _resized(cache, 1)))
    return structure, [(x.shape[1:], x.dtype) for x in leaves]
