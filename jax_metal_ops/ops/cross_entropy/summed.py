"""The launches for a summed loss, whose forward pass forms the gradients by chunks of tokens."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_metal_ops._sizes import ceil_div, round_up
from jax_metal_ops.ops.cross_entropy.plan import Loss
from jax_metal_ops.ops.gemm import GemmOperand, front, reduce_split_k
from jax_metal_ops.ops.launch import gradient_buffers
from jax_metal_ops.ops.packed.array import Weights
from jax_metal_ops.runtime.op import Gradients
from jax_metal_ops.runtime.plan import Buffer, Plan
from jax_metal_ops.runtime.shader import Shader

_THREADS = 256
# How many logits a chunk holds by default, and its fewest tokens. Each chunk rereads the embedding
# and, if that trains, its float32 gradient too, which then takes longer chunks to hide.
_CHUNK_LOGITS, _FEWEST_TOKENS, _FEWEST_TOKENS_TO_TRAIN = 2**26, 256, 2048


def _chunk_tokens(tokens: int, words: int, chunk_size: int | None, trains_words: bool) -> int:
    if chunk_size is not None:
        return min(max(tokens * chunk_size // words // 8 * 8, 8), tokens)
    fewest = _FEWEST_TOKENS_TO_TRAIN if trains_words else _FEWEST_TOKENS
    chunks = ceil_div(tokens, max(_CHUNK_LOGITS // words, fewest))
    return min(round_up(ceil_div(tokens, chunks), 128), tokens)


def _launch(loss: Loss, kernel: str, groups: int, strip: int = 8, **arguments: Any) -> None:
    loss.planner.plan.launch(
        Shader("cross_entropy/summed", T=loss.x.dtype, STRIP=strip, THREADS=_THREADS),
        kernel,
        groups=groups,
        threads=_THREADS,
        labels=loss.labels,
        vocabulary=loss.vocabulary,
        **arguments,
    )


def forward(
    plan: Plan,
    needs: frozenset[str],
    *,
    x: jax.Array,
    embedding: Weights,
    labels: jax.Array,
    weights: jax.Array,
    ignore_index: int,
    chunk_size: int | None,
) -> tuple[Buffer, dict[str, Buffer]]:
    """Saves the float32 gradients, as they are for a cotangent of 1."""
    loss, tokens = Loss.of(plan, x, embedding, labels, ignore_index), labels.size
    shapes = {"x": loss.x.shape, "embedding": embedding.shape, "weights": (tokens,)}
    saved = {
        name: plan.output(shape, np.float32) for name, shape in shapes.items() if name in needs
    }
    total, losses = plan.output((), np.float32), plan.scratch((tokens,), np.float32)
    if needs - {"weights"}:
        step = _chunk_tokens(tokens, embedding.shape[0], chunk_size, "embedding" in needs)
        _with_gradients(loss, weights, step, losses, saved.get("x"), saved.get("embedding"))
    else:
        loss.each_token(losses, plan.scratch((tokens, 2), np.float32))
    d_weights = saved.get("weights") or plan.scratch((tokens,), np.float32)
    _launch(
        loss,
        "weighted_total",
        1,
        losses=losses,
        weights=weights,
        total=total,
        d_weights=d_weights,
        tokens=tokens,
    )
    return total, saved


def _with_gradients(
    loss: Loss,
    weights: jax.Array,
    step: int,
    losses: Buffer,
    d_x: Buffer | None,
    d_embedding: Buffer | None,
) -> None:
    planner, plan = loss.planner, loss.planner.plan
    (tokens, width), words = loss.x.shape, loss.embedding.shape[0]
    (tiling, _), stride = planner.tile(step, words), round_up(words, 8)
    terms = plan.scratch((step, stride), loss.x.dtype)
    handed_over = {
        "strips": plan.scratch((step, ceil_div(words, tiling.simd_columns), 2), np.float32),
        "label_logits": plan.scratch((step,), np.float32),
        "stride": stride,
    }
    scale, cleared = loss.gradient_scale(weights), loss.cleared_x() if d_embedding else loss.x
    for first in range(0, tokens, step):
        rows = first, first + step
        chunk = dataclasses.replace(loss, x=loss.x.rows(*rows), labels=loss.labels.rows(*rows))
        d_logits = front(terms, count := chunk.labels.size, stride)
        groups = tiling.count(count, words)
        chunk.over_logits(
            "exponentials",
            0,
            loss.embedding,
            tiling=tiling,
            groups=groups,
            terms=d_logits,
            **handed_over,
        )
        _launch(
            chunk,
            "terms_to_gradients",
            count,
            tiling.simd_columns,
            terms=d_logits,
            weights=plan.input(weights).reshape(tokens).rows(*rows),
            scale=scale,
            losses=losses.rows(*rows),
            **handed_over,
        )
        if d_x:
            planner.multiply(
                d_x.rows(*rows), GemmOperand(d_logits), GemmOperand(loss.embedding), scale=scale
            )
        if d_embedding:
            planner.multiply_parts(
                d_embedding.reshape(1, words, width),
                planner.tile(words, width)[0],
                GemmOperand(d_logits).T,
                GemmOperand(cleared.rows(*rows)),
                scale=scale,
                accumulate=first > 0,
            )


def backward(
    plan: Plan,
    needs: frozenset[str],
    total: jax.Array,
    saved: dict[str, jax.Array],
    d_total: jax.Array,
    **inputs: Any,
) -> Gradients:
    gradients = gradient_buffers(plan, needs, **{name: inputs[name] for name in saved})
    for name, gradient in gradients.items():
        assert gradient is not None
        reduce_split_k(plan, gradient, plan.input(saved[name]).reshape(1, gradient.size), d_total)
    return gradients
