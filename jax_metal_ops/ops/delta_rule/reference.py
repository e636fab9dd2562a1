"""The chunked gated delta rule in pure JAX.

This is the chunkwise form of DeltaNet (arXiv 2406.06484), with the decays of Gated DeltaNet (arXiv
2412.06464) or Kimi Delta Attention (arXiv 2510.26692). In the WY representation, a chunk that
starts from the state S writes the values `v_new = u - w S`. The UT transform gives w and u.
shaders/recurrence/delta_rule.h has the formulas.

With no `beta` it is gated linear attention, which writes `v_new = v`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._sizes import next_power_of_two
from jax_metal_ops.ops.documents.reference import find_documents

L2NORM_EPSILON = 1e-6
# Its exponential is zero, and unlike -inf it can be multiplied by a mask.
_FORGET = -1e4
_exact_einsum = functools.partial(jnp.einsum, precision="highest")


def gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array | None,
    initial_state: jax.Array | None,
    segment_ids: jax.Array | None,
    *,
    scale: float,
    l2norm_qk: bool,
) -> tuple[jax.Array, jax.Array]:
    dtype = v.dtype
    batch, length, heads, value_width = v.shape
    if initial_state is None:
        initial_state = jnp.zeros((batch, heads, k.shape[3], value_width), jnp.float32)
    initial_state = initial_state.astype(jnp.float32)
    if v.size == 0:
        return jnp.zeros_like(v), initial_state

    g = g if g.ndim == 4 else g[..., None]
    betas = [] if beta is None else [beta[..., None]]
    q, k, v, g, *betas = (x.astype(jnp.float32) for x in (q, k, v, g, *betas))
    if segment_ids is not None:
        documents, extents = find_documents(segment_ids)
        real = (segment_ids >= 0)[..., None, None]
        q, k, v, g, *betas = (jnp.where(real, x, 0) for x in (q, k, v, g, *betas))
        t = jnp.arange(length, dtype=jnp.int32)
        resets = (documents.start == t) & (t > extents.start[:, None])
        g = jnp.where(resets[..., None, None] & real, _FORGET, g)
    if l2norm_qk:
        q, k = (x * jax.lax.rsqrt((x * x).sum(3, keepdims=True) + L2NORM_EPSILON) for x in (q, k))
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))

    longest = 64 if g.shape[3] == 1 and k.shape[3] >= 64 else 32
    size = min(longest, next_power_of_two(length))
    chunks = (_to_chunks(x, size) for x in (q, k, v, jnp.maximum(g, _FORGET), *betas))
    precision = None if dtype == jnp.bfloat16 else "highest"
    out, state = _scan_chunks(initial_state, *chunks, precision=precision)
    out = scale * out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, value_width)[:, :length]

    if segment_ids is not None:
        out = jnp.where(real, out, 0)
        state = jnp.where((extents.end > 0)[:, None, None, None], state, initial_state)
    return out.astype(dtype), state


def _to_chunks(x: jax.Array, size: int) -> jax.Array:
    """[B,T,H,D] as [chunks,B,H,size,D], with zeros past the end."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)))
    return x.reshape(x.shape[0], -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)


