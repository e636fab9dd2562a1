"""The `jax-metal-ops` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from jax_metal_ops._version import VERSION
from jax_metal_ops.cli._compiled import persistent_cache
from jax_metal_ops.cli.usage import UsageError, discard_output

COMMANDS = {
    "train": "train a byte-level hybrid language model on a text file",
    "finetune": "fine-tune a pretrained model on text, conversations, preferences or rewards",
    "evaluate": "give a model's loss and perplexity on a file",
    "generate": "continue a prompt with a pretrained model",
    "chat": "talk with a pretrained model in the terminal",
    "convert": "pack a model's weights at 2 to 8 bits, in mlx-lm's form, or unpack them",
    "decide": "answer questions about a state, in one pass of a set-readout model",
    "bench": "time each op beside its peers",
    "check": "check Metal source for what Apple's compiler would reject",
    "doctor": "report on this machine, and test every op on it",
    "report": "run doctor and a short bench, and write one file to attach to an issue",
}
# The others time compilation, or compile little.
_CACHED = ("train", "finetune", "evaluate", "generate", "chat", "decide")

# What people who come from mlx-lm type, and our name for it.
_MLX_LM_FLAGS = {
    "--adapter-path": "--adapter to read one, and --out to write one",
    "--draft-model": "--draft",
    "--hf-path": "--model",
    "--iters": "--steps",
    "--max-seq-length": "--sequence-length",
    "--max-tokens": "--max-new-tokens",
    "--mlx-path": "--out",
    "--q-bits": "--bits",
    "--q-group-size": "--group-size",
    "--system-prompt": "--system",
    "--temp": "--temperature",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


def _parser(chosen: str) -> _Parser:
    parser = _Parser(prog="jax-metal-ops", description="Metal kernels for hybrid models in JAX.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=sentence)
        # Only the chosen command is imported, since some take seconds.
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _parsed(argv: Sequence[str]) -> argparse.Namespace:
    try:
        return _parser(argv[0]).parse_args(argv)
    except UsageError as error:
        flags = [flag for word in argv if (flag := word.partition("=")[0]) in _MLX_LM_FLAGS]
        hints = (f". For mlx-lm's {flag}, use {_MLX_LM_FLAGS[flag]}" for flag in flags)
        raise UsageError(f"{error}{''.join(hints)}") from None


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if not argv:
            raise UsageError(f"give a command: {', '.join(COMMANDS)} (see 'jax-metal-ops --help')")
        arguments = _parsed(argv)
        # With jax 0.12, a job of several processes can hang in a collective that was cached.
        is_cached = arguments.command in _CACHED and not getattr(arguments, "coordinator", None)
        with persistent_cache() if is_cached else contextlib.nullcontext():
            status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"jax-metal-ops: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            discard_output(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            print(f"jax-metal-ops: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jax-metal-ops: interrupted", file=sys.stderr)
        return 130
