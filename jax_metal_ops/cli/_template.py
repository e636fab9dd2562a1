"""The chat template flags, which give the same ids in every command."""

import argparse
import json
from typing import Any

from jax_metal_ops.cli.usage import UsageError
from jax_metal_ops.models import Tokenizer, load_tokenizer, read_text


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "chat template (default: the adapter's or model's)"
    ).add_argument
    add(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="switch the template's reasoning on or off",
    )
    add(
        "--template-variable",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the template; VALUE is JSON, or else text. May be repeated",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template to use instead")


def given(arguments: argparse.Namespace) -> list[str]:
    """The flags that were used."""
    flags = {
        "--thinking" if arguments.thinking else "--no-thinking": arguments.thinking is not None,
        "--template-variable": arguments.template_variable,
        "--chat-template": arguments.chat_template is not None,
    }
    return [flag for flag, used in flags.items() if used]


def load(arguments: argparse.Namespace) -> Tokenizer:
    """The tokenizer of `--model`, with the template of `--adapter` and then of the flags."""
    try:
        tokenizer = load_tokenizer(arguments.model, arguments.revision, adapter=arguments.adapter)
        if not given(arguments):
            return tokenizer
        file = arguments.chat_template
        return tokenizer.with_template(
            None if file is None else read_text(file),
            thinking=arguments.thinking,
            variables=dict(arguments.template_variable),
        )
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(str(error)) from None


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    # As text, Python's spelling of false would count as true.
    spelled = {"True": "true", "False": "false", "None": "null"}.get(value, value)
    try:
        return name.strip(), json.loads(spelled)
    except ValueError:
        return name.strip(), value
