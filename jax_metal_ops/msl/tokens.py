"""Splits Metal source into tokens that join back into the same lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jax_metal_ops.msl.errors import CompileError, Place, SourceError

# The file name of a source that was given as text.
UNNAMED = "<source>"
LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\.?\d(?:[eEpP][+-]|[\w.'])*"""
SPACES = ("device", "constant", "threadgroup", "thread")

# A directive that defines a macro holds code. Any other is skipped, as comments are.
_TOKEN = re.compile(
    rf"""((?:^[ \t]*\#(?![ \t]*define\b)(?:\\\n|[^\n])* | //[^\n]* | /\*.*?\*/
           | \\\n | \n | [^\S\n]+)*)
        ({LITERAL} | \w+ | :: | -> | . | \Z)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_LINE_MARKER = re.compile(r'\s*#\s*(?:line\s+)?(\d{1,10})\b\s*(?:"((?:\\.|[^"\\])*)")?')
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(slots=True)
class Token:
    """A word, literal or punctuation mark, with the space and comments before it."""

    space: str
    text: str


def tokenize(source: str) -> list[Token]:
    """The last token is empty, and holds the trailing space."""
    return [Token(space, text) for space, text in _TOKEN.findall(source)]


def untokenize(tokens: Iterable[Token]) -> str:
    return "".join([token.space + token.text for token in tokens])


def spell(tokens: Iterable[Token]) -> str:
    """The tokens on one line, without comments."""
    return "".join((" " if token.space else "") + token.text for token in tokens).strip()


def texts(tokens: Iterable[Token]) -> list[str]:
    return [token.text for token in tokens]


def erase(tokens: Iterable[Token]) -> None:
    """Blanks tokens in place. Their space stays, so later lines keep their numbers."""
    for token in tokens:
        token.text = ""


def line_marker(line: str) -> Place | None:
    """Where `#line` says that the next line is. The file is empty if it names none."""
    found = _LINE_MARKER.match(line)
    return Place(re.sub(r"\\(.)", r"\1", found[2] or ""), int(found[1])) if found else None


def places(tokens: Iterable[Token]) -> Iterator[Place]:
    place = Place(UNNAMED, 1)
    for token in tokens:
        for line in token.space.split("\n")[:-1]:
            place = line_marker(line) or Place(place.file, place.line + 1)
        yield place


def place_of(tokens: Sequence[Token], wanted: Token) -> Place:
    return next(place for t, place in zip(tokens, places(tokens), strict=True) if t is wanted)


def require_balanced(tokens: Sequence[Token]) -> None:
    opened: list[Token] = []
    for token in tokens:
        if token.text in _CLOSERS:
            opened.append(token)
        elif token.text in (")", "]", "}"):
            if not opened:
                raise SourceError(place_of(tokens, token), f"'{token.text}' closes nothing")
            if _CLOSERS[opened[-1].text] != token.text:
                break
            opened.pop()
    if opened:
        raise SourceError(place_of(tokens, opened[-1]), f"'{opened[-1].text}' is never closed")


def closing(tokens: Sequence[Token], opening: int) -> int:
    """The index of the bracket that closes the one at `opening`."""
    opener = tokens[opening].text
    closer = _CLOSERS[opener]
    depth = 0
    for index in range(opening, len(tokens)):
        text = tokens[index].text
        if text == opener:
            depth += 1
        elif text == closer:
            depth -= 1
            if depth == 0:
                return index
    raise CompileError(f"'{opener}' is never closed in: {spell(tokens[opening : opening + 12])}")


def _opens_arguments(tokens: Sequence[Token], opening: int) -> bool:
    """Without knowing which names are templates, takes `a < b` for a comparison by its spaces."""
    before, after = tokens[opening - 1], tokens[min(opening + 1, len(tokens) - 1)]
    if not before.text.isidentifier() or before.text == "operator" or after.text in ("<", "="):
        return False
    return not (tokens[opening].space and after.space) or before.text == "template"


def _closing_angle(tokens: Sequence[Token], opening: int) -> int | None:
    index, depth = opening, 0
    while index < len(tokens) and (text := tokens[index].text) not in (";", ")", "]", "}"):
        depth += text == "<" and _opens_arguments(tokens, index)
        depth -= text == ">" and not _is_comparison(tokens, index)
        if depth == 0:
            return index if index > opening else None
        index = (closing(tokens, index) if text in _CLOSERS else index) + 1
    return None


def _is_comparison(tokens: Sequence[Token], index: int) -> bool:
    """Whether this `>` is part of `>=`, or of a `>>` with spaces around it."""
    around = tokens[index - 1 : index + 3]
    if len(around) < 4:
        return False
    before, this, after, beyond = around
    if this.space and not after.space:
        return after.text == "=" or (after.text == ">" and beyond.text[:1].isdigit())
    return before.text == ">" and bool(before.space) and after.text[:1].isdigit()


def step_over(tokens: Sequence[Token], index: int) -> int:
    """The index after this token or, if it opens brackets or template arguments, after those."""
    text = tokens[index].text
    if text in _CLOSERS:
        return closing(tokens, index) + 1
    return ((text == "<" and _closing_angle(tokens, index)) or index) + 1


def outermost(tokens: Sequence[Token], start: int = 0) -> Iterator[int]:
    """The indices that lie outside brackets and template arguments.

    An opening bracket is among them, and its closing one is not.
    """
    while start < len(tokens):
        yield start
        start = step_over(tokens, start)


def split(tokens: Sequence[Token], separator: str) -> list[Sequence[Token]]:
    """The non-empty pieces of a declaration between its outermost separators."""
    cuts = [index for index in outermost(tokens) if tokens[index].text == separator]
    bounds = zip([-1, *cuts], [*cuts, len(tokens)], strict=True)
    return [tokens[start + 1 : end] for start, end in bounds if end > start + 1]


def attribute_spans(tokens: Sequence[Token]) -> list[tuple[int, int]]:
    """The start and end of each `[[...]]`."""
    opened = [index for index, token in enumerate(tokens[:-1]) if token.text == "["]
    return [(i, closing(tokens, i) + 1) for i in opened if tokens[i + 1].text == "["]


def take_attributes(tokens: Sequence[Token]) -> tuple[dict[str, Sequence[Token]], list[Token]]:
    """The argument of each attribute, by name, and the tokens that are outside attributes."""
    attributes: dict[str, Sequence[Token]] = {}
    rest = list(tokens)
    for start, end in reversed(attribute_spans(tokens)):
        for attribute in split(tokens[start + 2 : end - 2], ","):
            attributes[attribute[0].text] = attribute[2:-1]
        del rest[start:end]
    return attributes, rest
