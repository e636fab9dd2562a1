"""Decides which arrays are stored, and which of them share a kernel.

A root is an array that is computed once. Any other lazy node is computed again by each kernel that
reads it, which costs arithmetic but saves memory traffic. Roots then merge into kernels, and one
that no other kernel reads is never stored.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_metal_ops.fusion.codegen.scalar import agree_on_rounding, cost_of
from jax_metal_ops.fusion.index import Index, Indices, ravel, unravel, variable
from jax_metal_ops.fusion.ir import KERNELS, Node, ancestors, broadcast_indices
from jax_metal_ops.fusion.views import is_plain_view

# Of Metal's 31 buffers, one is `first_group`. Others may be constants, or a GEMV's prologue's.
MOST_POINTERS, _MOST_BUFFERS = 30, 27
_MOST_MATRICES = 6
_MOST_SOURCES = 20
_MOST_ACCUMULATORS = 6
# In simple operations per element.
_COST_TO_RECOMPUTE, _COST_TO_BROADCAST, _COST_OF_AN_EPILOGUE, _MOST_COST = 48, 6, 64, 600
# In simple operations for a whole array.
_COST_OF_A_KERNEL = 2**16
# Python recurses along a formula.
_MOST_DEPTH = 80
_TINY = 16
# Work is never moved across these, so that memory is freed as the program intends.
_BARRIERS = ("product", "call", "loop")


@dataclass(eq=False)
class Kernel:
    """One step of a Program, built around its `hero`, as in XLA. Maps and reductions have none."""

    hero: Node | None
    # The roots that it computes, in order.
    members: list[Node]
    # The roots of other kernels, and the inputs, that it reads.
    sources: dict[Node, None]
    # The (outer, length, inner) of its reductions.
    domain: tuple[int, ...] | None = None
    work: dict[Node, int] = field(default_factory=dict)
    position: int = 0
    # The members that are read later.
    outputs: list[Node] = field(default_factory=list)
    # Of a GEMV: the kernel that makes its rows, whose sources and outputs it has taken over.
    prologue: "Kernel | None" = None
    # How many elements of each root it reads.
    reads: dict[Node, int] = field(default_factory=dict)

    @property
    def is_gemv(self) -> bool:
        return self.hero is not None and self.hero.op == "gemv"

    @property
    def moved_bytes(self) -> int:
        """A scatter changes its first input in place, and at most as much as it reads."""
        reads = (self.prologue.reads if self.prologue else {}) | self.reads
        sizes = {x: reads.get(x, x.size) * x.dtype.itemsize for x in self.sources}
        if self.hero and self.hero.op == "scatter":
            return 2 * (sum(sizes.values()) - sizes.get(self.hero.inputs[0], 0))
        return sum(sizes.values()) + sum(x.nbytes for x in self.outputs)

    @property
    def cost(self) -> int:
        return sum(self.work.values())


class _Formula(NamedTuple):
    """What evaluating one element of a node takes."""

    # How many elements of each root the whole node reads.
    reads: dict[Node, int]
    # The cost of each operation. A view stands for all beneath it, which it reads elsewhere.
    work: dict[Node, int]
    depth: int

    @property
    def cost(self) -> int:
        return sum(self.work.values())


def group(outputs: Sequence[Node]) -> tuple[list[Kernel], set[Node]]:
    """The kernels that compute `outputs`, in order, and all the roots."""
    nodes = ancestors(outputs)
    agree_on_rounding(nodes)
    roots, formulas = _choose_roots(nodes)
    computed = [x for x in nodes if x.op in KERNELS or (x.is_lazy and x in roots)]
    sources = {node: sources_of(node.inputs, roots) for node in computed}
    readers = collections.Counter(itertools.chain(outputs, *sources.values()))
    merger = _Merger(roots, formulas, readers)
    for node in computed:
        merger.add(node, sources[node])
    kernels = sorted(merger.kernels, key=lambda kernel: kernel.position)
    read = {*outputs, *(source for kernel in kernels for source in kernel.sources)}
    for kernel in kernels:
        kernel.outputs = [member for member in kernel.members if member in read]
    return kernels, roots


class _Uses(NamedTuple):
    """How a node is read, through any plain views of it."""

    times: int = 0
    # The most elements that one reader computes.
    widest: int = 0
    # The number of barriers before its last reader.
    latest: int = 0
    compared: int = 0


def _find_uses(nodes: Sequence[Node]) -> tuple[dict[Node, _Uses], dict[Node, int]]:
    counts = itertools.accumulate(node.op in _BARRIERS for node in nodes)
    era = {node: count - (node.op in _BARRIERS) for node, count in zip(nodes, counts, strict=True)}
    uses: dict[Node, _Uses] = collections.defaultdict(_Uses)
    for node in reversed(nodes):
        own = _Uses(1, node.size, era[node], node.op in ("eq", "ne"))
        if is_plain_view(node) and not node.must_store:
            own = uses[node]._replace(widest=max(uses[node].widest, node.size))
        for x in set(node.inputs):
            times, *others = uses[x]
            uses[x] = _Uses(times + own.times, *map(max, others, own[1:]))
    return uses, era


def _choose_roots(nodes: Sequence[Node]) -> tuple[set[Node], dict[Node, _Formula]]:
    uses, era = _find_uses(nodes)
    roots: set[Node] = set()
    formulas: dict[Node, _Formula] = {}

    def seen(x: Node) -> _Formula:
        return _Formula({x: x.size}, {}, 0) if x in roots else formulas[x]

    def formula(node: Node) -> _Formula:
        parts = [seen(x) for x in dict.fromkeys(node.inputs)]
        reads = {
            root: min(count, node.size) for part in parts for root, count in part.reads.items()
        }
        depth = 1 + max((part.depth for part in parts), default=0)
        work = {x: cost for part in parts for x, cost in part.work.items()} | {node: cost_of(node)}
        return _Formula(reads, {node: sum(work.values())} if node.op == "view" else work, depth)

    for node in nodes:
        if node.op in ("input", "result"):
            roots.add(node)
            continue
        while len(formula(node).reads) + len(node.results) > _MOST_SOURCES:
            widest = max(node.inputs, key=lambda x: len(seen(x).reads))
            if len(seen(widest).reads) <= 1:
                break
            roots.add(widest)
        formulas[node] = formula(node)
        if node.is_lazy and _is_root(node, formulas[node], uses[node], era[node]):
            roots.add(node)
    return roots, formulas


def _is_root(node: Node, formula: _Formula, uses: _Uses, era: int) -> bool:
    if node.must_store or formula.cost > _MOST_COST or formula.depth > _MOST_DEPTH:
        return True
    if is_plain_view(node) or not formula.cost or (node.size == 1 and not formula.reads):
        return False
    is_costly = formula.cost > _COST_TO_BROADCAST and uses.widest * formula.cost > _COST_OF_A_KERNEL
    if uses.widest >= 8 * node.size and is_costly:
        return True
    if uses.times == 1 and uses.latest == era:
        return False
    # Two kernels may round one formula differently, and a maximum's gradient tests for equality.
    if formula.cost > _COST_TO_RECOMPUTE or (uses.compared and node.is_float):
        return True
    read = sum(count * root.dtype.itemsize for root, count in formula.reads.items())
    return node.size > _TINY and read > 1.5 * node.nbytes


def sources_of(operands: Sequence[Node], roots: Collection[Node]) -> dict[Node, None]:
    """The roots that they are, or that their formulas read."""
    found: dict[Node, None] = {}
    waiting, visited = list(reversed(operands)), set()
    while waiting:
        if (x := waiting.pop()) in roots:
            found[x] = None
        elif x not in visited:
            visited.add(x)
            waiting += reversed(x.inputs)
    return found


def accesses(node: Node, indices: Indices, roots: Collection[Node]) -> Iterator[tuple[Node, Index]]:
    """Each root that a lazy node's formula reads for one element, with the position there."""
    waiting, visited = [(node, indices)], {(node, indices)}
    while waiting:
        x, at = waiting.pop()
        reads = [(y, broadcast_indices(at, y.shape)) for y in x.inputs[x.op == "view" :]]
        if x.op == "view":
            limits = enumerate(x.detail.limits)
            starts = (variable(f"start{len(visited)}_{n}", limit + 1) for n, limit in limits)
            reads.append((x.inputs[0], tuple(x.detail.locate(at, *starts))))
        for y, there in reads:
            if y in roots:
                yield y, ravel(there, y.shape)
            elif (y, there) not in visited:
                visited.add((y, there))
                waiting.append((y, there))


