"""Runs one workload: checks that each peer computes what we do, then times them all."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops.bench.contender import Arrays, Contender, Entrant, InJax, Jitted
from jax_metal_ops.bench.report import PASSES, Entry, Pass, Result, Timing, Work
from jax_metal_ops.bench.workload import Random, Workload

# Peers round more than we do, TF32 included. This tells another function from another rounding.
_MOST_DIFFERENCE = {"forward": 3e-2, "forward_backward": 5e-2}
# XLA tries out a peer's matmuls on the device as it compiles, which can take gigabytes for each.
_MOST_PEERS_AT_ONCE = 3
_COTANGENT_SEED = 1000


@jax.jit
def _distance(theirs: jax.Array, ours: jax.Array) -> jax.Array:
    theirs, ours = theirs.astype(jnp.float32), ours.astype(jnp.float32)
    size = jnp.maximum(jnp.square(ours).sum(), jnp.finfo(jnp.float32).tiny)
    return jnp.sqrt(jnp.square(theirs - ours).sum() / size)


def distance(theirs: Arrays, ours: Arrays) -> float:
    """The greatest relative L2 distance. It is infinite if shapes differ or a value is NaN."""
    if [x.shape for x in theirs] != [x.shape for x in ours]:
        return math.inf
    distances = [float(_distance(*pair)) for pair in zip(theirs, ours, strict=True)]
    return max(distances) if all(map(math.isfinite, distances)) else math.inf


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _bytes(arrays: Iterable[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays)


@contextlib.contextmanager
def compilers(jobs: int) -> Iterator[tuple[Executor, Executor]]:
    """A pool for our kernels and one for the peers. They have finished when the context ends."""
    pools = ThreadPoolExecutor(jobs), ThreadPoolExecutor(min(jobs, _MOST_PEERS_AT_ONCE))
    try:
        yield pools
        for pool in pools:
            pool.shutdown()
    finally:
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)


class Trial:
    """A workload with its contenders. It holds no arrays until it runs."""

    def __init__(self, workload: Workload, implementation: str, *, with_peers: bool = True) -> None:
        self.workload, self._implementation = workload, implementation
        self._ours = workload.entrant(implementation)
        self._peers: dict[str, Entrant] = dict(workload.peers) if with_peers else {}
        if with_peers and workload.against_xla_form and implementation != "xla":
            self._peers["our xla form"] = workload.entrant("xla")
        self._passes = PASSES if workload.backward else PASSES[:1]
        self.inputs = jax.eval_shape(workload.inputs)
        self.outputs = jax.eval_shape(workload.function(implementation), *self.inputs)
        self._draw = Jitted(self._draw_arrays)

    def _draw_arrays(self, seed: jax.Array) -> tuple[Arrays, Arrays]:
        random = Random(seed + _COTANGENT_SEED, self.workload.dtype)
        wanted = self.outputs if self.workload.backward else []
        return self.workload.inputs(seed), [random.normal(*y.shape, dtype=y.dtype) for y in wanted]

    def arrays(self) -> tuple[Arrays, Arrays]:
        """The inputs and, if there is a backward pass, a cotangent for each output."""
        # The seed is an argument, or XLA would draw the numbers while it compiles.
        return self._draw.ready()(np.int32(0))

    def compile_in(self, pool: Executor, peers_pool: Executor) -> None:
        self._draw.compile_in(pool, np.int32(0))
        for entrant in (self._ours, *self._peers.values()):
            if isinstance(entrant, InJax):
                has_matmuls = entrant is not self._ours and self.workload.flops
                # What cannot be traced fails again in `run`, which reports it.
                with contextlib.suppress(Exception):
                    entrant.compile_in(
                        peers_pool if has_matmuls else pool,
                        self.inputs,
                        self.outputs,
                        self.workload.backward,
                    )

    def run(self) -> Result:
        try:
            ours, peers = self._compete()
        # Running out of memory on one workload should not lose the others' results.
        except jax.errors.JaxRuntimeError as error:
            ours, peers = Entry(self._implementation, Timing(failure=one_line(error))), []
        workload, (read, written) = self.workload, map(_bytes, (self.inputs, self.outputs))
        moved = round(workload.share_read * read) + written
        # The backward pass takes two products for each, reads cotangents and writes gradients.
        work: dict[Pass, Work] = {
            "forward": Work(workload.flops, moved),
            "forward_backward": Work(3 * workload.flops, moved + written + read),
        }
        shapes = [list(x.shape) for x in self.inputs]
        dtype = jnp.dtype(workload.dtype).name
        return Result(workload.name, dtype, shapes, work, ours, peers, workload.base)

    def _compete(self) -> tuple[Entry, list[Entry]]:
        arrays = self.arrays()
        # Another contender is timed, since one that carries a state overwrites its results.
        checked, timed = self._ours(*arrays), self._ours(*arrays)
        expected = {which: checked.to_jax(call_of(checked, which)()) for which in self._passes}
        if any(distance(results, results) for results in expected.values()):
            return Entry(self._implementation, Timing(failure="not finite", wrong=True)), []
        peers = [_peer_entry(name, enter, arrays, expected) for name, enter in self._peers.items()]
        ours = (Timing(timed.milliseconds(call_of(timed, which))) for which in self._passes)
        return Entry(self._implementation, *ours), peers


def call_of(contender: Contender, which: Pass) -> Callable[[], Any]:
    call = contender.forward if which == "forward" else contender.forward_backward
    assert callable(call)
    return call


def _peer_timing(peer: Contender, which: Pass, expected: Arrays) -> Timing:
    if which == "forward_backward" and not callable(peer.forward_backward):
        return Timing(failure=peer.forward_backward)
    call = call_of(peer, which)
    results = peer.to_jax(call())
    difference = distance(results, expected)
    if difference == math.inf:
        return Timing(failure="not finite, or of another shape", wrong=True)
    if difference > _MOST_DIFFERENCE[which]:
        each = ", ".join(f"{_distance(*pair):.2g}" for pair in zip(results, expected, strict=True))
        return Timing(None, difference, f"differs by {each}", wrong=True)
    return Timing(peer.milliseconds(call), difference)


def _peer_entry(
    name: str, enter: Entrant, arrays: tuple[Arrays, Arrays], expected: dict[Pass, Arrays]
) -> Entry:
    timings = []
    try:
        peer = enter(*arrays)
        for which, results in expected.items():
            timings.append(_peer_timing(peer, which, results))
            if timings[-1].failure:
                break
    # A peer may run out of memory or refuse a shape, each library with its own exceptions.
    except Exception as error:
        timings.append(Timing(failure=one_line(error)))
    return Entry(name, *timings)
