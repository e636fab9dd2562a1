"""The requests that run together. Each has a slot: one row of the cache and of the sampler."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_metal_ops._sizes import ceil_div
from jax_metal_ops.models.engine.request import Request
from jax_metal_ops.models.engine.runner import FlatModel, Runner
from jax_metal_ops.models.engine.sampling import Sampler, SamplingParams

# Each width of a prefill's chunks is compiled, so there are few.
_CHUNKS = (32, 128, 512)
# Reading the weights takes about as long as this many tokens' arithmetic.
_COST_OF_A_CHUNK = 48
_NO_TEXT = np.zeros(0, np.int32)


class Round(NamedTuple):
    """Plain decoding that has been started on the device."""

    # Tokens and log-probabilities, [B,T].
    drawn: tuple[jax.Array, jax.Array]
    # The arguments of the round after it, which never pass through the host.
    following: Sequence[jax.Array]


class Slots:
    """`models` are the target, and perhaps its draft. A row with no running request is ignored."""

    def __init__(self, models: Sequence[FlatModel], rows: int, room: int) -> None:
        self.runners = [Runner(model, rows, room) for model in models]
        self.target = self.runners[0]
        self.requests: list[Request | None] = [None] * rows
        self.queued: Round | None = None
        self._seen = np.zeros((rows, 1, self.target.vocab_size), bool)
        self._sampler: Sampler | None = None

    @property
    def live(self) -> dict[int, Request]:
        """The running requests, by row."""
        return {row: x for row, x in enumerate(self.requests) if x and not x.done}

    @property
    def running(self) -> np.ndarray:
        return np.array([bool(x and not x.done) for x in self.requests])

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            rows = [x.params if x else SamplingParams() for x in self.requests]
            self._sampler = Sampler.of(rows, self.target.vocab_size)
        return self._sampler

    @property
    def seen(self) -> np.ndarray:
        """Booleans [B,1,V]: the tokens that each row holds. A copy, as steps run later."""
        return self._seen.copy()

    @property
    def generated(self) -> np.ndarray:
        """How many new tokens each row has, int32 [B]."""
        return np.array([len(x.tokens) if x else 0 for x in self.requests], np.int32)

    @property
    def last_tokens(self) -> np.ndarray:
        """int32 [B,1]: those that the target's cache lacks."""
        return np.array([[x.text[-1] if x else 0] for x in self.requests], np.int32)

    def seat(self, row: int, request: Request) -> None:
        self.drain()
        self.requests[row], self._sampler = request, None
        self._seen[row] = False
        self._seen[row, 0, request.text] = True

    def take_from(self, other: "Slots") -> None:
        """Moves the running requests of `other` to free rows here."""
        other.drain()
        for source_row, request in other.live.items():
            self.seat(row := int(self.running.argmin()), request)
            for runner, source in zip(self.runners, other.runners, strict=True):
                runner.copy_row(row, source, source_row)
            other.requests[source_row] = None

    def unread(self, runner: Runner, but_last: int) -> list[np.ndarray]:
        """What `runner` has yet to read of each row's text."""
        return [
            x.text[held : len(x.text) - but_last] if x and not x.done else _NO_TEXT
            for x, held in zip(self.requests, runner.held, strict=True)
        ]

    def drain(self) -> None:
        """Collects the queued round, after which the host knows what the cache holds."""
        queued, self.queued = self.queued, None
        if queued and self.live:
            self.append(*jax.device_get(queued.drawn))

    def append(self, tokens: np.ndarray, log_probs: np.ndarray, taken: Any = True) -> np.ndarray:
        """Gives each request its `taken` tokens [B,T], until it is done. Returns how many, [B]."""
        before, taken = self.generated, np.broadcast_to(taken, tokens.shape)
        for row, request in self.live.items():
            gains = tokens[row, taken[row]].tolist(), log_probs[row, taken[row]].tolist()
            for token, log_prob in zip(*gains, strict=True):
                if not request.done:
                    request.append(token, log_prob)
            self._seen[row, 0, request.tokens[before[row] :]] = True
        return self.generated - before


def chunk_width(tokens: int, most: int) -> int:
    widths = [*(width for width in _CHUNKS if width < most), most]
    return min(widths, key=lambda width: ceil_div(tokens, width) * (width + _COST_OF_A_CHUNK))
