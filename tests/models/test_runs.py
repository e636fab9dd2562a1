"""No lost work: checkpoints, resuming, and the folder that holds them."""

import dataclasses
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from nn.harness import build, weights_of
from support import assert_bitwise_equal

import jax_metal_ops as jmo
from jax_metal_ops.models import HybridConfig, HybridLM, add_lora, load_checkpoint, train
from jax_metal_ops.models.training.checkpoints import Checkpoints
from jax_metal_ops.models.training.run_folder import RunFolder

CONFIG = HybridConfig(vocab_size=8, hidden_size=16, mlp_size=16, mixers=["conv"])
TOKENS = np.random.default_rng(0).integers(8, size=200)
OPTIONS = {"steps": 9, "batch_size": 2, "sequence_length": 10, "checkpoint_every": 3}


def run(out, model=None, tokens=TOKENS, **options):
    model = model or build(HybridLM, CONFIG)
    with jmo.default_implementation("xla"):
        return model, train(model, tokens, out=out, **OPTIONS | options).reports


def checkpoints(out):
    return sorted(os.listdir(out / "checkpoints"))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Not a fixture of the module, which would be compiled with other optimisations than the tests.
@functools.cache
def interrupted_run(parent):
    def press_control_c(report):
        if report.step == 1:
            signal.raise_signal(signal.SIGINT)

    out = parent / "interrupted"
    # A shell starts background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="after step 2; it is saved in"):
            run(out, on_step=press_control_c)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    return out


@pytest.fixture
def out(tmp_path):
    """A run that Ctrl-C stopped after step 2."""
    return shutil.copytree(interrupted_run(tmp_path.parent), tmp_path / "run")


def test_a_full_disk_loses_nothing_and_the_resumed_run_is_the_unbroken_one(out):
    assert checkpoints(out) == ["step-2"]
    saved, limits = files_in(out / "checkpoints/step-2"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(report):
        # Room for the records and metrics, and not for the arrays.
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    try:
        with pytest.raises(OSError, match=r"cannot write in '.*run': File too large$"):
            run(out, resume=True, on_step=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(out / "checkpoints/step-2") == saved

    seen = []
    resumed, reports = run(out, resume=True, on_step=seen.append)
    unbroken, expected = run(None)
    assert_bitwise_equal(weights_of(resumed), weights_of(unbroken))
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["loss"]) for row in rows] == [(r.step, r.loss) for r in expected]
    assert seen == reports[2:] and len(reports) == 9
    assert checkpoints(out) == ["step-9"]

    loaded = build(HybridLM, CONFIG)
    assert load_checkpoint(loaded, out) == 9
    assert_bitwise_equal(weights_of(loaded), weights_of(unbroken))
    # A finished run has nothing left to do.
    again, same_reports = run(out, resume=True, on_step=pytest.fail)
    assert_bitwise_equal(weights_of(again), weights_of(unbroken))
    assert same_reports == reports


def test_a_checkpoint_with_no_room_is_not_begun(out, monkeypatch):
    before, usage = files_in(out), shutil.disk_usage(out)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=2**20))
    with pytest.raises(OSError, match=r"No space left on device for a checkpoint of 2\.0 MiB"):
        Checkpoints(out / "checkpoints").save(3, {"weights": np.zeros(2**19, np.float32)})
    assert files_in(out) == before


