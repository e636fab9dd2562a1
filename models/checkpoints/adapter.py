"""Saves and loads LoRA adapters in PEFT's format."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_metal_ops.models._extra import require
from jax_metal_ops.models._replace import replace_files
from jax_metal_ops.models.checkpoints import quantization
from jax_metal_ops.models.checkpoints.families import read_config
from jax_metal_ops.models.checkpoints.layout import Tensor
from jax_metal_ops.models.checkpoints.origin import tensor_map
from jax_metal_ops.models.checkpoints.source import read_json, resolve_folder, wrong_folder_hint
from jax_metal_ops.models.hybrid import HybridLM
from jax_metal_ops.models.lora import ModulePath, adapted, projections
from jax_metal_ops.models.quantization import change_formats
from jax_metal_ops.nn._quantization import formats_of
from jax_metal_ops.nn._settings import Settings
from jax_metal_ops.nn.layers import LowRank

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# PEFT names transformers' modules, a few of which transformers renames as it loads a checkpoint.
_RENAMINGS = {
    r"^model\.language_model\.": "model.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.self_attn\.(?=f_[ab]_proj)": ".self_attn.forget_gate.",
}
_FOLLOWED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", quantization.KEY}
# These describe the file, choose what to adapt (which its tensors show), or affect only training.
_IMMATERIAL = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    "ensure_weight_tying",
}
# Any other option must be off. PiSSA and the other initialisations change the base model's weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def save_adapter(
    model: HybridLM, folder: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Writes the model's adapter as `adapter_config.json` and `adapter_model.safetensors`.

    Projections that are one tensor in the checkpoint become one adapter, whose rank is the sum of
    theirs. The model's quantisation is recorded. An interrupted save never leaves parts of two
    adapters.

    Args:
        overwrite: whether to replace an adapter that is in `folder`. Other files always stay.
    """
    modules = _modules(model, "save_adapter")
    updates = {path: layer.lora for path, layer in adapted(model, "save_adapter").items()}
    folder = Path(folder).expanduser()
    if not Settings("save_adapter").flag("overwrite", overwrite) and (folder / CONFIG).exists():
        raise FileExistsError(
            f"{folder} already holds an adapter: choose another folder, or pass overwrite=True"
        )
    arrays, settings, own_ranks = {}, {}, []
    for name, tensor in modules.items():
        parts = [(rows, lora) for path, rows in _parts(tensor) if (lora := updates.get(path))]
        if parts:
            a, b, scale = _fuse(parts, tensor.shape[0])
            arrays[f"base_model.model.{name}.lora_A.weight"] = a
            arrays[f"base_model.model.{name}.lora_B.weight"] = b
            settings[name] = len(a), _whole_if_close(scale * len(a))
            own_ranks += [(lora.a.shape[1], lora.scale) for _, lora in parts]

    rank, scale = max(own_ranks, key=own_ranks.count)
    alpha = _whole_if_close(scale * rank)
    others = {re.escape(name): pair for name, pair in settings.items() if pair != (rank, alpha)}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.origin.source if model.origin else None,
        "revision": model.origin.revision if model.origin else None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        # Whole names: PEFT would take a bare "gate_proj" to mean the routed experts too.
        "target_modules": list(settings),
        "rank_pattern": {pattern: pair[0] for pattern, pair in others.items()},
        "alpha_pattern": {pattern: pair[1] for pattern, pair in others.items()},
    }
    formats = formats_of(model.config)
    # Having switched the base model's quantisation off is part of the adapter too.
    base = formats_of(read_config(model.origin.config)) if model.origin else {}
    if any(formats.values()) or any(base.values()):
        config[quantization.KEY] = formats
    files = {
        CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
        WEIGHTS: require("safetensors.numpy").save(arrays, metadata={"format": "pt"}),
    }
    replace_files(folder, files, key=CONFIG)


