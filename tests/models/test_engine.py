import dataclasses
import gc

import jax
import numpy as np
import pytest
from flax import nnx
from nn.harness import build
from support import assert_close

import jax_metal_ops as jmo
from jax_metal_ops.models import Engine, HybridConfig, HybridLM, add_lora, generate
from jax_metal_ops.models.engine import speculative
from jax_metal_ops.models.engine.runner import Runner
from jax_metal_ops.runtime.native import library
from jax_metal_ops.runtime.target import Target

CONFIG = HybridConfig(vocab_size=50, hidden_size=16, mlp_size=16, mixers=("conv", "attention"))
MODEL = build(HybridLM, CONFIG)
OTHER = jax.tree.map(lambda weight: -weight[::-1], MODEL)
SAMPLED = {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.2, "seed": 7}
ROOM = 1100


pytestmark = pytest.mark.usefixtures("on_xla")


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(50, size=length).tolist()


def alone(ids, new, model=MODEL, **options):
    return generate(model, [ids], new, max_length=ROOM, **options)[0].tolist()


def engine_of(model=MODEL, **options):
    # A draft takes more room, and each room is compiled.
    return Engine(model, max_batch=3, max_length=ROOM - 4 * ("draft" in options), **options)


def finished(engine, ids, new=4, **options):
    request = engine.submit(ids, max_new_tokens=new, **options)
    engine.run()
    assert request.done
    return request


@pytest.fixture
def steps(monkeypatch):
    """The name of each compiled step that runs."""
    names, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *x: names.append(x[1].__name__) or run(*x))
    return names


@pytest.mark.parametrize(
    "mixers", [("gdn", "attention"), ("kda", "mla"), ("mamba2", "conv"), ("gla", "attention")]
)
def test_alone_in_a_batch_from_the_prefix_cache_and_with_a_draft(mixers, monkeypatch):
    monkeypatch.setattr(speculative, "_PAUSES", (2,))
    windows = (None, 8 if "gdn" in mixers else None)
    sizes = {"windows": windows, "latent_dim": 8 if "mla" in mixers else None}
    model = build(HybridLM, dataclasses.replace(CONFIG, mixers=mixers, **sizes))
    # Near enough for some guesses to be right.
    draft = jax.tree.map(lambda x: (x * (1 + 0.2 * np.cos(99 * x))).astype(x.dtype), model)
    jobs = [(prompt(20), {}), (prompt(20) + prompt(9, 1), SAMPLED), ([3], {}), (prompt(20), {})]
    expected = [alone(ids, 12, model, **options) for ids, options in jobs]
    engine = engine_of(model, draft=draft)
    requests = [engine.submit(ids, max_new_tokens=12, **options) for ids, options in jobs]
    engine.run()
    assert [request.tokens for request in requests] == expected
    assert [request.reused_tokens for request in requests] == [0, 19, 0, 19]
    assert_close(np.float32(requests[3].log_probs), np.float32(requests[0].log_probs))


def test_requests_come_and_go_with_flat_memory_and_no_compiles(caplog):
    engine, rng = engine_of(prefix_cache_bytes=2**18), np.random.default_rng(0)
    shared, requests = prompt(700), []

    def churn(count):
        for _ in range(count):
            ids = shared[: rng.choice([1, 9, 90, 300, 700])] + prompt(3, rng.integers(9))
            options = SAMPLED | {"seed": len(requests)} if rng.random() < 0.5 else {}
            request = engine.submit(ids, max_new_tokens=int(rng.integers(1, 9)), **options)
            requests.append((request, ids, options))
            for _ in range(rng.integers(5)):
                engine.step()
            if rng.random() < 0.4:
                engine.cancel(requests[-rng.integers(1, min(len(requests), 4) + 1)][0])
        engine.run()
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before = churn(60)
    with jax.log_compiles():
        after = churn(200)
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
    assert after - before < 2**17
    assert any(0 < len(x.tokens) < x.max_new_tokens for x, *_ in requests)
    for request, ids, options in requests[::3]:
        assert request.done and request.tokens == alone(ids, len(request.tokens), **options)


def test_a_long_prompt_does_not_hold_up_a_running_request():
    engine = engine_of()
    first = engine.submit([1, 2], max_new_tokens=20)
    assert engine.step() == [first]
    second = engine.submit(prompt(1000), max_new_tokens=2)
    assert [engine.step(), engine.step()] == [[first], [first, second]]
    engine.cancel(first)
    had = list(first.tokens)
    engine.run()
    assert first.done and first.tokens == had and second.tokens == alone(prompt(1000), 2)
    assert engine.step() == []


def test_a_request_that_runs_alone_takes_one_row(monkeypatch):
    rows, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *x: rows.append(len(x[0].held)) or run(*x))
    engine = engine_of()
    long, short = engine.submit([1], max_new_tokens=9), engine.submit([2], max_new_tokens=2)
    engine.run()
    assert rows == [3, 3, 3] + [1] * 6
    assert [long.tokens, short.tokens] == [alone([1], 9), alone([2], 2)]


def test_a_stop_token_is_kept():
    tokens = alone([5], 9)
    request = finished(engine_of(), [5], 9, stop_tokens=[tokens[2]])
    assert request.tokens == tokens[: tokens.index(tokens[2]) + 1]


@pytest.mark.parametrize("place", [0, 255, 256, 600, 1023, 1024, 1089])
def test_an_edit_costs_at_most_a_block_of_what_precedes_it(place):
    engine, ids = engine_of(), prompt(1090)
    assert finished(engine, ids, 0).tokens == []
    ids[place] = (ids[place] + 1) % 50
    request = finished(engine, ids)
    assert place - 256 < request.reused_tokens <= place
    assert request.tokens == alone(ids, 4)


