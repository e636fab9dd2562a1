"""`jax-metal-ops convert`: packs a model's weights as mlx-lm does, or unpacks them."""

import argparse

import jax

from jax_metal_ops import files
from jax_metal_ops.cli import _running
from jax_metal_ops.cli.usage import UsageError, add_model_flags
from jax_metal_ops.models import load_tokenizer
from jax_metal_ops.models.checkpoints.convert import convert
from jax_metal_ops.models.checkpoints.mlx import QuantizationConfig
from jax_metal_ops.models.checkpoints.source import CONFIG, read_json
from jax_metal_ops.models.data.tokenizer_files import read_adapter
from jax_metal_ops.models.hub import resolve_folder
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.ops.packed.array import MODES, Packing, check_packing

_FLAGS = {"bits": "--bits", "group_size": "--group-size", "mode": "--mode"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flags(parser)
    add("--out", required=True, type=files.user_path, metavar="FOLDER", help="for the new model")
    add("--bits", type=int, metavar="N", help="2, 3, 4, 5, 6 or 8 (default: 4, and 8 for mxfp8)")
    add("--group-size", type=int, metavar="N", help="32, 64 or 128 for affine (default: 64)")
    add("--mode", choices=MODES, help="default: affine")
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to merge first")
    add("--dequantize", action="store_true", help="write plain weights, as transformers reads them")


def _packing(arguments: argparse.Namespace) -> Packing | None:
    given = [flag for name, flag in _FLAGS.items() if getattr(arguments, name) is not None]
    if arguments.dequantize:
        if given:
            raise UsageError(f"{given[0]} cannot go with --dequantize")
        return None
    check = Settings("convert", _FLAGS)
    packing = check_packing(check, arguments.bits, arguments.group_size, arguments.mode or "affine")
    config = resolve_folder(arguments.model, arguments.revision, [CONFIG]) / CONFIG
    if not given and config.is_file() and QuantizationConfig(read_json(config)).default:
        raise UsageError(
            f"{arguments.model} is packed already: give --dequantize, or --bits to round it again"
        )
    return packing


@_running.command
def run(arguments: argparse.Namespace) -> None:
    name, out, adapter = arguments.model, arguments.out, arguments.adapter
    # On the CPU, the bits are the very ones that mlx-lm chooses there.
    with _running.running_on(jax.local_devices(backend="cpu")[0], "xla"):
        packing, tokenizer = _packing(arguments), None
        if adapter is not None and read_adapter(adapter):
            tokenizer = load_tokenizer(name, arguments.revision, adapter=adapter)
        try:
            count = convert(name, out, packing, adapter, tokenizer, arguments.revision)
        except FileExistsError as error:
            raise UsageError(str(error).partition(", or pass")[0]) from None
        except OSError as error:
            if error.strerror and not error.filename:
                raise UsageError(f"cannot write {str(out)!r}: {error.strerror}") from None
            raise
        size = sum((out / file).stat().st_size for file in files.matching(out, ["*.safetensors"]))
    each = f"{8 * size / count:.2f} bits each"
    print(f"saved {out}: {count:,} weights in {size / 2**20:,.1f} MiB, {each}")
