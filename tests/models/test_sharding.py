"""Several devices give one device's results."""

import functools

import jax
import numpy as np
import pytest
from nn.harness import build, weights_of
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops.models import HybridConfig, HybridLM, train

# The embedding's 6 rows do not divide by 4, so it is split along its other axis.
CONFIG = HybridConfig(vocab_size=6, hidden_size=16, mlp_size=16, mixers=["attention"])
TOKENS = np.random.default_rng(0).integers(6, size=200)
OPTIONS = {"steps": 4, "batch_size": 8, "sequence_length": 10, "clip_norm": 0.1}


def run(config=CONFIG, implementation="xla", **options):
    model = build(HybridLM, config)
    with jax.default_device(jax.devices("cpu")[0]), jmo.default_implementation(implementation):
        reports = train(model, TOKENS, **OPTIONS | options).reports
    measures = [(r.loss, r.gradient_norm, r.validation_loss or 0) for r in reports]
    return np.array(measures), weights_of(model)


def four_devices():
    return jax.make_mesh((2, 2), ("hosts", "chips"), devices=jax.devices("cpu"))


@functools.cache
def alone():
    return run(validation_tokens=TOKENS[:50])


@pytest.mark.parametrize(
    "options", [{}, {"shard_weights": True, "batch_size": 4, "accumulation": 2}], ids=str
)
def test_four_devices_match_one(options):
    measures, weights = run(mesh=four_devices(), validation_tokens=TOKENS[:50], **options)
    np.testing.assert_allclose(measures[:, ::2], alone()[0][:, ::2], atol=1e-5, rtol=0)
    np.testing.assert_allclose(measures[:, 1], alone()[0][:, 1], rtol=1e-4)
    assert_close(weights["head"]["embedding"], alone()[1]["head"]["embedding"])


def test_fused_kernels_run_on_each_device(target):
    if target.executor == "cuda":
        pytest.skip("needs four devices of the executor's platform")
    config = HybridConfig(vocab_size=6, hidden_size=16, mlp_size=16, mixers=["conv"])
    split = {"shard_weights": True, "batch_size": 4, "accumulation": 2}
    measures, _ = run(config, target.executor, mesh=four_devices(), **split)
    np.testing.assert_allclose(measures, run(config)[0], rtol=1e-5)


def test_refuses():
    with pytest.raises(ValueError, match="batch_size must divide among the 4 devices, got 6"):
        run(mesh=four_devices(), batch_size=6)
    with pytest.raises(ValueError, match="shard_weights must be False without a mesh"):
        run(shard_weights=True)
