"""mlx-lm's adapters. Every module has the same rank and scale, and routed experts have them too."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_metal_ops.models.checkpoints.adapter.extras import EMBEDDING, HEAD, Extras, table_shapes
from jax_metal_ops.models.checkpoints.adapter.factors import (
    ABSORBED,
    Factors,
    Updates,
    gather,
    shaped,
    targets_of,
)
from jax_metal_ops.models.checkpoints.adapter.folder import CONFIG
from jax_metal_ops.models.checkpoints.families import native
from jax_metal_ops.models.checkpoints.mlx import mlx_name
from jax_metal_ops.models.checkpoints.origin import tensor_map
from jax_metal_ops.models.checkpoints.peft_names import module_key
from jax_metal_ops.models.lora import dotted
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.nn.weights import is_routing

METADATA = {"format": "mlx"}

_HALF = re.compile(r"(.+)\.lora_[ab]")
_IN_LAYER = re.compile(r".*\blayers\.(\d+)\.(.+)")


def encode(model: HybridLM) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Lower ranks are padded with zeros, and `b` makes up for another scale."""
    origin = model.origin
    if origin is None or origin.family == native.MODEL_TYPE:
        raise ValueError("save_adapter: mlx-lm has no model for this library's own format")
    adapted = gather(model, mlx=True)
    for name in [*sorted(origin.replaced), *filter(_is_absorbed, adapted)]:
        raise ValueError(
            f"save_adapter: mlx-lm's format has no place for the change to {name}; use PEFT's "
            "(format='peft', or --adapter-format peft)"
        )
    rank = max(factors.rank for factors in adapted.values())
    [(scale, _)] = Counter(factors.scale for factors in adapted.values()).most_common(1)
    arrays = {}
    for name, (a, b, own_scale) in adapted.items():
        padding = [(0, 0)] * (a.ndim - 1) + [(0, rank - a.shape[-1])]
        a, b = np.pad(a, padding), np.pad(b.mT, padding).mT
        b = b if own_scale == scale else b * (own_scale / scale)
        module = _name(model, name)
        arrays[f"{module}.lora_a"], arrays[f"{module}.lora_b"] = _as_stored(a), _as_stored(b)
    count, keys = _selection(model, {_name(model, name) for name in adapted})
    config = {
        "fine_tune_type": "lora",
        # Only a hub id: adapters are shared, and a folder's path would give away the user's.
        "model": origin.source if origin.revision else None,
        "num_layers": count,
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": 0.0, "keys": keys},
    }
    return config, arrays


def check_options(config: Mapping[str, Any], file: Path) -> None:
    """The rest of the config is the arguments of a training run, which mlx-lm ignores too."""
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise ValueError(f"{file}: fine_tune_type = {json.dumps(kind)} is not supported")
    # Earlier releases' word for it.
    if config.get("use_dora"):
        raise ValueError(f"{file}: use_dora = true is not supported")


def decode(
    model: HybridLM, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], file: Path
) -> tuple[Updates, Extras]:
    rank, scale, count, keys = _read_settings(config, file.with_name(CONFIG))
    targets = {_name(model, name): target for name, target in targets_of(model, True).items()}
    tables = {
        _name(model, tensor.module): (key, table_shapes(model)[key], tensor.parts[0].factor)
        for tensor in tensor_map(model, mlx=True)
        if (key := module_key(tensor.module)) in (EMBEDDING, HEAD)
    }
    spellings = {module_key(name): name for name in (*targets, *tables)}
    found: dict[str, str] = {}
    for name in arrays:
        if not (match := _HALF.fullmatch(name)):
            raise ValueError(f"{file}: {name} is not supported, only lora_a and lora_b")
        if (module := spellings.get(module_key(match[1]))) is None:
            raise ValueError(f"{file}: {name} belongs to no projection or table of this model")
        if found.setdefault(module, match[1]) != match[1]:
            raise ValueError(f"{file} adapts {module} twice, under two names")
    if keys is None:
        # The default has changed between releases of mlx-lm, so the file must show what it was.
        keys = [match[2] for match in map(_IN_LAYER.fullmatch, found) if match]
    modules = [*(name for name in targets if name in found or not _is_absorbed(name)), *tables]
    chosen = _chosen(model, modules, count, keys)
    for name in sorted(found.keys() - chosen):
        raise ValueError(
            f"{file}: {found[name]}.lora_a is outside the num_layers and keys of {CONFIG}. "
            "Was the adapter made for another model?"
        )

    updates, extras = Updates(), Extras()
    for module in filter(chosen.__contains__, modules):
        *experts, inputs, outputs = (
            targets[module].shape if module in targets else tables[module][1]
        )
        shapes = {"a": (inputs, rank), "b": (rank, outputs)}
        halves = []
        for half, shape in shapes.items():
            name = f"{found.get(module, module)}.lora_{half}"
            stored = (*experts, *shape[::-1]) if experts else shape
            halves.append(_as_stored(shaped(arrays.get(name), stored, f"{file}: {name}")))
        factors = _without_padding(Factors(halves[0], halves[1], scale))
        if module in targets:
            updates |= targets[module].split(factors)
        else:
            key, _, folded = tables[module]
            extras.add(key, factors._replace(scale=scale / folded), tied=model.head is None)
    return updates, extras


