"""Fake quantisation: rounds to an MX format and back, with straight-through gradients.

The formats are those of Rouhani et al., "Microscaling Data Formats", arXiv:2310.10537.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.ops.mx_fake_quant import mx_fake_quant

# Each option's formats. Modules, configs, saved files and flags all use these names.
FORMATS = {
    "quantize_weights": ("mxfp8", "mxfp4"),
    "quantize_kv": ("mxfp8",),
    "quantize_qk": ("mxfp4",),
}

_BLOCK = 32
_ELEMENTS: dict[str, Any] = {"mxfp8": "e4m3", "mxfp4": "e2m1"}


def check_format(check: Settings, option: str, format: Any) -> str | None:
    return check.one_of(option, format, (None, *FORMATS[option]))


def formats_of(config: Any) -> dict[str, str | None]:
    return {option: getattr(config, option) for option in FORMATS}


def round_rows(x: jax.Array, format: str, hadamard_size: int | None = None) -> jax.Array:
    """In blocks along the last axis. The last block may be short: zeros do not change its scale."""
    width = x.shape[-1]
    x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -width % _BLOCK)])
    rounded = mx_fake_quant(x, _ELEMENTS[format], block_size=_BLOCK, hadamard_size=hadamard_size)
    return rounded[..., :width]


def round_kernel(kernel: jax.Array, format: str) -> jax.Array:
    """[..., inputs, outputs], in blocks along the inputs, as a product in that format needs."""
    return round_rows(kernel.mT, format).mT


def round_heads(
    q: jax.Array, k: jax.Array, v: jax.Array, kv: str | None, qk: str | None, rotary_dim: int = 0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each [B,T,H,D]. No block spans two tokens, so a cache holds the rows that training saw."""
    width = k.shape[-1]
    if qk is not None:
        # The largest power of two that divides the width. Rotating both keeps their products.
        q, k = (round_rows(rows, qk, hadamard_size=width & -width) for rows in (q, k))
    elif kv is not None and rotary_dim < width:
        k = jnp.concatenate([k[..., :rotary_dim], round_rows(k[..., rotary_dim:], kv)], axis=-1)
    return q, k, v if kv is None else round_rows(v, kv)
