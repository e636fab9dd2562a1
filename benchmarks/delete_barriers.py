"""Deletes each barrier of the shaders in turn, and reports those that no test misses.

    python benchmarks/delete_barriers.py [FILE_NAME_PART ...]

It replays the calls of tests/ops/test_samples.py under the emulator's checker. A barrier that they
do not miss must have a comment above it, starting "Needed:", that says why. It takes some minutes.
"""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_metal_ops.fusion.graph import flatten
from jax_metal_ops.msl.includes import SHADERS
from jax_metal_ops.runtime.call import call_program
from jax_metal_ops.runtime.device import APPLE, NVIDIA
from jax_metal_ops.runtime.program import Kernel, Program
from jax_metal_ops.runtime.target import Target
from jax_metal_ops.testing import fused
from jax_metal_ops.testing.compare import Case
from jax_metal_ops.testing.samples import op_stems, samples

BARRIER = re.compile(r"\b(?:\w+group_barrier|await_staged(?:<[^;]*>)?)\([^;]*\)(?=;)")


class RecordedCall(NamedTuple):
    program: Program
    inputs: list[jax.Array]
    outputs: list[jax.ShapeDtypeStruct]


def calls_in(function: Callable[..., Any], *arguments: Any) -> Iterator[RecordedCall]:
    """Runs the function an equation at a time, to see what each Program is given."""
    graph = flatten(jax.make_jaxpr(function)(*arguments), "cpu")
    values = dict(zip(graph.inputs, jax.tree.leaves(arguments), strict=True)) | graph.constants
    for node in graph.equations:
        inputs = [values[value] for value in node.inputs]
        if node.program:
            outputs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in node.outputs]
            yield RecordedCall(node.program, list(map(jnp.asarray, inputs)), outputs)
        values |= node.bind(inputs)


def case_calls(case: Case, target: Target) -> Iterator[RecordedCall]:
    def with_gradients(variables: Any) -> Any:
        outputs, pull_back = jax.vjp(case.function(target), variables)
        return outputs, pull_back(outputs)

    return calls_in(with_gradients, case.variables)


def all_calls() -> Iterator[RecordedCall]:
    for target in (Target("emulator", APPLE, True), Target("emulator", NVIDIA, True)):
        yield from calls_in(fused.fused_step(target), *fused.arguments("bfloat16"))
        for stem in op_stems():
            for case in samples(stem, "bfloat16"):
                yield from case_calls(case, target)


def without(kernel: Kernel, file: str, number: int) -> Kernel:
    """With no barrier on that line. The source keeps its files' line numbers in #line."""
    lines, place = kernel.source.split("\n"), ("", 0)
    for index, line in enumerate(lines):
        if place == (file, number):
            lines[index] = BARRIER.sub("(void)0", line)
        marker = re.fullmatch(r'#line (\d+) "(.*)"', line)
        place = (marker[2], int(marker[1])) if marker else (place[0], place[1] + 1)
    return dataclasses.replace(kernel, source="\n".join(lines))


def is_missed(calls: list[RecordedCall], file: str, number: int) -> bool:
    for program, inputs, outputs in calls:
        changed = {kernel: without(kernel, file, number) for kernel in program.kernels}
        if list(changed) == list(changed.values()):
            continue
        dispatches = (dataclasses.replace(d, kernel=changed[d.kernel]) for d in program.dispatches)
        mutant = dataclasses.replace(program, dispatches=tuple(dispatches))
        try:
            jax.block_until_ready(call_program(mutant, inputs, outputs))
        # JAX raises a failed call's message as one class or another, by how it was dispatched.
        except Exception as error:
            if not re.search("races with|nothing has written", str(error)):
                raise
            return True
    return False


def main() -> int:
    calls, unexplained = list(all_calls()), 0
    for path in sorted(SHADERS.rglob("*.*")):
        file, lines = str(path.relative_to(SHADERS)), path.read_text().splitlines()
        if sys.argv[1:] and not any(part in file for part in sys.argv[1:]):
            continue
        for number, line in enumerate(lines, 1):
            if not BARRIER.search(line.partition("//")[0]):
                continue
            if "// Needed:" in "".join(lines[max(number - 3, 0) : number]):
                verdict = "explained"
            else:
                verdict = "the checker notices" if is_missed(calls, file, number) else "UNEXPLAINED"
            unexplained += verdict == "UNEXPLAINED"
            print(f"{file}:{number}: {verdict}", flush=True)
    return int(unexplained > 0)


if __name__ == "__main__":
    sys.exit(main())
