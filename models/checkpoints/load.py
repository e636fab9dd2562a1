"""Builds a model from a checkpoint."""

import contextlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_metal_ops import files
from jax_metal_ops.models.checkpoints.adapter import load_adapter
from jax_metal_ops.models.checkpoints.families import read_config, with_tying
from jax_metal_ops.models.checkpoints.layout import ParameterPath, Tensor, is_kernel
from jax_metal_ops.models.checkpoints.mlx import QuantizationConfig, is_mlx
from jax_metal_ops.models.checkpoints.names import UNUSED, StandardWeights
from jax_metal_ops.models.checkpoints.origin import Origin, tensor_map, variables_of
from jax_metal_ops.models.checkpoints.packed import (
    packing_faults,
    part_names,
    read_packed,
    stored_packings,
)
from jax_metal_ops.models.checkpoints.precision import stored_dtypes
from jax_metal_ops.models.checkpoints.source import COMPANIONS, CONFIG, read_json
from jax_metal_ops.models.checkpoints.weights import (
    FLOAT_TYPES,
    INDEX,
    WEIGHTS,
    StoredWeights,
    weight_files,
)
from jax_metal_ops.models.config import HybridConfig
from jax_metal_ops.models.hub import resolve_folder, wrong_folder_hint
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.nn.packed import PackedWeight, set_weight
from jax_metal_ops.nn.rounding import rounded_to_odd
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.nn.weights import at_path, fake_quantized_kernels
from jax_metal_ops.ops.packed.array import Packing

_FEW_LAYERS = 64
# Gives a parameter's array or `PackedWeight`.
Read = Callable[[ParameterPath], Any]

