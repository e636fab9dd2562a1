"""How block diffusion's training pass lays out its clean and noisy copies.

The method is that of Arriola et al., "Block Diffusion", arXiv:2503.09573.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_metal_ops.segments import segment_positions


class Blocks(NamedTuple):
    """Rows of T tokens, cut into N blocks of `size`. Each noisy block is of one document.

    Activations are [2B,T,...]: the clean copies, and then the noisy ones.
    """

    # [B,T], or None for one document a row.
    segment_ids: jax.Array | None
    # [B,T]: each token's position in its document.
    positions: jax.Array
    # [B,N,size]: the noisy rows that take part.
    valid: jax.Array
    # [B,N]: how many tokens of the block's document come before the block.
    history: jax.Array

    @staticmethod
    def of(masked: jax.Array, segment_ids: jax.Array | None, size: int) -> "Blocks":
        """A block's document is that of its first masked token, or else of its first real one."""
        batch, length = masked.shape
        shape = (batch, length // size, size)
        index = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), masked.shape)
        first = index[:, ::size]
        if segment_ids is None:
            return Blocks(None, index, jnp.ones(shape, bool), first)
        positions, real = segment_positions(segment_ids), segment_ids >= 0
        # Where each token's document starts, which also tells documents apart.
        starts = jnp.where(real, index - positions, length).reshape(shape)
        of_masked = jnp.where(masked.reshape(shape), starts, length).min(axis=2)
        start = jnp.where(of_masked < length, of_masked, starts.min(axis=2))
        valid = real.reshape(shape) & (starts == start[..., None])
        return Blocks(segment_ids, positions, valid, jnp.maximum(first - start, 0))

    @property
    def size(self) -> int:
        return self.valid.shape[2]

    @property
    def both_segment_ids(self) -> jax.Array | None:
        """[2B,T], which is negative in the rows of either copy that take no part."""
        if self.segment_ids is None:
            return None
        return jnp.concatenate([self.segment_ids, jnp.where(self.rows(self.valid), 0, -1)])

    def cut(self, x: jax.Array) -> jax.Array:
        """[B,T,...] as [B,N,size,...]."""
        return x.reshape(*self.valid.shape, *x.shape[2:])

    def rows(self, x: jax.Array) -> jax.Array:
        """[B,N,size,...] as [B,T,...]."""
        return x.reshape(*self.positions.shape, *x.shape[3:])

    def apart(self, x: jax.Array) -> jax.Array:
        """[B,T,...] as [B*N,size,...], where each block is a row of its own."""
        return x.reshape(self.history.size, self.size, *x.shape[2:])

    def together(self, x: jax.Array) -> jax.Array:
        """The inverse of `apart`."""
        return x.reshape(*self.positions.shape, *x.shape[2:])

    @property
    def valid_apart(self) -> jax.Array:
        return self.valid.reshape(self.history.size, self.size)

    @property
    def continues(self) -> jax.Array:
        """[B,T]: whether the token's block has a history."""
        return self.rows(jnp.broadcast_to(self.history[..., None] > 0, self.valid.shape))

    def preceding(self, clean: jax.Array, count: int) -> jax.Array:
        """The `count` rows of `clean` [B,T,C] before each block, in its document: [B*N,count,C]."""
        _, length, channels = clean.shape
        padded = jnp.pad(clean, ((0, 0), (count, 0), (0, 0)))
        shifts = range(0, max(count, 1), self.size)
        parts = [self.cut(padded[:, at : at + length])[:, :, : count - at] for at in shifts]
        inside = jnp.arange(count, 0, -1, dtype=jnp.int32) <= self.history[..., None]
        rows = jnp.where(inside[..., None], jnp.concatenate(parts, axis=2), 0)
        return rows.reshape(self.history.size, count, channels)


def copies(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The clean and the noisy half of [2B,...]."""
    clean, noisy = jnp.split(x, 2)
    return clean, noisy


def with_history(
    own: jax.Array, own_lse: jax.Array, history: jax.Array, history_lse: jax.Array
) -> jax.Array:
    """One softmax's result from those of two parts [...,D] and their log-sum-exps [...]."""
    # In a block with no valid row both are -inf, and their difference would be NaN.
    own_lse = jnp.where(own_lse == -jnp.inf, 0, own_lse)
    lead = (history_lse - own_lse)[..., None]
    return (jax.nn.sigmoid(-lead) * own + jax.nn.sigmoid(lead) * history).astype(own.dtype)
