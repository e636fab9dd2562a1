"""Soaks each implementation: many calls, many threads, and processes that share a cold cache.

python benchmarks/stress.py [IMPLEMENTATION...]
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops.testing.compare import device_for

CALLS, THREADS, PROCESSES = 100_000, 16, 2
MOST_GROWTH = 2**20


def resident_bytes() -> int:
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def gradient(name: str, seed: int) -> np.ndarray:
    """Of a few ops in one fused call, at a length that depends on the seed."""
    x = np.random.default_rng(seed).normal(size=(1 + seed % 4, 64)).astype(np.float32)

    def loss(x: jax.Array) -> jax.Array:
        return jmo.swiglu(jmo.rms_norm(x, implementation=name), x, implementation=name).sum()

    step = jax.jit(jmo.fuse(jax.grad(loss), implementation=name))
    return np.asarray(step(jax.device_put(x, device_for(name))))


def many_calls(name: str) -> None:
    x = jax.device_put(np.ones(8, np.float32), device_for(name))
    call = jax.jit(lambda x: jmo.swiglu(x, x, implementation=name))
    sizes = []
    for count in (CALLS // 10, CALLS):
        for _ in range(count):
            call(x).block_until_ready()
        sizes.append(resident_bytes())
    growth = sizes[1] - sizes[0]
    print(f"{name}: {CALLS} calls changed resident memory by {growth} bytes")
    assert growth <= MOST_GROWTH


def many_threads(name: str) -> None:
    with ThreadPoolExecutor(THREADS) as threads:
        results = list(threads.map(gradient, [name] * THREADS, range(THREADS)))
    for seed, result in enumerate(results):
        np.testing.assert_allclose(result, gradient("xla", seed), rtol=1e-4, atol=1e-5)
    print(f"{name}: {THREADS} threads that compile and call at once agree with pure JAX")


def many_processes(name: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "JAX_METAL_OPS_CACHE": cache,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        command = [sys.executable, "-W", "error::UserWarning", __file__, "--child", name]
        with ThreadPoolExecutor(PROCESSES) as threads:
            outputs = threads.map(
                lambda _: subprocess.check_output(command, env=environment), range(PROCESSES)
            )
    assert set(outputs) == {gradient(name, 0).tobytes()}
    print(f"{name}: {PROCESSES} processes on one cold cache agree bitwise")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.stdout.buffer.write(gradient(sys.argv[2], 0).tobytes())
        sys.exit()
    names = sys.argv[1:] or jmo.implementations()
    for trial in (many_calls, many_threads, many_processes):
        for name in names:
            trial(name)