_HEAD_PARTS = _HEAD, *_ = "lm_head.weight", "lm_head.scales", "lm_head.biases"
_TABLE = re.compile(
    r"(model|backbone)\.(language_model\.)?(embed_tokens|(word_)?embeddings?)\.weight"
)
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

    They may be transformers' or mlx-lm's, whose packed weights stay packed. A setting or tensor
    that the model could not follow exactly is refused by name.

    Args:
        folder_or_hub_id: a folder, or failing that an id such as "owner/name".
        dtype: that of the activations, whatever the files hold; "auto" is the checkpoint's.
        adapter: a LoRA adapter to load on top.
        revision: a branch, tag or commit on the hub.
        param_dtype: that of all the weights. By default it is `dtype`, but what a 16-bit checkpoint
            holds in float32 stays so. "auto" is also float32 wherever `dtype` would round.
    """
    with open_checkpoint(folder_or_hub_id, dtype, revision, param_dtype) as (model, read):
        variables = variables_of(model)
        # A parameter is briefly held twice. Largest first, that happens while little else is held.
        for path in sorted(variables, key=lambda path: -math.prod(variables[path].shape)):
            place(model, path, read(path))
    if adapter is not None:
        load_adapter(model, adapter)
    return model


def place(model: HybridLM, path: ParameterPath, value: Any) -> None:
    """Replaces an abstract parameter by what was read for it."""
    if isinstance(value, PackedWeight):
        set_weight(model, path, value)
    else:
        at_path(model, path).set_value(jax.device_put(value).block_until_ready())


@contextlib.contextmanager
def open_checkpoint(
    folder_or_hub_id: str | os.PathLike[str], dtype: Any, revision: str | None, param_dtype: Any
) -> Iterator[tuple[HybridLM, Read]]:
    """An abstract model of files that have been checked, and a way to read each parameter."""
    # A mistake in these is refused before anything is downloaded.
    _dtypes(dtype, param_dtype, np.dtype(np.float32))
    folder = resolve_folder(folder_or_hub_id, revision, [CONFIG, INDEX])
    hub_id = None if files.user_path(folder_or_hub_id).is_dir() else os.fspath(folder_or_hub_id)
    with files.reading(folder):
        if not (folder / CONFIG).is_file():
            hint = wrong_folder_hint(folder)
            raise FileNotFoundError(f"{folder_or_hub_id} has no {CONFIG}{hint}")
        yield from _open(folder, hub_id, dtype, param_dtype)


def _open(
    folder: Path, hub_id: str | None, dtype: Any, param_dtype: Any
) -> Iterator[tuple[HybridLM, Read]]:
    raw = read_json(folder / CONFIG)
    config, family = read_config(raw), raw["model_type"]
    # The weights are fetched only for a config that passed, and from the same commit.
    source, commit = (hub_id, folder.name) if hub_id else (str(folder), None)
    if hub_id:
        folder = resolve_folder(hub_id, commit, [WEIGHTS, *weight_files(folder)], COMPANIONS)

    with StoredWeights(folder) as opened:
        stored = StandardWeights(opened, raw)
        # Building a model of that many layers could take minutes.
        if config.num_layers > max(len(stored.shapes), _FEW_LAYERS):
            raise ValueError(
                f"{folder / CONFIG} has {config.num_layers:,} layers, but the weights have only "
                f"{len(stored.shapes):,} tensors"
            )
        if (tied := _is_tied(raw, config, stored)) != config.tie_embeddings:
            config = read_config(raw := with_tying(raw, tied))
        used = {name: shape for name, shape in stored.shapes.items() if not UNUSED.search(name)}
        own, wide = stored_dtypes(used, stored.types)
        model = _abstract_model(config, *_dtypes(dtype, param_dtype, own), folder / CONFIG)
        shapes = frozenset(stored.shapes.items())
        mlx = is_mlx(raw, stored.shapes, opened.marked_as_mlx)
        model.origin = Origin(
            family, source, commit, folder, json.dumps(raw), shapes, own, wide, mlx
        )
        tensors = tensor_map(model, mlx)
        packings = stored_packings(tensors, stored, QuantizationConfig(raw))
        _check_tensors(folder, stored, tensors, packings, config.tie_embeddings)
        if param_dtype is None or _is_auto(param_dtype):
            # 16 bits cannot always hold a value less its offset.
            wide |= {tensor.name for tensor in tensors if tensor.offset}
        else:
            wide = frozenset()
        yield model, _reader(model, stored, tensors, packings, wide)


def _dtypes(dtype: Any, param_dtype: Any, stored: np.dtype) -> tuple[np.dtype | None, np.dtype]:
    """Those of the activations and of the weights."""
    check, dtype = Settings("load_pretrained"), stored if _is_auto(dtype) else dtype
    if _is_auto(param_dtype):
        param_dtype = stored if check.dtypes(dtype, stored)[0] == stored else jnp.float32
    return check.dtypes(dtype, dtype if param_dtype is None else param_dtype)


def _is_auto(dtype: object) -> bool:
    return isinstance(dtype, str) and dtype == "auto"


def _is_tied(raw: dict[str, Any], config: HybridConfig, stored: StandardWeights) -> bool:
    """As in transformers, a stored head that differs is used, whatever the config says."""
    table = next((name for name in stored.shapes if _TABLE.fullmatch(name)), None)
    if table and _HEAD in stored.shapes:
        readable = {stored.types[table], stored.types[_HEAD]} <= {*FLOAT_TYPES, "U32"}
        if not (config.tie_embeddings and readable):
            return config.tie_embeddings
        return np.array_equal(stored.read(_HEAD), stored.read(table))
    # transformers' text class reads only the inner setting.
    return (
        config.tie_embeddings or (raw.get("text_config") or {}).get("tie_word_embeddings") is True
    )


def _abstract_model(
    config: HybridConfig, dtype: np.dtype | None, param_dtype: np.dtype, file: Path
) -> HybridLM:
    model = nnx.eval_shape(
        lambda: HybridLM(config, dtype=dtype, param_dtype=param_dtype, rngs=nnx.Rngs(0))
    )
    # Laying the tensors out takes memory for each row, before any shape is compared with the files.
    for path, variable in variables_of(model).items():
        if max(variable.shape, default=0) > _MAX_AXIS:
            where = f"{'.'.join(map(str, path))} the shape {list(variable.shape)}"
            raise ValueError(f"{file} gives {where}, past the limit of 2**24 an axis")
    return model


def _check_tensors(
    folder: Path,
    stored: StandardWeights,
    tensors: Sequence[Tensor],
    packings: Mapping[Tensor, Packing],
    tied: bool,
) -> None:
    shapes = {tensor.name: tensor.shape for tensor in tensors if tensor not in packings}
    parts = dict.fromkeys(name for item in packings.items() for name in part_names(*item))
    present = [
        name
        for name in stored.shapes
        if not UNUSED.search(name)
        and name not in parts
        # Some tied checkpoints hold the head as well.
        and not (tied and name in _HEAD_PARTS and name not in shapes)
    ]
    spelled = stored.stored_name
    faults = {
        f"quantised weights that {CONFIG} does not describe as mlx-lm's": [
            f"{spelled(name)} is {stored.types[name]}"
            for name in present
            if stored.types[name] not in FLOAT_TYPES
        ],
        "missing tensors": [name for name in shapes | parts if name not in stored.shapes],
        f"tensors that {CONFIG} has no place for": [
            spelled(name) for name in present if name not in shapes
        ],
        "tensors of the wrong shape": [
            f"{spelled(name)} is {list(stored.shapes[name])}, not {list(shape)}"
            for name, shape in shapes.items()
            if stored.shapes.get(name, shape) != shape
        ],
        f"packed tensors that disagree with {CONFIG}": [
            fault for item in packings.items() for fault in packing_faults(*item, stored)
        ],
    }
    if found := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"{folder}: {'; '.join(found)}")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _reader(
    model: HybridLM,
    stored: StandardWeights,
    tensors: Sequence[Tensor],
    packings: Mapping[Tensor, Packing],
    wide: Container[str],
) -> Read:
    """Parameters in a `wide` tensor are float32."""
    holders: dict[ParameterPath, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for path in tensor.paths:
            holders[path].append(tensor)
    abstract = {path: (x.shape, x.dtype) for path, x in variables_of(model).items()}
    quantized = set(fake_quantized_kernels(model))

    def read(path: ParameterPath) -> Any:
        if not holders[path]:
            raise NotImplementedError(f"this family has no tensor for the parameter {path}")
        (shape, dtype), first = abstract[path], holders[path][0]
        if first in packings:
            return read_packed(stored, first, packings[first], path, shape, dtype)
        if any(tensor.name in wide for tensor in holders[path]):
            dtype = np.dtype(np.float32)
        # Rounding to nearest could move a quantised weight onto a tie of its format.
        to_odd = path in quantized and dtype == jnp.bfloat16 and stored.types[first.name] != "BF16"
        # In the files' order, since XLA transposes faster than NumPy does.
        order = (*shape[:-2], shape[-1], shape[-2]) if is_kernel(path) else shape
        value = np.empty(order, np.float32 if to_odd else dtype)
        value = value.mT if is_kernel(path) else value
        for tensor in holders[path]:
            tensor.scatter(stored.read(tensor.name), path, value)
        return rounded_to_odd(jax.device_put(value), dtype) if to_odd else value

    return read
