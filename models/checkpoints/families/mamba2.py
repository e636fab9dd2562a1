"""Mamba-2: that mixer alone in every layer."""

from typing import Any

from jax_metal_ops.models.checkpoints.families import _mamba as mamba
from jax_metal_ops.models.checkpoints.families import _shared as shared
from jax_metal_ops.models.checkpoints.keys import Keys
from jax_metal_ops.models.checkpoints.layout import Layout
from jax_metal_ops.models.checkpoints.names import BACKBONE
from jax_metal_ops.models.config import HybridConfig


def read_config(keys: Keys) -> HybridConfig:
    keys.only("rms_norm", True)
    body = shared.read_body(keys, 1e-5, "layer_norm_epsilon")
    mixer = mamba.read_mixer(
        keys,
        num_heads=keys.size("num_heads", 128),
        head_dim=keys.size("head_dim", 64),
        state_dim=keys.size("state_size", 128),
        num_groups=keys.size("n_groups", 8),
        conv_size=keys.size("conv_kernel", 4),
        conv_bias=keys.flag("use_conv_bias", True),
        use_bias=keys.flag("use_bias"),
        epsilon=body["norm_epsilon"],
    )
    layers = len(shared.layer_numbers(keys))
    wide = keys.flag("residual_in_fp32", True)
    return HybridConfig(
        **body, float32_residual=wide, mixers=[mixer] * layers, mlps=[None] * layers
    )


def lay_out(layout: Layout, config: HybridConfig) -> None:
    tables = ("embeddings", "embedding")
    for layer, _ in shared.lay_out_layers(layout, config, "norm_f", BACKBONE, tables):
        layer.modules(norm="mixer_norm")
        mamba.lay_out_mixer(layer.within("mixer", "mixer"))


def mlx_settings(config: HybridConfig) -> dict[str, Any]:
    mixer = config.mixers[0]
    inner = {"intermediate_size": mixer.num_heads * mixer.head_dim, "time_step_rank": "auto"}
    return mamba.mlx_settings(config, "head_dim") | inner
