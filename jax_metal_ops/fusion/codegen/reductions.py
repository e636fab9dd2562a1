"""Kernels with reductions, and with the maps before and after them: a softmax or a norm is one.

The domain is [outer, length, inner], and a row is the `length` terms of one result. Several threads
share a row. Each pass over it serves the reductions whose operands are known by then. The order of
every sum is fixed, so results repeat bitwise.
"""

import math
from collections.abc import Collection, Sequence

from jax_metal_ops._sizes import LANES, ceil_div, next_power_of_two
from jax_metal_ops.fusion.codegen import scalar
from jax_metal_ops.fusion.codegen.body import Body, Scalar, unrounded_as
from jax_metal_ops.fusion.codegen.kernel import THREADS, Launch, pack_width, store
from jax_metal_ops.fusion.grouping import Kernel, sources_of
from jax_metal_ops.fusion.index import ZERO, Index
from jax_metal_ops.fusion.ir import Node

# Enough to keep a large GPU's memory busy.
BUSY_THREADS = 2**18
_PACKS_PER_THREAD = 4
_MOST_COLUMN_SHARERS = 16


def reduction_kernel(kernel: Kernel, roots: Collection[Node]) -> Launch:
    return _Writer(kernel, roots).write()


class _Writer:
    def __init__(self, kernel: Kernel, roots: Collection[Node]) -> None:
        assert kernel.domain is not None
        self._kernel, self._body = kernel, Body(roots, kernel.members)
        outer, self._length, self._inner = kernel.domain
        self._rows = outer * self._inner
        self._passes = _passes(kernel, roots)
        arrays = [*kernel.sources, *kernel.outputs]
        # A pack runs along the row if that is contiguous, and otherwise across several rows.
        self._along_row = self._inner == 1
        if self._along_row:
            self._width, self._rows_each = pack_width(arrays, self._length), 1
            self._steps = self._length // self._width
            # Rows too few to fill a threadgroup get all of its threads.
            idle = min(THREADS // next_power_of_two(self._rows), next_power_of_two(self._steps))
            wanted = next_power_of_two(ceil_div(self._steps, _PACKS_PER_THREAD))
            self._sharers = min(max(wanted, idle), THREADS)
        else:
            # Every accumulator of every thread passes through threadgroup memory.
            most = 8 if sum(x.op == "result" for x in kernel.members) <= 3 else 4
            self._width = self._rows_each = math.gcd(pack_width(arrays, self._inner), most)
            self._steps = self._length
            wanted = ceil_div(BUSY_THREADS * self._width, self._rows)
            affordable = ceil_div(self._steps, _PACKS_PER_THREAD)
            most_sharers = max(_MOST_COLUMN_SHARERS, THREADS * self._width // self._rows)
            self._sharers = min(next_power_of_two(min(wanted, affordable, most_sharers)), THREADS)
        self._across = THREADS // self._sharers

    def write(self) -> Launch:
        body, kernel, count = self._body, self._kernel, self._rows // self._rows_each
        place, turn = f"tid % {self._across}u", f"tid / {self._across}u"
        if self._along_row:
            place, turn = f"tid / {self._sharers}u", f"tid % {self._sharers}u"
        body.add(f"uint item = group * {self._across}u + {place}, turn = {turn};")
        # Spare threads repeat the last row, since all must reach each barrier.
        body.add("bool writes = item < count;")
        self._first_row = body.variable("min(item, count - 1u)", count) * self._rows_each

        last = max(self._passes.values())
        for number in range(last + 1):
            due = [x for x, at in self._passes.items() if at == number]
            elements = [x for x in due if x.size > self._rows and x in kernel.outputs]
            results = [x for x, at in self._passes.items() if at == number + 1 and x.op == "result"]
            if elements or results:
                self._pass(elements, list(dict.fromkeys(x.inputs[0] for x in results)))
        by_row = [x for x in kernel.outputs if x.size == self._rows]
        if by_row:
            self._store(by_row, self._first_row, self._rows_each, "writes && turn == 0u")
        flops = self._rows * self._length * (kernel.cost + 1)
        groups = ceil_div(count, self._across)
        return Launch("reduce", body, groups, constants={"count": count}, flops=flops)

    def _store(
        self,
        members: Sequence[Node],
        start: Index,
        width: int,
        guard: str,
        reductions: Sequence[tuple[Node, list[str]]] = (),
        term: Index = ZERO,
    ) -> None:
        body = self._body

        def each_lane(lane: Index) -> None:
            self._slot = ZERO if self._along_row else lane
            outer, inner = divmod(self._first_row + self._slot, self._inner)
            at = outer, term + lane if self._along_row else term, inner
            for node, totals in reductions:
                terms = [body.value(x, at, exact=True).text for x in node.inputs]
                self._combine(node, totals, terms, self._slot)

        store(body, self._kernel, members, start, width, guard, each_lane)

    def _combine(
        self, node: Node, totals: Sequence[str], terms: Sequence[str], slot: Index
    ) -> None:
        own = [f"{total}[{self._body.index(slot)}]" for total in totals]
        for total, new in zip(
            own, self._body.call(node.detail.combine, [*own, *terms]), strict=True
        ):
            self._body.add(f"{total} = {new};")

    def _pass(self, elements: Sequence[Node], nodes: Sequence[Node]) -> None:
        body, sharers = self._body, self._sharers
        reductions = [(node, [body.name("total") for _ in node.inputs]) for node in nodes]
        for node, totals in reductions:
            for x, total, identity in zip(node.inputs, totals, node.detail.identities, strict=True):
                empty = ", ".join([scalar.literal(identity, x.dtype)] * self._rows_each)
                body.add(f"{scalar.register_type(x.dtype)} {total}[] = {{{empty}}};")

        rounds, name = ceil_div(self._steps, sharers), body.name("round")
        # Unrolled, later passes find the row still in registers.
        loop = f"for (int {name} = 0; {name} < {rounds}; ++{name})"
        with body.block(f"REPEAT({name}, {rounds})" if rounds <= _PACKS_PER_THREAD else loop):
            step = f"uint({name}) * {sharers}u + turn"
            if self._steps % sharers:
                body.add(f"if ({step} >= {self._steps}u) continue;")
            term = body.variable(step, self._steps) * (self._width if self._along_row else 1)
            outer, inner = divmod(self._first_row, self._inner)
            start = (outer * self._length + term) * self._inner + inner
            self._store(elements, start, self._width, "writes", reductions, term)

        for node, totals in reductions:
            self._share(node, totals)
            for result, total in zip(node.results, totals, strict=True):
                body.held[result] = lambda at, mask, x=result, total=total: unrounded_as(
                    x, Scalar(f"{total}[{body.index(self._slot)}]", self._slot.depth)
                )

    def _share(self, node: Node, totals: Sequence[str]) -> None:
        """Leaves the whole row's result with each of its threads."""
        body, sharers = self._body, self._sharers
        count, slot, first, stride = sharers, "tid", f"tid % {self._across}u", self._across
        if self._along_row:
            for bit in range(min(sharers, LANES).bit_length() - 1):
                with body.block(""):
                    others = [f"scalar::swapped({total}[0], {1 << bit})" for total in totals]
                    self._combine(node, totals, others, ZERO)
            count, slot, stride = sharers // LANES, f"tid / {LANES}u", 1
            first = f"tid / {sharers}u * {count}u"
        if count <= 1:
            return
        slots, each = THREADS // (sharers // count), f"REPEAT(e, {self._rows_each})"
        kinds = (scalar.register_type(x.dtype) for x in node.inputs)
        shared = [body.share(kind, self._rows_each * slots) for kind in kinds]
        for name, total in zip(shared, totals, strict=True):
            guard = f"if (tid % {LANES}u == 0u) " if self._along_row else ""
            body.add(f"{guard}{each} {name}[e * {slots} + {slot}] = {total}[e];")
        body.add("threadgroup_barrier(mem_flags::mem_threadgroup);")
        for name, total in zip(shared, totals, strict=True):
            body.add(f"{each} {total}[e] = {name}[e * {slots} + {first}];")
        has_maps_left = any(x.size > self._rows for x in self._later_than(node))
        guard = "" if has_maps_left else " && turn == 0u"
        others_in_turn = f"for (uint other = 1u; other < {count}u{guard}; ++other)"
        with body.block(others_in_turn), body.lanes(self._rows_each) as lane:
            at = f"[{body.index(lane * slots)} + {first} + other * {stride}u]"
            self._combine(node, totals, [name + at for name in shared], lane)

    def _later_than(self, node: Node) -> list[Node]:
        """The arrays that later passes go over."""
        own = self._passes[node.results[0]]
        return [
            x.inputs[0].inputs[0] if x.op == "result" and at > own else x
            for x, at in self._passes.items()
            if at >= own
        ]


def _passes(kernel: Kernel, roots: Collection[Node]) -> dict[Node, int]:
    """For each member, how many passes over a row must end before it is known."""
    passes: dict[Node, int] = {}
    for member in kernel.members:
        latest = max((passes.get(x, 0) for x in sources_of(member.inputs, roots)), default=0)
        passes[member] = latest + (member.op == "result")
    return passes
