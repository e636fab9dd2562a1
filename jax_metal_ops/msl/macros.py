"""Defines and expands C preprocessor macros."""

import re
from dataclasses import dataclass

from jax_metal_ops.msl.errors import Place, SourceError
from jax_metal_ops.msl.tokens import LITERAL

_PIECE = re.compile(rf"{LITERAL}|\w+|\#\#|\n|[^\S\n]+|.")
_DEFINITION = re.compile(r"([A-Za-z_]\w*)(?:\(([^)]*)\))?(.*)", re.DOTALL)
# Surrounds what was substituted. It becomes a space only where two tokens would otherwise merge.
_GAP = "\0"
_NEEDED_GAP = re.compile(r"(?<=\w)\0+(?=[\w\"'])|(?<=[-+*/%&|^<>=!.:])\0+(?=[-+*/%&|^<>=.:])")

# Roughly in tokens. Forty macros that each double the last would otherwise never finish.
_MAX_EXPANSION = 5_000_000


class _Final(str):
    """A macro's name met inside its own expansion, which is never expanded again."""


class _End(str):
    """Marks where the expansion of the macro of this name ends."""


@dataclass(frozen=True)
class _Macro:
    parameters: list[str] | None
    body: list[str]

    @property
    def variadic(self) -> bool:
        return bool(self.parameters and self.parameters[-1] == "__VA_ARGS__")


def _is_blank(piece: str) -> bool:
    return piece == _GAP or piece.isspace()


def _trim(pieces: list[str]) -> list[str]:
    filled = [index for index, piece in enumerate(pieces) if not _is_blank(piece)]
    return pieces[filled[0] : filled[-1] + 1] if filled else []


def quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


class Macros:
    def __init__(self) -> None:
        self._table: dict[str, _Macro] = {}
        self._active: set[str] = set()
        self._place = Place("", 0)
        self._budget = _MAX_EXPANSION

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def define(self, definition: str, place: Place) -> None:
        """`definition` is what follows `#define`."""
        if not (parts := _DEFINITION.match(definition)):
            raise SourceError(place, "#define needs a macro name")
        name, listed, body = parts.groups()
        parameters = listed and re.findall(r"\w+", listed.replace("...", " __VA_ARGS__"))
        pieces = _PIECE.findall(body.strip())
        # Without the space around the operators, their operands are their neighbours.
        kept = [
            piece
            for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False)
            if not (piece.isspace() and (before in ("#", "##") or after == "##"))
        ]
        self._table[name] = _Macro(None if listed is None else parameters or [], kept)

    def undefine(self, name: str) -> None:
        self._table.pop(name, None)

    def expand(self, text: str, place: Place) -> str:
        """`text` starts at `place`. Every line keeps its number."""
        self._place = place
        try:
            expanded = "".join(self._expand(_PIECE.findall(text)))
        except RecursionError:
            raise SourceError(self._place, "macro calls are nested too deeply") from None
        return _NEEDED_GAP.sub(" ", expanded).replace(_GAP, "")

    def _expand(self, pieces: list[str]) -> list[str]:
        pending, done = pieces[::-1], []
        while pending:
            piece = pending.pop()
            if piece == "\n":
                self._place = Place(self._place.file, self._place.line + 1)
            if piece == "__LINE__":
                done.append(str(self._place.line))
            elif piece == "__FILE__":
                done.append(quote(self._place.file))
            elif piece not in self._table or isinstance(piece, _Final):
                done.append(piece)
            elif isinstance(piece, _End):
                self._active.discard(piece)
            elif piece in self._active:
                done.append(_Final(piece))
            elif not self._invoke(piece, pending):
                done.append(piece)
        return done

    def _invoke(self, name: str, pending: list[str]) -> bool:
        """Replaces the invocation at the top of `pending`, if there is one."""
        macro = self._table[name]
        arguments: dict[str, list[str]] = {}
        if macro.parameters is not None:
            ahead = (p for p in reversed(pending) if not (_is_blank(p) or isinstance(p, _End)))
            if next(ahead, None) != "(":
                return False
            arguments = self._take_arguments(name, macro, pending)
        replacement = self._substitute(macro, arguments)
        self._budget -= 8 + len(replacement) + sum(map(len, replacement)) // 8
        if self._budget < 0:
            raise SourceError(self._place, f"macros expand to millions of tokens, at '{name}'")
        self._active.add(name)
        pending += [_End(name), _GAP, *reversed(replacement), _GAP]
        return True

    def _take_arguments(self, name: str, macro: _Macro, pending: list[str]) -> dict[str, list[str]]:
        parameters = macro.parameters or []
        arguments: list[list[str]] = [[]]
        depth = lines = 0
        while True:
            if not pending:
                raise SourceError(self._place, f"the call of macro '{name}' is never closed")
            piece = pending.pop()
            depth += (piece == "(") - (piece == ")")
            lines += piece == "\n"
            if isinstance(piece, _End):
                self._active.discard(piece)
            elif piece == ")" and depth == 0:
                break
            elif (piece, depth) == (",", 1) and not (
                macro.variadic and len(arguments) == len(parameters)
            ):
                arguments.append([])
            elif depth > (piece == "("):
                is_final = piece in self._active
                arguments[-1].append(_Final(piece) if is_final else " " if piece == "\n" else piece)
        pending += ["\n"] * lines

        arguments = [_trim(argument) for argument in arguments]
        if not parameters and arguments == [[]]:
            return {}
        if macro.variadic and len(arguments) == len(parameters) - 1:
            arguments.append([])
        if len(arguments) != len(parameters):
            reason = f"macro '{name}' takes {len(parameters)} arguments, got {len(arguments)}"
            raise SourceError(self._place, reason)
        return dict(zip(parameters, arguments, strict=True))

    def _substitute(self, macro: _Macro, arguments: dict[str, list[str]]) -> list[str]:
        result: list[str] = []
        body = macro.body
        for before, piece, after in zip(["", *body], body, [*body[1:], ""], strict=False):
            if piece == "##" or (piece == "#" and after in arguments):
                continue
            if before == "#" and piece in arguments:
                words = (" " if p.isspace() else p for p in arguments[piece] if p != _GAP)
                result.append(quote("".join(words)))
            elif before == "##":
                first, *rest = arguments.get(piece, [piece]) or [""]
                last = result.pop() if result else ""
                # `, ## __VA_ARGS__` drops the comma when nothing follows it.
                if first or (last, piece) != (",", "__VA_ARGS__"):
                    result += [*(_PIECE.findall(last + first) or [""]), *rest]
            elif piece not in arguments:
                result.append(piece)
            elif after == "##":
                result += arguments[piece] or [""]
            else:
                result += [_GAP, *self._expand(arguments[piece]), _GAP]
        return [piece for piece in result if piece]
