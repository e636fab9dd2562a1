"""`jax-metal-ops evaluate`: a model's loss and perplexity on a file."""

import argparse
import dataclasses
import json
import math

from jax_metal_ops.cli import _pretrained, _quantization, _running, _template
from jax_metal_ops.cli._terminal import counted
from jax_metal_ops.cli.usage import INFERENCE_DTYPE, inference_dtype
from jax_metal_ops.models import evaluate, load_pretrained
from jax_metal_ops.models.quantization import change_formats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _pretrained.add_flags(parser, evaluate.__kwdefaults__, INFERENCE_DTYPE)
    _template.add_flags(parser)
    parser.add_argument("--adapter", metavar="FOLDER", help="a LoRA adapter to load on top")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _quantization.add_flags(parser, _quantization.AS_SAVED)


@_running.command
def run(arguments: argparse.Namespace) -> None:
    data = arguments.data / "test.jsonl" if arguments.data.is_dir() else arguments.data
    _pretrained.check_present(data)
    implementation, device = _running.choose_device(arguments)
    with _running.running_on(device, arguments.implementation), _pretrained.plain_warnings():
        tokenizer = _template.load(arguments)
        dtype = inference_dtype(arguments.dtype, implementation)
        model = load_pretrained(arguments.model, dtype, arguments.adapter, arguments.revision)
        change_formats(model, _quantization.chosen(arguments))
        result = evaluate(model, tokenizer, data, **_pretrained.data_options(arguments))
    if not math.isfinite(result.perplexity):
        raise FloatingPointError(f"the loss is {result.loss}: the model's weights are not usable")
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        _quantization.show_formats(model.config)
        print(f"data: {counted(result.targets, 'target')} in {counted(result.examples, 'example')}")
        print(f"loss: {result.loss:.4f} nats a token")
        print(f"perplexity: {result.perplexity:.2f}")
