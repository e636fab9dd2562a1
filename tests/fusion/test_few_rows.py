"""A few rows' products are GEMVs, and what stands around them shares their dispatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops.msl.strict import check
from jax_metal_ops.runtime.call import programs_of
from jax_metal_ops.runtime.device import APPLE
from jax_metal_ops.testing.compare import BOUNDS, normal


@pytest.fixture(autouse=True)
def only_kernels(tiling):
    if tiling == "xla":
        pytest.skip("nothing is compiled")


def arrays_of(shapes, dtype):
    rng = np.random.default_rng(0)
    return [normal(rng, shape, jnp.dtype(dtype)) for shape in shapes]


def dispatches_of(tiling, function, arrays, dtype):
    """Their names, once the values have agreed with pure JAX's in float32."""
    with jax.default_device(jax.devices("cpu")[0]), jmo.default_implementation("xla"):
        wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == dtype else x, arrays)
        expected = jax.jit(function)(*wide)
    with jmo.default_implementation(tiling):
        compiled = jmo.jit(function)
        assert_close(compiled(*arrays), expected, BOUNDS[dtype][0])
        (program,) = programs_of(compiled, *arrays)
    if tiling.device == APPLE:
        assert not [finding for kernel in program.kernels for finding in check(kernel.source)]
    return [dispatch.kernel.name for dispatch in program.dispatches]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [(1, 520, 72, "bfloat16"), (3, 301, 37, "float32"), (8, 64, 1, "float16")],
)
def test_products_of_one_input_share_a_dispatch(tiling, rows, depth, columns, dtype):
    def layer(x, kernel, transposed, bias):
        return jmo.linear(x, kernel, bias), jmo.linear(x, transposed, transpose_kernel=True)

    shapes = (rows, depth), (depth, columns), (columns + 1, depth), (columns,)
    assert dispatches_of(tiling, layer, arrays_of(shapes, dtype), dtype) == ["gemv"]


@pytest.mark.parametrize("rows", [1, 5])
def test_a_norm_a_gate_and_a_residual_are_folded_in(tiling, rows):
    def mlp(x, weight, gate, up, down):
        normed = jmo.rms_norm(x, weight) / 8
        return x + jmo.linear(jmo.swiglu(jmo.linear(normed, gate), jmo.linear(normed, up)), down)

    arrays = arrays_of([(rows, 1, 96), (96,), (96, 136), (96, 136), (136, 96)], "bfloat16")
    assert dispatches_of(tiling, mlp, arrays, "bfloat16") == ["gemv", "gemv"]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [(4, 64, 8, "float16"), (8, 832, 40, "bfloat16"), (5, 128, 4232, "bfloat16")],
)
def test_several_rows_take_the_matrix_units(tiling, rows, depth, columns, dtype):
    def layer(x, weight, kernel, transposed, packed):
        normed = jmo.rms_norm(x, weight) / 16
        gate, other = (jmo.linear(normed, w, transpose_kernel=True) for w in (transposed, packed))
        return jmo.swiglu(gate, jmo.linear(normed, kernel)), other

    shapes = (rows, 1, depth), (depth,), (depth, columns), (columns, depth), (columns, depth)
    *arrays, last = arrays_of(shapes, dtype)
    arrays.append(jmo.quantize(last, mode="mxfp4"))
    assert dispatches_of(tiling, layer, arrays, dtype) == ["gemv"]
    with jmo.default_implementation(tiling):
        (kernel,) = programs_of(jmo.jit(layer), *arrays)[0].kernels
    assert kernel.source.count("strips::share_tile<") == 3


def test_plain_jax_gets_the_same(tiling):
    def layer(x, first, second):
        normed = jax.nn.standardize(x)
        return normed, jnp.tanh(normed @ first / 16) * (second @ normed.T).T

    arrays = arrays_of([(2, 264), (264, 260), (260, 264)], "float32")
    assert dispatches_of(tiling, layer, arrays, "float32") == ["gemv"]


def test_gathered_weights_are_read_where_they_lie(tiling):
    def experts(x, kernels, chosen):
        return jax.vmap(jax.vmap(jmo.linear, (None, 0)))(x, kernels.at[chosen].get(mode="clip"))

    arrays = *arrays_of([(2, 48), (5, 48, 40)], "bfloat16"), np.array([[4, 0, 2], [2, 2, 1]])
    assert dispatches_of(tiling, experts, arrays, "bfloat16") == ["gemv"]


@pytest.mark.parametrize(
    ("rows", "packing"), [(1, {}), (3, {"bits": 3, "group_size": 32}), (7, {"mode": "mxfp4"})]
)
def test_packed_weights_fuse_alike(tiling, rows, packing):
    def layer(x, weight, gate, up):
        normed = jmo.rms_norm(x, weight) / 16
        return jmo.swiglu(*(jmo.linear(normed, w, transpose_kernel=True) for w in (gate, up)))

    x, weight, *matrices = arrays_of([(rows, 1, 576), (576,), (37, 576), (37, 576)], "float32")
    arrays = x, weight, *(jmo.quantize(w, **packing) for w in matrices)
    assert dispatches_of(tiling, layer, arrays, "float32") == ["gemv"]


def test_packed_experts_are_copied_only_if_their_rows_are_scattered(tiling):
    def product(x, w):
        return jmo.linear(x, w, transpose_kernel=True)

    def experts(x, w, chosen):
        gathered = jax.tree.map(lambda part: part.at[chosen].get(mode="clip"), w)
        return jax.vmap(jax.vmap(product, (None, 0)))(x, gathered)

    def some_rows(x, w, chosen):
        return product(x, jax.tree.map(lambda part: part[1].at[chosen[0]].get(mode="clip"), w))

    x, w = arrays_of([(2, 128), (5, 9, 128)], "float32")
    arrays = x, jmo.quantize(w), np.array([[4, 0, 2], [2, 2, 1]])
    assert dispatches_of(tiling, experts, arrays, "float32") == ["gemv"]
    assert len(dispatches_of(tiling, some_rows, arrays, "float32")) == 2


def test_small_independent_kernels_share_a_dispatch(tiling):
    def apart(x, kernel, y, table):
        return jmo.linear(x, kernel), jax.nn.softmax(y), table.at[3].set(y[0, :7])

    arrays = arrays_of([(1, 32), (32, 24), (3, 50), (5, 7)], "float32")
    names = dispatches_of(tiling, apart, arrays, "float32")
    assert len(names) <= 2
    assert {"gemv", "reduce"} <= {part for name in names for part in name.split("_and_")}
