"""Runs a command on its device, and turns its failures into a line and an exit status."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_metal_ops.cli._terminal import Log, for_terminal
from jax_metal_ops.cli.usage import UsageError, resolve_implementation
from jax_metal_ops.runtime.choice import default_implementation
from jax_metal_ops.testing.compare import device_for


def choose_device(arguments: argparse.Namespace) -> tuple[str, Any]:
    """The implementation that the flags ask for, and the device that it runs on."""
    implementation = resolve_implementation(arguments.implementation)
    return implementation, device_for(implementation) or jax.local_devices()[0]


@contextlib.contextmanager
def running_on(device: Any, implementation_flag: str | None) -> Iterator[None]:
    """Also turns what the library raises for a user's mistake into one line."""
    try:
        # With no flag the default stays unnamed, which lets NVIDIA's dense products go to cuBLAS.
        with jax.default_device(device), default_implementation(implementation_flag):
            yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UsageError("out of memory: choose a smaller model or batch") from None
    except (ValueError, OSError, ImportError) as error:
        raise UsageError(for_terminal(str(error), "utf-8").partition("\n")[0]) from None


def command(work: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], int]:
    """Gives `work` an exit status, which tells a divergence and an interruption from success."""

    def run(arguments: argparse.Namespace) -> int:
        try:
            work(arguments)
        except FloatingPointError as error:
            print(f"jax-metal-ops: {error}", file=Log(sys.stderr))
            return 1
        except KeyboardInterrupt as interrupt:
            # Only the trainer's own has a message, and the trainer has saved.
            if not interrupt.args:
                raise
            advice = "continue with --resume and that --out"
            print(f"jax-metal-ops: {interrupt}: {advice}", file=Log(sys.stderr))
            return 130
        return 0

    return run
