"""What this machine allows: its roofline, and the host's time for a call."""

import functools
import statistics
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_metal_ops as jmo
from jax_metal_ops.bench import mlx_peers
from jax_metal_ops.bench.contender import Contender, Entrant, InJax
from jax_metal_ops.bench.report import HostTime, Result, Roofline
from jax_metal_ops.bench.workload import Workload, normals
from jax_metal_ops.bench.workloads import Size, workloads


def _rewritten(x: jax.Array) -> jax.Array:
    """Every finite value as it was, by a kernel: XLA might skip a plain copy."""
    return jnp.maximum(x, jnp.finfo(x.dtype).min)


def roofline_probes(size: Size, dtype: DTypeLike) -> tuple[Workload, Workload]:
    """A copy of a large array, and a large matmul."""
    rows, width = 32 * size.length, 2048 // size.shrink
    copy = Workload(
        "copy",
        jmo.gather_rows,
        normals((rows, width)),
        {"indices": np.arange(rows, dtype=np.int32)},
        peers={"XLA": InJax(_rewritten)} | mlx_peers.copy(),
        against_xla_form=False,
        backward=False,
        dtype=dtype,
    )
    matmul = next(w for w in workloads(size, dtype) if w.name == "linear")
    peers: dict[str, Entrant] = {"XLA": InJax(jnp.matmul), **matmul.peers}
    return copy, replace(matmul, peers=peers, against_xla_form=False, backward=False)


def roofline(copy: Result, matmul: Result) -> Roofline | None:
    """From the probes' results. None if one of them did not run."""
    copies, products = (
        [(entry.forward.ms, entry.name) for entry in (probe.ours, *probe.peers) if entry.forward.ms]
        for probe in (copy, matmul)
    )
    if not copies or not products:
        return None
    (copy_ms, copier), (matmul_ms, multiplier) = min(copies), min(products)
    moved, flops = copy.work["forward"].bytes, matmul.work["forward"].flops
    return Roofline(1e3 * moved / copy_ms, copier, 1e3 * flops / matmul_ms, multiplier)


def host_time(implementation: str, dtype: DTypeLike) -> HostTime:
    """Of SwiGLU on 128 numbers, which leaves the device next to nothing to do."""
    x = jnp.ones((1, 128), dtype)
    ours, xla = (
        functools.partial(jax.jit(functools.partial(jmo.swiglu, implementation=name)), x, x)
        for name in (implementation, "xla")
    )
    # In turns, so that a drift in the host's speed falls on both.
    turns = [[Contender(call, None).milliseconds(call) for call in (ours, xla)] for _ in range(3)]
    return HostTime(*(1e3 * statistics.median(times) for times in zip(*turns, strict=True)))
