"""Wide heads, whose dQ comes from a dS that the dK and dV kernel has materialised."""

import functools

import jax
import jax.numpy as jnp
import pytest
from attention_support import (
    assert_padding_is_never_used,
    cases,
    documents,
    pull_back,
    random_cotangents,
    real_and_visible,
    with_term_sizes,
)
from hypothesis import given
from support import assert_bitwise_equal, assert_close, assert_matches_oracle

import jax_metal_ops as jmo
from jax_metal_ops.ops.attention import tiles as attention_tiles
from jax_metal_ops.ops.attention.samples import case
from jax_metal_ops.runtime.call import programs_of
from jax_metal_ops.runtime.device import APPLE, NVIDIA
from jax_metal_ops.runtime.target import Target

DQ_FROM_DS = "attention_backward_dq_from_ds"
IDS = [documents((-1, 3), (5, 40), (-1, 2), (5, 30), (-1, 37), (2, 33), (-1, 5))]


def launched(program):
    return [dispatch.kernel.name for dispatch in program.dispatches]


def backward_program(device, batch, length, heads, width, **options):
    def gradients(*inputs):
        target = Target("cuda" if device == NVIDIA else "metal", device)
        attend = functools.partial(jmo.dot_product_attention, implementation=target, **options)
        out, transpose = jax.vjp(attend, *inputs)
        return transpose(out)

    query, key = (jax.ShapeDtypeStruct((batch, length, n, width), jnp.bfloat16) for n in heads)
    return programs_of(gradients, query, key, key)[-1]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "segment_ids": IDS, "key_value_seq_lengths": [139]},
        {"is_causal": True, "key_length": 70, "query_seq_lengths": [141]},
        {"is_causal": True, "key_length": 170, "query_offset": [19]},
        {"local_window_size": (21, 40), "segment_ids": IDS, "sinks": True},
        {"is_causal": True, "causal_block_size": 40, "softcap": 3.0},
        {"length": 270, "key_length": 21},
    ],
    ids=["packed", "more queries than keys", "offset", "window", "blocks", "split queries"],
)
def test_masks(tiling, options):
    masked = case(jnp.bfloat16, **{"length": 150, "width": 128, **options})
    real, _ = real_and_visible(masked)
    assert_matches_oracle(masked, tiling)
    assert_padding_is_never_used(masked, tiling, real)


@given(drawn=cases(widths=(128, 250), without=("bias", "mask", "group_ids")))
def test_random_options(target, drawn):
    real, visible = real_and_visible(drawn)
    assert_matches_oracle(with_term_sizes(drawn, visible), target)
    assert_padding_is_never_used(drawn, target, real)


def test_head_slices_change_no_bit(target, monkeypatch):
    """Six KV heads run in two slices. The second finds the first's dS still in the workspace."""
    rows = case(jnp.bfloat16, 3, 40, (4, 2), 128, is_causal=True, query_seq_lengths=[40, 33, 9])
    cotangents = random_cotangents(rows.function(target), rows.variables)

    def run():
        gradients = functools.partial(pull_back, rows.function(target), rows.variables)
        slices = launched(programs_of(gradients, cotangents)[-1]).count(DQ_FROM_DS)
        return slices, jax.jit(gradients)(cotangents)

    one, whole = run()
    kv_head_bytes = 2 * 6 * 512
    monkeypatch.setattr(attention_tiles.MAX_DS_BYTES, target.device.mma, 4 * kv_head_bytes)
    monkeypatch.setattr(attention_tiles.BUSY_KEYS, target.device.mma, 1)
    jax.clear_caches()
    several, in_slices = run()
    assert (one, several) == (1, 2)
    assert_bitwise_equal(in_slices, whole)


def test_the_queries_gradient_alone_is_the_same(target):
    wide = case(jnp.float32, 1, 50, width=128, is_causal=True)
    function = wide.function(target)
    cotangents = random_cotangents(function, wide.variables)

    def of_query(query):
        return function({**wide.variables, "query": query})

    alone = functools.partial(pull_back, of_query, wide.variables["query"])
    together = functools.partial(pull_back, function, wide.variables)
    assert DQ_FROM_DS not in launched(programs_of(alone, cotangents)[-1])
    assert DQ_FROM_DS in launched(programs_of(together, cotangents)[-1])
    assert_close(jax.jit(alone)(cotangents)[1], jax.jit(together)(cotangents)[1]["query"])


@pytest.mark.parametrize("device", [APPLE, NVIDIA], ids=["apple", "nvidia"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_scratch_is_bounded(device, is_causal):
    materialised_somewhere = False
    for batch, length in [(1, 512), (1, 4096), (4, 4096), (64, 4096), (8, 16384), (1, 1 << 17)]:
        program = backward_program(device, batch, length, (16, 4), 128, is_causal=is_causal)
        queries = batch * length * 16 * 128 * 2
        if DQ_FROM_DS in launched(program):
            materialised_somewhere = True
            # Beside it are lse, delta and, if there are few keys, the split-K slices of dK and dV.
            others = queries // 16 + (64 << 20)
            bound = min(8.2 * queries, attention_tiles.MAX_DS_BYTES[device])
            assert program.scratch_size <= bound + others
        else:
            assert length >= 4096
    assert materialised_somewhere


def test_a_tuning_label_chooses_its_tiles():
    label = (
        "rows=32 simdgroups=4 bc=32 result_columns=128 register_columns=64 stages=2"
        " resident_groups=2 accumulators=1 swizzled=False"
    )
    tuned = (("attention-128 dq_from_ds, 16-bit", label),)
    default, chosen = (
        attention_tiles.choose_tiles(NVIDIA, "dq_from_ds", 128, 2, False, x) for x in ((), tuned)
    )
    assert (default.bc, chosen.bc) == (64, 32)
