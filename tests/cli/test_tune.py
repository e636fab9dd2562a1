import dataclasses
import functools
import json
import math

import jax
import pytest

import jax_metal_ops as jmo
from jax_metal_ops.bench import tune
from jax_metal_ops.bench.contender import Contender
from jax_metal_ops.bench.workload import Workload, projection
from jax_metal_ops.bench.workloads import SIZES
from jax_metal_ops.cli import main
from jax_metal_ops.msl.strict import Launch
from jax_metal_ops.runtime import tuning
from jax_metal_ops.runtime.choice import target_for
from jax_metal_ops.runtime.device import APPLE
from jax_metal_ops.runtime.target import Target
from jax_metal_ops.testing.shipped import Specialisation

SEARCHES = {c.tunable.name: c for c in tune.searches(APPLE, SIZES["small"], "bfloat16")}
MATMUL = SEARCHES["matmul, 16-bit"]
LABEL = next(iter(MATMUL.tunable.candidates()))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path / "tuning")
    monkeypatch.delenv(tuning.VARIABLE)
    tuning.saved.cache_clear()
    yield
    tuning.saved.cache_clear()


def kernels(search, target):
    return {
        k for program in search.workload.programs(target, backward=True) for k in program.kernels
    }


def test_a_wrong_candidate_is_never_timed_and_a_faster_one_is_kept(monkeypatch, capsys):
    default = MATMUL.tunable.default
    good, wrong = dataclasses.replace(default, depth=32), dataclasses.replace(default, stages=2)

    def linear(x, kernel, implementation):
        if tuning.label(wrong) in dict(getattr(implementation, "tuned", ())).values():
            kernel = jax.lax.stop_gradient(kernel)
        return jmo.linear(x, kernel, implementation=implementation)

    search = tune.Search(
        dataclasses.replace(MATMUL.tunable, neighbours=lambda _: [wrong, good]),
        Workload("linear", linear, projection((253, 16), (16, 512))),
        "forward",
    )
    times = iter([2.0, 1.0, *[1.0, 2.0] * 3])
    monkeypatch.setattr(tune, "searches", lambda *_: [search])
    # As another process would, while this one is timing.
    another = functools.partial(tuning.save, "emulator", {"another": "kept"})
    monkeypatch.setattr(Contender, "milliseconds", lambda *_: another() or next(times))

    assert main(["bench", "--tune", "--implementation", "emulator", "--jobs", "2"]) == 1
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    expected = ["2.000  default", "stages=2: differs by 1", "1.000  depth=32", "keeping depth=32"]
    assert lines[2:6] == expected
    winners = {"another": "kept", MATMUL.tunable.name: tuning.label(good)}
    assert dict(target_for("emulator").tuned) == winners


@pytest.mark.parametrize("name", ["attention-64 dq_from_ds, 16-bit", "attention-128 dq, 16-bit"])
def test_an_entry_that_its_workload_does_not_use_is_not_tried(name):
    assert tune.run(SEARCHES[name], target_for("emulator"), jobs=1) is None


def test_a_gain_within_the_noise_is_none():
    assert tune.beats([0.90, 0.92, 0.91], [1.00, 1.02, 0.99])
    assert not tune.beats([0.90, 1.00, 0.91], [1.00, 1.02, 0.99])
    assert not tune.beats([0.99] * 3, [1.00] * 3)


@pytest.mark.parametrize(
    "name",
    [
        "attention-64 dkv, 16-bit",
        "attention-128 dq_from_ds, 16-bit",
        "delta-rule, 16-bit",
        "matmul, 16-bit",
    ],
)
def test_a_saved_winner_changes_the_kernels_until_it_is_switched_off(name, monkeypatch):
    search = SEARCHES[name]
    tuning.save("emulator", {name: next(iter(search.tunable.candidates()))})
    assert kernels(search, target_for("emulator")) != kernels(search, Target("emulator", APPLE))
    monkeypatch.setenv(tuning.VARIABLE, "0")
    assert target_for("emulator").tuned == ()


def test_forgetting(capsys):
    tuning.save("emulator", {MATMUL.tunable.name: LABEL})
    (notes := tuning.folder() / "notes.json").touch()
    assert target_for("emulator").tuned
    assert main(["bench", "--forget-tuning"]) == 0
    assert capsys.readouterr().out == f"Removed {tuning.path_for('emulator')}\n"
    assert target_for("emulator").tuned == ()
    assert notes.exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: json.dumps(content)[:-9], "is corrupt"),
        (lambda content: "[" * 5000, "is corrupt"),
        (lambda content: json.dumps(content | {"tiles": [1]}), "is corrupt"),
        (lambda content: json.dumps(content | {"device": "another"}), "is not this device's"),
        (lambda content: json.dumps(content | {"version": "0"}), "is not this device's"),
    ],
)
def test_a_corrupt_or_foreign_file_is_ignored_with_a_warning(change, words):
    tuning.save("emulator", {MATMUL.tunable.name: LABEL})
    path = tuning.path_for("emulator")
    path.write_text(change(json.loads(path.read_text())))
    with pytest.warns(RuntimeWarning, match=words):
        assert target_for("emulator").tuned == ()


def test_an_entry_that_is_no_candidate_is_never_used():
    forged = tuning.label(dataclasses.replace(MATMUL.tunable.default, depth=4096))
    with pytest.warns(RuntimeWarning, match="no known candidate for matmul, 16-bit"):
        assert MATMUL.tunable.choose(((MATMUL.tunable.name, forged),)) == MATMUL.tunable.default


def test_a_bad_switch_is_named(monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, "off")
    with pytest.raises(ValueError, match="JAX_METAL_OPS_TUNING must be 0 or 1, got 'off'"):
        target_for("emulator")


def test_an_op_without_tiles_cannot_be_tuned(capsys):
    assert main(["bench", "--tune", "swiglu", "--implementation", "emulator"]) == 2
    assert "no tunable workload 'swiglu'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["attention-256 forward, 32-bit", "matmul, 32-bit"])
def test_the_largest_candidates_keep_to_apples_limits(name):
    search = next(
        c for c in tune.searches(APPLE, SIZES["small"], "float32") if c.tunable.name == name
    )
    for label in search.tunable.candidates():
        target = Target("metal", APPLE, tuned=((name, label),))
        (program,) = search.workload.programs(target, backward=False)
        dispatch = program.dispatches[-1]
        launches = {dispatch.kernel.name: Launch(math.prod(dispatch.threadgroup))}
        assert Specialisation(dispatch.kernel.source, launches).findings() == []
