import jax
import numpy as np
import pytest
from flax import nnx
from nn.harness import build, jitted, weights_of
from support import assert_bitwise_equal, assert_close

from jax_metal_ops.models import HybridConfig, HybridLM, train, validation_loss

CONFIG = HybridConfig(vocab_size=8, hidden_size=16, mlp_size=16, mixers=["conv"])
CYCLE = np.arange(200) % 7
SMALL = {"batch_size": 4, "sequence_length": 10}


pytestmark = pytest.mark.usefixtures("on_xla")


def test_learns_a_cycle_and_compiles_its_step_once():
    traces = []

    class Counted(HybridLM):
        def loss(self, *arguments, **options):
            traces.append(None)
            return super().loss(*arguments, **options)

    model, seen = build(Counted, CONFIG), []
    nnx.update(model, jax.device_put(nnx.state(model)))
    earlier = jax.tree.leaves(nnx.state(model))
    text = bytes(CYCLE.tolist())
    reports = train(model, text, steps=40, learning_rate=0.03, on_step=seen.append, **SMALL).reports
    assert len(traces) == 1
    assert reports == seen
    assert [report.step for report in reports] == list(range(1, 41))
    rates = [reports[step - 1].learning_rate for step in (1, 4, 22, 40)]
    assert rates == pytest.approx([0.0075, 0.03, 0.0165, 0.003])
    assert reports[0].loss > 1.5
    assert validation_loss(model, CYCLE, **SMALL) < 0.1
    assert not any(weight.is_deleted() for weight in earlier)


def test_weight_decay_shrinks_a_weight_that_has_no_gradient():
    model = build(HybridLM, CONFIG)
    unused = weights_of(model)["embed"]["embedding"][7]
    train(model, CYCLE, steps=1, learning_rate=0.1, weight_decay=2, **SMALL)
    assert_close(weights_of(model)["embed"]["embedding"][7], 0.8 * unused)


def test_a_non_finite_step_stops_the_run_and_changes_no_weight():
    model = build(HybridLM, CONFIG)
    model.norm.scale = nnx.Param(np.full(16, np.inf, np.float32))
    before = weights_of(model)
    with pytest.raises(FloatingPointError, match="diverged at step 1: the loss is nan"):
        train(model, CYCLE, **SMALL)
    assert_bitwise_equal(weights_of(model), before)


def test_validation_reads_a_bounded_even_sample():
    model, tokens = build(HybridLM, CONFIG), np.random.default_rng(0).integers(8, size=90)
    windows = np.stack([tokens[start : start + 10] for start in (0, 20, 40, 60, 80)])
    expected = jitted(model, HybridLM.loss)(windows)
    assert_close(validation_loss(model, tokens, max_tokens=59, **SMALL), expected)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (CYCLE[:9], {}, r"at least sequence_length=10, got shape \[9\]"),
        (CYCLE + 2, {}, "tokens must be 0 to 7, got 8"),
        (CYCLE, {"steps": 0}, "steps must be at least 1"),
        (CYCLE, {"learning_rate": -1}, "learning_rate must be positive"),
        (CYCLE, {"sequence_length": 1}, "sequence_length must be at least 2"),
    ],
)
def test_refuses(tokens, options, message):
    with pytest.raises(ValueError, match=message):
        train(build(HybridLM, CONFIG), tokens, **SMALL | options)


def test_a_string_is_told_how_to_become_tokens():
    with pytest.raises(TypeError, match=r"such as text\.encode\(\), got str"):
        train(build(HybridLM, CONFIG), "some text " * 9, **SMALL)
