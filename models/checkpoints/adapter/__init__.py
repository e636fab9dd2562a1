"""Saves and loads LoRA adapters, in PEFT's format or in mlx-lm's."""

import json
import os
from types import ModuleType
from typing import Any

import numpy as np

from jax_metal_ops import files
from jax_metal_ops.models.checkpoints import quantization
from jax_metal_ops.models.checkpoints.adapter import mlx_lm, peft
from jax_metal_ops.models.checkpoints.adapter.extras import apply_extras
from jax_metal_ops.models.checkpoints.adapter.folder import (
    CONFIG,
    WEIGHTS,
    read_config,
    read_tensors,
    write,
)
from jax_metal_ops.models.checkpoints.families import read_config as read_model_config
from jax_metal_ops.models.checkpoints.trained_tokenizer import trained_tokenizer
from jax_metal_ops.models.extra import require
from jax_metal_ops.models.hub import resolve_folder
from jax_metal_ops.models.model import HybridLM, check_model
from jax_metal_ops.models.quantization import change_formats
from jax_metal_ops.nn.lora import adapters, attach
from jax_metal_ops.nn.quantization import formats_of
from jax_metal_ops.nn.settings import Settings

# Each has `encode`, `check_options`, `decode` and the `METADATA` of its safetensors file.
FORMATS: dict[str, ModuleType] = {"peft": peft, "mlx": mlx_lm}


def save_adapter(
    model: HybridLM,
    folder: str | os.PathLike[str],
    *,
    format: str = "peft",
    overwrite: bool = False,
    checkpoint_names: bool = False,
) -> None:
    """Writes the model's adapter as `adapter_config.json` and a safetensors file.

    Projections that are one tensor in the checkpoint become one adapter, whose rank is the sum of
    theirs. The model's quantisation is recorded, and the tokenizer that `finetune` used is saved
    too. An interrupted save never leaves parts of two adapters.

    Args:
        format: "peft", or "mlx" for mlx-lm's. A part of the adapter that the format has no place
            for is refused by name.
        overwrite: whether to replace an adapter, and its tokenizer, in `folder`. Other files stay.
        checkpoint_names: in PEFT's format, name the modules as the checkpoint does, which vLLM and
            transformers' multimodal classes expect. By default they are those of
            `AutoModelForCausalLM`.
    """
    overwrite = Settings("save_adapter").flag("overwrite", overwrite)
    config, arrays = encode_adapter(model, format, checkpoint_names)
    contents = {
        CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
        WEIGHTS[format]: require("safetensors.numpy").save(arrays, FORMATS[format].METADATA),
    }
    tokenizer = trained_tokenizer(model)
    write(
        files.user_path(folder), contents, tokenizer.saved_files() if tokenizer else {}, overwrite
    )


def encode_adapter(
    model: HybridLM, format: str, checkpoint_names: bool = False
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors that `save_adapter` writes. It refuses what that would."""
    check = check_model("save_adapter", model)
    check.one_of("format", format, tuple(FORMATS))
    if check.flag("checkpoint_names", checkpoint_names) and format != "peft":
        check.refuse("checkpoint_names", "be False for mlx-lm's format", True)
    if not adapters(model):
        raise ValueError("save_adapter: the model has no adapter")
    options = {"checkpoint_names": True} if checkpoint_names else {}
    config, arrays = FORMATS[format].encode(model, **options)
    formats = formats_of(model.config)
    # Having switched the base model's quantisation off is part of the adapter too.
    base = formats_of(read_model_config(model.origin.config)) if model.origin else {}
    if any(formats.values()) or any(base.values()):
        config[quantization.KEY] = formats
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"save_adapter: {name} holds NaN or infinity")
    return config, {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def load_adapter(
    model: HybridLM, folder_or_hub_id: str | os.PathLike[str], revision: str | None = None
) -> None:
    """Adds an adapter that `save_adapter`, PEFT or mlx-lm wrote to the model, in place, as float32.

    The model takes the quantisation that the adapter records, if any, and its changes to the
    embedding, the head and norms. An option or tensor that the model could not follow exactly is
    refused by name, and the model is then unchanged.
    """
    check_model("load_adapter", model)
    if adapters(model):
        raise ValueError("load_adapter: the model has an adapter already; merge it first")
    folder = resolve_folder(folder_or_hub_id, revision, [CONFIG, *WEIGHTS.values()])
    with files.reading(folder):
        config, format = read_config(folder)
        FORMATS[format].check_options(config, folder / CONFIG)
        arrays = read_tensors(file := folder / WEIGHTS[format])
    updates, extras = FORMATS[format].decode(model, config, arrays, file)
    if not updates:
        raise ValueError(f"{file} adapts no mixer or MLP of the language model")
    if formats := quantization.read_formats(config, str(folder / CONFIG)):
        change_formats(model, formats)
    apply_extras(model, extras)
    attach(model, updates)


def format_of(folder_or_hub_id: str | os.PathLike[str]) -> str:
    """That of a saved adapter."""
    folder = resolve_folder(folder_or_hub_id, None, [CONFIG])
    with files.reading(folder):
        return read_config(folder)[1]
