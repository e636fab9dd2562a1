"""DPO and GRPO: their records, their losses by the papers' formulas, and whole runs."""

import dataclasses
import json
import os
import sys

import jax
import numpy as np
import pytest
import tiny_tokenizer
from checkpoints.folders import FIXTURES
from flax import nnx
from nn.harness import build
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops import models
from jax_metal_ops.models import HybridConfig, HybridLM
from jax_metal_ops.models.data.preferences import read_pairs, read_prompts
from jax_metal_ops.models.training.dpo import DPO
from jax_metal_ops.models.training.grpo import GRPO, Samples, advantages_of
from jax_metal_ops.models.training.rewards import Reward
from jax_metal_ops.models.training.tasks import DataWarning, side_by_side
from jax_metal_ops.runtime.device import APPLE
from jax_metal_ops.runtime.target import Target

CONFIG = HybridConfig(vocab_size=128, hidden_size=32, mlp_size=32, mixers=["conv"])
PAIRS = [{"prompt": f"is {n}?", "chosen": "yes" + "!" * n, "rejected": "no"} for n in range(10)]
PROMPTS = [{"prompt": f"say {n}", "least": 0.0} for n in range(4)]
GRPO_RUN = {"objective": "grpo", "num_generations": 4, "max_new_tokens": 4, "batch_size": 4}


def turn(role, content):
    return {"role": role, "content": content}


def capitals(prompts, completions, least, **_):
    return [x + sum(map(str.isupper, text)) for x, text in zip(least, completions, strict=True)]


pytestmark = pytest.mark.usefixtures("on_xla")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return models.load_tokenizer(tiny_tokenizer.write(tmp_path_factory.mktemp("tokenizer")))


def tiny(kind="full"):
    model = jax.tree.map(jax.numpy.asarray, build(HybridLM, CONFIG))
    if kind == "qlora":
        models.quantize_model(model, bits=4, group_size=32)
    if kind != "full":
        models.add_lora(model, 4, rngs=nnx.Rngs(0))
    return model


ASKED, YES, NO = turn("user", "a"), turn("assistant", "yes"), turn("assistant", "no")


@pytest.mark.parametrize(
    "record",
    [
        {"Prompt": "a", "Chosen": "yes", "Rejected": "no", "score": 3},
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"prompt": "a", "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "a", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]},
        {"prompt": json.dumps([ASKED]), "chosen": json.dumps([YES]), "rejected": json.dumps([NO])},
        {"prompt": "a", "chosen": repr([ASKED, YES]), "rejected": str(np.array([ASKED, NO]))},
    ],
)
def test_every_form_of_a_pair_gives_its_two_conversations(record, tokenizer):
    (pair,) = read_pairs([record], tokenizer)
    for text, answer in zip(pair, (YES, NO), strict=True):
        assert (text.ids.tolist(), text.loss_mask.tolist()) == tokenizer.encode_chat(
            [ASKED, answer]
        )


def test_only_the_turns_that_differ_are_compared(tokenizer):
    shared = [ASKED, turn("assistant", "earlier"), ASKED]
    (pair,) = read_pairs([{"chosen": [*shared, YES], "rejected": [*shared, NO]}], tokenizer)
    assert tokenizer.decode(pair.chosen.ids[pair.chosen.loss_mask]) == "yes<|im_end|>"


