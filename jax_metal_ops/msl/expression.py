"""Evaluates C's integer constant expressions."""

import operator
import re
from collections.abc import Callable

_WORD = re.compile(r"\w+|<<|>>|[<>=!]=|&&|\|\||\S")
_NUMBER = re.compile(r"(0x[\da-f]+|0b[01]+|0[0-7]*|[1-9]\d{,19})[ul]*", re.IGNORECASE)


def _divide(a: int, b: int) -> int:
    # A branch that is not taken may divide by zero.
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(a: int, b: int) -> int:
    return a - _divide(a, b) * b


_UNARY: dict[str, Callable[[int], int]] = {
    "!": operator.not_,
    "~": operator.invert,
    "-": operator.neg,
    "+": operator.pos,
}
# From the loosest binding to the tightest.
_BINARY: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": _remainder},
]


def evaluate(text: str, value_of: Callable[[str], int]) -> int:
    """`value_of` gives the value of a name. Raises ValueError for any other kind of expression."""
    words = ["", *reversed(_WORD.findall(text))]
    unreadable = ValueError(f"cannot evaluate '{text.strip()}'")

    def expect(word: str) -> None:
        if words.pop() != word:
            raise unreadable

    def operand() -> int:
        word = words.pop()
        if word == "(":
            value = conditional()
            expect(")")
            return value
        if word in _UNARY:
            return int(_UNARY[word](operand()))
        if number := _NUMBER.fullmatch(word):
            return int(number[1], 8 if re.match(r"0\d", word) else 0)
        if not word.isidentifier():
            raise unreadable
        return int(word == "true") if word in ("true", "false") else value_of(word)

    def binary(level: int) -> int:
        if level == len(_BINARY):
            return operand()
        value = binary(level + 1)
        while words[-1] in _BINARY[level]:
            value = _remainder(_BINARY[level][words.pop()](value, binary(level + 1)), 2**64)
        return value

    def conditional() -> int:
        value = binary(0)
        if words[-1] != "?":
            return value
        words.pop()
        chosen = conditional()
        expect(":")
        otherwise = conditional()
        return chosen if value else otherwise

    try:
        result = conditional()
    except RecursionError:
        raise ValueError("a constant expression is nested too deeply") from None
    expect("")
    return result
