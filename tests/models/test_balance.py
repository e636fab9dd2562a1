import jax
import numpy as np
import pytest
from nn.harness import build, normal
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops import models, nn
from jax_metal_ops.runtime.device import APPLE
from jax_metal_ops.runtime.target import Target

CONFIG = models.HybridConfig(
    vocab_size=32, hidden_size=16, mlp_size=16, mixers=["conv"] * 2, mlps=["moe"] * 2, num_experts=8
)
IDS = np.random.default_rng(0).integers(32, size=(2, 9))


pytestmark = pytest.mark.usefixtures("on_xla")


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_it_follows_the_formula_and_leaves_out_padding(scoring):
    moe, x = build(nn.MoE, 8, 4, 6, 2, scoring=scoring), normal(1, 12, 8)
    logits = x[0, :9].astype(float) @ moe.router.kernel[...]
    scores = np.exp(logits) if scoring == "softmax" else 1 / (1 + np.exp(-logits))
    shares = np.bincount(np.argsort(-scores)[:, :2].ravel(), minlength=6) / 9
    expected = 6 * shares @ (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0)
    x[0, 9:] = np.nan
    assert_close(moe.balance_loss(x, np.array([[0] * 9 + [-1] * 3])), expected)


def test_remat_gives_the_same_gradient_in_one_submission():
    def gradient(model):
        return jax.grad(lambda model: sum(model.loss_and_balance(IDS)))(model)

    plain, recomputed = (build(models.HybridLM, CONFIG, remat=flag) for flag in (False, True))
    got, expected = (jax.tree.leaves(jax.jit(gradient)(model)) for model in (recomputed, plain))
    jax.tree.map(assert_close, got, expected)
    with jmo.default_implementation(Target("emulator", APPLE)):
        assert jmo.explain(jmo.jit(gradient), recomputed).submissions == 1


def test_training_with_it_evens_the_load_and_reports_the_plain_loss():
    def run(weight):
        model, tokens = build(models.HybridLM, CONFIG), np.arange(999) % 29
        options = {"steps": 30, "sequence_length": 16, "balance_loss": weight}
        return models.train(model, tokens, **options).reports

    weak, strong = run(1e-9), run(1)
    assert weak[0].loss == strong[0].loss
    # An even load gives 2.
    assert strong[-1].metrics["balance_loss"] - 2 < (weak[-1].metrics["balance_loss"] - 2) / 2
