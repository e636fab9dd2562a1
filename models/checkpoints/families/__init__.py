"""The families of checkpoints. Each file reads a config and lays out the tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from jax_metal_ops.models.checkpoints.families import (
    bailing_hybrid,
    falcon_h1,
    granitemoehybrid,
    kimi_linear,
    lfm2,
    lfm2_moe,
    lfm3,
    llama,
    mamba2,
    mistral,
    native,
    nemotron_h,
    olmo_hybrid,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from jax_metal_ops.models.checkpoints.keys import Keys
from jax_metal_ops.models.checkpoints.layout import Layout
from jax_metal_ops.models.checkpoints.mlx import QuantizationConfig
from jax_metal_ops.models.checkpoints.quantization import read_formats
from jax_metal_ops.models.config import HybridConfig


class Family(Protocol):
    def read_config(self, keys: Keys) -> HybridConfig: ...

    def lay_out(self, layout: Layout, config: HybridConfig) -> None: ...

    def mlx_settings(self, config: HybridConfig) -> dict[str, Any]:
        """The settings that mlx-lm spells in its own way, or requires though they do nothing."""


# By `model_type`.
FAMILIES: dict[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "qwen3_next": qwen3_next,
    "lfm2": lfm2,
    "lfm2_vl": lfm2,
    "lfm2_moe": lfm2_moe,
    "lfm3": lfm3,
    "kimi_linear": kimi_linear,
    "bailing_hybrid": bailing_hybrid,
    "olmo_hybrid": olmo_hybrid,
    "mamba2": mamba2,
    "nemotron_h": nemotron_h,
    "granitemoehybrid": granitemoehybrid,
    "falcon_h1": falcon_h1,
    native.MODEL_TYPE: native,
}
_TYING_KEYS = ("tie_word_embeddings", "tie_embedding")


def read_config(raw: Mapping[str, Any]) -> HybridConfig:
    """The model that the content of a config.json describes."""
    keys = Keys(raw)
    keys.only("model_type", *FAMILIES)
    QuantizationConfig(raw)
    config = FAMILIES[keys.get("model_type")].read_config(keys)
    return dataclasses.replace(config, **read_formats(raw, "config.json"))


def mlx_settings(raw: Mapping[str, Any], config: HybridConfig) -> dict[str, Any]:
    """What mlx-lm needs beside a config.json. Its defaults differ, so none is left to it."""
    family = FAMILIES[raw["model_type"]]
    family.read_config(keys := Keys(raw))
    return ({} if "text_config" in keys else keys.defaults) | family.mlx_settings(config)


def with_tying(raw: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """The content of a config.json that says so wherever a reader may look."""
    config = {**raw, _TYING_KEYS[0]: tied} | {key: tied for key in _TYING_KEYS if key in raw}
    if text := raw.get("text_config"):
        config["text_config"] = with_tying(text, tied)
    return config
