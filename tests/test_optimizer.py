import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops.testing.compare import normal

RNG = np.random.default_rng(0)
SHAPES = {"matrix": (12, 20), "norms": {"odd": (7,), "scalar": (), "empty": (0,)}}
PARAMS = jax.tree.map(
    lambda shape: normal(RNG, shape, np.float32), SHAPES, is_leaf=lambda x: isinstance(x, tuple)
)
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 1e-2, 10, 100)


def train(optimizer, params, steps=100):
    """On gradients that do not follow the parameters, so that rounding is not amplified."""

    def step(carry, number):
        params, state = carry
        gradients = jax.tree.map(
            lambda p: jnp.sin(3 * p + number // 9).astype(p.dtype) * (number % 4) / 9, initial
        )
        updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), None

    initial = params
    return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps))[0]


@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (1e-2, {}),
        (
            SCHEDULE,
            {
                "b1": 0.8,
                "b2": 0.95,
                "eps": 1e-4,
                "weight_decay": 0.3,
                "mask": {"matrix": True, "norms": False},
            },
        ),
        (SCHEDULE, {"weight_decay": 0.1, "mask": lambda p: jax.tree.map(lambda x: x.ndim == 1, p)}),
    ],
)
@pytest.mark.parametrize("clip_norm", [None, 2.0])
def test_matches_optax_over_100_steps(implementation, rate, options, clip_norm):
    ours = jmo.adamw(rate, **options, clip_norm=clip_norm, implementation=implementation)
    clip = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
    theirs = optax.chain(clip, optax.adamw(rate, **options))
    assert_close(train(ours, PARAMS)[0], train(theirs, PARAMS)[0], 1e-6)


# The longer one's norm takes three rounds of partial norms.
@pytest.mark.parametrize("length", [70001, 2**20 + 1])
def test_moments_are_float32_beside_bfloat16(implementation, length):
    params = {"long": normal(RNG, (length,), jnp.bfloat16)}
    optimizer = jmo.adamw(0.1, clip_norm=1, implementation=implementation)
    updates, state = optimizer.update(params, optimizer.init(params), params)
    assert (updates["long"].dtype, state.mu["long"].dtype) == (jnp.bfloat16, jnp.float32)
    exact = params["long"].astype(np.float64)
    assert_close(state.mu["long"], 0.1 * exact / np.linalg.norm(exact))


def test_clipping_shares_the_submission(target):
    optimizer = jmo.adamw(SCHEDULE, clip_norm=1, implementation=target)
    assert jmo.explain(optimizer.update, PARAMS, optimizer.init(PARAMS), PARAMS).submissions == 1


def test_refuses_bad_arguments():
    with pytest.raises(ValueError, match="adamw: b1 and b2 must be below 1"):
        jmo.adamw(0.1, b2=1)
    with pytest.raises(ValueError, match="adamw: clip_norm must be positive, got 0"):
        jmo.adamw(0.1, clip_norm=0)
    optimizer = jmo.adamw(0.1)
    with pytest.raises(ValueError, match="adamw: params must be passed to update"):
        optimizer.update(PARAMS, optimizer.init(PARAMS))
    with pytest.raises(ValueError, match=r"adamw: its gradient must have shape \[3\], got \[4\]"):
        optimizer.update(jnp.ones(4), optimizer.init(jnp.ones(3)), jnp.ones(3))
