"""Tile sizes for the attention kernels. shaders/attention/config.h says what each one means."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from jax_metal_ops._sizes import FRAGMENT, LANES, ceil_div, round_up
from jax_metal_ops.msl.strict import THREADGROUP_BYTES
from jax_metal_ops.runtime.device import Device, TileTable
from jax_metal_ops.runtime.target import Tuned
from jax_metal_ops.runtime.tuning import Tunable

# "decode" is the forward pass for a few queries. The others are named after their kernels.
Pass = Literal["forward", "decode", "dq", "dkv", "dq_from_ds"]

# `bench --tune` measures these passes at these head dimensions, and its winners serve no others.
TUNED_PASSES: tuple[Pass, ...] = ("forward", "dq", "dkv", "dq_from_ds")
TUNED_WIDTHS = (64, 128, 256)


@dataclass(frozen=True)
class Tiles:
    rows: int
    simdgroups: int
    bc: int
    # The most columns of results that a simdgroup accumulates. Wider results are split into parts.
    result_columns: int
    register_columns: int
    stages: int
    resident_groups: int = 1
    accumulators: int = 1
    swizzled: bool = False

    @property
    def threads(self) -> int:
        return self.simdgroups * LANES

    @property
    def br(self) -> int:
        return self.simdgroups * self.rows

    def part_columns(self, width: int) -> int:
        """How many of a result's `width` columns one threadgroup computes."""
        parts = next(n for n in (1, 2, 4, 8, 16) if ceil_div(width, n) <= self.result_columns)
        return round_up(ceil_div(width, parts), FRAGMENT)


# Each table is keyed by the widest head that an entry serves. Apple's entries keep accumulators and
# operands within 96 registers per lane in 16-bit types. Apple has no asynchronous copy, so a second
# stage would not help.
_APPLE: dict[Pass, dict[int, Tiles]] = {
    "forward": {64: Tiles(16, 4, 32, 64, 64, 1), 256: Tiles(8, 8, 16, 256, 256, 1)},
    "decode": {64: Tiles(16, 4, 32, 64, 64, 1), 256: Tiles(8, 4, 16, 256, 256, 1)},
    "dq": {128: Tiles(16, 4, 16, 128, 64, 1), 256: Tiles(8, 8, 16, 256, 128, 1)},
    "dkv": {64: Tiles(16, 4, 16, 128, 64, 1), 256: Tiles(8, 8, 16, 256, 128, 1)},
    "dq_from_ds": {256: Tiles(16, 4, 32, 128, 64, 1)},
}
# A product on the tensor units is 16 rows by 32 columns.
_TENSOR: dict[Pass, dict[int, Tiles]] = {
    "forward": {256: Tiles(16, 4, 32, 128, 128, 1)},
    "decode": {256: Tiles(16, 4, 32, 128, 128, 1)},
    "dq": {256: Tiles(16, 4, 32, 128, 64, 1)},
    "dkv": {256: Tiles(16, 4, 32, 128, 64, 1)},
    "dq_from_ds": _APPLE["dq_from_ds"],
}
# The widest backward tiles spill some registers, which costs less than recomputing S.
_NVIDIA: dict[Pass, dict[int, Tiles]] = {
    "forward": {
        64: Tiles(32, 4, 64, 64, 64, 2, 2),
        128: Tiles(32, 4, 32, 128, 128, 2, 2),
        192: Tiles(16, 4, 16, 192, 192, 2, 2),
        256: Tiles(16, 8, 16, 256, 256, 2),
    },
    "decode": {256: Tiles(16, 2, 32, 256, 256, 2)},
    "dq": {
        64: Tiles(32, 4, 32, 64, 64, 2, 2),
        128: Tiles(16, 4, 32, 128, 128, 2, 2),
        256: Tiles(16, 4, 16, 256, 256, 2, 2, accumulators=2),
    },
    "dkv": {
        64: Tiles(16, 4, 64, 128, 64, 2, 2),
        128: Tiles(16, 4, 32, 256, 128, 2, 2),
        192: Tiles(16, 4, 16, 288, 192, 2, 2, accumulators=2),
        256: Tiles(16, 4, 16, 256, 256, 2, 2, accumulators=2),
    },
    "dq_from_ds": {256: Tiles(32, 4, 64, 128, 64, 2, 2)},
}
_TILES = TileTable(simdgroup=_APPLE, nvidia=_NVIDIA, tensor=_TENSOR)

