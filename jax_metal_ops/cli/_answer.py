"""Prints a model's answer as it comes, for `generate` and `chat`."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from jax_metal_ops.cli._terminal import for_terminal
from jax_metal_ops.models import HybridLM, Tokenizer


def print_answer(
    tokens: Iterable[int], tokenizer: Tokenizer, stops: Sequence[str], said: list[str] | None = None
) -> None:
    """`said` gains each piece as it is printed, so an interrupt loses none."""

    def pieces() -> Iterator[str]:
        decode = tokenizer.stream_decoder()
        yield from (decode(token) for token in tokens if token not in tokenizer.stop_tokens)
        yield decode(None)

    for text in until_stop(pieces(), stops):
        if said is not None:
            said.append(text)
        shown = for_terminal(text, sys.stdout.encoding) if sys.stdout.isatty() else text
        print(shown, end="", flush=True)


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            yield held[: min(found)]
            return
        open_from = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stops))
        safe = next(open_from, len(held))
        yield held[:safe]
        held = held[safe:]
    yield held


def trained_context(model: HybridLM) -> int | None:
    """The most tokens that its checkpoint was made for, if that says."""
    config = model.origin.config if model.origin else {}
    stated = (config.get("text_config") or config).get("max_position_embeddings")
    return stated if isinstance(stated, int) and stated > 0 else None