def test_new_weights_or_an_adapter_share_no_state_with_the_old():
    model, ids = nnx.clone(MODEL), prompt(30)
    engine = engine_of(model)
    old = engine.submit(ids, max_new_tokens=4)
    engine.step()
    nnx.update(model, nnx.state(OTHER))
    new = finished(engine, ids)
    assert old.tokens == alone(ids, 4) != alone(ids, 4, OTHER) == new.tokens
    assert [new.reused_tokens, finished(engine, ids).reused_tokens] == [0, 29]
    add_lora(model, 2, rngs=nnx.Rngs(0))
    assert finished(engine, ids).reused_tokens == 0


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_a_right_draft_gains_five_tokens_a_pass(options, steps):
    request = finished(engine_of(draft=MODEL), [4], 40, **options)
    assert steps == ["_draft", "verify"] * 8
    assert request.tokens == alone([4], 40, **options)


def test_a_wrong_draft_is_asked_less_and_less(steps):
    request = finished(engine_of(draft=OTHER), [4], 300, repetition_penalty=2.0)
    assert steps.count("verify") == 3
    assert request.tokens == alone([4], 300, repetition_penalty=2.0)


def test_ngrams_draft_a_text_that_repeats(steps):
    model = build(HybridLM, dataclasses.replace(CONFIG, mixers=["conv"], vocab_size=8))
    request = finished(engine_of(model, draft="ngram"), [4], 200)
    assert len(steps) < 100 and request.tokens == alone([4], 200, model)


def test_a_draft_may_have_a_few_more_or_fewer_rows():
    small, large = (
        build(HybridLM, dataclasses.replace(CONFIG, mixers=["conv"], vocab_size=size))
        for size in (200, 201)
    )
    for model, draft in ((small, large), (large, small)):
        ids = [model.config.vocab_size - 1]
        assert finished(engine_of(model, draft=draft), ids).tokens == alone(ids, 4, model)


def test_each_step_of_a_draft_is_one_submission_and_no_cache_moves(target, monkeypatch):
    model = build(HybridLM, dataclasses.replace(CONFIG, mixers=("gdn", "attention")))
    expected, addresses, run = generate(model, [[4]], 10)[0].tolist(), {}, Runner.run

    def watched(runner, *given):
        results, leaves = run(runner, *given), jax.tree.leaves(runner.cache)
        addresses.setdefault(runner, set()).add(tuple(x.unsafe_buffer_pointer() for x in leaves))
        return results

    monkeypatch.setattr(Runner, "run", watched)
    with jmo.default_implementation(Target(target.executor, target.device)):
        engine, before = Engine(model, max_length=16, draft=model), library.submission_count()
        assert [finished(engine, [4], 10).tokens for _ in range(2)] == [expected] * 2
    assert library.submission_count() - before == 8
    assert [len(places) for places in addresses.values()] == [1, 1]


def test_an_interrupted_step_loses_nothing(monkeypatch):
    engine, run = engine_of(), Runner.run
    requests = [engine.submit([n], max_new_tokens=8, **SAMPLED) for n in (1, 2)]
    engine.step()

    def interrupted(*given):
        run(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", interrupted)
        engine.step()
    engine.run()
    assert [x.tokens for x in requests] == [alone([n], 8, **SAMPLED) for n in (1, 2)]


def test_nan_ends_one_request_and_spoils_no_other():
    model, expected = nnx.clone(MODEL), alone([1, 2], 5)
    unused = next(token for token in range(3, 50) if token not in expected)
    table = np.array(model.embed.embedding[...])
    table[unused] = np.nan
    model.embed.embedding.set_value(table)
    engine = engine_of(model)
    bad = engine.submit([unused] * 9, max_new_tokens=5)
    others = [engine.submit([1, 2], max_new_tokens=5) for _ in range(4)]
    with pytest.raises(FloatingPointError, match="Engine: the logits of new token 1 are NaN"):
        engine.run()
    engine.run()
    assert bad.done and not bad.tokens and [x.tokens for x in others] == [expected] * 4


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ("text", {}, "token_ids must be one list of token ids, got str"),
        ([[1], [2, 3]], {}, "token_ids must be one list of token ids"),
        ([1.5], {}, "token_ids must be one list of token ids"),
        ([], {}, "token_ids must hold at least one token"),
        ([50], {}, "token_ids must hold ids from 0 to 49, got 50"),
        ([1] * (ROOM - 1), {}, "a prompt of 1,099 and 2 new tokens do not fit .* 1,100"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
        ([1], {"top_p": 2}, "top_p must be above 0"),
        ([1], {"stop_tokens": 3}, "stop_tokens must be a list of token ids"),
    ],
)
def test_a_bad_request_is_refused_and_the_others_carry_on(ids, options, message):
    engine = engine_of()
    good = engine.submit([1], max_new_tokens=3)
    engine.step()
    with pytest.raises((TypeError, ValueError), match=f"Engine.submit: {message}"):
        engine.submit(ids, **{"max_new_tokens": 2} | options)
    engine.run()
    assert good.tokens == alone([1], 3)


def test_other_mistakes():
    with pytest.raises(ValueError, match="draft must be a HybridLM, 'ngram' or None, got 'n'"):
        Engine(MODEL, draft="n")
    with pytest.raises(ValueError, match="draft must share the model's vocabulary of 50"):
        Engine(MODEL, draft=build(HybridLM, dataclasses.replace(CONFIG, vocab_size=60)))
    with pytest.raises(ValueError, match="request must be one of this engine's"):
        engine_of().cancel(engine_of().submit([1], max_new_tokens=1))
