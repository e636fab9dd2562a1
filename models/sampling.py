"""Chooses each row's next token from its logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Sampler:
    """Greedy at temperature 0. Otherwise the temperature applies, then `top_k`, then `top_p`."""

    temperature: float
    top_k: int | None
    top_p: float | None

    def __call__(self, logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Tokens [B] for logits [B,V], and their log-probabilities under the model itself."""
        log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
        tokens = self._draw(log_probs, key) if self.temperature else log_probs.argmax(axis=1)
        tokens = tokens.astype(jnp.int32)
        return tokens, jnp.take_along_axis(log_probs, tokens[:, None], axis=1)[:, 0]

    def at(
        self, logits: jax.Array, key: jax.Array, indices: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The same for logits [B,T,V]. A draw's noise depends only on its row and its index [B,T].

        So a token is the same whether it is drawn alone or with its neighbours.
        """
        if not self.temperature:
            tokens, log_probs = self(logits.reshape(indices.size, -1), key)
            return tokens.reshape(indices.shape), log_probs.reshape(indices.shape)

        def one(logits: jax.Array, index: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            own_key = jax.random.fold_in(jax.random.fold_in(key, row), index)
            tokens, log_probs = self(logits[None], own_key)
            return tokens[0], log_probs[0]

        return jax.vmap(jax.vmap(one, (0, 0, None)))(logits, indices, jnp.arange(len(logits)))

    def _draw(self, log_probs: jax.Array, key: jax.Array) -> jax.Array:
        # The best is made zero, so that no temperature can overflow it.
        gaps = log_probs - log_probs.max(axis=1, keepdims=True)
        scores = jnp.where(gaps == 0, 0, gaps / self.temperature)
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, scores)
        scores, candidates = jax.lax.top_k(
            scores, min(self.top_k or scores.shape[1], scores.shape[1])
        )
        if self.top_p is not None:
            shares = jax.nn.softmax(scores)
            scores = jnp.where(shares.cumsum(axis=1) - shares < self.top_p, scores, -jnp.inf)
        places = jax.random.categorical(key, scores)
        return jnp.take_along_axis(candidates, places[:, None], axis=1)[:, 0]
