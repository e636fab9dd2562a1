"""`jax-metal-ops train`: trains a byte-level model on a text file, and shows what it learned."""

import argparse
import dataclasses
import itertools
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_metal_ops import files, models
from jax_metal_ops.cli import _progress, _quantization, _running, _training
from jax_metal_ops.cli._sample import sample_bytes
from jax_metal_ops.cli._terminal import show
from jax_metal_ops.cli.usage import (
    UsageError,
    add_implementation_flag,
    positive_int,
    real_number,
    whole_number,
)
from jax_metal_ops.cli.usage import add_number as add
from jax_metal_ops.models import HybridConfig, HybridLM, read_text, train
from jax_metal_ops.models.config import LONGEST_BLOCK
from jax_metal_ops.models.data.tokenizer import byte_tokenizer
from jax_metal_ops.models.extra import require
from jax_metal_ops.models.spec import mixer_kinds
from jax_metal_ops.models.training.run_folder import RunFolder

# The first scene of Shakespeare's Coriolanus.
SHIPPED_TEXT = Path(__file__).with_name("coriolanus.txt")
# Latent attention has sizes that no flag sets.
MIXERS = tuple(name for name in mixer_kinds() if name != "mla")
_MODEL = HybridConfig()
_TRAINING: Any = train.__kwdefaults__
# Beyond this many passes over a short text, a model learns it by heart and validates worse.
_MAX_PASSES = 8
# UTF-8 never uses this byte.
_MASK_BYTE = 0xFF
_BLOCK_SIZE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a text file (default: a scene of Shakespeare)"
    parser.add_argument("--data", type=files.user_path, metavar="FILE", help=about)
    parser.add_argument("--encoding", help="the file's, if it is not UTF-8, UTF-16 or UTF-32")
    add_implementation_flag(parser)
    add(parser, "--sample-length", whole_number, 200, "bytes to write at the end")

    model = parser.add_argument_group("model")
    add(model, "--hidden-size", positive_int, _MODEL.hidden_size, "width")
    add(model, "--num-layers", positive_int, None, "(default: 4, or as many as --mixers names)")
    add(model, "--num-heads", positive_int, None, "(default: width / 64, and at least 2)")
    add(model, "--mlp-size", positive_int, None, "(default: 3 times the width)")
    model.add_argument(
        "--mixers",
        type=_pattern,
        metavar="A,B,...",
        help=f"a pattern of {', '.join(MIXERS)}, repeated over the layers "
        "(default: gdn, with attention in every fourth layer and the last)",
    )
    model.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="of the activations; weights are float32 (default: %(default)s)",
    )

    _quantization.add_flags(parser)

    run = parser.add_argument_group("training")
    _training.add_objective_flag(run, _TRAINING["objective"])
    add(run, "--block-size", positive_int, None, f"bytes in such a block (default: {_BLOCK_SIZE})")
    steps = f"(default: {_TRAINING['steps']}, or {_MAX_PASSES} passes over the text if fewer)"
    add(run, "--steps", positive_int, None, steps)
    add(run, "--batch-size", positive_int, _TRAINING["batch_size"], "windows of text per step")
    add(run, "--sequence-length", positive_int, _TRAINING["sequence_length"], "bytes per window")
    add(run, "--learning-rate", real_number, _TRAINING["learning_rate"], "at its peak")
    _training.add_loop_flags(parser, run, _TRAINING)


@_running.command
def run(arguments: argparse.Namespace) -> None:
    options = _training.loop_options(arguments)
    diffusion = _diffusion_settings(arguments)
    training, held_out = _read_and_split(arguments)
    steps = _steps(arguments, len(training))
    options |= {"steps": steps, "sequence_length": arguments.sequence_length}
    options["objective"] = arguments.objective
    _training.join_processes(arguments)
    implementation, device = _running.choose_device(arguments)
    mesh = _training.mesh_options(arguments, device)
    config = _config(arguments, _memory_of(device) * (mesh["mesh"].size if mesh["mesh"] else 1))

    with (
        _running.running_on(device, arguments.implementation),
        RunFolder(arguments.out, arguments.resume) as folder,
    ):
        config = dataclasses.replace(config, **diffusion, **_quantization.chosen(arguments))
        model = _initial_model(config, arguments.dtype, arguments.seed, device)
        size = sum(weight.size for weight in jax.tree.leaves(nnx.state(model, nnx.Param)))
        show(f"model: {size:,} weights, {' '.join(config.mixers)}, {arguments.dtype}")
        show(f"text: {len(training):,} bytes to train on, {len(held_out):,} held out")
        show(f"implementation: {implementation}")
        show(f"results: {folder.path}")
        with _progress.progress(steps, folder, ["model"]) as on_step:
            reports = train(
                model,
                training,
                validation_tokens=held_out,
                out=folder,
                on_step=on_step,
                **options,
                **mesh,
            ).reports
        # The weights come first, since they are what a failure here would cost.
        _save_model(model, folder)
        _progress.publish_results(
            folder,
            reports,
            "byte",
            implementation=implementation,
            dtype=arguments.dtype,
            weights=size,
            training=options,
            model=dataclasses.asdict(config),
        )
        if arguments.sample_length:
            context, seed = arguments.sequence_length, arguments.seed
            sample = sample_bytes(model, int(held_out[0]), arguments.sample_length, context, seed)
            show("sample:\n" + sample.decode(errors="replace"))


