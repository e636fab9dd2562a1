"""Switches quantisation on or off in a model that exists already."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_metal_ops.models.model import HybridLM, check_model, set_formats
from jax_metal_ops.nn.lora import Adapted
from jax_metal_ops.nn.quantization import FORMATS
from jax_metal_ops.nn.weights import FakeQuantized, modules_of


def set_quantization(
    model: HybridLM, *, weights: str | None = None, kv: str | None = None, qk: str | None = None
) -> None:
    """Sets the config's `quantize_weights`, `quantize_kv` and `quantize_qk`, in place.

    An option that is left out is switched off. No stored weight changes. Caches made before this
    call no longer fit the model.
    """
    check = check_model("set_quantization", model)
    formats = {"quantize_weights": weights, "quantize_kv": kv, "quantize_qk": qk}
    for option, format in formats.items():
        check.one_of(option.removeprefix("quantize_"), format, (None, *FORMATS[option]))
    change_formats(model, formats)


def round_weights(model: HybridLM) -> None:
    """Stores each quantised weight as it is used, and switches `quantize_weights` off, in place.

    The results stay the same, without the cost of rounding in every call. The unrounded weights,
    which further training would want, are gone.
    """
    check_model("round_weights", model)
    if model.config.quantize_weights is None:
        raise ValueError("round_weights: quantize_weights is off; call set_quantization first")
    if any(layer.fake_quantized_kernels() for layer in modules_of(model, Adapted).values()):
        raise ValueError("round_weights: the model has an adapter; call merge_lora first")
    for layer in modules_of(model, FakeQuantized).values():
        layer.store_rounded()
    change_formats(model, {"quantize_weights": None})


def change_formats(model: HybridLM, formats: Mapping[str, Any]) -> None:
    """Takes options by their names in the config, and leaves the others as they are."""
    config = dataclasses.replace(model.config, **formats)
    set_formats(model, config)
    model.config = config
