"""One way to compute a workload, and how it is timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import jax

_ROUNDS = 5
_ROUND_SECONDS = 0.025

Arrays = Sequence[jax.Array]


@dataclass(frozen=True)
class Contender:
    """Calls that are ready to run. They may return before the device has finished."""

    # Returns the outputs.
    forward: Callable[[], Any]
    # Returns the outputs and each input's gradient. A string says why there is no such call.
    forward_backward: Callable[[], Any] | str | None
    wait: Callable[[Any], Any] = jax.block_until_ready
    # Turns what either call returns into one list of arrays, in our layouts.
    to_jax: Callable[[Any], Arrays] = jax.tree.leaves

    def milliseconds(self, call: Callable[[], Any]) -> float:
        """The median over rounds of back-to-back calls, after a call that compiles."""

        def seconds_per_call(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                result = call()
            self.wait(result)
            return (time.perf_counter() - start) / calls

        seconds_per_call(1)
        calls = 1
        # Twice, since the wait after a single call can outweigh the call.
        for _ in range(2):
            calls = max(round(_ROUND_SECONDS / seconds_per_call(calls)), 1)
        return 1e3 * statistics.median(seconds_per_call(calls) for _ in range(_ROUNDS))


# Makes a Contender from a workload's floating inputs and a cotangent for each output.
Entrant = Callable[[Arrays, Arrays], Contender]


class Jitted:
    """A jitted function that another thread may compile, for one set of shapes."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._jitted = jax.jit(function, **options)
        self._compiled: Future[Any] | None = None

    def compile_in(self, pool: Executor, *shapes: Any) -> None:
        # Traced here, since the default device and the tiles on trial belong to this thread.
        self._compiled = pool.submit(self._jitted.lower(*shapes).compile)

    def ready(self) -> Callable[..., Any]:
        """If it failed in company, as for want of memory, its first call compiles it again."""
        if self._compiled is None or self._compiled.exception():
            return self._jitted
        return self._compiled.result()


class InJax:
    """An Entrant from a JAX function.

    With `carries`, its last output replaces its last input, in place, as a decoding loop has it.
    """

    def __init__(self, function: Callable[..., Any], *, carries: bool = False) -> None:
        def outputs(*inputs: jax.Array) -> Arrays:
            return jax.tree.leaves(function(*inputs))

        def step(state: jax.Array, *others: jax.Array) -> Arrays:
            return outputs(*others, state)

        def with_gradients(inputs: Arrays, cotangents: Arrays) -> Any:
            results, pull_back = jax.vjp(outputs, *inputs)
            return results, pull_back(cotangents)

        self._carries = carries
        self._forward = Jitted(step, donate_argnums=0) if carries else Jitted(outputs)
        self._both = Jitted(with_gradients)

    def compile_in(self, pool: Executor, inputs: Any, cotangents: Any, backward: bool) -> None:
        self._forward.compile_in(pool, *([inputs[-1], *inputs[:-1]] if self._carries else inputs))
        if backward:
            self._both.compile_in(pool, list(inputs), list(cotangents))

    def __call__(self, inputs: Arrays, cotangents: Arrays) -> Contender:
        forward, both = self._forward.ready(), self._both.ready()
        inputs, cotangents = list(inputs), list(cotangents)
        if not self._carries:
            return Contender(lambda: forward(*inputs), lambda: both(inputs, cotangents))
        state, others = inputs[-1].copy(), inputs[:-1]

        def step() -> Arrays:
            nonlocal state
            results = forward(state, *others)
            state = results[-1]
            return results

        return Contender(step, None)
