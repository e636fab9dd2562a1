"""Writing to a terminal, or to the pipe that stands for it."""

import sys
import unicodedata
from typing import Any, TextIO

from jax_metal_ops.cli.usage import discard_output
from jax_metal_ops.models.training.processes import is_leader

# Controls, formats (which include direction overrides), surrogates, and line separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# The two joiners are part of spelling in Persian, in Indic scripts and in emoji.
_SAFE_CHARACTERS = "\n\t\u200c\u200d"


def for_terminal(text: str, encoding: str) -> str:
    """Replaces whatever a terminal would obey, or could not print in `encoding`."""
    shown = "".join(
        "\ufffd"
        if unicodedata.category(character) in _UNSAFE_CATEGORIES
        and character not in _SAFE_CHARACTERS
        else character
        for character in text
    )
    return shown.encode(encoding, "replace").decode(encoding)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def show(text: str) -> None:
    if is_leader():
        print(for_terminal(text, sys.stdout.encoding or "utf-8"), file=Log(sys.stdout))


class Log:
    """A stream whose reader may go without costing the run its work, as `tee` does at Ctrl-C."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            discard_output(self._stream)
