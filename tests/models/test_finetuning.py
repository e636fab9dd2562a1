import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_tokenizer
from flax import nnx
from nn.harness import build, jitted, weights_of
from support import assert_bitwise_equal

import jax_metal_ops as jmo
from jax_metal_ops import models
from jax_metal_ops.models import HybridConfig, HybridLM, evaluate, finetune
from jax_metal_ops.models.compiling import fused_for_implementation
from jax_metal_ops.models.training.config import TrainConfig
from jax_metal_ops.models.training.loss import Loss
from jax_metal_ops.models.training.sharding import Sharding
from jax_metal_ops.models.training.step import Step
from jax_metal_ops.models.training.tasks import DataWarning
from jax_metal_ops.models.training.text_objectives import Batch, NextToken


def chat(question, answer):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


# Answers of very different lengths, so that a mean of means would show.
CHATS = [chat("q" * (20 - 2 * n), "ab" * n) for n in range(1, 11)]


pytestmark = pytest.mark.usefixtures("on_xla")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return models.load_tokenizer(tiny_tokenizer.write(tmp_path_factory.mktemp("tokenizer")))


def tiny(mixers=("conv",), vocab_size=320, **options):
    config = HybridConfig(vocab_size=vocab_size, hidden_size=16, mlp_size=16, mixers=mixers)
    return build(HybridLM, config, **options)


def test_evaluate_is_the_mean_over_the_assistants_tokens_of_separate_documents(tokenizer):
    model, losses = tiny(), []
    logits_of = jitted(model, lambda model, ids: jax.nn.log_softmax(model(ids))[0])
    for record in CHATS:
        ids, mask = tokenizer.encode_chat(record["messages"])
        scores = np.asarray(logits_of(np.resize(ids, (1, 80))))
        losses += [-scores[t - 1, ids[t]] for t in np.flatnonzero(mask)]
    with pytest.warns(DataWarning, match="skipped 1 example longer than 128 tokens .*record 11"):
        data = [*CHATS, chat("x" * 200, "y")]
        result = evaluate(model, tokenizer, data, batch_size=3, sequence_length=128)
    assert (result.targets, result.examples, result.skipped) == (len(losses), 10, 1)
    assert result.loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(result.loss))


def test_accumulation_and_remat_give_the_steps_of_one_large_batch(tokenizer):
    options = {"epochs": 2, "sequence_length": 64, "learning_rate": 0.01, "validation_fraction": 0}
    measures = []
    for split in ({"batch_size": 6, "remat": False}, {"batch_size": 2, "accumulation": 3}):
        model = tiny()
        reports = finetune(model, tokenizer, CHATS, **options, **split).reports
        measures.append([(report.loss, report.gradient_norm) for report in reports])
        assert not model.remat
    # Ten rows: a whole step and a part of one in each epoch.
    assert len(measures[0]) == 4
    np.testing.assert_allclose(*measures, rtol=1e-5)


def test_an_adapter_learns_and_its_frozen_weights_stay(tokenizer, tmp_path, monkeypatch):
    model, pins, starts = tiny(), [], []
    frozen = jax.tree.leaves(nnx.state(model))
    models.add_lora(model, rank=4)
    monkeypatch.setattr(
        models.training.trainer, "pinned", lambda tree: pins.append(tree) or jmo.pinned(tree)
    )
    options = {"steps": 12, "learning_rate": 0.03, "validate_every": 5, "out": tmp_path}
    history = finetune(model, tokenizer, CHATS, on_start=starts.append, **options)
    assert (starts[0].training.examples, starts[0].validation.examples) == (9, 1)
    checks = {r.step: r.validation_loss for r in history.reports if r.validation_loss}
    assert list(checks) == [5, 10, 12] and checks[12] < history.initial_validation_loss - 0.1
    assert_bitwise_equal(jax.tree.leaves(nnx.state(model, nnx.Not(models.LoRAParam))), frozen)
    assert_bitwise_equal(pins, [frozen])

    assert finetune(model, tokenizer, CHATS, resume=True, **options) == history
    with pytest.raises(ValueError, match=r"data was 9 examples .* and is now 9 examples"):
        finetune(model, tokenizer, [*CHATS[:-1], chat("a", "b")], resume=True, **options)
    model.norm.scale = nnx.Param(np.ones(16, np.float32))
    with pytest.raises(ValueError, match="the frozen model was checksum"):
        finetune(model, tokenizer, CHATS, resume=True, **options)


def test_updates_too_small_for_bfloat16_add_up_in_the_master_weights(tokenizer):
    model, starts = tiny(param_dtype=jnp.bfloat16), []
    # The numbers next to 3 are 0.016 away, and a step moves it by about 0.002 at most.
    model.norm.scale = nnx.Param(np.full(16, 3, jnp.bfloat16))
    finetune(model, tokenizer, ["ab" * 100], steps=30, learning_rate=2e-3, on_start=starts.append)
    assert {weight.dtype.name for weight in jax.tree.leaves(nnx.state(model))} == {"bfloat16"}
    assert (weights_of(model)["norm"]["scale"] != 3).mean() > 0.5
    # The end of a single text is held out, and every token but the first is a target once.
    targets = starts[0].training.targets, starts[0].validation.targets
    assert sum(targets) == len(tokenizer.encode("ab" * 100)) and targets[1] == sum(targets) // 10


def test_a_lora_step_is_one_submission_and_computes_no_frozen_gradient(target):
    if target.executor == "cuda":
        pytest.skip("NVIDIA's steps are not fused")
    batch, number = Batch(*np.ones((3, 2, 64), np.int32)), np.float32(1)

    def explain(model):
        loss = Loss(model, NextToken(), Sharding())
        step = Step(loss, TrainConfig(steps=1, batch_size=2))
        state = jax.eval_shape(step.start, loss.partition.weights)
        fused = fused_for_implementation(step.whole, (0,))
        return jmo.explain(fused, state, loss.frozen, batch, number), state

    with jmo.default_implementation(target.executor):
        model = tiny(("gdn", "attention"), remat=True)
        full, _ = explain(model)
        models.add_lora(model, rank=1)
        lora, state = explain(model)
    assert (full.submissions, lora.submissions) == (1, 1)
    assert all(1 in weight.shape for weight in state.weights)
    # The head's gradient alone is this many operations.
    assert lora.gpu_flops < full.gpu_flops - 2 * 128 * 16 * 320


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1, "epochs": 1}, "epochs must be None when steps is given"),
        ({"validation_fraction": 1}, "validation_fraction must be below 1"),
        ({"steps": 2, "warmup_steps": 3}, "warmup_steps must be 0 to 2, got 3"),
        ({"resume": True}, "resume needs out"),
        (
            {"sequence_length": 8, "overlong": "skip"},
            "no example is left: skipped 10 examples longer than 8",
        ),
        ({"vocab_size": 8}, "record 1: token .* is outside the model's vocabulary of 8"),
    ],
)
def test_refuses(tokenizer, options, message):
    model = tiny(vocab_size=options.pop("vocab_size", 320))
    with pytest.raises(ValueError, match=message):
        finetune(model, tokenizer, CHATS, **options)
