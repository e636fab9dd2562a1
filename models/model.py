"""The language model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_metal_ops import nn
from jax_metal_ops._promotion import standard_promotion
from jax_metal_ops.models import targets
from jax_metal_ops.models.config import HybridConfig, block_size_and_mask
from jax_metal_ops.models.layer import Layer, States
from jax_metal_ops.models.remat import remat as recomputed
from jax_metal_ops.models.state import Cache, rewindable_cache
from jax_metal_ops.models.targets import NO_TARGET
from jax_metal_ops.nn.mixers.base import Mixer
from jax_metal_ops.nn.mixers.blocks import Blocks, copies
from jax_metal_ops.nn.mixers.context import Context
from jax_metal_ops.nn.mixers.slots import map_slots
from jax_metal_ops.nn.mixers.softmax import SoftmaxMixer
from jax_metal_ops.nn.quantization import formats_of
from jax_metal_ops.nn.rounding import scaled
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.nn.weights import modules_of, set_weight_format
from jax_metal_ops.ops.cross_entropy.api import REDUCTIONS
from jax_metal_ops.ops.documents.reference import zero_padding


class HybridLM(nnx.Module):
    """A decoder whose layers mix tokens by attention, a linear recurrence or a short convolution.

    Every method takes `input_ids` [B,T] and optional `segment_ids` [B,T]. A run of equal segment
    ids is one document, and a negative one is padding, whose token id may be anything. Elsewhere a
    token id outside the vocabulary gives NaN.

    Args:
        config: its shape.
        dtype: that of the activations; `param_dtype` by default.
        param_dtype: that of the weights.
        remat: whether gradients recompute each layer rather than keep its activations. It is also
            an attribute, and can be set at any time.
    """

    def __init__(
        self,
        config: HybridConfig,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check = Settings("HybridLM")
        if not isinstance(config, HybridConfig):
            check.refuse("config", "be a HybridConfig", type(config).__name__, TypeError)
        self.config = config
        self.remat = check.flag("remat", remat)
        # The checkpoint that `load_pretrained` read, if any.
        self.origin: Any = None
        dtype, param_dtype = check.dtypes(dtype, param_dtype)
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}

        def table(deviation: float) -> nn.Embed:
            init = jax.nn.initializers.normal(deviation)
            return nn.Embed(config.vocab_size, config.hidden_size, embedding_init=init, **common)

        # A head must be small to start with mild logits. An embedding trains best at unit variance.
        small = config.hidden_size**-0.5
        self.embed = table(small if config.tie_embeddings else 1.0)
        options: Any = {"epsilon": config.norm_epsilon, "zero_centered": config.zero_centered_norms}
        norm = functools.partial(nn.RMSNorm, config.hidden_size, **options, **common)
        self.layers = nnx.List([Layer(spec, norm, **common) for spec in config.layer_specs])
        self.norm = norm()
        self.head = None if config.tie_embeddings else table(small)
        if config.diffusion_block_size:
            add_previews(self, config)
        if any(formats_of(config).values()):
            set_formats(self, config)

    def __call__(self, input_ids: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        """The logits [B,T,V] of each next token, in the activations' dtype. Padding's are zero."""
        return self.output_table.attend(self.hidden_states(input_ids, segment_ids))

    @standard_promotion()
    def hidden_states(
        self,
        input_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        *,
        group_ids: jax.Array | None = None,
    ) -> jax.Array:
        """What the head reads: the last layer's output after the final norm, [B,T,hidden_size].

        Args:
            group_ids: [B,T], for a set readout: 0 marks a shared state and 1, 2, ... questions.
                Attention layers without a window then take the set mask and no causality.
        """
        check = Settings("HybridLM")
        input_ids, segment_ids = self._inputs(check, input_ids, segment_ids)
        group_ids = check.optional_integers("group_ids", group_ids, "B T")
        return self._run(input_ids, Context(segment_ids, group_ids=group_ids))[0]

    @standard_promotion()
    def loss(
        self,
        input_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        loss_mask: jax.Array | None = None,
        reduction: str = "mean",
    ) -> jax.Array:
        """Next-token cross-entropy in float32. The logits are never held whole.

        Every token is a target but padding and the first of each document.

        Args:
            loss_mask: [B,T], boolean or integer. Only tokens where it is nonzero are targets.
            reduction: "mean" over the targets (0 with none), "sum", or "none" for [B,T], whose
                entry t is the loss of predicting token t, and 0 if that is no target.
        """
        check = Settings("HybridLM.loss")
        return self._loss(check, input_ids, segment_ids, loss_mask, reduction, balances=False)[0]

    @standard_promotion()
    def loss_and_balance(
        self,
        input_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        loss_mask: jax.Array | None = None,
        reduction: str = "mean",
    ) -> tuple[jax.Array, jax.Array]:
        """`loss`, and from the same pass the mean of each `MoE`'s `balance_loss`."""
        check = Settings("HybridLM.loss_and_balance")
        loss, terms = self._loss(check, input_ids, segment_ids, loss_mask, reduction, balances=True)
        if not terms:
            raise ValueError(f"{check.op}: the model has no experts to balance")
        return loss, jnp.stack(terms).mean()

    @standard_promotion()
    def diffusion_logits(
        self, input_ids: jax.Array, masked: jax.Array, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Block diffusion's training pass: the logits [B,T,V] of a clean and of a noisy copy.

        The clean copy's are the model's ordinary ones. The noisy copy has the mask token where
        `masked` [B,T] is true. Each of its blocks, which count from the start of the row, gets
        what `preview` gives after the clean tokens before it. Where documents share a block, only
        that of its first masked token takes part, and the others' noisy logits are zero.
        """
        check = Settings("HybridLM.diffusion_logits")
        input_ids, segment_ids = self._inputs(check, input_ids, segment_ids)
        masked = check.booleans("masked", masked, "B T")
        hidden, _ = self._run_copies(check, input_ids, masked, segment_ids)
        return copies(self.output_table.attend(hidden))

    @standard_promotion()
    def diffusion_loss(
        self,
        input_ids: jax.Array,
        masked: jax.Array,
        segment_ids: jax.Array | None = None,
        loss_mask: jax.Array | None = None,
        reduction: str = "mean",
    ) -> jax.Array:
        """The cross-entropy of `diffusion_logits`, in float32. The logits are never held whole.

        The targets are those of `loss` in the clean copy, and the masked tokens in the noisy one.

        Args:
            loss_mask: [B,T]. Where it is zero, a token is neither masked nor a target.
            reduction: "mean" over the targets of both copies, "sum", or "none" for [2,B,T], the
                clean and then the noisy copy's loss of predicting each token.
        """
        check = Settings("HybridLM.diffusion_loss")
        input_ids, segment_ids = self._inputs(check, input_ids, segment_ids)
        check.one_of("reduction", reduction, REDUCTIONS)
        counted = targets.counted_tokens(check, input_ids, segment_ids, loss_mask)
        masked = check.booleans("masked", masked, "B T") & counted
        hidden, valid = self._run_copies(check, input_ids, masked, segment_ids)
        next_tokens = targets.next_token_labels(input_ids, segment_ids, counted)
        labels = jnp.concatenate([next_tokens, jnp.where(masked & valid, input_ids, NO_TARGET)])
        losses = self.output_table.cross_entropy(
            hidden, labels, ignore_index=NO_TARGET, reduction=reduction
        )
        if reduction == "none":
            clean, noisy = copies(losses)
            return jnp.stack([jnp.roll(clean, 1, axis=1), noisy])
        return losses

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache with room for `max_length` tokens in each of `batch` rows."""
        check = Settings("HybridLM.init_cache")
        batch, max_length = check.within("batch", batch, 0), check.size("max_length", max_length)
        layers = tuple(layer.init_state(batch, max_length) for layer in self.layers)
        return Cache(jnp.zeros(batch, jnp.int32), max_length, layers)

    @standard_promotion()
    def extend(
        self,
        input_ids: jax.Array,
        cache: Cache,
        segment_ids: jax.Array | None = None,
        last_only: bool = False,
        rewindable: bool = False,
    ) -> tuple[jax.Array, Cache]:
        """The logits of tokens that follow those in `cache`, and the new cache.

        Padding takes no room, wherever it lies. A row's first document continues the cache, and
        the new cache holds its last. A row with no room for all of its new tokens gives NaN
        logits, in this call and every later one.

        Args:
            last_only: return only the logits of each row's last real token, as [B,1,V].
            rewindable: keep what `Cache.rewind` needs, which grows with these tokens alone.
        """
        check = Settings("HybridLM.extend")
        self._check_cache(check, cache)
        input_ids, segment_ids = self._inputs(check, input_ids, segment_ids)
        slots = map_slots(cache.length, cache.max_length, input_ids.shape[1], segment_ids)
        rewindable = check.flag("rewindable", rewindable)
        context = Context(segment_ids, slots.positions, cache.length, slots, rewindable)
        hidden, states = self._run(input_ids, context, cache.layers)
        if check.flag("last_only", last_only):
            is_last = slots.rank == slots.count[:, None] - 1
            hidden = jnp.where(is_last[..., None], hidden, 0).sum(axis=1, keepdims=True)
        hidden = jnp.where(slots.overflow[:, None, None], jnp.nan, hidden)
        logits = self.output_table.attend(hidden)
        if rewindable:
            return logits, rewindable_cache(slots, cache.max_length, states)
        return logits, Cache(slots.length, cache.max_length, states)

    @standard_promotion()
    def preview(
        self, input_ids: jax.Array, cache: Cache, valid: jax.Array | None = None
    ) -> jax.Array:
        """Block diffusion's logits [B,T,V] for a block that follows the tokens in `cache`.

        Row t predicts token t itself, from the cache and the whole block. The cache is only read,
        and needs no room for the block. T is at most the config's `diffusion_block_size`.

        Args:
            valid: [B,T] booleans. A row that is not valid keeps its place, is hidden from the
                others, and has zero logits.
        """
        check = Settings("HybridLM.preview")
        size, _ = block_size_and_mask(check, self.config)
        self._check_cache(check, cache)
        input_ids = check.integers("input_ids", input_ids, "B T")
        if input_ids.shape[1] > size:
            check.refuse("input_ids", f"be one block, of at most {size} tokens", input_ids.shape[1])
        valid = jnp.ones(input_ids.shape, bool) if valid is None else valid
        context = Context.previewing(cache.length, check.booleans("valid", valid, "B T"))
        input_ids, _ = self._inputs(check, input_ids, context.segment_ids)
        hidden, _ = self._run(input_ids, context, cache.layers)
        overflowed = cache.length > cache.max_length
        return self.output_table.attend(jnp.where(overflowed[:, None, None], jnp.nan, hidden))

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the activations."""
        return jax.eval_shape(lambda embed: embed(jnp.zeros(1, jnp.int32)), self.embed).dtype

    @property
    def output_table(self) -> nn.Embed:
        """What turns hidden states into logits: the head, or the embedding if they are tied."""
        return self.embed if self.head is None else self.head

    def _loss(
        self, check: Settings, ids: Any, segment_ids: Any, mask: Any, reduction: str, balances: bool
    ) -> tuple[jax.Array, list[Any]]:
        ids, segment_ids = self._inputs(check, ids, segment_ids)
        check.one_of("reduction", reduction, REDUCTIONS)
        counted = targets.counted_tokens(check, ids, segment_ids, mask)
        labels = targets.next_token_labels(ids, segment_ids, counted)
        hidden, terms = self._run(ids, Context(segment_ids, balances=balances))
        losses = self.output_table.cross_entropy(
            hidden, labels, ignore_index=NO_TARGET, reduction=reduction
        )
        losses = jnp.roll(losses, 1, axis=1) if reduction == "none" else losses
        return losses, jax.tree.leaves(terms)

    def _check_cache(self, check: Settings, cache: Cache) -> None:
        if not isinstance(cache, Cache) or len(cache.layers) != len(self.layers):
            check.refuse("cache", "come from this model's init_cache", "another value", TypeError)
        check.shaped("cache.length", cache.length, "B")

    def _inputs(
        self, check: Settings, input_ids: jax.Array, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        input_ids = check.integers("input_ids", input_ids, "B T")
        segment_ids = check.optional_integers("segment_ids", segment_ids, "B T")
        # A negative id would silently read from the end of the table.
        input_ids = jnp.where(input_ids < 0, self.config.vocab_size, input_ids)
        if segment_ids is not None:
            input_ids = jnp.where(segment_ids < 0, 0, input_ids)
        return input_ids, segment_ids

    def _run(
        self, input_ids: jax.Array, context: Context, states: tuple[States, ...] | None = None
    ) -> tuple[jax.Array, tuple[States, ...]]:
        """The hidden states after the final norm, and each layer's new state."""
        stream = scaled(self.embed(input_ids), self.config.embedding_multiplier)
        remat = self.remat and states is None
        update: Any = None
        if self.config.float32_residual:
            stream, update = jnp.zeros(stream.shape, jnp.float32), stream
        new_states = list(states or [{}] * len(self.layers))
        # Unrolled: a scan over stacked weights would copy each layer's slice.
        for i, layer in enumerate(self.layers):
            run = functools.partial(layer, context=context, states=new_states[i])
            results = recomputed(run, stream, update) if remat else run(stream, update)
            stream, update, new_states[i] = results
        hidden, _ = self.norm.add(update, stream)
        hidden = scaled(hidden, self.config.logits_multiplier)
        return zero_padding(hidden, context.segment_ids), tuple(new_states)

    def _run_copies(
        self,
        check: Settings,
        input_ids: jax.Array,
        masked: jax.Array,
        segment_ids: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Both copies' hidden states [2B,T,E], and the noisy rows [B,T] that took part."""
        size, mask_token = block_size_and_mask(check, self.config)
        length = input_ids.shape[1]
        if length % size:
            padding = ((0, 0), (0, -length % size))
            segment_ids = jnp.zeros_like(input_ids) if segment_ids is None else segment_ids
            segment_ids = jnp.pad(segment_ids, padding, constant_values=-1)
            input_ids, masked = jnp.pad(input_ids, padding), jnp.pad(masked, padding)
        blocks = Blocks.of(masked, segment_ids, size)
        both = jnp.concatenate([input_ids, jnp.where(masked, mask_token, input_ids)])
        hidden, _ = self._run(both, Context(blocks.both_segment_ids, blocks=blocks))
        return hidden[:, :length], blocks.rows(blocks.valid)[:, :length]


def add_previews(model: HybridLM, config: HybridConfig) -> None:
    """Gives each mixer the weights that it needs for block diffusion."""
    for mixer in modules_of(model, Mixer).values():
        mixer.add_preview(config.diffusion_decay_history)


def set_formats(model: HybridLM, config: HybridConfig) -> None:
    """Makes the layers round as the config's three `quantize_` fields say."""
    set_weight_format(model, config.quantize_weights)
    for mixer in modules_of(model, SoftmaxMixer).values():
        mixer.quantize_kv, mixer.quantize_qk = config.quantize_kv, config.quantize_qk


def check_model(caller: str, model: HybridLM) -> Settings:
    check = Settings(caller)
    if not isinstance(model, HybridLM):
        check.refuse("model", "be a HybridLM", type(model).__name__, TypeError)
    return check
