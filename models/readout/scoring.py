"""Answers a row of questions in one pass: each option's probability, and the loss to train it."""

import jax
import jax.numpy as jnp

from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.models.readout.rows import QuestionRows
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.ops.cross_entropy.api import REDUCTIONS
from jax_metal_ops.ops.gather_rows import gather_rows

LOWEST_TEMPERATURE = 1e-6
# Stands for padding. With -inf, a question that is all padding would give NaN gradients.
_NO_LOGIT = -1e30


def option_log_probs(model: HybridLM, rows: QuestionRows, temperature: float = 1.0) -> jax.Array:
    """The log-probability of each question's options: float32 [B,Q,O], and -inf for padding.

    An option's logit is that of its best spelling at the question's slot. Only those tokens' rows
    of the head are read, so the cost does not grow with the vocabulary. A slot past the row's end,
    or a token past the vocabulary's, gives NaN.
    """
    return _log_probs(Settings("option_log_probs"), model, rows, temperature)


def readout_loss(model: HybridLM, rows: QuestionRows, reduction: str = "mean") -> jax.Array:
    """The cross-entropy, over its options, of each question that has an answer.

    Args:
        reduction: "mean" over those questions (0 with none), "sum", or "none" for [B,Q], which is
            0 where there is no answer. An answer that is not one of the options gives infinity.
    """
    check = Settings("readout_loss")
    check.one_of("reduction", reduction, REDUCTIONS)
    log_probs = _log_probs(check, model, rows, 1.0)
    answers = check.integers("rows.answers", rows.answers, "B Q")
    is_right = answers[..., None] == jnp.arange(log_probs.shape[-1])
    losses = jnp.where(is_right, -log_probs, 0).sum(axis=-1)
    losses = jnp.where(answers < log_probs.shape[-1], losses, jnp.inf)
    if reduction == "none":
        return losses
    return losses.sum() / (jnp.maximum((answers >= 0).sum(), 1) if reduction == "mean" else 1)


def _log_probs(
    check: Settings, model: HybridLM, rows: QuestionRows, temperature: float
) -> jax.Array:
    if not isinstance(rows, QuestionRows):
        check.refuse("rows", "be QuestionRows", type(rows).__name__, TypeError)
    temperature = check.number("temperature", temperature, LOWEST_TEMPERATURE)
    input_ids = check.integers("rows.input_ids", rows.input_ids, "B T")
    group_ids = check.integers("rows.group_ids", rows.group_ids, "B T")
    slots = check.integers("rows.slots", rows.slots, "B Q")
    spellings = check.integers("rows.spellings", rows.spellings, "B Q O S")

    hidden = model.hidden_states(input_ids, jnp.minimum(group_ids, 0), group_ids=group_ids)
    batch, length, width = hidden.shape
    places = jnp.arange(batch)[:, None] * length + jnp.maximum(slots, 0)
    # A slot past its row's end must not read the next row.
    places = jnp.where(slots < length, places, batch * length)
    at_slots = gather_rows(hidden.reshape(batch * length, width), places).astype(jnp.float32)
    heads = model.output_table(jnp.maximum(spellings, 0)).astype(jnp.float32)
    logits = (at_slots[:, :, None, None] * heads).sum(axis=-1) * (1 / temperature)

    is_spelled = (spellings >= 0) & (slots >= 0)[..., None, None]
    best = jnp.where(is_spelled, logits, _NO_LOGIT).max(axis=-1)
    return jnp.where(is_spelled.any(axis=-1), jax.nn.log_softmax(best), -jnp.inf)
