"""Writes a model as a checkpoint of the family that it came from."""

import json
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jax_metal_ops.models.checkpoints import quantization
from jax_metal_ops.models.checkpoints.families import native
from jax_metal_ops.models.checkpoints.folder import matching, staged
from jax_metal_ops.models.checkpoints.layout import Tensor
from jax_metal_ops.models.checkpoints.origin import UNUSED, Origin, tensor_map, variables_of
from jax_metal_ops.models.checkpoints.source import COMPANIONS, CONFIG, read_json
from jax_metal_ops.models.checkpoints.weights import StoredWeights, write_weights
from jax_metal_ops.models.hybrid import HybridLM
from jax_metal_ops.nn._quantization import formats_of
from jax_metal_ops.nn._settings import Settings
from jax_metal_ops.nn.moe import SelectionBias

_DTYPE_KEYS = ("dtype", "torch_dtype")


def save_pretrained(
    model: HybridLM,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    max_shard_bytes: int = 2 << 30,
) -> None:
    """Saves config.json and safetensors files, with the source's tokenizer and generation files.

    A loaded model keeps its family's layout. Any other is saved in this library's own.
    Nothing in `folder` changes until every new file is whole on disk.

    Args:
        dtype: that of the stored weights; by default the model's own.
        overwrite: whether to replace a model that `folder` already holds.
        max_shard_bytes: the weights are split into files of about this size at most.
    """
    check = Settings("save_pretrained")
    if not isinstance(model, HybridLM):
        check.refuse("model", "be a HybridLM", type(model).__name__, TypeError)
    chosen, own = check.dtypes(dtype, model.embed.embedding.dtype)
    check.size("max_shard_bytes", max_shard_bytes)
    tensors = tensor_map(model)
    _check_coverage(model, tensors)
    origin = model.origin
    source = _source_folder(origin) if origin else None
    if origin is None or origin.family == native.MODEL_TYPE:
        config = native.write_config(model.config)
    else:
        config = _config(origin, source, chosen or own)
        if any((formats := formats_of(model.config)).values()):
            config[quantization.KEY] = formats

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        yield from _gather(model, tensors, chosen)
        if source and any(UNUSED.search(name) for name, _ in origin.shapes):
            with StoredWeights(source) as stored:
                yield from (
                    (name, stored.read(name)) for name in filter(UNUSED.search, stored.shapes)
                )

    with staged(Path(folder).expanduser(), check.flag("overwrite", overwrite)) as stage:
        write_weights(stage, arrays(), max_shard_bytes)
        if source:
            for name in matching(source, COMPANIONS):
                (stage / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, stage / name)
        (stage / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _check_coverage(model: HybridLM, tensors: Sequence[Tensor]) -> None:
    placed = {path for tensor in tensors for path in tensor.paths}
    for path in variables_of(model):
        if path not in placed:
            raise ValueError(
                f"save_pretrained: a checkpoint has no place for {'.'.join(map(str, path))}. "
                "For a model with LoRA, call merge_lora first, or save_adapter instead"
            )


def _gather(
    model: HybridLM, tensors: Sequence[Tensor], dtype: np.dtype | None
) -> Iterator[tuple[str, np.ndarray]]:
    variables = variables_of(model)
    for tensor in tensors:
        first = variables[tensor.paths[0]]
        stored_type = first.dtype if dtype is None or isinstance(first, SelectionBias) else dtype
        values = {path: np.asarray(variables[path].get_value()) for path in tensor.paths}
        yield tensor.name, tensor.gather(values, stored_type)


def _source_folder(origin: Origin) -> Path | None:
    """None if it has gone or holds another model, which must not cost anyone their weights."""
    try:
        if _without_extras(read_json(origin.folder / CONFIG)) == _without_extras(origin.config):
            return origin.folder
    except (OSError, ValueError):
        pass
    warnings.warn(
        f"{origin.folder} no longer holds the model that was loaded, so only the language model "
        "is saved, with no tokenizer",
        stacklevel=3,
    )
    return None


def _without_extras(config: dict[str, Any]) -> dict[str, Any]:
    """Less its dtypes, its quantisation, and `auto_map`, which names code that is not copied."""
    return {
        key: _without_extras(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in (*_DTYPE_KEYS, quantization.KEY, "auto_map")
    }


def _config(origin: Origin, source: Path | None, dtype: np.dtype) -> dict[str, Any]:
    config = _without_extras(origin.config)
    if source is None and (text := config.get("text_config")):
        # The vision tower's weights went with the source.
        tied = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
        config = text | tied | {"model_type": f"{origin.family}_text"}
    keys = [key for key in _DTYPE_KEYS if key in origin.config] or ["dtype"]
    for level in (config, config.get("text_config") or {}):
        level |= dict.fromkeys(keys, dtype.name)
    return config
