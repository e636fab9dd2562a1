"""How results lie on a mesh with explicit axes. test_transformations.py has each op's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from support import assert_close

import jax_metal_ops as jmo

X = np.random.default_rng(0).normal(size=(2, 6, 2, 8)).astype(np.float32)


@pytest.fixture
def mesh():
    kinds = (AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu"))):
        yield


def axes_of(array):
    return tuple(jax.typeof(array).sharding.spec)


def test_results_are_split_along_the_axes_that_they_share(mesh):
    x, gates = jax.device_put(X, jax.P("a", None, "b")), jnp.zeros(X.shape[:3])
    out, state = jmo.gated_delta_rule(x, x, x, gates, gates, implementation="xla")
    assert axes_of(out) == ("a", None, "b", None)
    assert axes_of(state) == ("a", None, None, None)


def test_the_first_split_argument_leads(mesh):
    indices = jax.device_put(np.zeros((4, 3), np.int32), jax.P("b"))
    rows = jmo.gather_rows(jnp.ones((5, 8)), indices, implementation="xla")
    assert axes_of(rows) == ("b", None, None)


def test_one_axis_may_be_manual_and_the_other_explicit(mesh):
    def size(x):
        return jnp.square(jmo.swiglu(x, x, implementation="xla")).sum()

    specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a")}
    mapped = jax.shard_map(jax.grad(size), axis_names={"a"}, **specs)
    assert_close(jax.jit(mapped)(jax.device_put(X, jax.P("a", "b"))), jax.grad(size)(X))