def _save_model(model: HybridLM, folder: RunFolder) -> None:
    def save(path: Path) -> None:
        models.save_pretrained(model, path)
        tokenizer.save(path)

    try:
        require("safetensors")
        tokenizer = byte_tokenizer()
    except ImportError as error:
        show(f"saved model: none, as {error}")
        show(f"to save it then, repeat this command with --resume --out {folder.path}")
    else:
        show(f"saved model: {folder.publish('model', save)}")


def _pattern(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in MIXERS:
            raise argparse.ArgumentTypeError(f"expected some of {', '.join(MIXERS)}, got {name!r}")
    return names


def _diffusion_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.objective != "block-diffusion":
        if arguments.block_size is not None:
            raise UsageError("--block-size needs --objective block-diffusion")
        return {}
    size = arguments.block_size or _BLOCK_SIZE
    if not 2 <= size <= LONGEST_BLOCK:
        raise UsageError(f"--block-size must be 2 to {LONGEST_BLOCK}, got {size}")
    if size >= arguments.sequence_length:
        raise UsageError(
            f"--sequence-length {arguments.sequence_length} must exceed --block-size {size}, "
            "or no block has a history to learn from"
        )
    return {"diffusion_block_size": size, "diffusion_mask_token": _MASK_BYTE}


def _read_and_split(arguments: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """The text as UTF-8 bytes. Its last tenth is held out, and at least one window."""
    if arguments.data is None and arguments.encoding is not None:
        raise UsageError("--encoding needs --data")
    path = str(arguments.data or SHIPPED_TEXT)
    try:
        text = read_text(path, encoding=arguments.encoding)
    except IsADirectoryError:
        raise UsageError(f"{path!r} is a folder: --data takes a text file") from None
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not text or text.isspace():
        raise UsageError(f"{path!r} is empty" + (" but for white space" if text else ""))
    tokens = np.frombuffer(text.encode(), np.uint8)
    window = arguments.sequence_length
    if len(tokens) < 2 * window:
        raise UsageError(
            f"{path!r} is too short: it has {len(tokens)} bytes, and --sequence-length {window} "
            f"needs {2 * window}, a window to train on and one to validate on"
        )
    split = len(tokens) - max(len(tokens) // 10, window)
    return tokens[:split], tokens[split:]


def _config(arguments: argparse.Namespace, memory: int) -> HybridConfig:
    width, pattern = arguments.hidden_size, arguments.mixers
    layers = arguments.num_layers or len(pattern or _MODEL.mixers)
    heads = arguments.num_heads or max(width // 64, _MODEL.num_heads)
    mlp_size = arguments.mlp_size or 3 * width
    if pattern and len(pattern) > layers:
        raise UsageError(f"--mixers names {len(pattern)} layers, but --num-layers is {layers}")

    # A lower bound: weights, gradients and two moments, and what the backward pass must keep.
    copies = 2 if arguments.objective == "block-diffusion" else 1
    tokens = copies * arguments.batch_size * arguments.sequence_length
    activations = tokens * (6 * width + 2 * mlp_size) * jnp.dtype(arguments.dtype).itemsize
    needed = layers * (16 * width * (4 * width + 3 * mlp_size) + activations)
    if needed > memory:
        raise UsageError(
            f"this model and batch need over {needed >> 30:,} GiB of memory, and the device has "
            f"{memory / 2**30:.0f}: choose smaller sizes"
        )

    mixers = list(itertools.islice(itertools.cycle(pattern or _MODEL.mixers), layers))
    if not pattern:
        mixers[-1] = "attention"
    try:
        return HybridConfig(hidden_size=width, mixers=mixers, num_heads=heads, mlp_size=mlp_size)
    except ValueError as error:
        cause = str(error).removeprefix("HybridConfig: ")
        raise UsageError(f"--hidden-size {width} with --num-heads {heads}: {cause}") from None


def _steps(arguments: argparse.Namespace, text_length: int) -> int:
    tokens = arguments.accumulation * arguments.batch_size * arguments.sequence_length
    return arguments.steps or min(_TRAINING["steps"], math.ceil(_MAX_PASSES * text_length / tokens))


def _memory_of(device: Any) -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (device.memory_stats() or {}).get("bytes_limit", host)


def _initial_model(config: HybridConfig, dtype: str, seed: int, device: Any) -> HybridLM:
    """Drawn on the CPU, since a GPU rounds the same random numbers differently."""
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        host = device
    with jax.default_device(host):
        model = HybridLM(config, dtype=dtype, rngs=nnx.Rngs(seed))
    nnx.update(model, jax.device_put(nnx.state(model), device))
    return model
