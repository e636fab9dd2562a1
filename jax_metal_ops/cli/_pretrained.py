"""What `finetune` and `evaluate` share: the flags that name a model and its data."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_metal_ops import files
from jax_metal_ops.cli._compiled import repairs_cache
from jax_metal_ops.cli._terminal import for_terminal
from jax_metal_ops.cli.usage import (
    UsageError,
    add_implementation_flag,
    add_model_flags,
    add_number,
    positive_int,
)
from jax_metal_ops.models.data.packing import OVERLONG
from jax_metal_ops.models.training.processes import is_leader
from jax_metal_ops.models.training.tasks import LONGEST_ROW, SHORTEST_ROW, DataWarning


def add_flags(parser: argparse.ArgumentParser, defaults: Any, dtype_help: str) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--data",
        required=True,
        type=files.user_path,
        metavar="FILE",
        help="plain text, or records (JSON, CSV, TSV or Parquet) with 'messages', "
        "'prompt' and 'completion', or 'text'; "
        "or a folder of train.jsonl, valid.jsonl and test.jsonl",
    )
    parser.add_argument("--encoding", help="the file's, if it is not UTF-8, UTF-16 or UTF-32")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help=f"of the model's weights and activations ({dtype_help})",
    )
    add_implementation_flag(parser)
    add_number(parser, "--batch-size", positive_int, defaults["batch_size"], "rows per batch")
    about = f"tokens per row (default: {SHORTEST_ROW} to {LONGEST_ROW}, to fit the longest example)"
    add_number(parser, "--sequence-length", positive_int, None, about)
    parser.add_argument(
        "--overlong",
        choices=OVERLONG,
        default=defaults["overlong"],
        help="what to do with a conversation that is longer than a row (default: %(default)s)",
    )


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("batch_size", "sequence_length", "overlong", "encoding")
    return {name: getattr(arguments, name) for name in names}


def check_present(*paths: Path | None) -> None:
    """Before a model is downloaded and loaded for nothing."""
    for path in paths:
        try:
            if path is not None:
                os.stat(path)
        except OSError as error:
            raise UsageError(f"cannot read {str(path)!r}: {error.strerror}") from None


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    def show(message: Any, *_: Any) -> None:
        if not repairs_cache(message) and is_leader():
            print(for_terminal(f"warning: {message}", "utf-8"), file=sys.stderr, flush=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