def _scan_chunks(
    state: jax.Array, *chunks: jax.Array, precision: str | None
) -> tuple[jax.Array, jax.Array]:
    q, k, v, g, *betas = chunks
    matmul = functools.partial(jnp.matmul, precision=precision)
    size = g.shape[3]
    up_to = np.tri(size, dtype=np.float32)
    # Each segment of g is summed by itself. A difference of cumulative sums would lose the small
    # gates that follow a large one.
    from_start = jnp.exp(_exact_einsum("it,...tc->...ic", up_to, g))
    to_end = jnp.exp(_exact_einsum("it,...tc->...ic", 1 - up_to, g))
    scores = _scalar_gate_scores if g.shape[4] == 1 else _channel_gate_scores
    a_kk, a_qk = scores(q, k, g, precision)

    w, u = None, v
    if betas:
        (beta,) = betas
        # The UT transform: T = β (I + Akk β)⁻¹, which equals the papers' (I + β Akk)⁻¹ β.
        transform = beta * _invert(a_kk * beta.mT)
        w, u = matmul(transform, k * from_start), matmul(transform, v)

    def step(state: jax.Array, chunk: tuple) -> tuple[jax.Array, tuple]:
        u, w, k_to_end, chunk_decay = chunk
        v_new = u if w is None else u - matmul(w, state)
        return chunk_decay * state + matmul(k_to_end.mT, v_new), (state, v_new)

    steps = (u, w, k * to_end, from_start[..., -1, :, None])
    # A step is only a few microseconds of a GPU's work, so the loop's own overhead matters.
    state, (chunk_states, v_new) = jax.lax.scan(step, state, steps, unroll=2)
    return matmul(q * from_start, chunk_states) + matmul(a_qk, v_new), state


@jax.custom_jvp
def _invert(lower: jax.Array) -> jax.Array:
    """(I + lower)⁻¹ for a strictly lower triangle whose size is a power of two, by block recursion.

    A power series would explode on repeated keys. On the CPU, `triangular_solve` calls a threaded
    BLAS once for each small matrix, which can cost more than all the rest.
    """
    half = lower.shape[-1] // 2
    if half == 0:
        return jnp.ones_like(lower)
    first, second = _invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_exact_matmul(second, _exact_matmul(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


@_invert.defjvp
def _invert_tangent(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _invert(*primals)
    return inverse, -_exact_matmul(inverse, _exact_matmul(tangents[0], inverse))


def _exact_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.shape[-1] > 8:
        return jnp.matmul(a, b, precision="highest")
    # Too small for a matrix library.
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def _scalar_gate_scores(
    q: jax.Array, k: jax.Array, g: jax.Array, precision: str | None
) -> tuple[jax.Array, jax.Array]:
    """Akk and Aqk: k_i·k_j for j < i and q_i·k_j for j ≤ i, each decayed from j to i."""
    t, i, j = jnp.indices((g.shape[3],) * 3, dtype=jnp.int32, sparse=True)
    between = ((j < t) & (t <= i)).astype(jnp.float32)
    decay = jnp.exp(_exact_einsum("...t,tij->...ij", g[..., 0], between))
    a_kk, a_qk = (jnp.matmul(x, k.mT, precision=precision) * decay for x in (k, q))
    return jnp.tril(a_kk, -1), jnp.tril(a_qk)


def _channel_gate_scores(
    q: jax.Array, k: jax.Array, g: jax.Array, precision: str | None
) -> tuple[jax.Array, jax.Array]:
    """The same with a decay for each channel, which must be applied before the products.

    Level l handles the pairs of tokens whose highest differing bit is l. The decay of such a pair
    splits in two at the boundary between the tokens' blocks of 2**l, and neither factor exceeds
    one.
    """
    size = g.shape[3]
    level, i, j = np.indices((size.bit_length() - 1, size, size))
    owned = ((i ^ j) >> level == 1) & (j < i)
    to_boundary = ((i ^ j) >> level == 0) & np.where(i >> level & 1, j <= i, j > i)

    # In a loop, so that recomputing needs no barrier. Behind one, q has a second name, and XLA:GPU
    # (jax 0.11.2) can overwrite it under the first while it still reads it under the second.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_level(masks: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        segments, owned = masks
        factors = jnp.exp(_exact_einsum("it,...tc->...ic", segments, g))
        products = (jnp.matmul(x * factors, (k * factors).mT, precision=precision) for x in (k, q))
        return [jnp.where(owned, x, 0) for x in products]

    levels = jax.lax.map(one_level, (to_boundary.astype(np.float32), owned))
    a_kk, a_qk = (x.sum(0) for x in levels)
    return a_kk, a_qk + jnp.eye(size, dtype=jnp.float32) * (q * k).sum(-1)[..., None]