def test_killed_at_random_moments():
    script = Path(__file__).parents[2] / "benchmarks/kill_and_resume.py"
    done = subprocess.run([sys.executable, script, "4"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "after 4 kills, the weights and all 15 losses are bitwise the same" in done.stdout


def test_divergence_leaves_a_sound_checkpoint_and_its_advice_works(out):
    # Each step would multiply the matrices by about -1000.
    record = json.loads((out / "run.json").read_text())
    record["settings"]["weight_decay"] = 1e5
    (out / "run.json").write_text(json.dumps(record))
    options = {"weight_decay": 1e5, "checkpoint_every": 1, "resume": True}
    with pytest.raises(ValueError, match=r"learning_rate was 0\.01 and is now 1e-08"):
        run(out, learning_rate=1e-8, **options)
    with pytest.raises(FloatingPointError, match="Lower the learning rate, and resume") as error:
        run(out, **options)
    (kept,) = checkpoints(out)
    assert str(error.value).endswith(f"{kept}'")
    load_checkpoint(model := build(HybridLM, CONFIG), out)
    assert float(model.loss(TOKENS[None, :50])) < 3
    with pytest.raises(ValueError, match=r"learning_rate was 0\.01 and is now 0\.02"):
        run(out, learning_rate=0.02, **options)
    _, reports = run(out, learning_rate=1e-8, **options)
    assert len(reports) == 9 and reports[-1].loss < 3


@pytest.mark.parametrize(
    ("rate", "symptom"),
    [
        (1e38, "norm is nan"),
        (1e3, "norm is 0"),
        (30, "worse than guessing"),
    ],
)
def test_a_last_update_that_ruins_the_model_fails_and_replaces_nothing(rate, symptom, tmp_path):
    model = build(HybridLM, CONFIG)
    before, options = weights_of(model), {"steps": 1, "weight_decay": 0, "resume": True}
    with pytest.raises(FloatingPointError, match=f"after its update .*{symptom}.* start again"):
        run(tmp_path, model, learning_rate=rate, **options)
    assert checkpoints(tmp_path) == []
    assert_bitwise_equal(weights_of(model), before)
    run(tmp_path, model, **options)
    assert checkpoints(tmp_path) == ["step-1"]


def test_a_run_that_stays_worse_than_guessing_stops_early():
    with pytest.raises(FloatingPointError, match=r"at step 51: .* worse than guessing"):
        run(None, steps=1000, learning_rate=20, warmup_steps=0, weight_decay=0)


def test_a_weight_that_no_batch_uses_is_checked_too(tmp_path):
    model = build(HybridLM, CONFIG)
    model.embed.embedding = nnx.Param(np.array(model.embed.embedding[...]))
    model.embed.embedding.get_value()[7] = np.nan
    with pytest.raises(FloatingPointError, match="embed/embedding is not finite"):
        run(tmp_path, model, TOKENS % 7)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("name", ["[2026] work/r", "a**b", "a\\b", "~/runs/x"])
def test_a_run_resumes_in_a_folder_of_any_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    trained, _ = run(name, steps=1)
    assert os.listdir() == [name.replace("~", "home").partition("/")[0]]
    loaded = build(HybridLM, CONFIG)
    assert load_checkpoint(loaded, name) == 1
    assert_bitwise_equal(weights_of(loaded), weights_of(trained))


def test_a_checkpoint_that_does_not_read_back_replaces_nothing(out, monkeypatch):
    before, save = files_in(out / "checkpoints"), np.savez

    def save_badly(path, **arrays):
        save(path, **arrays)
        with open(path, "r+b") as file:
            file.seek(400)
            file.write(b"oops")

    monkeypatch.setattr(np, "savez", save_badly)
    with pytest.raises(OSError, match="step 3 did not read back"):
        run(out, resume=True)
    assert files_in(out / "checkpoints") == before


@pytest.mark.parametrize("resume", [False, True])
def test_another_tools_run_json_is_kept(resume, tmp_path):
    (tmp_path / "run.json").write_text('{"tool": "theirs"}')
    with pytest.raises(ValueError, match=r"another tool's|already holds a run"):
        run(tmp_path, resume=resume)
    assert files_in(tmp_path) == {tmp_path / "run.json": b'{"tool": "theirs"}'}


def adapted(alpha=4, b=0.0):
    model = build(HybridLM, CONFIG)
    add_lora(model, rank=2, alpha=alpha)
    model.layers[0].mlp.up_proj.lora.b[...] += b
    return model


def test_a_checkpoint_belongs_to_its_base_its_alpha_and_its_first_adapter(tmp_path):
    trained, _ = run(tmp_path, adapted(b=0.01), steps=1)
    (other_base := adapted()).norm.scale[...] *= 2
    for model, change in ((other_base, "the frozen model"), (adapted(8), "LoRA's alpha / rank")):
        before = weights_of(model)
        with pytest.raises(ValueError, match=f"trained another model: {change} was"):
            load_checkpoint(model, tmp_path)
        assert_bitwise_equal(weights_of(model), before)
    for model in (adapted(), adapted(b=0.02)):
        with pytest.raises(ValueError, match="the starting point was checksum"):
            run(tmp_path, model, steps=1, resume=True)
    for model in (trained, adapted(b=0.01)):
        assert len(run(tmp_path, model, steps=1, resume=True)[1]) == 1


def test_a_bfloat16_model_keeps_updates_below_its_spacing(tmp_path):
    def new():
        config = dataclasses.replace(CONFIG, hidden_size=64, mlp_size=64)
        return HybridLM(config, param_dtype="bfloat16", rngs=nnx.Rngs(0))

    def flat(model):
        return np.concatenate([np.ravel(w).astype("f8") for w in jax.tree.leaves(nnx.state(model))])

    trained, _ = run(tmp_path, new(), steps=2, learning_rate=3e-5, weight_decay=0)
    load_checkpoint(exact := HybridLM(trained.config, rngs=nnx.Rngs(0)), tmp_path)
    kept, gained = flat(trained) - flat(new()), flat(exact) - flat(new())
    assert kept @ gained / (gained @ gained) == pytest.approx(1, abs=0.1)
    again, _ = run(tmp_path, trained, steps=2, learning_rate=3e-5, weight_decay=0, resume=True)
    assert np.array_equal(flat(again) - flat(new()), kept)


def test_a_sequence_must_be_longer_than_its_diffusion_block():
    config = dataclasses.replace(CONFIG, diffusion_block_size=10, diffusion_mask_token=7)
    with pytest.raises(ValueError, match="sequence_length must exceed the block size of 10"):
        run(None, build(HybridLM, config), TOKENS % 7, objective="block-diffusion")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "already holds a run: resume it"),
        ({"steps": 8, "seed": 1}, "steps was 9 and is now 8; seed was 0 and is now 1$"),
        ({"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5$"),
        ({"accumulation": 2}, "accumulation was 1 and is now 2$"),
        ({"tokens": TOKENS[::-1]}, "data was 200 tokens, checksum .* and is now 200 tokens"),
        ({"config": dataclasses.replace(CONFIG, mlp_size=8)}, "mlp_size was 16 and is now 8"),
        ({"dtype": "bfloat16"}, "dtype was float32 and is now bfloat16$"),
    ],
)
def test_another_run_is_refused_by_name_and_changes_nothing(out, options, message):
    before, options = files_in(out), {"resume": True} | options
    model = build(HybridLM, options.pop("config", CONFIG), dtype=options.pop("dtype", None))
    with pytest.raises(ValueError, match=message):
        run(out, model, **options)
    assert files_in(out) == before


