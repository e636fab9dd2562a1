import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense_support import (
    DTYPE_PAIRS,
    WIDTHS,
    assert_survives_small_command_buffers,
    on_one_core,
    tile_heights,
    with_gradients,
)
from hypothesis import given
from hypothesis import strategies as st
from support import assert_bitwise_equal, assert_close, assert_matches_oracle

import jax_metal_ops as jmo
from jax_metal_ops.ops.cross_entropy import reference
from jax_metal_ops.ops.cross_entropy.samples import case
from jax_metal_ops.runtime.call import programs_of
from jax_metal_ops.runtime.device import APPLE, NVIDIA
from jax_metal_ops.runtime.target import Target


def test_matches_oracle(implementation, dtype):
    assert_matches_oracle(case(dtype, (3, 15), 40, 101, chunk_size=37), implementation)


def test_unaligned_float32_embedding_and_a_real_word_ignored(implementation):
    example = case("bfloat16", (37,), 13, 101, ignore_index=3, weight_dtype="float32")
    assert_matches_oracle(example, implementation)


def test_large_tiles_several_to_a_threadgroup(tiling):
    target = on_one_core(tiling)
    example = case("bfloat16", (65,), 8, 4201)
    assert max(tile_heights(example, target)) == (64 if target.device.mma == "simdgroup" else 128)
    assert_matches_oracle(example, target)


def test_splits_of_the_gradient_accumulate_over_chunks(implementation):
    assert_matches_oracle(case("float32", (5,), 8, 1100, chunk_size=512), implementation)


@pytest.mark.parametrize("stray", [-100, -1, 40, 2**31 - 1])
def test_tokens_without_a_target_reach_nothing(implementation, stray):
    example = case("float32")
    ignored = example.arrays["labels"] == -100
    assert ignored.any()
    losses, gradients = with_gradients(example, implementation, np.ones((2, 9), np.float32))
    assert not losses[ignored].any()
    assert not gradients["x"][ignored].any()

    spoilt_losses, spoilt_gradients = with_gradients(
        example,
        implementation,
        np.where(ignored, np.nan, 1).astype(np.float32),
        x=np.where(ignored[..., None], np.nan, example.arrays["x"]),
        labels=np.where(ignored, stray, example.arrays["labels"]),
    )
    expected = np.where(ignored & (stray != -100), np.nan, losses)
    np.testing.assert_array_equal(spoilt_losses, expected)
    assert_bitwise_equal(spoilt_gradients, gradients)


def test_nan_in_a_word_that_is_no_label_is_not_hidden(implementation):
    example = case("float32")
    embedding = example.arrays["embedding"].copy()
    embedding[39, 0] = np.nan
    losses = example.function(implementation)(
        {"embedding": embedding, "labels": np.zeros((2, 9), int)}
    )
    assert np.isnan(losses).all()


@pytest.mark.parametrize("add", [reference._in_one_pass, reference._in_two_passes])
def test_both_ways_to_sum_exponentials(add):
    """The pure-JAX form takes the first only on NVIDIA, where CI does not run."""
    logits = 30 * np.random.default_rng(0).normal(size=(6, 90)).astype(np.float32)
    logits[1], logits[2, :50], logits[3, 40:], logits[4, 7] = 2.0**20, -np.inf, -np.inf, np.nan
    sums = jnp.full(6, reference._LOWEST), jnp.zeros(6)
    for chunk in np.split(logits, [37, 80], axis=1):
        sums = jax.jit(add)(sums, chunk)
    row_max = logits.max(1)
    np.testing.assert_array_equal(np.delete(sums[0], 4), np.delete(row_max, 4))
    np.testing.assert_allclose(sums[1], np.exp(np.float64(logits.T) - row_max).sum(0), 1e-6)


def test_second_order_agrees_with_the_unfused_loss():
    """Across chunks, and with each logit tied with another."""
    rng = np.random.default_rng(0)
    x, half = rng.normal(size=(5, 8)).astype(np.float32), rng.normal(size=(10, 8))
    embedding, labels = np.float32(half.repeat(2, 0)), np.int32([0, 3, 8, 15, 19])

    def fused(x, embedding):
        return jmo.linear_cross_entropy(x, embedding, labels, chunk_size=8, implementation="xla")

    def unfused(x, embedding):
        logits = jnp.matmul(x, embedding.T, precision="highest")
        return -jax.nn.log_softmax(logits)[np.arange(5), labels]

    def hessian(losses):
        return jax.jit(jax.hessian(lambda *a: losses(*a).sum(), (0, 1)))(x, embedding)

    assert_close(hessian(fused), hessian(unfused))


