"""Plans a GEMM: its tile sizes, and split-K when the tiles are too few to fill the GPU."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_metal_ops._sizes import FRAGMENT, LANES, ceil_div, round_up
from jax_metal_ops.msl.strict import THREADGROUP_BYTES
from jax_metal_ops.ops.arguments import Arguments
from jax_metal_ops.ops.launch import pack_width
from jax_metal_ops.ops.packed.plan import PackedBuffer, unpack_rows
from jax_metal_ops.runtime.device import Device, TileTable
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader
from jax_metal_ops.runtime.tuning import Tunable

# Kernels count along an axis in 32 bits, with room to step past its end.
MAX_LENGTH = 2**30
# A split shorter than this spends more on its partial sums than it saves.
_SHORTEST_SPLIT = 256
# Writing and adding a split's partial sums costs about as much as this much of the inner axis.
_COST_OF_A_SPLIT = 400
# Copying an operand costs about as much as this many tiles lose by staging it the slow way.
_READERS_TO_COPY = 4
# Every tile that reads packed weights unpacks them, unless a copy of at most this size is made.
_MOST_UNPACKED_BYTES = 2**27
# A kernel names a packed format even if its B is plain.
_NO_FORMAT = {"MODE": 0, "BITS": 8, "GROUP": 32, "Scale": np.float32}


@dataclass(frozen=True)
class GemmTiles:
    """The sizes of a `gemm::Config` (rows is BM, columns BN, depth BK).

    `resident` is how many threadgroups share a core.
    """

    rows: int
    columns: int
    depth: int
    simd_rows: int
    simd_columns: int
    stages: int
    swizzled: bool
    resident: int

    @property
    def threads(self) -> int:
        return self.rows // self.simd_rows * (self.columns // self.simd_columns) * LANES

    def count(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


# A large and a small tiling, by bytes per element. Apple copies synchronously, so there a
# second stage would only leave room for fewer threadgroups.
_TILES = TileTable(
    simdgroup={
        2: (
            GemmTiles(64, 64, 16, 64, 32, stages=1, swizzled=False, resident=6),
            GemmTiles(32, 32, 32, 16, 16, stages=1, swizzled=False, resident=4),
        ),
        4: (
            GemmTiles(64, 64, 16, 64, 32, stages=1, swizzled=False, resident=5),
            GemmTiles(32, 32, 16, 16, 16, stages=1, swizzled=False, resident=4),
        ),
    },
    tensor={
        2: (
            GemmTiles(128, 128, 32, 32, 64, stages=1, swizzled=False, resident=2),
            GemmTiles(32, 64, 32, 16, 32, stages=1, swizzled=False, resident=4),
        ),
    },
    nvidia={
        2: (
            GemmTiles(128, 128, 32, 64, 64, stages=2, swizzled=True, resident=2),
            GemmTiles(64, 64, 32, 32, 32, stages=4, swizzled=True, resident=4),
        ),
        4: (
            GemmTiles(128, 64, 16, 64, 32, stages=2, swizzled=False, resident=2),
            GemmTiles(64, 32, 16, 32, 16, stages=3, swizzled=False, resident=4),
        ),
    },
)


def tunable_tiling(device: Device, itemsize: int) -> Tunable[GemmTiles]:
    """The large tiling, and those near it that fit Apple's threadgroup memory."""

    def fits(tiling: GemmTiles, padding: int) -> bool:
        # Either side of a shared tile may be its rows, each of which is padded.
        sides = (tiling.rows, tiling.columns)
        blocks = (n * tiling.depth * itemsize + max(n, tiling.depth) * padding for n in sides)
        return tiling.stages * sum(blocks) <= THREADGROUP_BYTES

    def neighbours(default: GemmTiles) -> Iterator[GemmTiles]:
        for tiling in _resized(default):
            if _is_practical(tiling) and fits(tiling, padding=0):
                yield dataclasses.replace(
                    tiling,
                    swizzled=default.swizzled or not fits(tiling, padding=16),
                    resident=max(default.resident * default.threads // tiling.threads, 1),
                )

    large, _ = _TILES[device.for_operands(itemsize)][itemsize]
    return Tunable(f"matmul, {8 * itemsize}-bit", large, neighbours)


def _is_practical(tiling: GemmTiles) -> bool:
    """Whole fragments, sums that a lane's registers hold, and two to eight simdgroups."""
    return (
        min(tiling.simd_rows, tiling.simd_columns, tiling.depth) >= FRAGMENT
        and tiling.simd_rows * tiling.simd_columns // LANES <= 128
        and tiling.stages > 0
        and 2 <= tiling.threads // LANES <= 8
    )


def _resized(tiling: GemmTiles) -> Iterator[GemmTiles]:
    """With a stage more or fewer, or with some sizes halved or doubled together."""
    for stages in (tiling.stages - 1, tiling.stages + 1):
        yield dataclasses.replace(tiling, stages=stages)
    for names in (
        ["depth"],
        ["rows"],
        ["columns"],
        ["simd_rows"],
        ["rows", "simd_rows"],
        ["columns", "simd_columns"],
    ):
        for factor in (0.5, 2):
            sizes: dict[str, Any] = {name: int(getattr(tiling, name) * factor) for name in names}
            yield dataclasses.replace(tiling, **sizes)


@dataclass(frozen=True)
class GemmOperand:
    """An operand of a product: the last two axes of a buffer, or their transpose.

    The second operand may be packed.
    """

    buffer: Buffer | PackedBuffer
    transposed: bool = False

    @property
    def T(self) -> "GemmOperand":
        return GemmOperand(self.buffer, not self.transposed)

    @property
    def columns(self) -> int:
        return self.buffer.shape[-2 if self.transposed else -1]


def check_lengths(check: Arguments, name: str, *lengths: int) -> None:
    if max(lengths) > MAX_LENGTH:
        check.refuse(name, "have at most 2**30 rows and columns", " x ".join(map(str, lengths)))


def as_matrix(plan: Plan, array: jax.Array | Buffer) -> Buffer:
    """With all axes but the last as rows."""
    buffer = array if isinstance(array, Buffer) else plan.input(array)
    return buffer.reshape(math.prod(buffer.shape[:-1]), buffer.shape[-1])


def front(scratch: Buffer, *shape: int) -> Buffer:
    """The start of `scratch`, under a shape that may be smaller."""
    assert math.prod(shape) <= scratch.size
    return dataclasses.replace(scratch, shape=shape)


def is_aligned(matrix: Buffer | PackedBuffer) -> bool:
    return matrix.shape[-1] % 8 == 0


def extent(matrix: Buffer | PackedBuffer) -> dict[str, int]:
    return {"rows": matrix.shape[-2], "columns": matrix.shape[-1]}


def reduce_split_k(plan: Plan, out: Buffer, parts: Buffer, factor: jax.Array | None = None) -> None:
    """`factor` is one float32 that multiplies the sum."""
    threads, pack = 128, pack_width(parts, out.size)
    plan.launch(
        Shader("gemm/split_k", Out=out.dtype, PACK=pack, THREADS=threads),
        "reduce_split_k",
        groups=ceil_div(out.size, pack * threads),
        threads=threads,
        parts=parts,
        factor=factor,
        has_factor=factor is not None,
        out=out,
        splits=parts.shape[0],
        count=out.size,
    )


class GemmPlanner:
    """Adds GEMMs to a plan. Their operands are rounded to `dtype`, and they share scratch."""

    def __init__(self, plan: Plan, dtype: np.dtype) -> None:
        self.plan = plan
        self.dtype = dtype
        self.cores = plan.target.device.cores
        self._scratch: dict[str, Buffer] = {}

    def tile(
        self, rows: int, columns: int, inner: int = 0, *, copies: int = 1
    ) -> tuple[GemmTiles, int]:
        """The tiling for `copies` GEMMs of this size, and how many ways to split `inner`."""
        target, itemsize = self.plan.target, self.dtype.itemsize
        large = tunable_tiling(target.device, itemsize).choose(target.tuned)
        small = _TILES[target.device.for_operands(itemsize)][itemsize][1]
        most_splits = max(inner // _SHORTEST_SPLIT, 1)
        fills_tiles = rows > large.rows // 2 and columns > large.columns // 2
        fills_gpu = copies * large.count(rows, columns) * most_splits >= self.cores
        tiling = large if fills_tiles and fills_gpu else small
        count = max(copies * tiling.count(rows, columns), 1)
        room = self.cores * tiling.resident // count

        def busiest(splits: int) -> float:
            """The work of the core that gets the most threadgroups."""
            each = inner / splits + _COST_OF_A_SPLIT if splits > 1 else 0.85 * inner
            return ceil_div(count * splits, self.cores) * each

        # A few more tiles than cores would leave most cores idle for half of the time.
        return tiling, min(room if room > 1 else min((1, 2, 3), key=busiest), most_splits)

    def launch(
        self,
        stem: str,
        kernel: str,
        tiling: GemmTiles,
        a: GemmOperand,
        b: GemmOperand,
        constants: dict[str, Any],
        **arguments: Any,
    ) -> None:
        """Launches a kernel whose first buffers are A and B, as gemm/operands.h reads it."""
        packed = b.buffer if isinstance(b.buffer, PackedBuffer) else None
        shader = Shader(
            stem,
            self.plan.target.device.for_operands(self.dtype.itemsize),
            T=self.dtype,
            A=a.buffer.dtype,
            B=b.buffer.dtype,
            A_TRANSPOSED=a.transposed,
            B_TRANSPOSED=b.transposed,
            A_ALIGNED=is_aligned(a.buffer),
            B_ALIGNED=is_aligned(b.buffer),
            BM=tiling.rows,
            BN=tiling.columns,
            SIMD_M=tiling.simd_rows,
            SIMD_N=tiling.simd_columns,
            BK=tiling.depth,
            STAGES=tiling.stages,
            SWIZZLED=tiling.swizzled,
            THREADS=tiling.threads,
            **(packed.constants if packed else _NO_FORMAT),
            **constants,
        )
        first, second, *_ = shader.parameters(kernel)
        parts = packed.arrays.values() if packed else (b.buffer, None, None)
        names = first.name, second.name, "scales", "biases"
        arguments |= dict(zip(names, (a.buffer, *parts), strict=True))
        self.plan.launch(
            shader, kernel, threads=tiling.threads, resident_groups=tiling.resident, **arguments
        )

    def split_k(self, out: Buffer, splits: int, write: Callable[[Buffer], None]) -> None:
        """Has `write` fill [splits, *out.shape], and leaves the sum in `out`."""
        if splits == 1:
            write(out.reshape(1, *out.shape))
            return
        parts = self._reused("parts", np.dtype(np.float32), splits, *out.shape)
        write(parts)
        reduce_split_k(self.plan, out, parts)

    def multiply(
        self,
        out: Buffer,
        a: GemmOperand,
        b: GemmOperand,
        *,
        bias: jax.Array | None = None,
        scale: Buffer | None = None,
    ) -> None:
        """out = scale * a @ b + bias. Where sizes disagree, what is missing counts as zero."""
        rows, columns = out.shape
        tiling, splits = self.tile(rows, columns, a.columns)
        self.split_k(
            out,
            splits,
            lambda parts: self.multiply_parts(parts, tiling, a, b, bias=bias, scale=scale),
        )

    def multiply_parts(
        self,
        parts: Buffer,
        tiling: GemmTiles,
        a: GemmOperand,
        b: GemmOperand,
        *,
        bias: jax.Array | None = None,
        scale: Buffer | None = None,
        accumulate: bool = False,
    ) -> None:
        """Leaves the splits of `multiply` apart. With `accumulate`, adds to float32 `parts`."""
        assert parts.dtype == np.float32 or not accumulate
        splits, rows, columns = parts.shape
        a = self._realigned(a, readers=ceil_div(columns, tiling.columns), side="a")
        b = self._realigned(b, readers=ceil_div(rows, tiling.rows), side="b")
        bias_dtype = self.dtype if bias is None else bias.dtype
        self.launch(
            "gemm/matmul",
            "matmul",
            tiling,
            a,
            b,
            {"Out": parts.dtype, "Bias": bias_dtype, "OUT_ALIGNED": is_aligned(parts)},
            groups=splits * tiling.count(rows, columns),
            flops=2 * rows * columns * a.columns,
            bias=bias,
            alpha=scale,
            out=parts,
            params={
                "a": extent(a.buffer),
                "b": extent(b.buffer),
                "out": extent(parts),
                "splits": splits,
                "has_bias": bias is not None,
                "has_scale": scale is not None,
                "accumulate": accumulate,
            },
        )

    def _realigned(self, operand: GemmOperand, readers: int, side: str) -> GemmOperand:
        """A copy in whole lines of `dtype`, if enough tiles read the operand to repay making it."""
        source = operand.buffer
        if isinstance(source, PackedBuffer):
            is_small = 0 < source.size * self.dtype.itemsize <= _MOST_UNPACKED_BYTES
            if readers < _READERS_TO_COPY or not is_small:
                return operand
            copy = self._reused(side, self.dtype, *source.shape)
            unpack_rows(self.plan, copy, source, None)
            return GemmOperand(copy, operand.transposed)
        # NVIDIA's asynchronous copies cannot convert. Apple's staging does so as it goes.
        converts_slowly = source.dtype != self.dtype and self.plan.target.device.async_copy
        is_ready = is_aligned(source) and not converts_slowly
        if is_ready or readers < _READERS_TO_COPY or not source.size:
            return operand
        threads, pack = 128, 8
        copy = self._reused(side, self.dtype, source.shape[0], round_up(source.shape[1], pack))
        self.plan.launch(
            Shader("gemm/realign", In=source.dtype, T=self.dtype, PACK=pack, THREADS=threads),
            "realign",
            groups=ceil_div(copy.size, pack * threads),
            threads=threads,
            source=source,
            copy=copy,
            **extent(source),
        )
        return GemmOperand(copy, operand.transposed)

    def _reused(self, purpose: str, dtype: np.dtype, *shape: int) -> Buffer:
        if purpose not in self._scratch or self._scratch[purpose].size < math.prod(shape):
            self._scratch[purpose] = self.plan.scratch((math.prod(shape),), dtype)
        return front(self._scratch[purpose], *shape)
