"""Decides whether to split long rows. shaders/recurrence/segments.h has the method."""

import enum
from typing import NamedTuple

from jax_metal_ops._sizes import LANES, ceil_div, round_up
from jax_metal_ops.runtime.device import Device, TileTable
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

# The state is saved for the backward pass once for this many chunks.
GROUP_CHUNKS = 4
# The threadgroups of a scan that keep a core busy.
RESIDENT_SCANS = TileTable(simdgroup=3, nvidia=1)
# Splitting more than doubles the work, so it takes this many segments to gain.
_FEWEST_SEGMENTS, _MOST_SEGMENTS = 5, 32
# A shorter segment would spend more on joining than it saves.
SHORTEST_SEGMENT = TileTable(simdgroup=16, nvidia=32)
_JOINED_COLUMNS = 8


class Pass(enum.Enum):
    WHOLE_ROW, FIRST, SECOND = range(3)


class Segments(NamedTuple):
    count: int  # type: ignore[assignment]
    chunks: int


def split_rows(device: Device, groups: int, chunks: int) -> Segments:
    """For a scan of whole rows that would have this many threadgroups."""
    room = device.cores * RESIDENT_SCANS[device] // max(groups, 1)
    # Each pass leaves out one segment.
    count = min(room + 1, chunks // SHORTEST_SEGMENT[device], _MOST_SEGMENTS)
    if count < _FEWEST_SEGMENTS:
        return Segments(1, chunks)
    each = round_up(ceil_div(chunks, count), GROUP_CHUNKS)
    return Segments(ceil_div(chunks, each), each)


def join_segments(plan: Plan, summaries: Buffer, maps: Buffer) -> None:
    (heads, turns, key_width, value_width), keys = summaries.shape, maps.shape[-1]
    threads = round_up(keys, LANES)
    plan.launch(
        Shader("recurrence/join_segments", KEYS=keys, COLUMNS=_JOINED_COLUMNS, THREADS=threads),
        "join_segments",
        groups=heads * ceil_div(value_width, _JOINED_COLUMNS),
        threads=threads,
        flops=2 * summaries.size * keys,
        summaries=summaries,
        maps=maps,
        key_width=key_width,
        value_width=value_width,
        turns=turns,
    )
