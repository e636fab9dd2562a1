"""MX rounding in plain NumPy."""

import jax
import ml_dtypes
import numpy as np
from flax import nnx

ELEMENTS = {"mxfp8": (ml_dtypes.float8_e4m3fn, 448), "mxfp4": (ml_dtypes.float4_e2m1fn, 6)}


def rounded(x, format, axis=-1):
    element, largest = ELEMENTS[format]
    blocks = []
    for block in np.split(np.asarray(x, np.float64), range(32, x.shape[axis], 32), axis):
        scale = 2 ** np.ceil(np.log2(np.abs(block).max(axis, keepdims=True) / largest))
        blocks.append((block / scale).astype(element).astype(np.float64) * scale)
    return np.concatenate(blocks, axis).astype(np.float32)


def rotated(x, size):
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return (np.reshape(x, (-1, size)) @ signs / np.sqrt(size)).reshape(x.shape)


def with_rounded_kernels(module, format):
    def change(path, leaf):
        name = jax.tree_util.keystr(path)
        is_rounded = "kernel" in name and "router" not in name and "shared_gate" not in name
        return rounded(leaf, format, axis=-2) if is_rounded else leaf

    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map_with_path(change, state))