@pytest.mark.parametrize(
    ("read", "record", "message"),
    [
        (read_pairs, {"prompt": "a", "chosen": "b"}, "needs 'rejected'; got the keys"),
        (read_pairs, {"chosen": "a", "rejected": "b"}, "needs 'prompt'"),
        (read_pairs, PAIRS[0] | {"context": "more"}, "'context' would be ignored"),
        (read_pairs, "text", "this is plain text"),
        (read_pairs, {"chosen": [ASKED, YES], "rejected": [turn("user", "b"), NO]}, "differ"),
        (read_pairs, {"prompt": "b", "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, "whole"),
        (read_pairs, {"chosen": [turn("system", "b"), YES], "rejected": [NO]}, "whole"),
        (read_prompts, {"question": "a"}, "needs 'prompt'"),
        (read_prompts, {"prompt": " "}, "the prompt is empty"),
        (read_prompts, {"prompt": [ASKED, YES]}, "ends with the assistant's turn"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(read, record, message, tokenizer):
    with pytest.raises(ValueError, match=f"record 1: .*{message}"):
        read([record], tokenizer)


def log_probs(model, text):
    logits = jax.nn.log_softmax(model(text.ids[None]))[0, :-1]
    return logits[np.arange(len(logits)), text.ids[1:]][np.flatnonzero(text.loss_mask[1:])]


def test_the_losses_and_gradients_follow_the_formulas(tokenizer):
    reference, pairs = tiny(), read_pairs(PAIRS[:2], tokenizer)
    model, texts = jax.tree.map(lambda x: 1.1 * x, reference), [pair.chosen for pair in pairs]
    numbers = np.float32([0.5, -2, 0])

    def dpo(model):
        ratios = [[(log_probs(model, x) - log_probs(reference, x)).sum() for x in p] for p in pairs]
        return sum(-jax.nn.log_sigmoid(0.3 * (chosen - rejected)) for chosen, rejected in ratios)

    def grpo(model):
        total = 0
        for text, advantage in zip(texts, numbers, strict=False):
            own, theirs = log_probs(model, text), log_probs(reference, text)
            ratio = jax.numpy.exp(own - jax.lax.stop_gradient(own))
            divergence = jax.numpy.exp(theirs - own) - (theirs - own) - 1
            total += (ratio * (0.3 * divergence - advantage)).sum()
        return total

    samples = Samples(*side_by_side([[text] for text in texts], 3)[:3], numbers, numbers)
    for kind, batch, formula in ((DPO, side_by_side(pairs, 3), dpo), (GRPO, samples, grpo)):

        def ours(model, objective=kind(reference, 0.3), batch=batch):  # noqa: B008
            return objective.loss(model, batch)[0]

        got, expected = (jax.jit(jax.value_and_grad(f))(model) for f in (ours, formula))
        jax.tree.map(assert_close, got, expected)


def test_advantages_are_standardised_in_each_group():
    got = advantages_of(np.array([[1.0, 2.0, 3.0], [0.1, 0.1, 0.1]]))
    np.testing.assert_allclose(got, [np.array([-1, 0, 1]) / 1.0001, [0, 0, 0]], atol=0)
    got = advantages_of(np.array([[1, np.nan, 3], [np.nan, 5, np.nan], [np.nan] * 3]))
    np.testing.assert_allclose(got, [np.array([-1, 0, 1]) / (2**0.5 + 1e-4), [0] * 3, [0] * 3])


@pytest.mark.parametrize("kind", [DPO, GRPO])
def test_an_adapters_reference_is_no_second_copy_and_a_step_is_one_submission(kind, tokenizer):
    model, batch = tiny("qlora"), side_by_side(read_pairs(PAIRS[:2], tokenizer), 2)
    batch = batch if kind is DPO else Samples(*batch[:3], *np.ones((2, 2), "f4"))
    objective = kind(model, 0.1)
    assert not jax.tree.leaves(objective)
    step = nnx.grad(
        lambda m, x: objective.loss(m, x)[0], argnums=nnx.DiffState(0, models.LoRAParam)
    )
    with jmo.default_implementation(Target("emulator", APPLE)):
        assert jmo.explain(jmo.jit(step), model, batch).submissions == 1


@pytest.mark.parametrize("kind", ["full", "lora", "qlora"])
def test_dpo_learns_the_preference(kind, tokenizer):
    options = {"objective": "dpo", "steps": 8, "learning_rate": 1e-2, "remat": False}
    history = models.finetune(tiny(kind), tokenizer, PAIRS, **options)
    first, last = history.reports[0], history.reports[-1]
    assert [first.loss, history.initial_validation_loss] == pytest.approx([np.log(2)] * 2)
    assert last.validation_loss < 0.5 and last.metrics["margin"] > 0.3
    assert last.metrics["accuracy"] == 1


def test_a_pair_with_one_long_answer_is_skipped_or_cut(tokenizer):
    data, starts = [*PAIRS[:2], PAIRS[2] | {"rejected": "n" * 99}], []
    for overlong, action in (("skip", "skipped"), ("truncate", "truncated")):
        options = {"objective": "dpo", "sequence_length": 64, "overlong": overlong, "batch_size": 1}
        warns = pytest.warns(DataWarning, match=f"{action} 1 example .* record 3")
        with warns, pytest.raises(ZeroDivisionError):
            models.finetune(
                tiny(), tokenizer, data, on_start=lambda x: starts.append(x) or 1 / 0, **options
            )
    assert [start.config.steps for start in starts] == [3 * 2, 3 * 3]


@pytest.mark.parametrize("kind", ["full", "qlora"])
def test_grpo_raises_the_reward(kind, tokenizer):
    options = GRPO_RUN | {"steps": 12, "learning_rate": 5e-2, "remat": False, "beta": 0.001}
    model = tiny(kind)
    # An adapter cannot sharpen the head's flat logits.
    model.norm.scale[...] *= 5
    history = models.finetune(
        model, tokenizer, PROMPTS, reward=capitals, validation_data=PROMPTS * 4, **options
    )
    first, last = history.reports[0], history.reports[-1]
    assert last.metrics["reward"] > first.metrics["reward"] + 1 and last.metrics["kl"] > 0
    assert last.validation_loss < history.initial_validation_loss - 1


@pytest.mark.parametrize(
    ("objective", "kind"), [("dpo", "full"), ("dpo", "qlora"), ("grpo", "full"), ("grpo", "lora")]
)
def test_a_stopped_run_keeps_its_checkpoint_and_resumes_to_the_same_weights(
    objective, kind, tokenizer, tmp_path
):
    calls, is_grpo = [], objective == "grpo"

    def breaks(**arguments):
        calls.append(1)
        return capitals(**arguments) if len(calls) < 3 else {}["missing"]

    def stop(report):
        if report.step == 3:
            raise ValueError("stopped")

    def run(**more):
        model, options = tiny(kind), {"objective": objective, "steps": 4, "learning_rate": 1e-2}
        options |= (GRPO_RUN | {"reward": capitals}) if is_grpo else {}
        data = PROMPTS if is_grpo else PAIRS
        models.finetune(model, tokenizer, data, checkpoint_every=2, **options | more)
        return jax.tree.leaves(model)

    message = r"breaks raised KeyError at test_preferences.py, line \d+: 'missing'|stopped"
    with pytest.raises(ValueError, match=message):
        run(out=tmp_path, **{"reward": breaks} if is_grpo else {"on_step": stop})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2"]
    jax.tree.map(np.testing.assert_array_equal, run(out=tmp_path, resume=True), run())


def test_a_reward_gets_what_trl_gives_it(tokenizer):
    prompts = read_prompts([{"prompt": "a", "Answer": 4}, {"prompt": [ASKED]}], tokenizer)
    answers, got = [[*tokenizer.encode("hi"), tiny_tokenizer.END_OF_TURN]] * 2, []
    for function in (
        lambda prompts, completions, **rest: got.append((prompts, completions, rest)) or [1, True],
        lambda completions, **_: np.ones(len(completions)),
        lambda p, c: jax.numpy.ones(len(c)),
        lambda completions, completion_ids: [np.float32(len(x) - 2) for x in completion_ids],
    ):
        assert Reward(function, tokenizer, prompts)(prompts, answers).tolist() == [1, 1]
    rest = {"Answer": [4, None], "completion_ids": answers}
    assert got == [(["a", [ASKED]], ["hi", [turn("assistant", "hi")]], rest)]


def test_a_reward_may_skip_a_completion_and_change_the_folder(tokenizer, tmp_path):
    def reward(completions, **_):
        os.chdir(tmp_path)
        return [None, 3] * (len(completions) // 2)

    folder, options = os.getcwd(), GRPO_RUN | {"steps": 1, "reward": reward}
    history = models.finetune(tiny("lora"), tokenizer, PROMPTS, **options)
    assert history.reports[0].metrics["reward"] == 3 and os.getcwd() == folder
    assert history.reports[0].gradient_norm == 0


def test_an_adapter_that_replaced_weights_has_no_base_to_keep_near():
    model = models.load_pretrained(FIXTURES / "llama")
    models.add_lora(model, 2)
    model.origin = dataclasses.replace(model.origin, replaced=frozenset({"model.norm"}))
    with pytest.raises(ValueError, match=r"replaced the base model's model\.norm"):
        DPO(model, 0.1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: [1.0], "a number for each of the 2 completions, got 1"),
        (lambda **_: 1.0, "a number for each of the 2 completions, got float"),
        (
            lambda **_: [1, float("nan")],
            "finite numbers or None, got nan for a completion of record 2",
        ),
        (lambda **_: sys.exit(0), "raised SystemExit"),
        (lambda **_: ["1", 1], "or None, got '1'"),
        (lambda completions, answer: [], r"takes \(completions, answer\), .* columns: 'least'"),
    ],
)
def test_a_bad_reward_is_named(function, message, tokenizer):
    prompts = read_prompts(PROMPTS[:2], tokenizer)
    with pytest.raises(ValueError, match=f"the reward function <lambda> .*{message}"):
        Reward(function, tokenizer, prompts)(prompts, [[1], [2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 1}, "beta must be left out unless objective is dpo or grpo"),
        ({"objective": "dpo", "beta": 0}, "beta must be"),
        ({"objective": "grpo"}, "reward must be a function"),
        (GRPO_RUN | {"reward": capitals, "num_generations": 1}, "num_generations must be at least"),
        ({"objective": "dpo", "balance_loss": 1}, "balance_loss must be 0 for a model with no exp"),
    ],
)
def test_refuses(options, message, tokenizer):
    with pytest.raises((TypeError, ValueError), match=f"finetune: {message}"):
        models.finetune(tiny(), tokenizer, PAIRS, **options)
