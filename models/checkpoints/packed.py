"""A packed matrix on disk: its codes under the tensor's own name, then `.scales` and `.biases`.

Each row is packed alone, so fused projections are split and joined without unpacking them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_metal_ops.models.checkpoints.layout import ParameterPath, Shape, Tensor, affine, is_kernel
from jax_metal_ops.models.checkpoints.mlx import QuantizationConfig
from jax_metal_ops.models.checkpoints.names import StandardWeights
from jax_metal_ops.nn.packed import PackedWeight
from jax_metal_ops.ops.packed.array import Packing, QuantizedArray

_SCALE_TYPES = ("BF16", "F16", "F32")


def part_names(tensor: Tensor, packing: Packing) -> list[str]:
    names = [tensor.name, f"{tensor.module}.scales", f"{tensor.module}.biases"]
    return names if packing.mode == "affine" else names[:2]


def stored_packings(
    tensors: Sequence[Tensor], stored: StandardWeights, quantization: QuantizationConfig
) -> dict[Tensor, Packing]:
    """The tensors that are packed, and how."""
    packings = {}
    for tensor in tensors:
        path, expert = tensor.paths[0], tensor.parts[0].expert
        if expert is None and (is_kernel(path) or path[-1] == "embedding"):
            seen = (
                f"{tensor.module}.scales" in stored.shapes or stored.types.get(tensor.name) == "U32"
            )
            if packing := quantization.of(tensor.module, seen):
                packings[tensor] = packing
    return packings


def packing_faults(tensor: Tensor, packing: Packing, stored: StandardWeights) -> list[str]:
    """How the parts that are present differ from what the config says."""
    (*leading, width), (bits, group_size, mode) = tensor.shape, packing
    setting = f"for {mode} at {bits} bits in groups of {group_size}"
    names = part_names(tensor, packing)
    if width % group_size:
        return [f"{stored.stored_name(tensor.name)} has {width} inputs, not whole groups {setting}"]
    if fault := _folding_fault(tensor, packing):
        return [fault]
    found = stored.types.get(names[1])
    scale_type = "U8" if mode != "affine" else found if found in _SCALE_TYPES else "a float"
    expected = [("U32", width * bits // 32), *2 * [(scale_type, width // group_size)]]
    return [
        f"{stored.stored_name(name)} is {stored.types[name]} {list(stored.shapes[name])}, "
        f"not {kind} {[*leading, columns]} {setting}"
        for name, (kind, columns) in zip(names, expected, strict=False)
        if name in stored.shapes
        and (stored.types[name], stored.shapes[name]) != (kind, (*leading, columns))
    ]


def _folding_fault(tensor: Tensor, packing: Packing) -> str | None:
    """Only float scales can take a factor, or give it back."""
    if packing.mode == "affine" or all(part.factor == 1 for part in tensor.parts):
        return None
    return (
        f"{tensor.name} holds a multiplier of the model, so it must be affine, not {packing.mode}"
    )


def read_packed(
    stored: StandardWeights,
    tensor: Tensor,
    packing: Packing,
    path: ParameterPath,
    shape: Shape,
    dtype: np.dtype,
) -> PackedWeight:
    """The parameter at `path`, which has this shape and dtype."""
    part = tensor.parts[tensor.paths.index(path)]
    rows = part.view(np.broadcast_to(0, shape)).shape[:-1]

    def read(name: str) -> jax.Array:
        whole = stored.read(name)
        matrix, index = part.index(whole, np.broadcast_to(0, (*rows, whole.shape[-1])))
        # A view of some rows could keep all of them in memory.
        own = matrix if len(tensor.parts) == 1 else matrix[index].copy()
        own = own if name == tensor.name else affine(own, 1 / part.factor)
        return jax.device_put(own).block_until_ready()

    array = QuantizedArray(*map(read, part_names(tensor, packing)), **packing._asdict())
    return PackedWeight(array, dtype, path[-1] == "embedding", bool(part.heads))


def common_packing(tensor: Tensor, read: Callable[[ParameterPath], Any]) -> Packing | None:
    """None unless all of the tensor's parameters are packed alike, and along its last axis."""
    packings = {
        weight.packing
        if isinstance(weight, PackedWeight) and weight.by_head == bool(part.heads)
        else None
        for part in tensor.parts
        for weight in [read(part.path)]
    }
    return packings.pop() if len(packings) == 1 else None


def gather_packed(
    tensor: Tensor, read: Callable[[ParameterPath], PackedWeight], dtype: np.dtype | None
) -> dict[str, np.ndarray]:
    """The tensor's parts by name. Affine scales and biases take `dtype`, if it is given."""
    arrays = [read(path).array for path in tensor.paths]
    names, gathered = part_names(tensor, arrays[0].packing), {}
    if fault := _folding_fault(tensor, arrays[0].packing):
        raise ValueError(fault)
    for name, *pieces in zip(names, *map(jax.tree.leaves, arrays), strict=True):
        own = (
            pieces[0].dtype if len({piece.dtype for piece in pieces}) == 1 else np.dtype("float32")
        )
        kind = own if dtype is None or own.kind == "u" else dtype
        gathered[name] = whole = np.empty((*tensor.shape[:-1], pieces[0].shape[-1]), kind)
        for part, piece in zip(tensor.parts, pieces, strict=True):
            matrix, index = part.index(whole, piece)
            matrix[index] = affine(np.asarray(piece), 1 if name == tensor.name else part.factor)
    return gathered
