"""`jax-metal-ops decide`: answers questions about a state, with each option's probability."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jax_metal_ops import files, models
from jax_metal_ops.cli import _pretrained, _running, _terminal
from jax_metal_ops.cli._terminal import counted
from jax_metal_ops.cli.usage import (
    INFERENCE_DTYPE,
    add_implementation_flag,
    add_model_flags,
    add_number,
    inference_dtype,
    positive_int,
    real_number,
)
from jax_metal_ops.models import Decision
from jax_metal_ops.testing.compare import BOUNDS

_NUMBERS = {
    "temperature": (real_number, "divides the options' logits"),
    "max_length": (positive_int, "the most tokens in a row of the state and its questions"),
    "questions_per_row": (positive_int, "at most; with 1, no question influences another"),
    "batch_size": (positive_int, "the most rows that run at once"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flags(parser)
    add(
        "--data",
        required=True,
        type=files.user_path,
        metavar="FILE",
        help='one or more of {"state": ..., "questions": [{"question": ..., "options": [...]}]}',
    )
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to load on top")
    add("--encoding", help="the file's, if it is not UTF-8, UTF-16 or UTF-32")
    defaults: Any = models.decide_all.__kwdefaults__
    for name, (kind, about) in _NUMBERS.items():
        flag = "--" + name.replace("_", "-")
        add_number(parser, flag, kind, defaults[name], about)
    add("--dtype", choices=BOUNDS, help=INFERENCE_DTYPE)
    add("--json", action="store_true", help="print a line of JSON for each state")
    add_implementation_flag(parser)


@_running.command
def run(arguments: argparse.Namespace) -> None:
    _pretrained.check_present(arguments.data)
    implementation, device = _running.choose_device(arguments)
    dtype = inference_dtype(arguments.dtype, implementation)
    with _running.running_on(device, arguments.implementation):
        sets = models.read_questions(arguments.data, encoding=arguments.encoding)
        name, revision = arguments.model, arguments.revision
        tokenizer = models.load_tokenizer(name, revision, adapter=arguments.adapter)
        model = models.load_pretrained(name, dtype, arguments.adapter, revision)
        options = {key: getattr(arguments, key) for key in _NUMBERS}
        decided = models.decide_all(model, tokenizer, sets, **options)
        results = list(zip(sets, decided, strict=True))

    for number, (asked, decisions) in enumerate(results, 1):
        if arguments.json:
            answers = [_with_id_first(vars(decision)) for decision in decisions]
            print(json.dumps(_with_id_first({"id": asked.id, "answers": answers})))
            continue
        if len(sets) > 1:
            _terminal.show(_one_line(f"# state {number if asked.id is None else asked.id}"))
        _terminal.show("\n".join(map(_one_line, _lines(decisions))))

    matches = [
        decision.answer == question.answer
        for asked, decisions in results
        for question, decision in zip(asked.questions, decisions, strict=True)
        if question.answer is not None
    ]
    if matches:
        sys.stdout.flush()
        share, total = sum(matches) / len(matches), counted(len(matches), "answer")
        print(f"matched {sum(matches):,} of the file's {total} ({share:.1%})", file=sys.stderr)


def _with_id_first(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in ({"id": None} | fields).items() if value is not None}


def _lines(decisions: Sequence[Decision]) -> Iterator[str]:
    for decision in decisions:
        yield decision.question if decision.id is None else f"[{decision.id}] {decision.question}"
        for option, probability in decision.probabilities.items():
            yield f"  {'*' if option == decision.answer else ' '} {probability:6.1%}  {option}"


def _one_line(text: str) -> str:
    return text.replace("\n", " ")
