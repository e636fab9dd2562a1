"""Rows with few heads, which the recurrences scan in segments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_bitwise_equal, assert_matches_oracle

from jax_metal_ops.ops.delta_rule import samples as delta_rule
from jax_metal_ops.ops.delta_rule import segments
from jax_metal_ops.ops.gla import samples as gla
from jax_metal_ops.runtime.device import APPLE, NVIDIA
from jax_metal_ops.testing.compare import programs

# The state must outlast a segment, or a wrong map would not show.
SLOW = {"decay": 0.003}
IDS = np.repeat([[-1, 0, -1, 1, -1]], [70, 100, 3, 135, 9], axis=1)


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    for kind in ("simdgroup", "nvidia"):
        monkeypatch.setattr(segments.SHORTEST_SEGMENT, kind, 4)
    jax.clear_caches()
    yield
    jax.clear_caches()


def assert_split_and_right(case, target):
    for program in programs(case, target):
        assert "join_segments" in [dispatch.kernel.name for dispatch in program.dispatches]
    assert_matches_oracle(case, target)


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_delta_rule(tiling, per_channel):
    options = {"per_channel": per_channel, "max_beta": 0.3, **SLOW}
    assert_split_and_right(delta_rule.case(jnp.bfloat16, 1, 317, 2, 1, 72, 19, **options), tiling)


def test_documents_and_padding_across_segments(target):
    case = delta_rule.case(jnp.float32, 1, 317, 1, 1, 20, 16, segment_ids=IDS, max_beta=0.2, **SLOW)
    assert_split_and_right(case, target)


def test_linear_attention(target):
    assert_split_and_right(gla.case(jnp.float16, 2, 310, 1, 1, 16, 40, **SLOW), target)


def test_a_row_of_padding_keeps_its_state_bit_for_bit(target):
    case = delta_rule.case(jnp.float32, 1, 317, 1, 1, 20, 16, segment_ids=np.full((1, 317), -1))
    state = case.arrays["initial_state"]
    state[..., 0, :2] = -0.0, np.inf
    assert_bitwise_equal(case.function(target)({})[1], state)


@pytest.mark.parametrize(
    ("device", "groups", "count"),
    [(NVIDIA, 32, 5), (NVIDIA, 64, 1), (APPLE, 16, 7), (APPLE, 32, 1)],
)
def test_only_few_heads_are_split(device, groups, count):
    assert segments.split_rows(device, groups, 1024).count == count
