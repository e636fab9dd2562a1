"""Builds a model from a checkpoint."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_metal_ops.models.checkpoints.adapter import load_adapter
from jax_metal_ops.models.checkpoints.families import read_config
from jax_metal_ops.models.checkpoints.layout import ParameterPath, Tensor
from jax_metal_ops.models.checkpoints.origin import UNUSED, Origin, tensor_map, variables_of
from jax_metal_ops.models.checkpoints.source import (
    COMPANIONS,
    CONFIG,
    read_json,
    resolve_folder,
    wrong_folder_hint,
)
from jax_metal_ops.models.checkpoints.weights import (
    FLOAT_TYPES,
    INDEX,
    StoredWeights,
    weight_files,
)
from jax_metal_ops.models.hybrid import HybridLM
from jax_metal_ops.nn._settings import Settings

_HEAD = "lm_head.weight"
_MAX_AXIS = 2**24


def load_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    dtype: DTypeLike = jnp.float32,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    *,
    param_dtype: DTypeLike | None = None,
) -> HybridLM:
    """Loads a model from a folder with a config.json and safetensors files, or from the hub.

    A setting or tensor that the model could not follow exactly is refused by name.

    Args:
        folder_or_hub_id: a folder, or failing that an id such as "owner/name".
        dtype: that of the activations, whatever the files hold.
        adapter: a LoRA adapter to load on top.
        revision: a branch, tag or commit on the hub.
        param_dtype: that of the weights; `dtype` by default.
    """
    param_dtype = dtype if param_dtype is None else param_dtype
    activations, weights = Settings("load_pretrained").dtypes(dtype, param_dtype)
    folder = resolve_folder(folder_or_hub_id, revision, [CONFIG, INDEX])
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder_or_hub_id} has no {CONFIG}{wrong_folder_hint(folder)}")
    raw = read_json(folder / CONFIG)
    config = read_config(raw)
    # The weights are fetched only for a config that passed, and from the same commit.
    source, commit = str(folder), None
    if not os.path.isdir(os.path.expanduser(folder_or_hub_id)):
        source, commit = os.fspath(folder_or_hub_id), folder.name
        folder = resolve_folder(source, commit, [*weight_files(folder), *COMPANIONS])

    model = nnx.eval_shape(
        lambda: HybridLM(config, dtype=activations, param_dtype=weights, rngs=nnx.Rngs(0))
    )
    # Laying the tensors out takes memory for each row, before any shape is compared with the files.
    for path, variable in variables_of(model).items():
        if max(variable.shape, default=0) > _MAX_AXIS:
            where = f"{'.'.join(map(str, path))} the shape {list(variable.shape)}"
            raise ValueError(f"{folder / CONFIG} gives {where}, past the limit of 2**24 an axis")
    with StoredWeights(folder) as stored:
        shapes = frozenset(stored.shapes.items())
        model.origin = Origin(raw["model_type"], source, commit, folder, json.dumps(raw), shapes)
        tensors = tensor_map(model)
        _check_tensors(folder, stored, tensors, config.tie_embeddings)
        _fill(model, stored, tensors)
    if adapter is not None:
        load_adapter(model, adapter)
    return model


def _check_tensors(
    folder: Path, stored: StoredWeights, tensors: Sequence[Tensor], tied: bool
) -> None:
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    present = [name for name in stored.shapes if not UNUSED.search(name)]
    extra = [name for name in present if name not in shapes]
    # Some tied checkpoints hold the head as well.
    if repeats_head := tied and _HEAD in extra:
        extra.remove(_HEAD)
    faults = {
        "quantised weights are not supported": [
            f"{name} is {stored.types[name]}"
            for name in present
            if stored.types[name] not in FLOAT_TYPES
        ],
        "missing tensors": [name for name in shapes if name not in stored.shapes],
        f"tensors that {CONFIG} has no place for": extra,
        "tensors of the wrong shape": [
            f"{name} is {list(stored.shapes[name])}, not {list(shape)}"
            for name, shape in shapes.items()
            if stored.shapes.get(name, shape) != shape
        ],
    }
    if found := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"{folder}: {'; '.join(found)}")
    if repeats_head:
        table = next(tensor.name for tensor in tensors if ("embed", "embedding") in tensor.paths)
        if not np.array_equal(stored.read(_HEAD), stored.read(table)):
            raise ValueError(
                f"{folder}: {_HEAD} differs from {table}, though tie_word_embeddings is true"
            )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _fill(model: HybridLM, stored: StoredWeights, tensors: Sequence[Tensor]) -> None:
    """Replaces each abstract parameter by its value."""
    holders: dict[ParameterPath, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for path in tensor.paths:
            holders[path].append(tensor)
    variables = variables_of(model)
    # A parameter is briefly held twice. Largest first, that happens while little else is held.
    for path in sorted(variables, key=lambda path: -math.prod(variables[path].shape)):
        if not holders[path]:
            raise NotImplementedError(f"this family has no tensor for the parameter {path}")
        value = np.empty(variables[path].shape, variables[path].dtype)
        for tensor in holders[path]:
            tensor.scatter(stored.read(tensor.name), path, value)
        variables[path].set_value(jax.device_put(value).block_until_ready())
        del value
