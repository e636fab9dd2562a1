"""What the commands share: the error for a user's mistake, and common flags."""

import argparse
import contextlib
import os
from typing import Any, TextIO

import jax
import numpy as np

import jax_metal_ops
from jax_metal_ops.runtime.choice import NAMES, implementation_in_use

INFERENCE_DTYPE = "default: the checkpoint's on a GPU, and float32 on the CPU"


class UsageError(Exception):
    """Printed as one line, with exit status 2."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2^32, got {text!r}")
    return int(text)


def real_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= float(np.finfo(np.float32).max):
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number, 0 or more, got {text!r}")


def add_number(group: Any, flag: str, kind: Any, default: Any, about: str) -> None:
    shown = "" if default is None else " (default: %(default)s)"
    metavar = "X" if kind is real_number else "N"
    group.add_argument(flag, type=kind, default=default, metavar=metavar, help=about + shown)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a checkpoint's folder, or a hub id")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def op_stem(name: str) -> str:
    """Lets an op go by its function's name, besides that of its folder."""
    function = getattr(jax_metal_ops, name) if name in jax_metal_ops.__all__ else None
    module = getattr(function, "__module__", "")
    return module.split(".")[2] if module.startswith("jax_metal_ops.ops.") else name


def add_implementation_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation", choices=NAMES, help="what runs the ops (default: the best present)"
    )


def resolve_implementation(flag: str | None) -> str:
    """The name of what will run, given the value of --implementation."""
    try:
        return implementation_in_use(flag)
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error).removeprefix("implementation: ")) from None


def inference_dtype(flag: str | None, implementation: str) -> str:
    """The `dtype` to load in, given the value of --dtype. On a CPU, 16 bits are mostly slower."""
    on_cpu = implementation == "xla" and jax.default_backend() == "cpu"
    return flag or ("float32" if on_cpu else "auto")


def discard_output(stream: TextIO) -> None:
    """For a stream that cannot be written, which Python would flush again as it exits."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