def test_logits_far_past_float16(implementation):
    """Each token's four logits are equal: 2**20 for the first, and -2**20 for the second."""
    x, embedding = np.zeros((2, 8), np.float16), np.zeros((4, 8), np.float16)
    x[:, 0], embedding[:, 0], embedding[:, 1] = [1024, -1024], 1024, [1, 2, 3, 6]
    arrays = {"x": x, "embedding": embedding, "labels": np.int32([0, 3])}
    losses, gradients = with_gradients(case("float16"), implementation, jnp.ones(2), **arrays)
    assert_close(losses, np.log([4, 4]))
    np.testing.assert_array_equal(gradients["x"][:, :2], [[0, 2], [0, -3]])


@pytest.mark.parametrize("size", [2.0**-24, 2.0**20])
def test_float16_takes_cotangents_outside_its_range(implementation, size):
    """A mean over many tokens makes them tiny, and loss scaling makes them huge."""
    example = case("float16", weight_dtype="float32")
    ones = np.ones((2, 9), np.float32)
    _, expected = with_gradients(example, implementation, ones)
    _, gradients = with_gradients(example, implementation, size * ones)
    assert_close(gradients["embedding"] / size, expected["embedding"])


def test_float16_keeps_the_gradients_of_unlikely_words(implementation):
    """Every word but the first has a probability of about 2e-8, which float16 rounds to 0."""
    x, embedding = np.eye(1, 8, dtype=np.float16), 17.75 * np.eye(40, 8, dtype=np.float32)
    arrays = {"x": x, "embedding": embedding, "labels": np.int32([1])}
    _, gradients = with_gradients(case("float16"), implementation, jnp.ones(1), **arrays)
    assert_close(gradients["embedding"][2:, 0], np.full(38, np.exp(-17.75)), 4e-3)


def test_many_chunks_add_up_in_float32(implementation):
    """With equal logits, each of 64 chunks adds 1/512 to a gradient that starts near -1."""
    embedding = np.full((512, 8), 1 / 8, jnp.bfloat16)
    embedding[0] = 1
    arrays = {"x": np.zeros((1, 8), jnp.bfloat16), "embedding": embedding, "labels": np.int32([0])}
    example = case("bfloat16", chunk_size=8)
    _, gradients = with_gradients(example, implementation, jnp.ones(1), **arrays)
    assert_close(gradients["x"], np.full((1, 8), -7 / 8), 5e-3)


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (9, 0)])
def test_empty(implementation, tokens, width):
    example = case("float32", (tokens,), width)
    losses, gradients = with_gradients(example, implementation)
    assert_close(losses, np.where(example.arrays["labels"] == -100, 0, np.log(40)))
    assert not gradients["embedding"].any()


def test_command_buffers(target):
    assert_survives_small_command_buffers(case("float32", (200,), 72, 104, chunk_size=96), target)


def real_size_step(implementation):
    """Its logits would take 7.6 GiB."""

    def total(x, embedding, labels):
        return jmo.linear_cross_entropy(x, embedding, labels, implementation=implementation).sum()

    shapes = ((8192, 1024), "bfloat16"), ((248_320, 1024), "float32"), ((8192,), "int32")
    return jax.value_and_grad(total, (0, 1)), *(jax.ShapeDtypeStruct(*pair) for pair in shapes)


@pytest.mark.parametrize("device", [APPLE, NVIDIA], ids=["apple", "nvidia"])
def test_scratch_is_bounded_at_a_real_size(device):
    forward, backward = programs_of(*real_size_step(Target("emulator", device)))
    assert forward.scratch_size < 16 * 2**20
    assert backward.scratch_size < 160 * 2**20


def test_the_pure_jax_forms_memory_is_bounded_at_a_real_size():
    step, *shapes = real_size_step("xla")
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(step).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29


@given(DTYPE_PAIRS, st.integers(1, 90), WIDTHS, st.integers(1, 300), st.integers(1, 300))
def test_any_shape(implementation, dtypes, tokens, width, words, chunk_size):
    example = case(
        dtypes[0], (tokens,), width, words, chunk_size=chunk_size, weight_dtype=dtypes[1]
    )
    assert_matches_oracle(example, implementation)
    ignored = example.arrays["labels"][:, None] == -100
    spoilt = np.where(ignored, np.nan, example.arrays["x"]).astype(example.dtype)
    assert_bitwise_equal(
        with_gradients(example, implementation, x=spoilt), with_gradients(example, implementation)
    )


