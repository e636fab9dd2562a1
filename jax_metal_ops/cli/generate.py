"""`jax-metal-ops generate`: streams a pretrained model's answer to a prompt."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jax_metal_ops.cli import _running, _sampling, _template
from jax_metal_ops.cli._answer import print_answer, trained_context
from jax_metal_ops.cli.usage import (
    INFERENCE_DTYPE,
    UsageError,
    add_implementation_flag,
    add_model_flags,
    inference_dtype,
    positive_int,
)
from jax_metal_ops.models import Tokenizer, load_pretrained, stream_generate
from jax_metal_ops.models.data.records import encode_prompt
from jax_metal_ops.models.engine.generation import MODES
from jax_metal_ops.testing.compare import BOUNDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flags(parser)
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to load on top")
    add("--prompt", required=True, metavar="TEXT", help="- reads standard input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    add("--dtype", choices=BOUNDS, help=INFERENCE_DTYPE)
    add_implementation_flag(parser)
    _sampling.add_flags(parser)
    _template.add_flags(parser)
    add = parser.add_argument_group("block-diffusion models").add_argument
    about = "draft is speculative decoding, with the text of plain (the default); denoise differs"
    add("--mode", choices=MODES, default="plain", help=about)
    about = "tokens per preview (default: the model's, and 16 at most for a draft)"
    add("--block-size", type=positive_int, metavar="N", help=about)
    about = "denoise fixes each token that is likelier than this (default: 0.95)"
    add("--threshold", type=float, metavar="P", help=about)


def _prompt_ids(arguments: argparse.Namespace, tokenizer: Tokenizer) -> list[int]:
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not text:
        raise UsageError("the prompt is empty")
    if arguments.system is not None and not tokenizer.has_chat_template:
        raise UsageError("--system needs a chat template, and this model has none")
    if arguments.raw or not tokenizer.has_chat_template:
        return encode_prompt(tokenizer, text)
    turns = {"system": arguments.system, "user": text}
    messages = [{"role": role, "content": said} for role, said in turns.items() if said is not None]
    return tokenizer.encode_chat(messages, add_generation_prompt=True)[0]


def _speed(rounds: Sequence[tuple[float, int]]) -> str:
    """From each round's end and its tokens. The first two are mostly compilation."""
    tokens = sum(gained for _, gained in rounds[2:])
    return f", {tokens / (rounds[-1][0] - rounds[1][0]):.1f} a second" if tokens else ""


def run(arguments: argparse.Namespace) -> int:
    implementation, device = _running.choose_device(arguments)
    if arguments.raw and (flags := _template.given(arguments)):
        raise UsageError(f"{flags[0]} cannot go with --raw, which uses no chat template")
    if arguments.block_size is not None and arguments.mode == "plain":
        raise UsageError("--block-size needs --mode denoise or --mode draft")
    if arguments.threshold is not None and arguments.mode != "denoise":
        raise UsageError("--threshold needs --mode denoise")
    # The time at the end of each round, and the tokens that it gained.
    rounds: list[tuple[float, int]] = []

    def on_round(gained: Any) -> None:
        rounds.append((time.perf_counter(), int(gained[0])))

    with _running.running_on(device, arguments.implementation):
        try:
            tokenizer = _template.load(arguments)
            ids = _prompt_ids(arguments, tokenizer)
            options, stops = _sampling.chosen(arguments, tokenizer.generation_config)
            dtype = inference_dtype(arguments.dtype, implementation)
            model = load_pretrained(arguments.model, dtype, arguments.adapter, arguments.revision)
            if arguments.mode != "plain" and not model.config.diffusion_block_size:
                raise UsageError(
                    f"--mode {arguments.mode} needs a block-diffusion model, such as "
                    "`train --objective block-diffusion` makes"
                )
            if len(ids) > (context := trained_context(model) or len(ids)):
                problem = f"the prompt has {len(ids):,} tokens, and the model knows {context:,}"
                print(f"warning: {problem}", file=sys.stderr)
            steps = stream_generate(
                model,
                [ids],
                **options,
                stop_tokens=tokenizer.stop_tokens,
                mode=arguments.mode,
                block_size=arguments.block_size,
                threshold=arguments.threshold,
                on_round=None if arguments.mode == "plain" else on_round,
            )
        except TypeError as error:
            raise UsageError(str(error)) from None

        times: list[float] = []

        def tokens() -> Iterator[int]:
            for step in steps:
                times.append(time.perf_counter())
                yield int(step.tokens[0])

        try:
            print_answer(tokens(), tokenizer, stops)
        except FloatingPointError as error:
            print(f"\njax-metal-ops: {error}", file=sys.stderr)
            return 1
    print()
    speed = _speed(rounds or [(moment, 1) for moment in times])
    if rounds:
        speed = f", {sum(gained for _, gained in rounds) / len(rounds):.2f} a round{speed}"
    how = f"on {implementation} in {model.embed.dtype}, {_sampling.described(options)}"
    print(f"{len(ids)} prompt tokens, {len(times)} new{speed}, {how}", file=sys.stderr)
    return 0
