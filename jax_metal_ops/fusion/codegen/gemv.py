"""Products of a few rows with one or more matrices, on shaders/lib/gemv.h.

Every threadgroup first runs the prologue, such as a norm, if there is one. It then takes strips of
one job: the matrices whose results meet in an epilogue, as the gate and up projections do.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from jax_metal_ops._sizes import FRAGMENT, LANES, ceil_div
from jax_metal_ops.fusion.codegen import scalar
from jax_metal_ops.fusion.codegen.body import Body, Scalar, unrounded_as
from jax_metal_ops.fusion.codegen.kernel import THREADS, Launch, pack_width, store
from jax_metal_ops.fusion.codegen.maps import map_kernel
from jax_metal_ops.fusion.codegen.reductions import reduction_kernel
from jax_metal_ops.fusion.grouping import Kernel, sources_of
from jax_metal_ops.fusion.index import ZERO, Index
from jax_metal_ops.fusion.ir import Node
from jax_metal_ops.ops.packed.plan import format_constants, gemv_columns, gemv_run
from jax_metal_ops.runtime.device import Device, TileTable

_SIMDGROUPS = THREADS // LANES
_BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# The floats in which a strip's sums meet.
_MOST_SHARED_SUMS = 3072
# strips::STEP in shaders/lib/gemv_tiles.h.
_TILED_STEP = 64


@dataclass(frozen=True)
class _Tiling:
    # The widths of a strip, widest first, for weights [K,N] and for weights [N,K].
    transposed_strips: tuple[int, ...]
    strips: tuple[int, ...]
    # The most sums, and loads of weights in flight, that a thread holds.
    sums: int
    loads: int
    # Threadgroups per core that keep memory busy.
    resident: int
    # On the matrix units: the fewest rows, a tile's height, and the widths of a strip.
    tiled_rows: int
    height: int
    tiled_strips: tuple[int, ...]


_TILINGS = TileTable(
    simdgroup=_Tiling(
        (64, 32),
        (32, 16, 8),
        sums=32,
        loads=4,
        resident=3,
        tiled_rows=4,
        height=8,
        tiled_strips=(16,),
    ),
    nvidia=_Tiling(
        (64, 32, 16),
        (32, 16, 8),
        sums=64,
        loads=16,
        resident=2,
        tiled_rows=3,
        height=16,
        tiled_strips=(32, 16),
    ),
)


@dataclass
class _Job:
    # The results of its products, and then its epilogue.
    members: list[Node]
    strip: int = 0
    is_tiled: bool = False

    @property
    def products(self) -> list[Node]:
        return [x.inputs[0] for x in self.members if x.op == "result"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.products[0].results[0].shape

    @property
    def tiles(self) -> int:
        return self.shape[0] * ceil_div(self.shape[2], self.strip)

    def layers(self, product: Node) -> int:
        return _SIMDGROUPS if self.is_tiled or product.detail.is_transposed else 1

    @property
    def sums_per_column(self) -> int:
        return self.shape[1] * sum(map(self.layers, self.products))


def gemv_kernel(kernel: Kernel, roots: Collection[Node], device: Device) -> Launch:
    return _Writer(kernel, roots, device).write()


def _jobs(members: Sequence[Node], roots: Collection[Node]) -> list[_Job]:
    jobs: list[list[Node]] = []
    for member in members:
        read = () if member.op == "result" else sources_of(member.inputs, roots)
        met = [job for job in jobs if any(x in read for x in job)]
        jobs = [job for job in jobs if not any(job is other for other in met)]
        jobs.append([*(x for job in met for x in job), member])
    return [_Job(job) for job in jobs]


class _Writer:
    def __init__(self, kernel: Kernel, roots: Collection[Node], device: Device) -> None:
        assert kernel.hero is not None
        self._kernel, self._roots = kernel, roots
        self._tiling, self._device = _TILINGS[device], device
        self._body = Body(roots, kernel.members)
        self._x = kernel.hero.inputs[0]
        self._type = scalar.storage_type(self._x.dtype)
        self._jobs = _jobs(kernel.members, roots)
        self._choose_strips()

    def _choose_strips(self) -> None:
        """The widest that give every core work."""
        columns = sum(job.shape[0] * job.shape[2] for job in self._jobs)
        for job in self._jobs:
            rows, products, tiling = job.shape[1], job.products, self._tiling
            job.is_tiled = self._can_tile(job)
            if job.is_tiled:
                most = min(columns / self._device.cores, _MOST_SHARED_SUMS // job.sums_per_column)
                job.strip = next((s for s in tiling.tiled_strips if s <= most), FRAGMENT)
                continue
            transposed = [p for p in products if p.detail.is_transposed]
            # A strip of [K,N] is one cache line wide, so halving it costs more than idle threads.
            wanted = 0.8 * self._device.cores * (1 if transposed else tiling.resident)
            strips = tiling.transposed_strips if transposed else tiling.strips
            if is_packed := any(p.detail.packing for p in products):
                widest = _SIMDGROUPS * gemv_columns(rows, self._device)
                strips = tuple(s for s in (64, 32, 16, 8) if s <= widest)
            strip = next((s for s in strips if columns >= s * wanted), strips[-1])
            limits = [THREADS // rows, _MOST_SHARED_SUMS // job.sums_per_column]
            limits += [LANES * self._own_columns(p, THREADS) for p in transposed]
            if len(transposed) < len(products) and not is_packed:
                limits.append(tiling.strips[0])
            while strip > _SIMDGROUPS and (strip > min(limits) or strip >= 2 * job.shape[2]):
                strip //= 2
            job.strip = strip

    def _can_tile(self, job: _Job) -> bool:
        """Only 16-bit operands: the matrix units are no faster with float32."""
        (_, rows, columns), products, dtype = job.shape, job.products, self._x.dtype
        fits = len(products) * _SIMDGROUPS * rows * FRAGMENT <= _MOST_SHARED_SUMS
        is_whole = columns % 8 == 0 and products[0].detail.depth % _TILED_STEP == 0
        is_narrow = dtype.itemsize == 2 and all(
            p.detail.packing or p.inputs[1].dtype == dtype for p in products
        )
        return rows >= self._tiling.tiled_rows and fits and is_whole and is_narrow

    def _own_columns(self, product: Node, strip: int) -> int:
        if not product.detail.is_transposed:
            return strip // _SIMDGROUPS
        _, rows, columns = product.results[0].shape
        own = pack_width(sources_of(product.inputs[1:], self._roots), columns)
        while own * rows > self._tiling.sums:
            own //= 2
        return own

    def write(self) -> Launch:
        body, jobs = self._body, self._jobs
        preamble = ['#include "lib/gemv.h"']
        if any(job.is_tiled for job in jobs):
            preamble.append('#include "lib/gemv_tiles.h"')
        if any(product.detail.packing for job in jobs for product in job.products):
            preamble.append('#include "lib/packed.h"')
        if self._kernel.prologue:
            preamble += self._write_prologue(self._kernel.prologue)
        else:
            body.add(f"device const {self._type}* x_data = {body.pointer(self._x)};")
        self._sums = body.share("float", max(job.strip * job.sums_per_column for job in jobs))

        # Threadgroups take several strips each, if they are plenty, to repeat the prologue less.
        plenty = self._device.cores * self._tiling.resident * 4
        turns = max(sum(job.tiles for job in jobs) // plenty, 1) if self._kernel.prologue else 1
        first = 0
        for job in jobs:
            groups = ceil_div(job.tiles, turns)
            with body.block(f"if (group >= {first}u && group < {first + groups}u)"):
                loop = f"for (uint tile = group - {first}u; tile < {job.tiles}u; tile += {groups}u)"
                with body.block(loop):
                    self._write_strip(job)
                    if turns > 1:
                        body.add(_BARRIER)
            first += groups
        products = [product for job in jobs for product in job.products]
        return Launch(
            "gemv",
            body,
            groups=first,
            flops=sum(2 * p.results[0].size * p.detail.depth for p in products),
            resident_groups=self._tiling.resident,
            preamble=preamble,
        )

    def _write_prologue(self, prologue: Kernel) -> list[str]:
        """Returns its function."""
        body, x = self._body, self._x
        launch = (reduction_kernel if prologue.domain else map_kernel)(prologue, self._roots)
        # Declared as words of 16 bytes, which aligns it for any pack.
        words = body.share("uint4", ceil_div(x.nbytes, 16))
        pointer = f"threadgroup {self._type}*"
        body.add(f"{pointer} x_data = reinterpret_cast<{pointer}>({words});")
        pointers, types = [], {}
        for name, y in launch.pointers(prologue.outputs).items():
            if y not in prologue.outputs:
                pointers.append(body.pointer(y))
                continue
            kind = "SharedResult" if y is x else "Result"
            types[name] = f"strips::{kind}<{scalar.storage_type(y.dtype)}>"
            fields = [f"out{self._kernel.outputs.index(y)}", "group == 0u", *["x_data"] * (y is x)]
            pointers.append(f"{types[name]}{{{', '.join(fields)}}}")
        shared = [body.share(*array) for array in launch.body.shared.values()]
        with body.block(f"for (uint part = 0u; part < {launch.groups}u; ++part)"):
            body.add(launch.call(pointers, shared, "part"))
            body.add(_BARRIER)
        return launch.function(prologue.outputs, types)

    def _write_strip(self, job: _Job) -> None:
        body, (batches, rows, columns), strip = self._body, job.shape, job.strip
        strips = ceil_div(columns, strip)
        batch, place = divmod(body.variable("tile", batches * strips), strips)
        start, totals = 0, {}
        for product in job.products:
            with body.block(""):
                self._write_rows(product, batch)
                write = self._write_tiled_product if job.is_tiled else self._write_product
                write(product, batch, place, strip, f"{self._sums} + {start}")
            sizes = f"{job.layers(product)}, {rows * strip}"
            totals[product.results[0]] = f"strips::total<{sizes}>({self._sums} + {start}, tid)"
            start += job.layers(product) * rows * strip
        body.add(_BARRIER)

        column = f"({body.index(place * strip)}) + tid % {strip}u"
        with body.block(f"if (tid < {rows * strip}u && {column} < {columns}u)"):
            for result, text in totals.items():
                total = unrounded_as(result, body.let("float", text, body.depth))
                body.held[result] = lambda at, mask, total=total: total
            row = body.variable(f"tid / {strip}u", rows)
            position = (batch * rows + row) * columns + body.variable(column, columns)
            store(body, self._kernel, job.members, position, 1)

    def _write_rows(self, product: Node, batch: Index) -> None:
        body, gemv, (batches, rows, _) = self._body, product.detail, product.results[0].shape
        start = body.index(batch // (batches // gemv.sets) * (rows * gemv.depth))
        kind = "SharedRows" if self._kernel.prologue else "DeviceRows"
        body.add(f"strips::{kind}<{self._type}> x = {{x_data + ({start}), {gemv.depth}}};")

    def _write_tiled_product(
        self, product: Node, batch: Index, place: Index, strip: int, destination: str
    ) -> None:
        body, gemv, (_, rows, columns) = self._body, product.detail, product.results[0].shape
        own = strip // 4
        body.add(f"Tile<{self._tiling.height}, {strip}> sums = {{}};")
        # Columns past the end repeat the last.
        pack = f"min(({body.index(place * 4)}) + strips::block_column(tid), {columns // own - 1}u)"
        first = body.variable(pack, columns // own) * own
        if gemv.packing:
            self._write_packed_weights(product, batch)

        def write_step(step: str) -> None:
            start = body.variable(f"({step}) * {_SIMDGROUPS}u + tid / {LANES}u", steps)
            k = start * _TILED_STEP + body.variable("strips::block_row(tid)", 8) * 8
            body.add(f"strips::Block<{strip}> block;")
            with body.block(f"REPEAT(outer, {8 if gemv.is_transposed else own})"):
                outer = body.variable("uint(outer)", 8 if gemv.is_transposed else own)
                if gemv.packing:
                    at = f"int({body.index(first + outer)}), int({body.index(k)})"
                    body.add(f"Pack<float, 8> line = packed::unpack<float>(w, {at});")
                    body.add("REPEAT(i, 8) block.element[i][outer] = line.element[i];")
                else:
                    with body.lanes(own if gemv.is_transposed else 8) as lane:
                        down, across = (outer, lane) if gemv.is_transposed else (lane, outer)
                        weight = body.value(product.inputs[1], (batch, first + across, k + down))
                        element = f"block.element[{body.index(down)}][{body.index(across)}]"
                        body.add(f"{element} = {weight.text};")
            arguments = f"sums, x, block, int({body.index(start * _TILED_STEP)}), tid"
            body.add(f"strips::multiply<{self._type}, {rows}>({arguments});")

        steps, together = gemv.depth // _TILED_STEP, max(4 * self._tiling.loads // strip, 1)
        self._write_steps(write_step, steps, together, f"tid / {LANES}u", _SIMDGROUPS)
        body.add(f"strips::share_tile<{rows}>({destination}, sums, tid);")

    def _write_product(
        self, product: Node, batch: Index, place: Index, strip: int, destination: str
    ) -> None:
        body, gemv = self._body, product.detail
        _, rows, columns = product.results[0].shape
        own = self._own_columns(product, strip)
        body.add(f"Sums<{rows * own}> sums = {{}};")
        # Columns past the end repeat the last, which keeps branches out of the loop.
        first = body.index(place * strip)
        if gemv.is_transposed:
            across = strip // own
            pack = f"min(({first}) / {own}u + tid % {across}u, {columns // own - 1}u)"
            column = body.variable(pack, columns // own) * own
            self._write_loop(product, batch, column, own, f"tid / {across}u", THREADS // across)
        else:
            body.add(f"uint column = ({first}) + tid / {LANES}u * {own}u;")
            if gemv.packing:
                self._write_packed_loop(product, batch, own)
            else:
                self._write_loop(product, batch, None, own, f"tid % {LANES}u", LANES)
        share = "share_layers" if gemv.is_transposed else "share_columns"
        body.add(f"strips::{share}<{rows}, {own}, {strip}>({destination}, sums, tid);")

    def _write_packed_weights(self, product: Node, batch: Index) -> None:
        body, gemv, columns = self._body, product.detail, product.results[0].shape[2]
        data, scales, *biases = (body.address(x, (batch, ZERO, ZERO)) for x in product.inputs[1:])
        scale_type = scalar.storage_type(product.inputs[2].dtype)
        format = ", ".join(map(str, format_constants(gemv.packing, scale_type).values()))
        fields = data, scales, *(biases or [scales]), gemv.depth, columns, gemv.depth
        body.add(
            f"packed::Weights<packed::Format<{format}>> w = {{{', '.join(map(str, fields))}}};"
        )

    def _write_packed_loop(self, product: Node, batch: Index, own: int) -> None:
        body, gemv, (_, rows, columns) = self._body, product.detail, product.results[0].shape
        self._write_packed_weights(product, batch)
        run = gemv_run(gemv.packing, gemv.depth, self._device)
        own_rows = f"window(w, min(column, {columns - 1}u), 0)"
        body.add(
            f"packed::dot<{self._type}, {rows}, {own}, {run}>(sums, x, {own_rows}, tid % {LANES}u);"
        )

    def _write_loop(
        self, product: Node, batch: Index, pack: Index | None, own: int, layer: str, layers: int
    ) -> None:
        """`layers` threads divide K. Each has `own` columns: from `pack` on, or from `column`."""
        body, weights, depth = self._body, product.inputs[1], product.detail.depth
        _, rows, columns = product.results[0].shape
        if pack is None:
            width = pack_width(sources_of([weights], self._roots), depth)
        else:
            width = math.gcd(ceil_div(depth, layers), depth, min(self._tiling.loads, 8))
        together = max(self._tiling.loads // (own if pack is None else width), 1)

        def write_step(step: str) -> None:
            k = body.variable(f"({step}) * {layers}u + {layer}", depth // width) * width
            body.add(f"Pack<float, {width}> xs[{rows}];")
            body.add(f"REPEAT(row, {rows}) x.load(xs[row], row, int({body.index(k)}));")
            # The inner loop runs along the weights' lines, so that it loads them whole.
            with body.block(f"REPEAT(outer, {own if pack is None else width})"):
                if pack is None:
                    column = body.variable(f"min(column + uint(outer), {columns - 1}u)", columns)
                    with body.lanes(width) as lane:
                        at = batch, column, k + lane
                        add_terms(body.value(weights, at, exact=True), "outer", body.index(lane))
                else:
                    k += body.variable("uint(outer)", width)
                    with body.lanes(own) as lane:
                        at = batch, pack + lane, k
                        add_terms(body.value(weights, at, exact=True), body.index(lane), "outer")

        def add_terms(weight: Scalar, column: str, term: str) -> None:
            product = f"xs[row].element[{term}] * {weight.text}"
            body.add(f"REPEAT(row, {rows}) sums.element[row * {own} + {column}] += {product};")

        self._write_steps(write_step, depth // width, together, layer, layers)

    def _write_steps(
        self, write_step: Callable[[str], None], count: int, together: int, layer: str, layers: int
    ) -> None:
        """The layers take `count` steps in turn, with up to `together` of them unrolled."""
        body, (steps, rest) = self._body, divmod(count, layers)
        together = ceil_div(steps, ceil_div(steps, together)) if steps else 1
        rounds, last = divmod(steps, together)
        if rounds:
            with (
                body.block(f"for (uint turn = 0u; turn < {rounds}u; ++turn)"),
                body.block(f"REPEAT(step, {together})"),
            ):
                write_step(f"turn * {together}u + uint(step)")
        if last:
            with body.block(f"REPEAT(step, {last})"):
                write_step(f"{rounds * together}u + uint(step)")
        if rest:
            with body.block(f"if ({layer} < {rest}u)"):
                write_step(f"{steps}u")
