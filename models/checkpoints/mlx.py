"""What mlx-lm's checkpoints have of their own: names, and the config's record of the packing.

`Layout.mlx` tells each family to lay its tensors out as mlx-lm does.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from jax_metal_ops.models.checkpoints.keys import Keys, rope_keys
from jax_metal_ops.models.checkpoints.layout import Shape
from jax_metal_ops.models.checkpoints.names import NESTED_BODY, UNUSED, standard_name
from jax_metal_ops.models.config import HybridConfig
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.ops.packed.array import Packing, check_packing

# mlx-lm reads the first. The second is a copy, and where other schemes describe themselves.
KEYS = KEY, _COPY = "quantization", "quantization_config"
_ANY_LENGTH = 2**15
_FIELDS = ("group_size", "bits", "mode")


class QuantizationConfig:
    """How config.json says that each module is packed. It refuses any other scheme by name."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        keys = Keys(config)
        self.default: Packing | None = None
        self.modules: dict[str, Packing | None] = {}
        if KEY not in keys:
            _refuse_other_schemes(keys)
            return
        keys.only("quantize_activations", False)
        record = keys.nested(KEY)
        record.only("quant_method")
        record.size("bits"), record.size("group_size")
        self.default = _read_packing(record)
        for name, entry in record.values.items():
            if name in _FIELDS or UNUSED.search(module := standard_name(name) + "."):
                continue
            if isinstance(entry, dict):
                self.modules[module] = _read_packing(record.nested(name))
            elif isinstance(entry, bool):
                self.modules[module] = self.default if entry else None

    def of(self, module: str, has_scales: bool) -> Packing | None:
        """A module that is not listed is packed exactly if it has scales."""
        return self.modules.get(standard_name(module) + ".", self.default if has_scales else None)


def _read_packing(keys: Keys) -> Packing:
    keys.only("global_scale", False)
    check = Settings("config.json", {name: keys.prefix + name for name in _FIELDS})
    bits, group_size = keys.values.get("bits"), keys.values.get("group_size")
    return check_packing(check, bits, group_size, keys.get("mode", "affine"))


def _refuse_other_schemes(keys: Keys) -> None:
    for holder in (keys, keys.nested("text_config")):
        if (key := holder.spelled(*KEYS)) in holder:
            method = holder.nested(key).values.get("quant_method")
            raise ValueError(
                f"config.json has {holder.prefix}{key}, and quantised weights are supported only "
                f"as mlx-lm writes them{f', not as {method} does' if method else ''}. "
                "Convert the original model instead"
            )


def is_mlx(config: Mapping[str, Any], shapes: Mapping[str, Shape], marked: bool) -> bool:
    """Whether the tensors are in mlx-lm's form. As there, the convolutions' shape decides."""
    for name, shape in shapes.items():
        is_taps = name.endswith(("conv1d.weight", "conv.weight")) and not UNUSED.search(name)
        if is_taps and len(shape) == 3 and shape[1] != shape[2]:
            return shape[2] == 1
    return marked or config.get(KEY) is not None


def mlx_name(name: str, config: Mapping[str, Any]) -> str:
    """What mlx-lm calls a tensor or module of `tensor_map(model, mlx=True)`."""
    name = name.replace(f"{NESTED_BODY}.", "model.")
    is_nested = config["model_type"].startswith("qwen3_5") or "text_config" in config
    return f"language_model.{name}" if is_nested else name


def with_recipe(config: Mapping[str, Any], packings: Mapping[str, Packing]) -> dict[str, Any]:
    """Adds the commonest packing, and each module that has another."""

    def entry(packing: Packing) -> dict[str, Any]:
        return {name: getattr(packing, name) for name in _FIELDS}

    if not packings:
        return dict(config)
    [(default, _)] = Counter(packings.values()).most_common(1)
    others = {module: entry(own) for module, own in packings.items() if own != default}
    return {**config, **dict.fromkeys(KEYS, entry(default) | others)}


def spelled_for_mlx(
    config: Mapping[str, Any], model: HybridConfig, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Adds the family's `settings`.

    It says the rotary settings in every spelling, since mlx-lm reads one in each family and
    would silently use defaults of its own for the rest.
    """
    if config["model_type"].endswith("_text"):
        outer = {"model_type": config["model_type"].removesuffix("_text")}
        config = outer | {"tie_word_embeddings": model.tie_embeddings, "text_config": config}
    text = {**(config.get("text_config") or config), **settings}
    # mlx-lm requires these, and computes nothing from them here.
    text.setdefault("max_position_embeddings", _ANY_LENGTH)
    if "mla_use_nope" in settings:
        text = {"rope_theta": 1e4, "model_max_length": text["max_position_embeddings"]} | text
    if model.rope_theta is not None and model.modules("attention"):
        given = rope_keys(Keys(text)).values
        plain: dict[str, Any] = {"rope_theta": model.rope_theta}
        if model.head_dim and model.rotary_dim not in (None, model.head_dim):
            key = "partial_rotary_factor"
            plain[key] = given.get(key) or text.get(key) or model.rotary_dim / model.head_dim
        rope = {"rope_type": given.get("type") or "default", **given, **plain}
        text |= plain | {"rope_parameters": rope}
        if scaling := model.rope_scaling:
            text["rope_scaling"] = rope
            if scaling.kind != "linear":
                rope["original_max_position_embeddings"] = scaling.original_length
    return {**config, "text_config": text} if config.get("text_config") else text
