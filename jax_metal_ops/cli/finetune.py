"""`jax-metal-ops finetune`: fine-tunes a pretrained model, and saves the adapter or the model."""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jax_metal_ops import files, models
from jax_metal_ops.cli import (
    _objectives,
    _pretrained,
    _progress,
    _quantization,
    _running,
    _template,
    _training,
)
from jax_metal_ops.cli._terminal import counted, show
from jax_metal_ops.cli.usage import UsageError, positive_int, real_number, resolve_implementation
from jax_metal_ops.cli.usage import add_number as add
from jax_metal_ops.models.checkpoints.adapter import FORMATS, encode_adapter, format_of, mlx_lm
from jax_metal_ops.models.checkpoints.precision import main_dtype
from jax_metal_ops.models.packed import pack_weights, packings
from jax_metal_ops.models.quantization import change_formats
from jax_metal_ops.models.training.config import EPOCHS, FULL_LEARNING_RATE, LORA_LEARNING_RATE
from jax_metal_ops.models.training.finetuning import Start, finetune, loss_of
from jax_metal_ops.models.training.history import History
from jax_metal_ops.models.training.run_folder import RunFolder
from jax_metal_ops.nn.packed import packed_weights
from jax_metal_ops.nn.quantization import formats_of

_DEFAULTS: Any = finetune.__kwdefaults__
_RANK = 8
_DTYPE = "bfloat16"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _pretrained.add_flags(
        parser, _DEFAULTS, f"default: {_DTYPE} activations, and weights as stored"
    )
    _template.add_flags(parser)

    trained = parser.add_argument_group("what trains (default: a new LoRA adapter)")
    add(trained, "--rank", positive_int, None, f"the adapter's (default: {_RANK})")
    add(trained, "--alpha", real_number, None, "the adapter's (default: twice the rank)")
    trained.add_argument(
        "--targets",
        metavar="A,B,...",
        help="projections to adapt, such as q_proj or o_proj (default: all of each mixer and MLP)",
    )
    trained.add_argument("--adapter", metavar="FOLDER", help="go on training this adapter")
    trained.add_argument("--merge", action="store_true", help="also save the merged model")
    trained.add_argument(
        "--repack",
        action="store_true",
        help="pack the merged model as the base was, which rounds much of the update away",
    )
    trained.add_argument(
        "--adapter-format",
        choices=tuple(FORMATS),
        help="save the adapter as PEFT or as mlx-lm does (default: that of --adapter, or peft)",
    )
    trained.add_argument(
        "--checkpoint-names",
        action="store_true",
        help="name the adapter's tensors as the checkpoint does, for vLLM and multimodal classes",
    )
    trained.add_argument("--full", action="store_true", help="train all weights, with no adapter")

    _quantization.add_flags(parser, _quantization.AS_SAVED)

    _objectives.add_flags(parser, _DEFAULTS["objective"])

    run = parser.add_argument_group("training")
    length = run.add_mutually_exclusive_group()
    add(length, "--steps", positive_int, None, "in all")
    add(length, "--epochs", real_number, None, f"passes over the data (default: {EPOCHS})")
    rates = f"(default: {LORA_LEARNING_RATE}, or {FULL_LEARNING_RATE} with --full"
    rates += "; a tenth of that for dpo and grpo)"
    add(run, "--learning-rate", real_number, None, f"at its peak {rates}")
    run.add_argument(
        "--remat",
        action=argparse.BooleanOptionalAction,
        default=_DEFAULTS["remat"],
        help="recompute each layer in the backward pass, to save memory (default: on)",
    )
    held_out = run.add_mutually_exclusive_group()
    held_out.add_argument(
        "--validation-data", type=files.user_path, metavar="FILE", help="to measure the loss on"
    )
    fraction = _DEFAULTS["validation_fraction"]
    add(held_out, "--validation-fraction", real_number, fraction, "of --data to hold out instead")
    _training.add_loop_flags(parser, run, _DEFAULTS)


@_running.command
def run(arguments: argparse.Namespace) -> None:
    new, saving = ("rank", "alpha", "targets"), ("merge", "adapter_format", "checkpoint_names")
    _refuse_together(arguments, "full", "adapter", *saving, *new)
    _refuse_together(arguments, "adapter", *new)
    if arguments.checkpoint_names and arguments.adapter_format == "mlx":
        raise UsageError("--checkpoint-names cannot go with --adapter-format mlx")
    if arguments.repack and not arguments.merge:
        raise UsageError("--repack needs --merge")
    names = ("steps", "epochs", "remat", "validation_data", "validation_fraction")
    options = _training.loop_options(arguments) | _pretrained.data_options(arguments)
    options |= {name: getattr(arguments, name) for name in names}
    _pretrained.check_present(arguments.data, arguments.validation_data)
    _training.join_processes(arguments)
    options |= _objectives.options(arguments)
    implementation, device = _running.choose_device(arguments)
    options |= _training.mesh_options(arguments, device)

    with (
        _running.running_on(device, arguments.implementation),
        _pretrained.plain_warnings(),
        RunFolder(arguments.out, arguments.resume) as folder,
    ):
        tokenizer = _template.load(arguments)
        model = _load(arguments)
        start, history = _with_progress(model, tokenizer, arguments, folder, options)
        # The weights come first, since they are what a failure here would cost.
        repacking = _save(model, arguments, folder, start)
        initial, unit = history.initial_validation_loss, _objectives.unit(arguments) or "token"
        if initial is not None and arguments.objective == "grpo":
            show(f"validation reward before: {0 - initial:.4f}")
        elif initial is not None:
            show(f"validation loss before: {initial:.4f} nats a {unit}")
        _progress.publish_results(
            folder,
            history.reports,
            unit,
            initial_validation_loss=initial,
            implementation=implementation,
            dtype=arguments.dtype or _DTYPE,
            model=arguments.model,
            **formats_of(model.config),
            training=dataclasses.asdict(start.config),
            examples=start.training.examples,
            warnings=start.training.warnings(),
            **repacking,
        )


