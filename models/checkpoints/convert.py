"""Packs or unpacks a checkpoint on disk, holding a few tensors at a time."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops import files
from jax_metal_ops.models.checkpoints.adapter import load_adapter
from jax_metal_ops.models.checkpoints.folder import staged
from jax_metal_ops.models.checkpoints.layout import ParameterPath
from jax_metal_ops.models.checkpoints.load import Read, open_checkpoint, place
from jax_metal_ops.models.checkpoints.origin import variables_of
from jax_metal_ops.models.checkpoints.save import write_checkpoint
from jax_metal_ops.models.checkpoints.source import COMPANIONS, read_json
from jax_metal_ops.models.checkpoints.trained_tokenizer import remember_tokenizer
from jax_metal_ops.models.data.tokenizer import Tokenizer
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.packed import check_finite, choose
from jax_metal_ops.models.quantization import change_formats
from jax_metal_ops.nn.linear import LowRank
from jax_metal_ops.nn.lora import Adapted, adapters
from jax_metal_ops.nn.packed import PackedWeight, heads_of_keys
from jax_metal_ops.nn.quantization import round_kernel
from jax_metal_ops.nn.rounding import narrowed
from jax_metal_ops.nn.weights import fake_quantized_kernels, modules_of, swap
from jax_metal_ops.ops.packed.array import Packing


def convert(
    source: str | os.PathLike[str],
    out: Path,
    packing: Packing | None,
    adapter: str | None = None,
    tokenizer: Tokenizer | None = None,
    revision: str | None = None,
) -> int:
    """Writes the model in mlx-lm's form or, with no `packing`, plain. Returns how many weights.

    The `adapter` is merged first, and its `tokenizer` replaces the model's.
    """
    with (
        staged(out, overwrite=False) as stage,
        open_checkpoint(source, "auto", revision, "auto") as (model, read_stored),
    ):
        # They are copied as they are.
        for name in files.matching(model.origin.folder, COMPANIONS):
            if name.suffix == ".json":
                read_json(model.origin.folder / name)
        updates = {} if adapter is None else _updates(model, read_stored, adapter)
        if tokenizer is not None:
            remember_tokenizer(model, tokenizer)
        variables, heads = variables_of(model), heads_of_keys(model)
        simulated, format = set(fake_quantized_kernels(model)), model.config.quantize_weights
        chosen = choose(model, packing) if packing else {}
        if packing:
            change_formats(model, {"quantize_weights": None})

        def read(path: ParameterPath) -> Any:
            held = variables[path]
            value = held if isinstance(held, PackedWeight) else held.get_value()
            value = read_stored(path) if isinstance(value, jax.ShapeDtypeStruct) else value
            if isinstance(value, PackedWeight):
                if path not in updates and value.packing == chosen.get(path):
                    return value
                value = value.merged(updates[path]) if path in updates else value.dense()
            elif path in updates:
                total = updates[path].added_to(value)
                value = narrowed(total, value.dtype, quantized=path in simulated)
            if packing and format and path in simulated:
                value = round_kernel(jnp.asarray(value), format)
            if path not in chosen:
                return value
            check_finite(path, value)
            return PackedWeight.of(value, chosen[path], path[-1] == "embedding", heads.get(path))

        write_checkpoint(stage, model, read, packed=packing is not None)
    return sum(variable.size for variable in variables.values())


def _updates(model: HybridLM, read: Read, adapter: str) -> dict[ParameterPath, LowRank]:
    """By the parameter that each is added to. The model is left without them."""
    # An adapter may also replace these.
    for path in variables_of(model):
        if path[-1] in ("embedding", "scale"):
            place(model, path, read(path))
    load_adapter(model, adapter)
    updates, variables = adapters(model), variables_of(model)
    swap(modules_of(model, Adapted).values(), lambda layer: layer.base)
    return {path if path in variables else (*path, "kernel"): x for path, x in updates.items()}
