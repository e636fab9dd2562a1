"""The one decoding loop: continuous batching (Yu et al., Orca, OSDI 2022), with the chunked prefill
of Sarathi (Agrawal et al., arXiv:2308.16369).

A prompt is read in the front slots, which have one row, and then moves to the batch. A request that
runs alone stays in front or goes back there, since a step of one row is the fastest.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax_metal_ops.models.engine import snapshots
from jax_metal_ops.models.engine.prefix_cache import Prefix, PrefixCache
from jax_metal_ops.models.engine.request import Request
from jax_metal_ops.models.engine.runner import FlatModel
from jax_metal_ops.models.engine.slots import Slots, chunk_width
from jax_metal_ops.models.engine.snapshots import BLOCK
from jax_metal_ops.models.engine.strategies import Strategy
from jax_metal_ops.models.model import HybridLM

# A step reads about this much of the prompts, so that running requests are not held up for long.
PREFILL_TOKENS = 512


class Scheduler:
    """For one set of weights. `models` are the target, and perhaps its draft."""

    def __init__(
        self,
        models: Sequence[HybridLM],
        strategy: Strategy,
        max_batch: int,
        room: int,
        chunk: int = PREFILL_TOKENS,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self._sources, self._strategy, self.prefixes = models, strategy, prefixes
        self._max_batch, self._room, self._chunk = max_batch, room, BLOCK if prefixes else chunk
        self._waiting: dict[Request, None] = {}
        # The requests that have a slot, and how many of their tokens `step` has reported.
        self._admitted: dict[Request, int] = {}
        self.front: Slots | None = None
        self._batch: Slots | None = None
        # The width of the chunks while the front is reading, and otherwise 0.
        self._width = 0

    @functools.cached_property
    def _models(self) -> list[FlatModel]:
        """Made at the first step, for the implementation that is then in use."""
        return list(map(FlatModel, self._sources))

    def __contains__(self, request: Request) -> bool:
        return request in self._waiting or request in self._admitted

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._admitted)

    def add(self, request: Request) -> None:
        self._waiting[request] = None

    def start_together(self, requests: Sequence[Request]) -> None:
        """For a batch that is known in full: its prompts are read side by side, and never move."""
        self.front = Slots(self._models, len(requests), self._room)
        for row, request in enumerate(requests):
            self.front.seat(row, request)
        self._admitted = dict.fromkeys(requests, 0)
        self._start_reading(self.front)

    def cancel(self, request: Request) -> None:
        request.done = True
        self._waiting.pop(request, None)
        self._admitted.pop(request, None)
        if not self.is_busy:
            self.unpin()

    def step(self, caller: str) -> list[Request]:
        """Returns the requests that gained tokens."""
        try:
            self.admit()
            if slots := self._arrange():
                self._strategy.advance(slots)
        except BaseException:
            self._start_again()
            raise
        admitted = self._admitted
        self._admitted = {x: len(x.tokens) for x in admitted if not x.done}
        if not self.is_busy:
            self.unpin()
        for request in admitted:
            if request.has_failed:
                number = len(request.tokens) + 1
                raise FloatingPointError(f"{caller}: the logits of new token {number} are NaN")
        return [x for x, reported in admitted.items() if len(x.tokens) > reported]

    def admit(self) -> None:
        budget = PREFILL_TOKENS
        while budget > 0 and (self._width or self._seat_next()):
            assert self.front is not None
            budget -= self._read_chunk(self.front)

    def unpin(self) -> None:
        """So that an idle engine keeps no wrap, and the weights can be donated."""
        for slots in filter(None, (self.front, self._batch)):
            for runner in slots.runners:
                runner.unpin()

    def _seat_next(self) -> bool:
        if not self._waiting or sum(not x.done for x in self._admitted) == self._max_batch:
            return False
        front = self.front = self.front or Slots(self._models, 1, self._room)
        if front.live:
            self._batch = self._batch or Slots(self._models, self._max_batch, self._room)
            self._batch.take_from(front)
        request = next(iter(self._waiting))
        self._admitted[request] = len(request.tokens)
        del self._waiting[request]
        front.seat(0, request)
        prefix = self.prefixes.find(request.text[:-1]) if self.prefixes else Prefix(0, [], None)
        for index, runner in enumerate(front.runners):
            blocks = [block[index] for block in prefix.blocks]
            runner.restore(prefix.length, blocks, prefix.state and prefix.state[index])
        if not request.tokens:
            request.reused_tokens = prefix.length
        self._start_reading(front)
        return True

    def _start_reading(self, front: Slots) -> None:
        longest = max(map(len, front.unread(front.target, self._strategy.unread)))
        self._width = chunk_width(longest, self._chunk)

    def _read_chunk(self, front: Slots) -> int:
        """Returns how many tokens it took."""
        texts, held = front.unread(front.target, self._strategy.unread), int(front.target.held[0])
        left = max(map(len, texts))
        count = min(left, self._width, BLOCK - held % BLOCK if self.prefixes else left)
        for runner in front.runners if count else ():
            runner.read([text[:count] for text in texts], self._width)

        def take(index: int) -> Any:
            return zip(*(snapshots.take(x.cache, index) for x in front.runners), strict=True)

        if self.prefixes and count and (count == left or (held + count) % BLOCK == 0):
            self.prefixes.store(front.live[0].text[: held + count], count == left, take)
        if count == left:
            self._width = 0
            for request in front.live.values():
                request.done = not request.max_new_tokens
        return count

    def _arrange(self) -> Slots | None:
        """Puts every request that can decode in one set of slots, and returns that."""
        front, batch = self.front, self._batch
        if front and batch and batch.live and not self._width:
            if front.live:
                batch.take_from(front)
            elif len(batch.live) == 1 and not self._waiting:
                front.take_from(batch)
        if batch and batch.live:
            return batch
        return front if front and front.live and not self._width else None

    def _start_again(self) -> None:
        """A step that fails or is interrupted may have consumed a cache. The texts remain."""
        self.unpin()
        self.front, self._batch, self._width = None, None, 0
        self._waiting = {x: None for x in self._admitted if not x.done} | self._waiting
        self._admitted = {}
