"""Short depthwise causal convolutions: the plain one, and LFM2's gated one (arXiv 2511.23404)."""

from functools import partial
from typing import Any

import jax

from jax_metal_ops.ops.arguments import Arguments
from jax_metal_ops.ops.conv import plan, reference
from jax_metal_ops.runtime.choice import Implementation
from jax_metal_ops.runtime.op import Arrays, Op
from jax_metal_ops.runtime.rows import Rows

_MAX_TAPS = 16
_MAX_AXIS = 2**30


def causal_conv1d(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: str | None = None,
    state: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`y[t] = activation(bias + Σ_j weight[:, j] * x[t - (W - 1) + j])`, computed in float32.

    Args:
        x: [B,T,C].
        weight: [C,W], with W from 1 to 16. The last tap meets the current token.
        bias: [C].
        activation: None or "silu".
        state: [B,W-1,C] in x's dtype: the inputs before each row's first document, oldest first.
            None is zeros.
        segment_ids: [B,T]. Each run of equal ids is a document, which no tap reaches out of, and
            negative ids are padding.
        implementation: "metal", "cuda", "emulator", "xla", or None for the default.

    Returns:
        The output [B,T,C], and the state [B,W-1,C] after each row's last document, in x's dtype.
    """
    check = Arguments("causal_conv1d")
    x = check.floats("x", x, "B T C")
    arrays = _check_shared(check, "x", x, weight, state, segment_ids)
    arrays["bias"] = check.optional_floats("bias", bias, "C")
    activation = check.one_of("activation", activation, (None, "silu"))
    return _PLAIN(arrays, implementation, activation=activation)


def gated_short_conv(
    bcx: jax.Array,
    weight: jax.Array,
    *,
    state: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`c * causal_conv1d(b * x, weight)`, where b, c and x are the thirds of `bcx`'s last axis.

    `b * x` is rounded to `bcx`'s dtype, as the state holds it. The rest is computed in float32.

    Args:
        bcx: [B,T,3C].
        weight: [C,W], with W from 1 to 16. The last tap meets the current token.
        state: [B,W-1,C] in `bcx`'s dtype: the products `b * x` before each row's first document,
            oldest first. None is zeros.
        segment_ids: [B,T], as for `causal_conv1d`.
        implementation: "metal", "cuda", "emulator", "xla", or None for the default.

    Returns:
        The output [B,T,C], and the state [B,W-1,C] after each row's last document, in `bcx`'s
        dtype.
    """
    check = Arguments("gated_short_conv")
    bcx = check.floats("bcx", bcx, "B T 3C")
    arrays = _check_shared(check, "bcx", bcx, weight, state, segment_ids, parts=3)
    return _GATED(arrays, implementation)


def _check_shared(
    check: Arguments,
    name: str,
    x: jax.Array,
    weight: jax.Array,
    state: jax.Array | None,
    segment_ids: jax.Array | None,
    parts: int = 1,
) -> Arrays:
    if max(x.shape[1:]) > _MAX_AXIS:
        check.refuse(name, "have at most 2**30 tokens a row and channels", list(x.shape))
    weight = check.floats("weight", weight, "C W")
    channels, taps = weight.shape
    if x.shape[2] != parts * channels:
        check.refuse(name, f"have {parts} times weight's {channels} channels", x.shape[2])
    if not 1 <= taps <= _MAX_TAPS:
        check.refuse("weight", f"have 1 to {_MAX_TAPS} taps", taps)
    if state is not None:
        state = check.floats_like("state", state, f"B {taps - 1} C", name, x.dtype)
    segment_ids = check.optional_integers("segment_ids", segment_ids, "B T")
    return {"x": x, "weight": weight, "state": state, "segment_ids": segment_ids}


def _op(name: str, form: Any, gated: bool) -> Op:
    return Op(
        name,
        form,
        partial(plan.forward, gated=gated),
        partial(plan.backward, gated=gated),
        rows=Rows("x state segment_ids", batch_axis=True),
    )


_PLAIN = _op("causal_conv1d", reference.causal_conv1d, gated=False)
_GATED = _op("gated_short_conv", reference.gated_short_conv, gated=True)
