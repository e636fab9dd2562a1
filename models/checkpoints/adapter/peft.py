"""PEFT's adapters."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_metal_ops.models.checkpoints import quantization
from jax_metal_ops.models.checkpoints.adapter.extras import (
    Extras,
    replaceable,
    replaced_weights,
    table_shapes,
)
from jax_metal_ops.models.checkpoints.adapter.factors import (
    Factors,
    Updates,
    gather,
    shaped,
    targets_of,
)
from jax_metal_ops.models.checkpoints.adapter.folder import CONFIG
from jax_metal_ops.models.checkpoints.layout import Shape
from jax_metal_ops.models.checkpoints.names import unwrapped
from jax_metal_ops.models.checkpoints.peft_names import in_causal_lm, module_key
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.nn.lora import adapters
from jax_metal_ops.nn.settings import Settings

METADATA = {"format": "pt"}

_PREFIX = "base_model.model."
# A trainer that saves the state dict itself leaves the adapter's name in each key.
_HALF = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WHOLE = re.compile(r"(.+?)(\.base_layer|\.original_module|\.modules_to_save\.default)?\.weight")
_FOLLOWED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "modules_to_save"),
    quantization.KEY,
}
# These describe the file, choose what to adapt, or affect only training.
_IMMATERIAL = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "velora_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    # PEFT switches the last one off for a linear layer.
    *("ensure_weight_tying", "fan_in_fan_out"),
}
# Any other option must be off. PiSSA and the other initialisations change the base model's weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def encode(
    model: HybridLM, checkpoint_names: bool = False
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    # transformers has no text class for LFM2-VL.
    family = model.origin.family if model.origin else ""

    def spell(name: str) -> str:
        return name if checkpoint_names or family == "lfm2_vl" else in_causal_lm(name, family)

    arrays, settings = {}, {}
    for stored_name, factors in gather(model).items():
        name = spell(stored_name)
        if factors.a.ndim == 3:
            raise ValueError(
                f"save_adapter: the routed experts {name} have an adapter, which is saved only "
                "in mlx-lm's format (format='mlx', or --adapter-format mlx)"
            )
        arrays[f"{_PREFIX}{name}.lora_A.weight"] = factors.a.T
        arrays[f"{_PREFIX}{name}.lora_B.weight"] = factors.b.T
        settings[name] = factors.rank, _whole_if_close(factors.scale * factors.rank)

    own_ranks = Counter((lora.a.shape[-1], lora.scale) for lora in adapters(model).values())
    [((rank, scale), _)] = own_ranks.most_common(1)
    alpha = _whole_if_close(scale * rank)
    others = {re.escape(name): pair for name, pair in settings.items() if pair != (rank, alpha)}
    commit = model.origin.revision if model.origin else None
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        # Only a hub id: adapters are shared, and a folder's path would give away the user's.
        "base_model_name_or_path": model.origin.source if commit else None,
        "revision": commit,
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
    if whole := replaced_weights(model, spell):
        arrays |= {f"{_PREFIX}{name}.weight": weight for name, weight in whole.items()}
        config["modules_to_save"] = list(whole)
    return config, arrays


def check_options(config: Mapping[str, Any], file: Path) -> None:
    for key in sorted(config.keys() - _FOLLOWED - _IMMATERIAL, key=lambda k: (k != "peft_type", k)):
        if config[key] and config[key] not in _ALLOWED.get(key, ()):
            hint = ". PEFT sets it when routed experts are targets" * (key == "target_parameters")
            raise ValueError(f"{file}: {key} = {json.dumps(config[key])} is not supported{hint}")


def decode(
    model: HybridLM, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], file: Path
) -> tuple[Updates, Extras]:
    targets = {module_key(name): t for name, t in targets_of(model).items() if not t.is_experts}
    shapes = table_shapes(model) | {key: target.shape for key, target in targets.items()}
    pairs, wholes = _sort_tensors(arrays, file)
    replaced = {key: variable.shape for key, variable in replaceable(model).items()}
    updates, extras = Updates(), _whole_weights(wholes, replaced, config, file)
    for name, halves in pairs.items():
        where, key = f"{file}: {name}", module_key(name)
        if key not in shapes:
            raise ValueError(
                f"{where} is no mixer or MLP projection of this model. Adapters of routed experts "
                "are read only in mlx-lm's format"
            )
        inputs, outputs = shapes[key]
        rank, scale = _rank_and_scale(config, name, str(file.with_name(CONFIG)))
        a = shaped(halves.get("A"), (rank, inputs), f"{where}.lora_A")
        b = shaped(halves.get("B"), (outputs, rank), f"{where}.lora_B")
        if key in targets:
            updates |= targets[key].split(Factors(a.T, b.T, scale))
        else:
            extras.add(key, Factors(a.T, b.T, scale))
    held = {*map(module_key, pairs), *extras.copies}
    for key in sorted(_named_targets(config, targets) - held if updates else ()):
        raise ValueError(f"{file} has no tensors for {key}, which target_modules names")
    return updates, extras


def _named_targets(config: Mapping[str, Any], keys: Iterable[str]) -> set[str]:
    """Those that a plain list of names chooses. A pattern may depend on the model's class."""
    names = config.get("target_modules")
    is_narrowed = config.get("exclude_modules") or config.get("layers_to_transform") is not None
    if is_narrowed or not isinstance(names, list):
        return set()
    endings = tuple(f".{name}" for name in names)
    return {key for key in keys if f".{key}".endswith(endings)}


def _sort_tensors(
    arrays: Mapping[str, np.ndarray], file: Path
) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, np.ndarray]]:
    """Each module's "A" and "B", and the other tensors."""
    pairs: dict[str, dict[str, np.ndarray]] = {}
    wholes = {}
    for key, array in arrays.items():
        name = unwrapped(key).removeprefix(_PREFIX)
        if match := _HALF.fullmatch(name):
            pairs.setdefault(match[1], {})[match[2]] = array
        else:
            wholes[name] = array
    if len(set(map(module_key, pairs))) < len(pairs):
        raise ValueError(f"{file} adapts one module twice, under two names")
    return pairs, wholes


def _whole_weights(
    wholes: Mapping[str, np.ndarray],
    shapes: Mapping[str, Shape],
    config: Mapping[str, Any],
    file: Path,
) -> Extras:
    extras, copied = Extras(), config.get("modules_to_save") or []
    if not isinstance(copied, list) or not all(isinstance(name, str) for name in copied):
        raise ValueError(f"{file.with_name(CONFIG)}: modules_to_save must be a list of names")
    for name, array in wholes.items():
        match = _WHOLE.fullmatch(name)
        if not match or (key := module_key(match[1])) not in shapes:
            raise ValueError(
                f"{file}: {name} is not supported, only lora_A and lora_B weights, and those of "
                "the embedding, the head and norms"
            )
        is_copy = match[1].endswith(tuple(copied)) and match[2] != ".original_module"
        (extras.copies if is_copy else extras.base)[key] = shaped(
            array, shapes[key], f"{file}: {name}"
        )
    return extras


def _whole_if_close(alpha: float) -> float:
    return round(alpha) if abs(alpha - round(alpha)) < 1e-12 * alpha else alpha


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