def default_targets(model: HybridLM) -> list[str]:
    """`add_lora`'s, less those that mlx-lm cannot adapt."""
    targets = (
        t for name, t in targets_of(model, True).items() if not (t.is_experts or _is_absorbed(name))
    )
    return [dotted(path) for target in targets for path in target.parts if not is_routing(path)]


def _is_absorbed(name: str) -> bool:
    return name.endswith(ABSORBED)


def _name(model: HybridLM, name: str) -> str:
    return mlx_name(name, model.origin.config) if model.origin else name


def _as_stored(half: np.ndarray) -> np.ndarray:
    """Or back: experts' factors are stored transposed."""
    return half.mT if half.ndim == 3 else half


def _without_padding(factors: Factors) -> Factors:
    """A rank that is zero in both factors has no effect and no gradient."""
    a, b, scale = factors
    used = np.concatenate([a, b.mT], axis=-2).reshape(-1, factors.rank).any(axis=0)
    return Factors(a[..., used], b[..., used, :], scale) if used.any() else factors


def _read_settings(
    config: Mapping[str, Any], file: Path
) -> tuple[int, float, int, list[str] | None]:
    """The rank, the scale, the number of layers and the keys."""
    check, parameters = Settings(str(file)), config.get("lora_parameters")
    if not isinstance(parameters, dict):
        check.refuse("lora_parameters", "be an object", json.dumps(parameters))
    keys = parameters.get("keys")
    if keys is not None and not (isinstance(keys, list) and all(isinstance(k, str) for k in keys)):
        check.refuse("keys", "be a list of names", json.dumps(keys))
    try:
        rank = check.size("rank", parameters.get("rank"))
        scale = check.number("scale", parameters.get("scale"))
        # The second is its name in earlier releases.
        count = config.get("num_layers", config.get("lora_layers"))
        return rank, scale, check.integer("num_layers", count), keys
    except TypeError as error:
        # It is the file that is wrong, and not an argument.
        raise ValueError(str(error)) from None


def _chosen(
    model: HybridLM, modules: Collection[str], count: int, keys: Collection[str]
) -> set[str]:
    """Those that mlx-lm adapts: by their whole name, or by their name within the last layers."""
    first, keys = len(model.layers) - count if count > 0 else 0, set(keys)
    return {
        name
        for name in modules
        if name in keys
        or ((match := _IN_LAYER.fullmatch(name)) and int(match[1]) >= first and match[2] in keys)
    }


def _selection(model: HybridLM, adapted: set[str]) -> tuple[int, list[str]]:
    """The `num_layers` and `keys` that choose these modules. Whole names are the last resort."""
    places = [match for match in map(_IN_LAYER.fullmatch, adapted) if match]
    count = len(model.layers) - min(int(match[1]) for match in places)
    keys = sorted({match[2] for match in places})
    modules = [_name(model, name) for name in targets_of(model, True)]
    return count, keys if _chosen(model, modules, count, keys) == adapted else sorted(adapted)
