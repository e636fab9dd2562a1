"""The flags with which `train`, `finetune` and `evaluate` choose quantisation."""

import argparse
from typing import Any

from jax_metal_ops.cli._terminal import show
from jax_metal_ops.models.config import HybridConfig
from jax_metal_ops.nn.quantization import FORMATS, formats_of

AS_SAVED = "what the adapter or model was saved with"
_OFF = "none"
_ROUNDS = {
    "quantize_weights": "the kernels of the mixers and MLPs",
    "quantize_kv": "attention's values, and its keys but for their rotary columns",
    "quantize_qk": "attention's queries and keys, after a Hadamard transform",
}


def add_flags(parser: argparse.ArgumentParser, default: str = _OFF) -> None:
    group = parser.add_argument_group(f"simulated quantisation (default: {default})")
    for option, formats in FORMATS.items():
        flag = "--" + option.replace("_", "-")
        group.add_argument(flag, choices=(*formats, _OFF), help=f"round {_ROUNDS[option]}")


def chosen(arguments: argparse.Namespace) -> dict[str, Any]:
    """The config's options for the flags that were given."""
    given = {option: word for option in FORMATS if (word := getattr(arguments, option))}
    return {option: None if word == _OFF else word for option, word in given.items()}


def show_formats(config: HybridConfig) -> None:
    formats = formats_of(config).items()
    if used := [
        f"{option.removeprefix('quantize_')} in {word}" for option, word in formats if word
    ]:
        show(f"quantised: {', '.join(used)}")
