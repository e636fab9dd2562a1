"""Each primitive of the tile library against NumPy."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from jax_metal_ops.runtime.plan import Plan
from jax_metal_ops.runtime.shader import Shader
from jax_metal_ops.testing.compare import normal


def corner(a, b):
    product = np.zeros_like(a)
    product[:16, :16] = a[:16, :16] @ b[:16, :16]
    return product


RESULTS = {
    "product": lambda a, b, x, rounded: a @ b,
    "transposed right": lambda a, b, x, rounded: a @ b.T,
    "transposed left": lambda a, b, x, rounded: a.T @ b,
    "staging rounds": lambda a, b, x, rounded: rounded,
    "transpose": lambda a, b, x, rounded: x.T,
    "through a block": lambda a, b, x, rounded: x,
    "row sums": lambda a, b, x, rounded: 0 * x + x.sum(1, keepdims=True),
    "column sums": lambda a, b, x, rounded: 0 * x + x.sum(0),
    "row maxima": lambda a, b, x, rounded: 0 * x + abs(x).max(1, keepdims=True),
    "wide left": lambda a, b, x, rounded: x @ b,
    "wide both": lambda a, b, x, rounded: corner(x, x),
    "wide transposed right": lambda a, b, x, rounded: corner(a.T, x.T),
    "wide right from a block": lambda a, b, x, rounded: corner(a.T, x),
    "wide transposed left": lambda a, b, x, rounded: corner(x.T, x),
}


@pytest.mark.parametrize(("size", "swizzled"), [(32, True), (24, False), (19, True)])
def test_primitives(target, dtype, size, swizzled):
    rng = np.random.default_rng(0)
    a, b, x = (normal(rng, (size, size), kind) for kind in (dtype, dtype, np.float32))
    stem = str(Path(__file__).with_name("tile_probes"))
    plan = Plan(target)
    out = plan.output((len(RESULTS), size, size), jnp.float32)
    plan.launch(
        Shader(stem, T=dtype, ALIGNED=size % 8 == 0, SWIZZLED=swizzled),
        "probe",
        groups=1,
        threads=32,
        a=jnp.asarray(a),
        b=jnp.asarray(b),
        x=jnp.asarray(x),
        out=out,
        shape={"size": size},
    )
    inputs = [array.astype(np.float64) for array in (a, b, x, x.astype(dtype))]
    got = dict(zip(RESULTS, plan.run(out), strict=True))
    assert_close(got, {name: expected(*inputs) for name, expected in RESULTS.items()})