def load_adapter(
    model: HybridLM, folder_or_hub_id: str | os.PathLike[str], revision: str | None = None
) -> None:
    """Adds an adapter that `save_adapter` or PEFT wrote to the model, in place, as float32.

    The model takes the quantisation that the adapter records, if any. An option or tensor that
    the model could not follow exactly is refused by name, and the model is then unchanged.
    """
    modules, layers = _modules(model, "load_adapter"), projections(model)
    if any(layer.lora is not None for layer in layers.values()):
        raise ValueError("load_adapter: the model has an adapter already; merge it first")
    folder = resolve_folder(folder_or_hub_id, revision, [CONFIG, WEIGHTS])
    config = _read_config(folder)
    updates: dict[ModulePath, LowRank] = {}
    for name, halves in _read_weights(folder / WEIGHTS).items():
        where = f"{folder / WEIGHTS}: {name}"
        tensor = modules.get(_in_transformers(name))
        if tensor is None:
            raise ValueError(
                f"{where} is no mixer or MLP projection of this model. Adapters of embeddings, "
                "the head and routed experts are not supported"
            )
        rank, scale = _rank_and_scale(config, name, str(folder / CONFIG))
        for half, shape in (("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank))):
            if half not in halves:
                raise ValueError(f"{where}.lora_{half} is missing")
            if halves[half].shape != shape:
                raise ValueError(
                    f"{where}.lora_{half} must have shape {shape}, got {halves[half].shape}. "
                    "Was the adapter made for another model?"
                )
        updates |= _split(tensor, halves["A"], halves["B"], scale)
    if formats := quantization.read_formats(config, str(folder / CONFIG)):
        change_formats(model, formats)
    for path, update in updates.items():
        layers[path].lora = update


def _modules(model: HybridLM, caller: str) -> dict[str, Tensor]:
    """The checkpoint's projections, by the name that PEFT knows."""
    if not isinstance(model, HybridLM):
        Settings(caller).refuse("model", "be a HybridLM", type(model).__name__, TypeError)
    return {
        _in_transformers(tensor.name.removesuffix(".weight")): tensor
        for tensor in tensor_map(model)
        if tensor.paths[0][-1] == "kernel"
    }


def _in_transformers(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _parts(tensor: Tensor) -> Iterator[tuple[ModulePath, np.ndarray]]:
    return ((path[:-1], rows) for path, rows in zip(tensor.paths, tensor.rows, strict=True))


def _fuse(
    parts: list[tuple[np.ndarray, LowRank]], outputs: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """PEFT's A [rank, in], B [out, rank] and scale. A part has ranks that only its rows read."""
    scale = parts[0][1].scale
    blocks = []
    for rows, lora in parts:
        blocks.append(np.zeros((outputs, lora.b.shape[0]), np.float32))
        blocks[-1][rows] = np.asarray(lora.b[...], np.float32).T * (lora.scale / scale)
    a = np.concatenate([np.asarray(lora.a[...], np.float32).T for _, lora in parts])
    return np.ascontiguousarray(a), np.concatenate(blocks, axis=1), scale


def _split(tensor: Tensor, a: np.ndarray, b: np.ndarray, scale: float) -> dict[ModulePath, LowRank]:
    """Each part keeps the ranks that its rows read, which undoes `_fuse`."""
    updates: dict[ModulePath, LowRank] = {}
    for path, rows in _parts(tensor):
        is_split = len(tensor.paths) > 1 and b.any()
        read = b[rows].any(axis=0) if is_split else np.ones(len(a), bool)
        if read.any():
            updates[path] = LowRank(jnp.asarray(a[read].T), jnp.asarray(b[rows][:, read].T), scale)
    return updates


def _whole_if_close(alpha: float) -> float:
    return round(alpha) if abs(alpha - round(alpha)) < 1e-12 * alpha else alpha


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        hint = wrong_folder_hint(folder)
        raise FileNotFoundError(f"{folder} holds no adapter: it has no {CONFIG}{hint}")
    config = read_json(folder / CONFIG)
    if "peft_type" not in config:
        raise ValueError(f"{folder / CONFIG} has no peft_type: only PEFT's format is supported")
    for key in sorted(config.keys() - _FOLLOWED - _IMMATERIAL, key=lambda k: (k != "peft_type", k)):
        if config[key] and config[key] not in _ALLOWED.get(key, ()):
            value = json.dumps(config[key])
            raise ValueError(f"{folder / CONFIG}: {key} = {value} is not supported")
    return config


def _rank_and_scale(config: Mapping[str, Any], name: str, file: str) -> tuple[int, float]:
    def setting(key: str, patterns: str) -> Any:
        try:
            for pattern, value in (config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    return value
        except (re.error, AttributeError):
            raise ValueError(
                f"{file}: {patterns} must map regular expressions to numbers"
            ) from None
        return config.get(key, 8)

    check = Settings(file)
    rank = check.size("r", setting("r", "rank_pattern"))
    alpha = check.number("lora_alpha", setting("lora_alpha", "alpha_pattern"))
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _read_weights(file: Path) -> dict[str, dict[str, np.ndarray]]:
    """Each module's "A" and "B"."""
    safetensors = require("safetensors")
    if not file.is_file():
        pickled = file.with_suffix(".bin").exists()
        hint = ", and pickles such as adapter_model.bin are never loaded" if pickled else ""
        raise FileNotFoundError(f"{file} is missing{hint}")
    try:
        arrays = require("safetensors.numpy").load_file(file)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from None
    modules: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        if not (match := _TENSOR.fullmatch(key)):
            raise ValueError(f"{file}: {key} is not supported, only lora_A and lora_B weights")
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"{file}: {key} must hold floats, got {array.dtype}")
        modules.setdefault(match[1], {})[match[2]] = array.astype(np.float32)
    if not modules:
        raise ValueError(f"{file} holds no tensors")
    return modules
