"""Writes a model as a checkpoint of the family that it came from."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jax_metal_ops import files
from jax_metal_ops.models.checkpoints import mlx, quantization
from jax_metal_ops.models.checkpoints.families import mlx_settings, native, with_tying
from jax_metal_ops.models.checkpoints.folder import staged
from jax_metal_ops.models.checkpoints.layout import ParameterPath, Tensor
from jax_metal_ops.models.checkpoints.names import EXTRA_LAYER, UNUSED, StandardWeights
from jax_metal_ops.models.checkpoints.origin import Origin, tensor_map, variables_of
from jax_metal_ops.models.checkpoints.precision import gather_tensors, main_dtype
from jax_metal_ops.models.checkpoints.source import COMPANIONS, CONFIG, read_json
from jax_metal_ops.models.checkpoints.trained_tokenizer import trained_tokenizer
from jax_metal_ops.models.checkpoints.weights import StoredWeights, write_weights
from jax_metal_ops.models.model import HybridLM, check_model
from jax_metal_ops.nn.packed import PackedWeight, packed_weights
from jax_metal_ops.nn.quantization import formats_of
from jax_metal_ops.ops.packed.array import Packing

_DTYPE_KEYS = ("dtype", "torch_dtype")
_SHARD_BYTES = 2 << 30


def save_pretrained(
    model: HybridLM,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    max_shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Saves config.json and safetensors files, with the source's tokenizer and generation files.

    A loaded model keeps its family: in mlx-lm's form if it has packed weights, and otherwise in
    transformers'. Any other is saved in this library's own format.
    Nothing in `folder` changes until every new file is whole on disk. Weights that are not
    finite are refused.

    Args:
        dtype: that of the stored weights; by default the model's own.
        overwrite: whether to replace a model that `folder` already holds.
        max_shard_bytes: the weights are split into files of about this size at most.
    """
    check = check_model("save_pretrained", model)
    chosen, _ = check.dtypes(dtype, main_dtype(model))
    check.size("max_shard_bytes", max_shard_bytes)
    variables = variables_of(model)

    def read(path: ParameterPath) -> Any:
        held = variables[path]
        return held if isinstance(held, PackedWeight) else held.get_value()

    with staged(files.user_path(folder), check.flag("overwrite", overwrite)) as stage:
        write_checkpoint(stage, model, read, bool(packed_weights(model)), chosen, max_shard_bytes)


def write_checkpoint(
    stage: Path,
    model: HybridLM,
    read: Callable[[ParameterPath], Any],
    packed: bool,
    dtype: np.dtype | None = None,
    max_shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Fills an empty folder. The model may be abstract, since `read` gives each parameter."""
    tensors = tensor_map(model, mlx=packed)
    _check_coverage(model, tensors)
    origin = model.origin
    with files.reading(origin.folder) if origin else contextlib.nullcontext():
        source = _source_folder(origin) if origin else None
        # The tensors that the model has no use for cannot change their form.
        is_whole = source is not None and origin.mlx == packed
        if origin is None or origin.family == native.MODEL_TYPE:
            config = native.write_config(model.config)
        else:
            own = origin.dtype if packed and origin.config.get(mlx.KEY) else main_dtype(model)
            config = _config(model, dtype or own, packed, source is not None, is_whole)
        packings: dict[str, Packing] = {}

        def arrays() -> Iterator[tuple[str, np.ndarray]]:
            for tensor, packing, parts in gather_tensors(model, tensors, dtype, read):
                if packing:
                    packings[mlx.mlx_name(tensor.module, config)] = packing
                while parts:
                    name, array = parts.popitem()
                    if array.dtype.kind != "u" and not np.isfinite(array).all():
                        raise ValueError(f"save_pretrained: {name} holds NaN or infinity")
                    yield mlx.mlx_name(name, config) if packed else name, array
                    del array
            if is_whole:
                yield from _unused(origin)

        write_weights(stage, arrays(), max_shard_bytes, "mlx" if packed else "pt")
        if source:
            for name in files.matching(source, COMPANIONS):
                (stage / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, stage / name)
    (stage / CONFIG).write_text(json.dumps(mlx.with_recipe(config, packings), indent=2) + "\n")
    if tokenizer := trained_tokenizer(model):
        tokenizer.save(stage)


def _check_coverage(model: HybridLM, tensors: Sequence[Tensor]) -> None:
    placed = {path for tensor in tensors for path in tensor.paths}
    for path in variables_of(model):
        if path not in placed:
            raise ValueError(
                f"save_pretrained: a checkpoint has no place for {'.'.join(map(str, path))}. "
                "For a model with LoRA, call merge_lora first, or save_adapter instead"
            )


def _unused(origin: Origin) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors of the source that the model has no use for."""
    if any(UNUSED.search(name) for name, _ in origin.shapes):
        with StoredWeights(origin.folder) as opened:
            stored = StandardWeights(opened, origin.config)
            for name in filter(UNUSED.search, stored.shapes):
                as_stored = origin.mlx or name.startswith(EXTRA_LAYER)
                yield stored.stored_name(name) if as_stored else name, stored.read(name)


def _source_folder(origin: Origin) -> Path | None:
    """None if it has gone or holds another model, which must not cost anyone their weights."""
    try:
        # Loading unties a head that was trained.
        found, own = (
            _without_extras(with_tying(config, False))
            for config in (read_json(origin.folder / CONFIG), origin.config)
        )
        if found == own:
            return origin.folder
    except (OSError, ValueError):
        pass
    warnings.warn(
        f"{origin.folder} no longer holds the model that was loaded, so only the language model "
        "is saved, and no file is copied from there",
        stacklevel=4,
    )
    return None


def _without_extras(config: dict[str, Any]) -> dict[str, Any]:
    """Less its dtypes and quantisation, code that is not copied, and the path it was read from."""
    extras = (*_DTYPE_KEYS, quantization.KEY, *mlx.KEYS, "auto_map", "_name_or_path")
    return {
        key: _without_extras(value) if key == "text_config" and value else _unnamed(value)
        for key, value in config.items()
        if key not in extras
    }


def _unnamed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _unnamed(inner) for key, inner in value.items() if key != "_name_or_path"}


def _config(
    model: HybridLM, dtype: np.dtype, packed: bool, has_source: bool, is_whole: bool
) -> dict[str, Any]:
    origin = model.origin
    config = _without_extras(origin.config)
    if not is_whole and (text := config.get("text_config")):
        # The vision tower's weights are left behind. mlx-lm knows Qwen3.5 only by its outer name.
        config.pop("vision_config", None)
        if not (has_source and origin.family.startswith("qwen3_5")):
            tied = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
            config = text | tied | {"model_type": text.get("model_type") or f"{origin.family}_text"}
    if packed:
        config = with_tying(config, model.config.tie_embeddings)
        settings = mlx_settings(origin.config, model.config)
        config = mlx.spelled_for_mlx(config, model.config, settings)
    if any((formats := formats_of(model.config)).values()):
        config[quantization.KEY] = formats
    keys = [key for key in _DTYPE_KEYS if key in origin.config] or ["dtype"]
    for level in (config, config.get("text_config") or {}):
        level |= dict.fromkeys(keys, dtype.name)
    return config