@pytest.mark.parametrize(
    ("pattern", "text", "message"),
    [
        ("run.json", '{"format": 3}', "run.json' has format 3, and this version .* reads 1 to 2"),
        ("run.json", "[]", "run.json' is missing or damaged"),
        ("run.json", '{"format": 1, "settings": 3}', "run.json' is missing or damaged"),
        pytest.param("run.json", "[" * 100_000, "run.json' is missing or damaged", id="deep"),
        ("checkpoints/*/checkpoint.json", '{"format": 7}', "checkpoint.json' has format 7"),
        ("checkpoints/*/arrays.npz", "", "step-2' is damaged"),
        *(
            ("checkpoints/*/*.json", json.dumps({"format": 2, "history": x}), "step-2' is damaged")
            for x in ({"reports": []}, {"reports": [{"step": 1}, {"step": 2}]})
        ),
    ],
)
def test_a_newer_or_damaged_run_is_refused(out, pattern, text, message):
    for path in out.glob(pattern):
        path.write_text(text)
    before = files_in(out)
    with pytest.raises(ValueError, match=message):
        run(out, resume=True)
    assert files_in(out) == before


def test_load_checkpoint_refuses_another_model(out):
    model = build(HybridLM, CONFIG)
    model.norm.scale = nnx.Param(np.ones(3, np.float32))
    with pytest.raises(ValueError, match=r"norm/scale is \[16\] in .*, and \[3\] in this model"):
        load_checkpoint(model, out)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        load_checkpoint(model, out.parent)


def test_a_folder_has_one_run_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with RunFolder(None) as first, RunFolder(None) as second:
        assert first.path != second.path
        second.write_run({})
        with pytest.raises(ValueError, match="in use by a run that is still going"):
            RunFolder(first.path, resume=True)
    # It never took a step, so it holds no run.
    with RunFolder(second.path) as again:
        assert again.path == second.path


def test_a_users_files_outlast_the_checkpoints_around_them(out):
    mine = [out / "checkpoints" / name / "mine" for name in ("step-2", "step-2-kept", "step-50")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.parent.name)
    run(out, resume=True)
    left = files_in(out / "checkpoints")
    assert {path.parent.name: text for path, text in left.items() if path.name == "mine"} == {
        "step-2-kept-kept": b"step-2",
        "step-2-kept": b"step-2-kept",
        "step-50": b"step-50",
    }
    assert [path.parent.name for path in left if path.name == "arrays.npz"] == ["step-9"]


def test_a_run_that_ruins_a_trained_model_fails_but_one_that_overfits_does_not(tmp_path):
    cycle = np.arange(200) % 8
    model, _ = run(None, tokens=cycle, steps=60)
    before = weights_of(model)
    options = {"steps": 30, "validation_tokens": cycle, "validate_every": 30}
    # This much decay leaves little of the matrices, and so a loss near a guess's.
    with pytest.raises(FloatingPointError, match="ruined the model: the validation loss rose"):
        run(tmp_path, model, cycle, weight_decay=100, **options)
    assert_bitwise_equal(weights_of(model), before)
    assert checkpoints(tmp_path)[-1] == "step-30"
    _, reports = run(None, model, cycle[::-1], **options)
    assert reports[-1].validation_loss > 1 > reports[-1].loss


def test_a_result_that_cannot_load_is_not_called_saved(tmp_path):
    save = functools.partial(jmo.models.save_pretrained, build(HybridLM, CONFIG))
    with RunFolder(tmp_path) as folder:
        (folder.publish("model", save) / "config.json").unlink()
        with pytest.raises(ValueError, match=r"has lost its config\.json"):
            folder.publish("model", save)
        (tmp_path / "model/config.json").write_text('{"cut')
        with pytest.raises(ValueError, match="or that is damaged"):
            folder.publish("model", save)