def _refuse_together(arguments: argparse.Namespace, flag: str, *others: str) -> None:
    for other in others if getattr(arguments, flag) else ():
        if (value := getattr(arguments, other)) is not None and value is not False:
            raise UsageError(f"--{other.replace('_', '-')} cannot go with --{flag}")


def _load(arguments: argparse.Namespace) -> Any:
    name, adapter, revision = arguments.model, arguments.adapter, arguments.revision
    # Rounded weights would be saved that way by --full and --merge.
    dtype, param_dtype = arguments.dtype or _DTYPE, arguments.dtype or "auto"
    model = models.load_pretrained(name, dtype, adapter, revision, param_dtype=param_dtype)
    change_formats(model, _quantization.chosen(arguments))
    if arguments.repack and not packings(model):
        raise UsageError("--repack needs a packed model: use `convert` to pack the merged one")
    if arguments.full:
        return model
    format = arguments.adapter_format = _adapter_format(arguments)
    if adapter is None:
        rank, targets = arguments.rank or _RANK, arguments.targets
        alpha = 2 * rank if arguments.alpha is None else arguments.alpha
        targets = None if targets is None else [target.strip() for target in targets.split(",")]
        if targets is None and format == "mlx":
            targets = mlx_lm.default_targets(model)
        models.add_lora(model, rank, alpha, targets, rngs=nnx.Rngs(arguments.seed))
    # An adapter that could not be saved is refused before it is trained.
    encode_adapter(model, format, arguments.checkpoint_names)
    return model


def _adapter_format(arguments: argparse.Namespace) -> str:
    if arguments.adapter_format or arguments.checkpoint_names or arguments.adapter is None:
        return arguments.adapter_format or "peft"
    return format_of(arguments.adapter)


def _with_progress(
    model: Any, tokenizer: Any, arguments: argparse.Namespace, folder: RunFolder, options: Any
) -> tuple[Start, History]:
    starts, watchers = [], []

    def count(kind: Any) -> int:
        return sum(weight.size for weight in jax.tree.leaves(nnx.state(model, kind)))

    def on_start(start: Start) -> None:
        trained = "all" if arguments.full else f"{count(models.LoRAParam):,}"
        dtype = main_dtype(model).name
        packed = sum(weight.size for weight in packed_weights(model).values())
        frozen = f" and {packed:,} packed" if packed else ""
        show(f"model: {count(nnx.Param):,} weights in {dtype}{frozen}, of which {trained} train")
        _quantization.show_formats(model.config)
        for name, rows in (("training", start.training), ("validation", start.validation)):
            if rows is None:
                show(f"{name} data: none")
            elif unit := _objectives.unit(arguments):
                show(f"{name} data: {counted(rows.examples, unit)}")
            else:
                height, width = rows.input_ids.shape
                counts = map(counted, (rows.examples, rows.targets), ("example", "target"))
                show(f"{name} data: {', '.join(counts)}, {counted(height, 'row')} of {width:,}")
        show(f"implementation: {resolve_implementation(arguments.implementation)}")
        show(f"results: {folder.path}")
        starts.append(start)
        progress = _progress.progress(start.config.steps, folder, _results(arguments))
        watchers.append(stack.enter_context(progress))

    with contextlib.ExitStack() as stack:
        history = finetune(
            model,
            tokenizer,
            arguments.data,
            out=folder,
            on_start=on_start,
            on_step=lambda report: watchers[0](report),
            **options,
        )
    return starts[0], history


def _results(arguments: argparse.Namespace) -> list[str]:
    return ["model"] if arguments.full else ["adapter", "model"] if arguments.merge else ["adapter"]


def _save(model: Any, arguments: argparse.Namespace, folder: RunFolder, start: Start) -> dict:
    """Returns the losses around --repack."""
    recipe, losses = packings(model), {}

    def note_loss(when: str) -> None:
        rows = start.validation or start.training
        losses[f"loss_{when}_repacking"] = loss = loss_of(model, rows, arguments.batch_size)
        data = "validation" if start.validation else "training"
        show(f"{data} loss {when} packing again: {loss:.4f} nats a token")

    def save_adapter(path: Path) -> None:
        format, names = arguments.adapter_format, arguments.checkpoint_names
        models.save_adapter(model, path, format=format, checkpoint_names=names)

    def save_model(path: Path) -> None:
        if arguments.merge:
            models.merge_lora(model)
            models.dequantize_model(model)
        if arguments.repack:
            note_loss("before")
            pack_weights(model, recipe)
            note_loss("after")
        models.save_pretrained(model, path)

    for name in _results(arguments):
        path = folder.publish(name, save_adapter if name == "adapter" else save_model)
        show(f"saved {name}: {path}")
    return losses