def test_refuses_bad_arguments():
    x, embedding, labels = jnp.ones((2, 3)), jnp.ones((5, 3)), jnp.zeros(2, int)
    with pytest.raises(ValueError, match=r"embedding must have shape \[V, E=3\], got \[3, 5\]"):
        jmo.linear_cross_entropy(x, embedding.T, labels)
    with pytest.raises(ValueError, match=r"embedding must have at least one row, got \[0, 3\]"):
        jmo.linear_cross_entropy(x, embedding[:0], labels)
    with pytest.raises(ValueError, match=r"labels must have shape \[2\], got \[1, 2\]"):
        jmo.linear_cross_entropy(x, embedding, labels[None])
    with pytest.raises(TypeError, match="linear_cross_entropy: labels must hold integers"):
        jmo.linear_cross_entropy(x, embedding, jnp.zeros(2))
    with pytest.raises(TypeError, match="ignore_index must be a Python integer, got None"):
        jmo.linear_cross_entropy(x, embedding, labels, ignore_index=None)
    with pytest.raises(ValueError, match="chunk_size must be at least 1, got 0"):
        jmo.linear_cross_entropy(x, embedding, labels, chunk_size=0)


def test_many_tokens_do_not_narrow_the_chunks():
    """Each chunk rereads x's whole gradient, so their number must not grow with the tokens."""

    def launches(tokens):
        def loss(x, embedding, labels):
            target = Target("emulator", APPLE, budget_microseconds=10**12)
            return jmo.linear_cross_entropy(x, embedding, labels, implementation=target).sum()

        x, table = (jax.ShapeDtypeStruct((n, 1024), jnp.bfloat16) for n in (tokens, 32768))
        labels = jax.ShapeDtypeStruct((tokens,), jnp.int32)
        return len(programs_of(jax.grad(loss), x, table, labels)[-1].dispatches)

    assert launches(81920) == launches(8192)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_weights_and_reductions(implementation, dtype, reduction):
    assert_matches_oracle(
        case(dtype, (3, 11), 24, 301, chunk_size=80, reduction=reduction), implementation
    )


def test_a_summed_loss_in_large_tiles(tiling):
    options = {"weight_dtype": jnp.float32, "reduction": "sum"}
    assert_matches_oracle(case(jnp.bfloat16, (130,), 13, 9000, **options), tiling)


def summed(implementation, labels, **options):
    def loss(x, embedding, weights):
        options.update(weights=weights, implementation=implementation)
        return jmo.linear_cross_entropy(x, embedding, labels, **{"reduction": "sum"} | options)

    return loss


def test_an_ignored_token_of_a_summed_loss_reaches_nothing(implementation):
    x, embedding, labels, weights = case(jnp.float32, (12,), reduction="sum").arrays.values()
    run = jax.jit(jax.value_and_grad(summed(implementation, labels), (0, 1, 2)))
    ignored = labels == -100
    spoilt = run(
        np.where(ignored[:, None], np.nan, x), embedding, np.where(ignored, np.nan, weights)
    )
    assert ignored.any()
    assert_bitwise_equal(spoilt, run(x, embedding, weights))
    nothing = jax.value_and_grad(summed(implementation, np.full(12, -100), reduction="mean"))
    assert not any(np.any(result) for result in nothing(x, embedding, weights))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_float16_takes_weights_outside_its_range(implementation, size):
    x, embedding, labels, weights = case(
        jnp.float16, weight_dtype=jnp.float32, reduction="sum"
    ).arrays.values()
    gradient = jax.jit(jax.grad(summed(implementation, labels), 1))
    weights = weights.astype(np.float32)
    assert_close(
        gradient(x, embedding, weights * size) / size, gradient(x, embedding, weights), 2e-3
    )


def test_a_summed_loss_under_vmap_has_one_gradient_of_the_embedding(target):
    x, embedding, labels, _ = case(jnp.float32, reduction="sum").arrays.values()

    def loss(embedding, x, labels):
        return jmo.linear_cross_entropy(
            x, embedding, labels, reduction="sum", implementation=target
        )

    mapped = jax.grad(lambda embedding: jax.vmap(loss, (None, 0, 0))(embedding, x, labels).sum())
    assert_close(mapped(embedding), jax.grad(loss)(embedding, x, labels))
    assert jmo.explain(mapped, embedding).dispatches == sum(
        len(p.dispatches) for p in programs_of(mapped, embedding)
    )


@pytest.mark.parametrize(
    ("argnums", "products", "most_bytes"), [(0, 2, 2**28), ((0, 1), 3, 1.1 * 2**30)]
)
def test_a_summed_loss_computes_its_logits_once(argnums, products, most_bytes):
    tokens, width, words = 8192, 1024, 248_320
    shapes = [jax.ShapeDtypeStruct((n, width), jnp.bfloat16) for n in (tokens, words)]
    loss = summed(Target("emulator", APPLE), np.zeros(tokens, np.int32))
    report = jmo.explain(jax.grad(loss, argnums), *shapes, None)
    assert report.gpu_flops == pytest.approx(products * 2 * tokens * width * words)
    assert report.scratch_bytes < most_bytes
