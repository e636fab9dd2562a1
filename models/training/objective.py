"""What a run minimises. A new objective is a subclass of `Objective` with a `loss`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_metal_ops.models.lora import LoRAParam
from jax_metal_ops.models.model import HybridLM
from jax_metal_ops.nn.lora import adapters
from jax_metal_ops.nn.moe import MoE
from jax_metal_ops.nn.settings import Settings
from jax_metal_ops.nn.weights import modules_of

# The sum of a batch's losses, the weight to divide it by, and the metrics.
LossTerms = tuple[jax.Array, Any, dict[str, Any]]


class Objective(nnx.Module):
    """A loss. Any model or array that it holds, such as a reference model, stays frozen.

    A batch is any pytree of arrays whose first axis is the rows.
    """

    def loss(self, model: HybridLM, batch: Any) -> LossTerms:
        """The sum of the batch's losses, their total weight, and metrics by name.

        A step minimises the sum over all its batches and devices, divided by their weight. A
        metric is a sum that is divided in the same way, or a pair of a sum and its own weight.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(model, batch)")

    def prepare(self, batch: Any, rng: np.random.Generator) -> Any:
        """Turns a source's batch into that of `loss`, on the host. Noise is drawn here."""
        return batch

    def count_tokens(self, batch: Any) -> int:
        """For the reported speed. By default it is the size of the batch's first array."""
        return jax.tree.leaves(batch)[0].size

    def chance_loss(self, model: HybridLM) -> float:
        """The loss of a uniform guess. If it is infinite, no finite loss counts as divergence."""
        return math.inf

    def settings(self) -> dict[str, Any]:
        """What a resumed run must share: by default, the name and the public plain attributes."""
        return {"objective": getattr(self, "name", type(self).__name__)} | {
            f"the objective's {name}": value
            for name, value in vars(self).items()
            if name[0] != "_" and isinstance(value, int | float | str)
        }


class OnTokens(Objective):
    """An objective on each token's cross-entropy, to which experts' load balancing can be added."""

    # Set only where it is used, so that other runs' settings do not hold it.
    balance_loss = 0.0

    def count_tokens(self, batch: Any) -> int:
        ids = batch.segment_ids
        return batch.input_ids.size if ids is None else int((ids >= 0).sum())

    def balance_experts(self, check: Settings, model: HybridLM, coefficient: float) -> None:
        if check.number("balance_loss", coefficient, 0):
            if not modules_of(model, MoE):
                check.refuse("balance_loss", "be 0 for a model with no experts", coefficient)
            self.balance_loss = float(coefficient)

    def token_losses(self, model: HybridLM, batch: Any, reduction: str) -> tuple[jax.Array, Any]:
        """`model.loss`, and what `balanced` takes."""
        if self.balance_loss:
            return model.loss_and_balance(*_rows_of(batch), reduction)
        return model.loss(*_rows_of(batch), reduction), None

    def balanced(self, terms: LossTerms, balance: jax.Array | None) -> LossTerms:
        """Only the gradient changes, so that runs with and without it report the same loss."""
        if balance is None:
            return terms
        total, weight, metrics = terms
        total += self.balance_loss * weight * (balance - jax.lax.stop_gradient(balance))
        return total, weight, metrics | {"balance_loss": weight * balance}


class NearReference(OnTokens):
    """`beta` holds the model near a reference: its base under an adapter, or else its start."""

    def __init__(self, model: HybridLM, beta: float) -> None:
        if beta and adapters(model) and model.origin and model.origin.replaced:
            raise ValueError(
                f"the adapter replaced the base model's {min(model.origin.replaced)}, so the base "
                "cannot be the reference: merge the adapter, and train that model"
            )
        self.beta = beta
        # The copy shares the model's arrays, which no step consumes.
        self.reference = nnx.data(nnx.clone(model) if beta and not adapters(model) else None)

    def reference_losses(self, model: HybridLM, batch: Any) -> jax.Array:
        reference = without_adapter(model) if self.reference is None else self.reference
        return jax.lax.stop_gradient(reference.loss(*_rows_of(batch), "none"))


def _rows_of(batch: Any) -> tuple[Any, Any, Any]:
    return batch.input_ids, batch.segment_ids, batch.loss_mask


def without_adapter(model: HybridLM) -> HybridLM:
    """The base model, as a reference that takes no more memory. It shares the frozen weights."""
    graph, adapter, *base = nnx.split(model, LoRAParam, ...)
    return nnx.merge(graph, jax.tree.map(jnp.zeros_like, adapter), *base)
