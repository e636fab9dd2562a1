"""The flags of `finetune` that choose its objective, and the reward function that one names."""

import argparse
import contextlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from jax_metal_ops import files
from jax_metal_ops.cli._training import add_objective_flag
from jax_metal_ops.cli.usage import UsageError, add_number, positive_int, real_number
from jax_metal_ops.models.training import dpo, grpo
from jax_metal_ops.models.training.finetuning import OBJECTIVES, OWN_OPTIONS
from jax_metal_ops.models.training.rewards import described_failure


def add_flags(parser: argparse.ArgumentParser, default: str) -> None:
    about = "dpo learns from pairs of a chosen and a rejected answer, and grpo from a reward."
    group = parser.add_argument_group("objective", about)
    add_objective_flag(group, default, OBJECTIVES)
    about = f"how closely to keep to the reference model (default: {dpo.BETA} for dpo, 0 for grpo)"
    add_number(group, "--beta", real_number, None, about)
    about = "NAME(prompts, completions, **other_columns) gives a number for each completion"
    group.add_argument("--reward", metavar="FILE.py:NAME", help=about)
    about = f"completions of each prompt (default: {grpo.GENERATIONS})"
    add_number(group, "--num-generations", positive_int, None, about)
    about = f"in a completion (default: {grpo.NEW_TOKENS})"
    add_number(group, "--max-new-tokens", positive_int, None, about)
    add_number(group, "--balance-loss", real_number, 0.0, "the weight of experts' load balancing")


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    chosen = {
        name: getattr(arguments, name) for name in ("objective", "balance_loss", *OWN_OPTIONS)
    }
    for name, objectives in OWN_OPTIONS.items():
        if chosen[name] is not None and arguments.objective not in objectives:
            raise UsageError(
                f"--{name.replace('_', '-')} needs --objective {' or '.join(objectives)}"
            )
    if arguments.objective == "grpo":
        chosen["reward"] = _load_reward(arguments.reward or "")
    return chosen


def unit(arguments: argparse.Namespace) -> str | None:
    """What a batch holds, if not rows of tokens."""
    return {"dpo": "pair", "grpo": "prompt"}.get(arguments.objective)


def _load_reward(flag: str) -> Callable[..., Any]:
    file, _, name = flag.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(
            "--objective grpo needs --reward FILE.py:NAME" + f", got {flag!r}" * bool(flag)
        )
    if not (path := files.user_path(file)).is_file():
        raise UsageError(f"--reward: there is no file {file!r}")
    # As for any script, the modules beside it can be imported.
    sys.path.append(str(path.parent))
    try:
        with contextlib.chdir(os.getcwd()):
            names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise UsageError(f"--reward: {file!r} raised {described_failure(error)}") from None
    if not callable(names.get(name)):
        raise UsageError(f"--reward: {file!r} has no function {name!r}")
    return names[name]
