"""The flags that `train` and `finetune` share: the loop's, and those for several devices."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jax_metal_ops import files
from jax_metal_ops.cli.usage import (
    UsageError,
    add_number,
    positive_int,
    real_number,
    whole_number,
)
from jax_metal_ops.models.training.text_objectives import OBJECTIVES

_SCHEDULE = ("batch_size", "accumulation", "learning_rate", "warmup_steps", "weight_decay", "seed")
_LOOP_OPTIONS = (*_SCHEDULE, "validate_every", "checkpoint_every")


def add_objective_flag(group: Any, default: str, choices: Sequence[str] = OBJECTIVES) -> None:
    about = "block-diffusion also learns to fill in masked blocks (default: %(default)s)"
    group.add_argument("--objective", choices=choices, default=default, help=about)


def add_loop_flags(parser: argparse.ArgumentParser, group: Any, defaults: Any) -> None:
    """The flags that mean the same to both commands. `defaults` are the Python function's."""

    def add(group: Any, name: str, kind: Any, about: str) -> None:
        add_number(group, "--" + name.replace("_", "-"), kind, defaults[name], about)

    add(group, "accumulation", positive_int, "batches per step")
    add(group, "warmup_steps", whole_number, "(default: a tenth of the steps, 100 at most)")
    add(group, "weight_decay", real_number, "AdamW's")
    add(group, "clip_norm", real_number, "the largest norm of a gradient; 0 for no clipping")
    add(group, "seed", whole_number, "of everything random")
    add(group, "validate_every", positive_int, "steps between validations, besides the last")

    saving = parser.add_argument_group("saving")
    about = "for results (default: new, under runs/)"
    saving.add_argument("--out", type=files.user_path, metavar="FOLDER", help=about)
    saving.add_argument(
        "--resume",
        action="store_true",
        help="continue the run in --out from its last checkpoint; repeat its other flags",
    )
    add(saving, "checkpoint_every", positive_int, "steps between checkpoints")

    scale = parser.add_argument_group("several devices")
    add_number(scale, "--devices", positive_int, None, "to share each batch among (default: 1)")
    scale.add_argument(
        "--shard-weights", action="store_true", help="split weights and moments among them too"
    )
    scale.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="join a job that uses every device of its processes; process 0 listens here",
    )
    add_number(scale, "--num-processes", positive_int, None, "in that job")
    add_number(scale, "--process-id", whole_number, None, "this one's, from 0")


def loop_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.sequence_length == 1:
        raise UsageError("--sequence-length must be at least 2, got 1")
    if arguments.learning_rate == 0:
        raise UsageError("--learning-rate must be more than 0")
    if arguments.resume and arguments.out is None:
        raise UsageError("--resume needs --out, the folder of the run to continue")
    options = {name: getattr(arguments, name) for name in _LOOP_OPTIONS}
    return options | {"clip_norm": arguments.clip_norm or None}


def join_processes(arguments: argparse.Namespace) -> None:
    """Must come before JAX first looks for devices."""
    address, count, index = arguments.coordinator, arguments.num_processes, arguments.process_id
    if (address, count, index) == (None, None, None):
        return
    if None in (address, count, index):
        raise UsageError("--coordinator, --num-processes and --process-id go together")
    if not (match := re.fullmatch(r"\S+:(\d+)", address)) or not 0 < int(match[1]) < 2**16:
        raise UsageError(f"--coordinator must be HOST:PORT, got {address!r}")
    if index >= count:
        raise UsageError(f"--process-id must be 0 to {count - 1}, got {index}")
    if arguments.devices is not None:
        raise UsageError("--devices cannot go with --coordinator, which uses every device")
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        # The service has no authentication, and by default listens on every interface.
        coordinator_bind_address=address,
    )


def mesh_options(arguments: argparse.Namespace, device: Any) -> dict[str, Any]:
    present = jax.devices(device.platform)
    count = len(present) if arguments.coordinator else arguments.devices or 1
    if count > len(present):
        raise UsageError(f"--devices is {count}, but JAX has {len(present)} ({device.platform})")
    if arguments.batch_size % count:
        raise UsageError(f"--batch-size {arguments.batch_size} must divide among {count} devices")
    if count == 1 and arguments.shard_weights:
        raise UsageError("--shard-weights needs several devices: give --devices or --coordinator")
    mesh = Mesh(present[:count], ("devices",)) if count > 1 else None
    return {"mesh": mesh, "shard_weights": arguments.shard_weights}
