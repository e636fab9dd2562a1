"""Packs examples into rows, by best-fit decreasing (Ding et al., arXiv:2404.10830)."""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_metal_ops.nn.settings import Settings

_MOST_LISTED = 100
OVERLONG = ("skip", "truncate", "error")


@dataclass(frozen=True, eq=False)
class Example:
    """One document.

    Attributes:
        ids: its tokens.
        loss_mask: for each token, whether it is a target.
        place: its source location, such as a file and a line, for messages.
        divisible: whether it may be split over rows, as plain text may.
        variables: a conversation's own for its chat template. None if it is no conversation.
    """

    ids: np.ndarray
    loss_mask: np.ndarray
    place: str
    divisible: bool = False
    variables: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Packed:
    """Rows for `HybridLM.loss`, and what became of the examples.

    Attributes:
        input_ids: int32 [rows, T].
        segment_ids: int32 [rows, T]. They count a row's documents from 0; padding is -1.
        loss_mask: int32 [rows, T], 1 on exactly the tokens that the loss counts.
        examples: how many examples are in the rows.
        skipped: the locations of the examples that were left out for being longer than a row.
        truncated: the locations of those that were cut to a row.
        without_targets: the locations of those that were left out for having nothing to learn.
        longest: the tokens of the longest example that could not be split.
    """

    input_ids: np.ndarray
    segment_ids: np.ndarray
    loss_mask: np.ndarray
    examples: int
    skipped: tuple[str, ...]
    truncated: tuple[str, ...]
    without_targets: tuple[str, ...]
    longest: int

    @property
    def tokens(self) -> int:
        return int((self.segment_ids >= 0).sum())

    @property
    def targets(self) -> int:
        return int(self.loss_mask.sum())

    def warnings(self) -> list[str]:
        """A line for each kind of example that is not in the rows whole, with locations."""
        return [
            f"{cause}: {_listed(locations, _MOST_LISTED)}" for cause, locations in self._causes()
        ]

    def _causes(self) -> list[tuple[str, tuple[str, ...]]]:
        over = f"longer than {self.input_ids.shape[1]:,} tokens (the longest has {self.longest:,})"
        kinds = (
            ("skipped", self.skipped, over),
            ("truncated", self.truncated, over),
            ("skipped", self.without_targets, "with nothing to learn"),
        )
        return [
            (f"{action} {len(locations):,} example{'s' * (len(locations) > 1)} {reason}", locations)
            for action, locations, reason in kinds
            if locations
        ]


def pack(examples: Iterable[Example], sequence_length: int, *, overlong: str = "skip") -> Packed:
    """Fills rows by best fit, longest example first. The same examples give the same rows.

    Plain text that is longer than a row is split. Each piece starts with the last token of the one
    before, so that every token is a target once.

    Args:
        overlong: what to do with any other example that is longer than a row: "skip" it,
            "truncate" it, or raise an "error". `Packed.warnings` reports the first two.

    Raises:
        ValueError: if nothing is left to learn.
    """
    check = Settings("pack")
    length = check.within("sequence_length", sequence_length, 2)
    check.one_of("overlong", overlong, OVERLONG)
    pieces: list[tuple[np.ndarray, np.ndarray]] = []
    skipped: list[str] = []
    truncated: list[str] = []
    without_targets: list[str] = []
    kept = longest = 0
    for example in examples:
        size = len(example.ids)
        if len(example.loss_mask) != size:
            raise ValueError(f"{example.place}: ids and loss_mask must have the same length")
        longest = max(longest, 0 if example.divisible else size)
        is_overlong = size > length and not example.divisible
        if is_overlong and overlong == "error":
            raise ValueError(
                f"{example.place}: {size:,} tokens do not fit a row of {length:,}. Raise "
                "--sequence-length (sequence_length=), or set --overlong to skip or truncate"
            )
        new = [] if is_overlong and overlong == "skip" else list(_pieces(example, length))
        if is_overlong:
            (truncated if new else skipped).append(example.place)
        elif not new:
            without_targets.append(example.place)
        pieces += new
        kept += bool(new)

    rows = _best_fit([len(ids) for ids, _ in pieces], length)
    input_ids, segment_ids, loss_mask = (
        np.full((len(rows), length), fill, np.int32) for fill in (0, -1, 0)
    )
    for row, members in enumerate(rows):
        end = 0
        for segment, (ids, mask) in enumerate(pieces[member] for member in members):
            start, end = end, end + len(ids)
            input_ids[row, start:end] = ids
            segment_ids[row, start:end] = segment
            loss_mask[row, start + 1 : end] = mask[1:]
    locations = tuple(skipped), tuple(truncated), tuple(without_targets)
    packed = Packed(input_ids, segment_ids, loss_mask, kept, *locations, longest)
    if not rows:
        causes = [f"{cause}: {_listed(where, 3)}" for cause, where in packed._causes()]
        raise ValueError(": ".join(["no example is left", *causes[:1]]))
    return packed


def check_in_vocabulary(location: str, highest_token: int, vocab_size: int) -> None:
    if highest_token >= vocab_size:
        raise ValueError(
            f"{location}: token {highest_token} is outside the model's vocabulary of "
            f"{vocab_size}; is this the model's own tokenizer?"
        )


def _listed(locations: tuple[str, ...], most: int) -> str:
    """The file that they start with is named once."""
    file = "".join(locations[0].partition(", ")[:2]) if ", " in locations[0] else ""
    others = (location.removeprefix(file) for location in locations[1:most])
    return "; ".join([locations[0], *others]) + "; ..." * (len(locations) > most)


def _pieces(example: Example, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Those with a target, which a piece's first token never is."""
    ids, mask = np.asarray(example.ids), np.asarray(example.loss_mask, bool)
    for start in range(0, len(ids), length - 1) if example.divisible else [0]:
        if mask[start + 1 : start + length].any():
            yield ids[start : start + length], mask[start : start + length]


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The indices in each row. Rows are found by their room, so their number costs nothing."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    rows_with_room: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        fit = bisect.bisect_left(rooms, sizes[index])
        if fit == len(rooms):
            room = length
            rows.append(row := [])
        else:
            room = rooms[fit]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[fit], rows_with_room[room]
        row.append(index)
        room -= sizes[index]
        if room not in rows_with_room:
            bisect.insort(rooms, room)
        rows_with_room.setdefault(room, []).append(row)
    return rows