class _Merger:
    """Adds each root to a recent kernel that has its operands at hand, or else to a new one."""

    def __init__(
        self, roots: set[Node], formulas: dict[Node, _Formula], readers: collections.Counter[Node]
    ) -> None:
        self.kernels: list[Kernel] = []
        self._roots, self._formulas = roots, formulas
        # How many readers each root has, apart from those that have joined its own kernel.
        self._readers = readers
        self._producers: dict[Node, Kernel] = {}
        self._last_readers: dict[Node, list[Kernel]] = collections.defaultdict(list)
        # Kernels whose results others read, which can no longer move later.
        self._fixed: set[Kernel | None] = set()
        self._clock = itertools.count(1)
        self._last_barrier = 0
        self._last_tiny: list[Kernel] = []
        self._depths: dict[Node, int] = {}
        # The GEMVs that take each array as their rows, and the shape of each member's product.
        self._gemvs: dict[Node, list[Kernel]] = collections.defaultdict(list)
        self._gemv_shapes: dict[Node, tuple[int, ...]] = {}

    def add(self, node: Node, sources: dict[Node, None]) -> None:
        members = node.results or [node]
        hero = node if node.op in KERNELS and node.op != "reduce" else None
        domain = node.inputs[0].shape if node.op == "reduce" else None
        new = Kernel(hero, members, sources, domain)
        new.work = {} if hero else self._formulas[node].work
        if hero:
            host = self._sibling(node, new) if node.op == "gemv" else None
        else:
            host = next((k for k in self._near(new) if self._fits(node, new, k)), None)
        if host is None:
            host = new
            host.members = []
            self.kernels.append(host)
            if node.op == "gemv":
                self._gemvs[node.inputs[0]].append(host)
        else:
            host.domain, host.work = host.domain or domain, host.work | new.work
        if host is new or self._is_needed_after(new, host):
            host.position = next(self._clock)
        if host.hero and host.hero.op in _BARRIERS:
            self._last_barrier = host.position
        if members[0].size <= _TINY and not host.hero:
            self._last_tiny = [host]
        self._depths[node] = self._depth_in(host, node, new)
        if host.is_gemv:
            shapes = (self._gemv_shapes[x] for x in new.sources if self._producers.get(x) is host)
            self._gemv_shapes[members[0]] = next(shapes, members[0].shape)
        for x in [node] if node.is_lazy else node.inputs:
            is_stored = x is not node and x in self._roots
            for root, count in ({x: x.size} if is_stored else self._formulas[x].reads).items():
                host.reads[root] = max(host.reads.get(root, 0), count)
        host.members += members
        self._producers |= dict.fromkeys(members, host)
        for source in list(new.sources):
            if self._producers.get(source) is host:
                self._readers[source] -= 1
            else:
                host.sources[source] = None
                self._fixed.add(self._producers.get(source))
                self._last_readers[source] = [*self._last_readers[source][-3:], host]

    def _sibling(self, node: Node, new: Kernel) -> Kernel | None:
        """An earlier GEMV of the same rows, if the new one can run that early."""
        for host in self._gemvs[node.inputs[0]][-2:]:
            is_apart = not any(self._producers.get(x) is host for x in new.sources)
            has_room = sum(x.op == "result" for x in host.members) < _MOST_MATRICES
            is_ready = is_apart and not self._is_needed_after(new, host)
            if is_ready and has_room and self._can_share(new, host):
                return host
        return None

    def _near(self, new: Kernel) -> list[Kernel]:
        """The kernels since the last barrier that make what it reads, or read the same array."""
        size = math.prod(new.domain or new.members[0].shape)
        makers = [self._producers[x] for x in new.sources if x in self._producers]
        readers = [k for x in new.sources if x.size >= size for k in self._last_readers[x]]
        siblings = [k for k in readers + self._last_tiny * (size <= _TINY) if not k.hero]
        return [
            kernel
            for kind in (makers, siblings)
            for kernel in sorted(dict.fromkeys(kind), key=lambda kernel: -kernel.position)
            if kernel.position >= self._last_barrier or kernel.is_gemv
        ]

    def _is_needed_after(self, new: Kernel, host: Kernel) -> bool:
        makers = (self._producers.get(x, host) for x in new.sources)
        return any(maker.position > host.position for maker in makers)

    def _depth_in(self, host: Kernel, node: Node, new: Kernel) -> int:
        """That of its formula, which goes on through the members that it reads."""
        own = (self._depths.get(x, 0) for x in new.sources if self._producers.get(x) is host)
        return self._formulas[node].depth + max(own, default=0)

    def _can_share(self, new: Kernel, host: Kernel) -> bool:
        stored = (x for x in host.members if self._readers[x])
        return len({*host.sources, *stored, *new.sources, *new.members}) <= _MOST_BUFFERS

    def _is_by_element(self, node: Node, new: Kernel, host: Kernel) -> bool:
        """Whether it reads the members of a GEMV at its own element, and in one tiling."""
        read = [x for x in new.sources if self._producers.get(x) is host]
        if len({self._gemv_shapes[x] for x in read}) > 1 or read[0].size != node.size:
            return False
        own = variable("element", node.size)
        reads = accesses(node, unravel(own, node.shape), self._roots)
        return all(at == own for x, at in reads if self._producers.get(x) is host)

    def _fits(self, node: Node, new: Kernel, host: Kernel) -> bool:
        if self._depth_in(host, node, new) > 2 * _MOST_DEPTH:
            return False
        if host in self._fixed and self._is_needed_after(new, host):
            return False
        if not self._can_share(new, host):
            return False
        cost = sum((host.work | new.work).values())
        if host.is_gemv:
            return not new.domain and cost <= _MOST_COST and self._is_by_element(node, new, host)
        is_epilogue = not new.domain and cost <= _COST_OF_AN_EPILOGUE
        if host.hero and not (host.hero.op == "product" and is_epilogue):
            return False
        reductions = sum(member.op == "result" for member in host.members + new.members)
        if reductions > _MOST_ACCUMULATORS or cost > 2 * _MOST_COST:
            return False
        if host.domain and new.domain and host.domain != new.domain:
            return False

        # A thread must read each member where it computes it: at its element, or at its row.
        outer, length, inner = domain = host.domain or new.domain or (host.members[0].size, 1, 1)
        at = tuple(map(variable, ("outer", "term", "inner"), domain))
        own = {outer * inner: at[0] * inner + at[2], outer * length * inner: ravel(at, domain)}
        if any(member.size not in own for member in (host.members[0], new.members[0])):
            return False
        if new.domain:
            reads = [
                read
                for x in node.inputs
                for read in (
                    [(x, own[x.size])] if x in self._roots else accesses(x, at, self._roots)
                )
            ]
        else:
            reads = list(accesses(node, unravel(own[node.size], node.shape), self._roots))
        return all(at == own[x.size] for x, at in reads if self._producers.get(x) is host)