# Decoding splits the keys until there are about this many threadgroups.
BUSY_GROUPS = TileTable(simdgroup=256, nvidia=384)
# dK and dV split the queries until all the threadgroups together hold about this many keys.
BUSY_KEYS = TileTable(simdgroup=8192, nvidia=32768)
# The largest workspace for a materialised dS, and the least D + Dv at which materialising it pays.
MAX_DS_BYTES = TileTable(simdgroup=260 << 20, nvidia=520 << 20)
MIN_DS_DIMS = 256


def choose_tiles(
    device: Device, kind: Pass, width: int, itemsize: int, has_options: bool, tuned: Tuned = ()
) -> Tiles:
    """`has_options` says that scores need more registers, for a bias, mask, softcap or dropout."""
    if has_options:
        return _default_tiles(device, kind, width, itemsize, has_options)
    return tunable_tiles(device, kind, width, itemsize).choose(tuned)


def tunable_tiles(device: Device, kind: Pass, width: int, itemsize: int) -> Tunable[Tiles]:
    name = f"attention-{width} {kind}, {8 * itemsize}-bit"
    return Tunable(name, _default_tiles(device, kind, width, itemsize, False), _neighbours)


def _neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """The tuning candidates, each with one size halved or doubled. `fit_memory` applies later."""
    allowed = {
        "rows": (8, 16) if tiles.rows == 8 else (16, 32),
        "simdgroups": (2, 4, 8),
        "bc": (16, 32, 64),
        "result_columns": (64, 128, 256),
        "register_columns": (32, 64, 128, 256),
        "stages": (1, 2),
        "resident_groups": (1, 2, 4) if tiles.resident_groups > 1 else (),
    }
    for size, values in allowed.items():
        now = getattr(tiles, size)
        changes: list[dict[str, Any]] = [{size: n} for n in (now // 2, now * 2) if n in values]
        yield from (replace(tiles, **change) for change in changes)


def _default_tiles(
    device: Device, kind: Pass, width: int, itemsize: int, has_options: bool
) -> Tiles:
    table = _TILES[device.for_operands(itemsize)][kind]
    tiles = table[min(widest for widest in table if widest >= width)]
    if has_options or itemsize == 4:
        is_light = kind in ("forward", "decode") or width <= 64
        bc = 32 if is_light or device.for_operands(itemsize).mma == "tensor" else 16
        tiles = replace(tiles, rows=min(tiles.rows, FRAGMENT), bc=min(tiles.bc, bc))
    if itemsize == 4:
        tiles = replace(tiles, register_columns=min(tiles.register_columns, 128) // 2)
        tiles = replace(tiles, result_columns=min(tiles.result_columns, 2048 // tiles.rows))
    return tiles


def fit_memory(tiles: Tiles, columns: int, itemsize: int) -> Tiles:
    """Shrinks the shared tiles, which together are `columns` wide, to fit threadgroup memory."""
    line_bytes = 16
    while (rows := tiles.stages * tiles.bc) * columns * itemsize > THREADGROUP_BYTES:
        if tiles.bc > FRAGMENT:
            tiles = replace(tiles, bc=tiles.bc // 2)
        else:
            tiles = replace(tiles, stages=1)
    bare = rows * columns * itemsize
    # With one stage, only a second threadgroup on the core can hide the copies' latency. Apple's
    # GPUs have room for two if each takes at most half of the limit.
    is_half = tiles.stages == 1 and 2 * bare <= THREADGROUP_BYTES
    room = THREADGROUP_BYTES // 2 if is_half else THREADGROUP_BYTES
    return replace(tiles, swizzled=bare + rows * 2 * line_bytes > room)
