"""The shape of a hybrid language model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from jax_metal_ops.models.spec import (
    SublayerSpec,
    checked_entry,
    checked_multipliers,
    layer_spec,
    modules_in,
)
from jax_metal_ops.nn.mixers.attention import AttentionConfig, OutputGate, QKNorm
from jax_metal_ops.nn.mixers.base import BlockDiffusion, Mixer
from jax_metal_ops.nn.mixers.softmax import SoftmaxMixer
from jax_metal_ops.nn.moe import Scoring
from jax_metal_ops.nn.quantization import check_format, formats_of
from jax_metal_ops.nn.rope_scaling import RopeScaling, check_rope_scaling
from jax_metal_ops.nn.settings import ConvSize, Settings
from jax_metal_ops.ops.preview_mix.plan import MAX_LENGTH as LONGEST_BLOCK

NORM_PLACES = ("input", "output", "both")


@dataclass(frozen=True, kw_only=True)
class HybridConfig:
    """A model's sizes and options. The defaults make a small byte-level model.

    It is checked when it is made, it is hashable, and `dataclasses.asdict` of it is plain JSON.
    The modules of `jax_metal_ops.nn` describe each option further.
    """

    vocab_size: int = 256
    hidden_size: int = 64
    # One entry per layer: "attention", "mla" (LatentAttention), "gdn" (GatedDeltaNet),
    # "kda" (KimiDeltaAttention), "mamba2", "gla" (GatedLinearAttention) or "conv". None leaves the
    # mixer out, a module's own config gives it other options, and a list runs several side by side.
    # `mlps` takes the same forms.
    mixers: Sequence[Any] = ("gdn", "gdn", "gdn", "attention")
    # One entry per layer: how many tokens attention sees, itself included, or None for all.
    windows: Sequence[int | None] | None = None
    # One entry per layer: "swiglu", which is the default, "relu2" (SquaredReLU) or "moe".
    mlps: Sequence[Any] | None = None
    mlp_size: int = 192
    mlp_bias: bool = False
    # One entry per layer: "input", the default, for x += f(norm(x)), "output" for
    # x += norm(f(x)), or "both" for x += norm(f(norm(x))).
    norm_places: Sequence[str] | None = None
    norm_epsilon: float = 1e-6
    # Of every norm but those inside recurrent and "mla" layers.
    zero_centered_norms: bool = False
    tie_embeddings: bool = False
    # Whether the residual stream is float32 even in a 16-bit model, as in Mamba-2.
    float32_residual: bool = False
    # Fixed factors, as in Granite and Falcon-H1. The last two map kinds of module to numbers.
    embedding_multiplier: float | None = None
    logits_multiplier: float | None = None
    input_multipliers: Any = None
    output_multipliers: Any = None

    # Attention layers.
    num_heads: int = 2
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float | None = 10_000.0
    rotary_dim: int | None = None
    rope_scaling: RopeScaling | None = None
    qk_norm: QKNorm = "head"
    attention_gate: OutputGate = None
    attention_bias: bool = False
    attention_output_bias: bool | None = None
    attention_scale: float | None = None

    # Layers of "mla", which also take `num_heads`, `head_dim` and `attention_bias`.
    latent_dim: int | None = None
    latent_query_dim: int | None = None
    latent_shared_key_dim: Annotated[int, 0] = 0
    latent_value_dim: int | None = None
    latent_norm_epsilon: float | None = None

    # Layers of "gdn", "kda" and "gla". By default they have `num_heads` heads.
    delta_heads: int | None = None
    delta_key_heads: int | None = None
    delta_key_dim: int | None = None
    delta_value_dim: int | None = None
    delta_conv_size: ConvSize = 4
    delta_negative_eigenvalues: bool = False
    delta_norm_epsilon: float | None = None

    # Layers of "mamba2". By default they have `num_heads` heads.
    mamba_heads: int | None = None
    mamba_head_dim: int | None = None
    mamba_state_dim: int | None = None
    mamba_groups: int | None = None

    # Layers of "conv".
    short_conv_size: ConvSize = 3
    short_conv_bias: bool = False

    # Layers of "moe". By default an expert is `mlp_size` wide.
    num_experts: int | None = None
    experts_per_token: int = 2
    expert_size: int | None = None
    expert_scoring: Scoring = "softmax"
    renormalize_experts: bool = True
    expert_scale: float = 1.0
    expert_selection_bias: bool = False
    expert_groups: int = 1
    expert_groups_per_token: int = 1
    shared_expert_size: int | None = None
    shared_expert_gate: bool = False

    # Block diffusion, which the first two turn on together.
    diffusion_block_size: Annotated[int | None, 2, LONGEST_BLOCK] = None
    diffusion_mask_token: Annotated[int | None, 0] = None
    # Whether a previewed row's read of a "gdn" layer's state is multiplied by its own decay.
    diffusion_decay_history: bool = False

    # Simulated quantisation. Weights take "mxfp8" or "mxfp4", attention's keys and values "mxfp8",
    # and its queries and keys "mxfp4". `set_quantization` changes these in a model that exists.
    quantize_weights: str | None = None
    quantize_kv: str | None = None
    quantize_qk: str | None = None

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

    @functools.cached_property
    def layer_specs(self) -> tuple[tuple[SublayerSpec, ...], ...]:
        """The sublayers of each layer, with the config of each of their modules."""
        return tuple(layer_spec(self, layer) for layer in range(self.num_layers))

    def modules(self, kind: str) -> dict[int, Any]:
        """The config of each layer's module of this kind, by layer."""
        return {
            layer: module
            for layer, sublayers in enumerate(self.layer_specs)
            for sublayer in sublayers
            for module in sublayer.modules
            if module.kind == kind
        }

    def __post_init__(self) -> None:
        """Each module's config checks its own options. This checks what concerns several."""
        check = Settings("HybridConfig")
        check.fields(self)
        scaling = check_rope_scaling(check, self.rope_scaling, self.rope_theta)
        object.__setattr__(self, "rope_scaling", scaling)
        self._check_lists(check)
        for name in ("input_multipliers", "output_multipliers"):
            if (factors := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_multipliers(check, name, factors))
        for name, entries, kind in (
            ("latent_dim", "mixers", "mla"),
            ("num_experts", "mlps", "moe"),
        ):
            used = any(kind in modules_in(entry) for entry in getattr(self, entries) or ())
            if used != (getattr(self, name) is not None):
                expected = f"be given if and only if {entries} names {kind!r}"
                check.refuse(name, expected, getattr(self, name))
        for layer, sublayers in enumerate(self.layer_specs):
            if not sublayers:
                check.refuse(f"layer {layer}", "have a mixer or an MLP", "neither")
        mixers = [
            (layer, config)
            for layer, sublayers in enumerate(self.layer_specs)
            for config in sublayers[0].modules
            if issubclass(config.module, Mixer)
        ]
        self._check_diffusion(check, mixers)
        attends = any(issubclass(config.module, SoftmaxMixer) for _, config in mixers)
        for option, format in formats_of(self).items():
            if check_format(check, option, format) and option != "quantize_weights" and not attends:
                check.refuse(option, "be off in a model without attention layers", repr(format))

    def _check_lists(self, check: Settings) -> None:
        """Also stores each as a tuple, so that the config can be hashed."""
        checks: dict[str, Any] = {
            "mixers": functools.partial(checked_entry, check),
            "mlps": functools.partial(checked_entry, check),
            "norm_places": functools.partial(check.one_of, choices=NORM_PLACES),
            "windows": check.optional_size,
        }
        for name, checked in checks.items():
            if (entries := getattr(self, name)) is None and name != "mixers":
                continue
            if isinstance(entries, str) or not isinstance(entries, Sequence):
                check.refuse(name, "be a list with one entry a layer", repr(entries), TypeError)
            if len(entries) != (count := self.num_layers):
                check.refuse(name, f"have an entry for each of {count} layers", len(entries))
            entries = (checked(f"{name}[{layer}]", entry) for layer, entry in enumerate(entries))
            object.__setattr__(self, name, tuple(entries))
        if not self.mixers:
            check.refuse("mixers", "name at least one layer", "none")
        for layer, window in enumerate(self.windows or ()):
            if window and "attention" not in modules_in(mixer := self.mixers[layer]):
                check.refuse(f"windows[{layer}]", f"be None, since that layer is {mixer!r}", window)

    def _check_diffusion(self, check: Settings, mixers: list[tuple[int, Any]]) -> None:
        size, mask = self.diffusion_block_size, self.diffusion_mask_token
        if (size is None) != (mask is None):
            expected = "be given if and only if diffusion_block_size is"
            check.refuse("diffusion_mask_token", expected, mask)
        if self.diffusion_decay_history and (not size or any(x.kind == "kda" for _, x in mixers)):
            cause = "with a 'kda' layer" if size else "without diffusion_block_size"
            check.refuse("diffusion_decay_history", f"be False {cause}", True)
        if size is None:
            return
        check.within("diffusion_mask_token", mask, 0, self.vocab_size - 1)
        for layer, mixer in mixers:
            if not issubclass(mixer.module, BlockDiffusion):
                check.refuse(f"mixers[{layer}]", "support block diffusion", repr(mixer.kind))
            if isinstance(mixer, AttentionConfig) and mixer.window and mixer.window <= size:
                expected = f"exceed diffusion_block_size, {size}"
                check.refuse(f"windows[{layer}]", expected, mixer.window)


def block_size_and_mask(check: Settings, config: HybridConfig) -> tuple[int, int]:
    if config.diffusion_block_size is None or config.diffusion_mask_token is None:
        raise ValueError(
            f"{check.op}: this needs a block-diffusion model, and the model's config has no "
            "diffusion_block_size"
        )
    return config.diffusion_block_size, config.diffusion_mask_token
