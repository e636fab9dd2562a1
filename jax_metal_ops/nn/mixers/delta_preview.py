"""What a delta layer gains for block diffusion: a look ahead, and a softmax over the block."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_metal_ops.nn.mixers.blocks import Blocks, with_history
from jax_metal_ops.ops.attention import dot_product_attention
from jax_metal_ops.ops.delta_rule import gated_delta_rule
from jax_metal_ops.ops.delta_rule.reference import L2NORM_EPSILON
from jax_metal_ops.ops.preview_conv import preview_conv
from jax_metal_ops.ops.preview_mix import preview_mix
from jax_metal_ops.ops.rms_norm import rms_norm

Arrays = Sequence[jax.Array]

# In a block of this many rows the history's logit is its bias alone.
_NOMINAL_ROWS = 32


class DeltaPreview(nnx.Module):
    """Nothing here starts random, so a model's other weights are the same with it or without."""

    def __init__(
        self, taps: Arrays, heads: int, key_dim: int, decay_history: bool, dtype: DTypeLike
    ) -> None:
        self.decay_history = decay_history
        # One tap leaves no look ahead.
        reach = taps[0].shape[1] - 1
        self.q_conv_right, self.k_conv_right, self.v_conv_right = (
            nnx.Param(jnp.zeros((len(left), reach), dtype)) if reach else None for left in taps
        )
        self.logit_scale = nnx.Param(jnp.full(heads, 4, dtype))
        # The history, whose read is scaled by key_dim**-0.5, starts as strong as the whole block.
        self.history_bias = nnx.Param(
            jnp.full(heads, math.log(_NOMINAL_ROWS * key_dim**0.5), dtype)
        )
        self.history_slope = nnx.Param(jnp.ones(heads, dtype))

    def convolve(
        self, projected: Arrays, taps: Arrays, before: Arrays, valid: jax.Array
    ) -> list[jax.Array]:
        """Queries, keys and values, each from its projection and the inputs before the block."""
        rights = (self.q_conv_right, self.k_conv_right, self.v_conv_right)
        return [
            preview_conv(x, left, left[:, :0] if right is None else right[...], state, valid=valid)
            for x, left, right, state in zip(projected, taps, rights, before, strict=True)
        ]

    def mix(self, qkv: Arrays, g: jax.Array, state: jax.Array, valid: jax.Array) -> jax.Array:
        """One block per row, after the tokens that left `state`."""
        q, k, v = qkv
        return preview_mix(
            *(q, k, v, g, state, self.logit_scale[...], self._history_logit(valid)),
            valid=valid,
            decay_history=self.decay_history,
        )

    def mix_copies(
        self, clean: Arrays, noisy: Arrays, g: jax.Array, blocks: Blocks
    ) -> tuple[jax.Array, jax.Array]:
        """The delta rule of `clean` (q, k, v, g, beta), and `mix` of each block of `noisy`.

        `preview_mix` would need a state for every block. Here the scan reads each history instead.
        """
        q, k, v = noisy
        heads, history = _scan_with_reads(clean, q, blocks)
        history = jnp.where(blocks.continues[..., None, None], history, 0)
        if self.decay_history:
            history *= jnp.exp(g)[..., None]

        width, valid = q.shape[3], blocks.valid_apart
        # Of length width**0.5, and one for each value head.
        q, k = (
            jnp.repeat(rms_norm(x, eps=L2NORM_EPSILON / width), v.shape[2] // x.shape[2], axis=2)
            for x in (q, k)
        )
        q = (q * self.logit_scale[...].astype(jnp.float32)[:, None]).astype(k.dtype)
        q, k, v = map(blocks.apart, (q, k, v))
        own, own_lse = dot_product_attention(
            q, k, v, mask=valid[:, None, None], scale=1 / width, return_residual=True
        )
        history_logit = self._history_logit(valid)[:, None]
        mixed = with_history(own, own_lse, blocks.apart(history), history_logit)
        return heads, blocks.together(mixed)

    def _history_logit(self, valid: jax.Array) -> jax.Array:
        rows = jnp.maximum(valid.sum(axis=1, keepdims=True, dtype=jnp.float32), 1)
        return self.history_bias[...] + self.history_slope[...] * jnp.log(rows / _NOMINAL_ROWS)


def _scan_with_reads(
    clean: Arrays, queries: jax.Array, blocks: Blocks
) -> tuple[jax.Array, jax.Array]:
    """The clean outputs, and what `queries` read from the state at the start of their block.

    They enter the scan just before that block, as tokens that neither decay nor write.
    """
    batch, count, size = blocks.valid.shape

    def interleaved(probes: jax.Array, x: jax.Array) -> jax.Array:
        pairs = jnp.concatenate([blocks.cut(probes), blocks.cut(x)], axis=2)
        return pairs.reshape(batch, 2 * count * size, *x.shape[2:])

    segment_ids = blocks.segment_ids
    if segment_ids is not None:
        segment_ids = interleaved(jnp.repeat(segment_ids[:, ::size], size, axis=1), segment_ids)
    probes = (queries, *map(jnp.zeros_like, clean[1:]))
    q, k, v, g, beta = map(interleaved, probes, clean)
    out, _ = gated_delta_rule(q, k, v, g, beta, segment_ids=segment_ids, l2norm_qk=True)
    reads, heads = jnp.split(out.reshape(batch, count, 2 * size, *out.shape[2:]), 2, axis=2)
    return blocks.rows(heads), blocks.rows(reads)
