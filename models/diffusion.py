"""`HybridLM`'s passes for block diffusion, and the way to give them to a causal model."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_metal_ops.models import targets
from jax_metal_ops.models.cache import Cache
from jax_metal_ops.models.config import HybridConfig
from jax_metal_ops.nn._blocks import Blocks, copies
from jax_metal_ops.nn._mixer import Mixer
from jax_metal_ops.nn._settings import Settings

if TYPE_CHECKING:
    from jax_metal_ops.models.hybrid import HybridLM


def add_diffusion(
    model: "HybridLM", block_size: int, mask_token: int, *, decay_history: bool = False
) -> None:
    """Makes a causal model a block-diffusion one, in place. It must then be trained as one.

    Its causal logits do not change. No other family has a place for the new settings, so from now
    on it is saved in this library's own format.

    Args:
        mask_token: an id of the vocabulary that no text uses.
    """
    if model.config.diffusion_block_size:
        raise ValueError("add_diffusion: the model is a block-diffusion one already")
    model.config = dataclasses.replace(
        model.config,
        diffusion_block_size=Settings("add_diffusion").size("block_size", block_size),
        diffusion_mask_token=mask_token,
        diffusion_decay_history=decay_history,
    )
    model.origin = None
    for block in model.layers:
        block.add_preview(model.config)


def block_size_and_mask(check: Settings, config: HybridConfig) -> tuple[int, int]:
    if config.diffusion_block_size is None or config.diffusion_mask_token is None:
        raise ValueError(
            f"{check.op}: this needs a block-diffusion model, and the model's config has no "
            "diffusion_block_size"
        )
    return config.diffusion_block_size, config.diffusion_mask_token


def preview(
    model: "HybridLM", check: Settings, input_ids: jax.Array, cache: Cache, valid: jax.Array | None
) -> jax.Array:
    size, _ = block_size_and_mask(check, model.config)
    model._check_cache(check, cache)
    input_ids = check.integers("input_ids", input_ids, "B T")
    if input_ids.shape[1] > size:
        check.refuse("input_ids", f"be one block, of at most {size} tokens", input_ids.shape[1])
    shown = None if valid is None else jnp.where(check.booleans("valid", valid, "B T"), 0, -1)
    layers = iter(cache.layers)

    def mix(mixer: Mixer, x: jax.Array) -> jax.Array:
        return mixer.preview(x, next(layers), valid)

    hidden = model._run(*model._inputs(check, input_ids, shown), mix)
    overflowed = cache.length > cache.max_length
    return model.output_table.attend(jnp.where(overflowed[:, None, None], jnp.nan, hidden))


def logits(
    model: "HybridLM",
    check: Settings,
    input_ids: jax.Array,
    masked: jax.Array,
    segment_ids: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    input_ids, segment_ids = model._inputs(check, input_ids, segment_ids)
    masked = check.booleans("masked", masked, "B T")
    hidden, _ = _run_copies(model, check, input_ids, masked, segment_ids)
    return copies(model.output_table.attend(hidden))


def loss(
    model: "HybridLM",
    check: Settings,
    input_ids: jax.Array,
    masked: jax.Array,
    segment_ids: jax.Array | None,
    loss_mask: jax.Array | None,
    reduction: str,
) -> jax.Array:
    input_ids, segment_ids = model._inputs(check, input_ids, segment_ids)
    check.one_of("reduction", reduction, targets.REDUCTIONS)
    counted = targets.counted_tokens(check, input_ids, segment_ids, loss_mask)
    masked = check.booleans("masked", masked, "B T") & counted
    hidden, valid = _run_copies(model, check, input_ids, masked, segment_ids)
    next_tokens = targets.next_token_labels(input_ids, segment_ids, counted)
    labels = jnp.concatenate([next_tokens, jnp.where(masked & valid, input_ids, targets.NO_TARGET)])
    losses = targets.losses_of(hidden, model.output_table, labels)
    if reduction == "none":
        clean, noisy = copies(losses)
        return jnp.stack([jnp.roll(clean, 1, axis=1), noisy])
    return targets.reduced(losses, labels, reduction)


def _run_copies(
    model: "HybridLM",
    check: Settings,
    input_ids: jax.Array,
    masked: jax.Array,
    segment_ids: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Both copies' hidden states [2B,T,E], and the noisy rows [B,T] that took part."""
    size, mask_token = block_size_and_mask(check, model.config)
    length = input_ids.shape[1]
    if length % size:
        padding = ((0, 0), (0, -length % size))
        segment_ids = jnp.zeros_like(input_ids) if segment_ids is None else segment_ids
        segment_ids = jnp.pad(segment_ids, padding, constant_values=-1)
        input_ids, masked = jnp.pad(input_ids, padding), jnp.pad(masked, padding)
    blocks = Blocks.of(masked, segment_ids, size)

    def mix(mixer: Mixer, x: jax.Array) -> jax.Array:
        return mixer.over_copies(x, blocks)

    both = jnp.concatenate([input_ids, jnp.where(masked, mask_token, input_ids)])
    hidden = model._run(both, blocks.both_segment_ids, mix, remat=model.remat)
    return hidden[:, :length], blocks.rows(blocks.valid)[:, :length]
