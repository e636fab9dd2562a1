import errno
import json
import os

import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints.folders import FIXTURES, NAMES
from flax import nnx
from lora_support import as_if_trained, assert_same_weights
from safetensors.numpy import load_file, save_file

from jax_metal_ops.models import (
    add_lora,
    load_adapter,
    load_pretrained,
    merge_lora,
    save_adapter,
    save_pretrained,
)
from jax_metal_ops.models.checkpoints.adapter import CONFIG, WEIGHTS

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def trained(name, **options):
    model = load_pretrained(FIXTURES / name)
    add_lora(model, **{"rank": 2, "alpha": 3} | options)
    return as_if_trained(model)


def write_as_peft(folder, modules, **config):
    """Random weights for {module: (outputs, rank, inputs)}, which are returned."""
    rng, arrays = np.random.default_rng(0), {}
    for name, (outputs, rank, inputs) in modules.items():
        arrays[f"{name}.lora_A.weight"] = rng.normal(size=(rank, inputs)).astype(np.float32)
        arrays[f"{name}.lora_B.weight"] = rng.normal(size=(outputs, rank)).astype(np.float32)
    save_file(arrays, folder / WEIGHTS)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "lora_dropout": 0.1, "bias": "none"}
    (folder / CONFIG).write_text(json.dumps(settings | {"use_dora": False} | config))
    return arrays


def merged_change(model, name, folder):
    """What merging adds to each tensor of the checkpoint."""
    merge_lora(model)
    save_pretrained(model, folder)
    before, after = (load_file(f / "model.safetensors") for f in (FIXTURES / name, folder))
    return {key: after[key] - before[key] for key in before if (after[key] != before[key]).any()}


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_adapter_loads_exactly(name, tmp_path):
    model = trained(name)
    save_adapter(model, tmp_path / "new/adapter")
    assert_same_weights(load_pretrained(FIXTURES / name, adapter=tmp_path / "new/adapter"), model)


def test_the_file_holds_the_change_to_each_tensor_of_the_checkpoint(tmp_path):
    # Parts of fused, permuted tensors, with two ranks and scales among them.
    model = trained("qwen3_next", targets=["q_proj", "decay_proj", "down_proj"])
    add_lora(model, rank=3, alpha=1, targets=["v_proj"])
    save_adapter(as_if_trained(model), tmp_path)
    config, arrays = json.loads((tmp_path / CONFIG).read_text()), load_file(tmp_path / WEIGHTS)
    assert config["base_model_name_or_path"] == str((FIXTURES / "qwen3_next").resolve())
    changes = merged_change(model, "qwen3_next", tmp_path / "merged")
    assert set(changes) == {f"{name}.weight" for name in config["target_modules"]}
    for name in config["target_modules"]:
        a, b = (arrays[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
        pattern = name.replace(".", r"\.")
        assert len(a) == config["rank_pattern"].get(pattern, config["r"])
        scale = config["alpha_pattern"].get(pattern, config["lora_alpha"]) / len(a)
        np.testing.assert_allclose(scale * b @ a, changes[f"{name}.weight"], atol=1e-6)


@pytest.mark.parametrize(
    ("rank", "config", "scale"),
    [
        (2, {}, 1.5),
        (2, {"use_rslora": True}, 3 / 2**0.5),
        (4, {"rank_pattern": {"in_proj_qkvz": 4}, "alpha_pattern": {r"layers\.0\..*": 10}}, 2.5),
    ],
)
def test_an_adapter_of_pefts_on_a_fused_projection(tmp_path, rank, config, scale):
    name = "model.layers.0.linear_attn.in_proj_qkvz"
    outputs, inputs = load_file(FIXTURES / "qwen3_next/model.safetensors")[f"{name}.weight"].shape
    modules = {f"base_model.model.{name}": (outputs, rank, inputs)}
    a, b = write_as_peft(tmp_path, modules, **config).values()
    model = load_pretrained(FIXTURES / "qwen3_next", adapter=tmp_path)
    [change] = merged_change(model, "qwen3_next", tmp_path / "merged").values()
    np.testing.assert_allclose(change, scale * b @ a, atol=1e-5)


@pytest.fixture
def llama(tmp_path):
    """A model, and a sound adapter for it in `tmp_path`."""
    model = load_pretrained(FIXTURES / "llama", jnp.bfloat16)
    layer = model.layers[0].mixer.q_proj
    write_as_peft(tmp_path, {Q_PROJ: (layer.out_features, 2, layer.in_features)})
    return model


def test_a_bfloat16_adapter_loads_as_float32(llama, tmp_path):
    arrays = {key: x.astype(jnp.bfloat16) for key, x in load_file(tmp_path / WEIGHTS).items()}
    save_file(arrays, tmp_path / WEIGHTS)
    load_adapter(llama, tmp_path)
    a = llama.layers[0].mixer.q_proj.lora.a[...]
    assert a.dtype == jnp.float32 and (arrays[f"{Q_PROJ}.lora_A.weight"] == a.T).all()
    with pytest.raises(ValueError, match="has an adapter already"):
        load_adapter(llama, tmp_path)


def test_options_that_are_not_implemented_are_refused_by_name(llama, tmp_path):
    sound = json.loads((tmp_path / CONFIG).read_text())
    for key, value in {
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "use_dora": True,
        "bias": "all",
        "lora_bias": True,
        "modules_to_save": ["lm_head"],
        "init_lora_weights": "pissa",
        "layer_replication": [[0, 1]],
        "target_parameters": ["experts.down_proj"],
        "alora_invocation_tokens": [1],
        "option_of_the_future": 1,
    }.items():
        (tmp_path / CONFIG).write_text(json.dumps(sound | {key: value}))
        with pytest.raises(ValueError, match=f"{key} = .* is not supported"):
            load_adapter(llama, tmp_path)


def test_tensors_that_do_not_fit_are_refused_and_change_nothing(llama, tmp_path):
    sound, graph = load_file(tmp_path / WEIGHTS), nnx.graphdef(llama)
    one = np.ones((2, 2), np.float32)
    for arrays, message in [
        (sound | {"base_model.model.lm_head.lora_A.weight": one}, "lm_head is no mixer or MLP"),
        (sound | {f"{Q_PROJ}.lora_magnitude_vector": one}, "lora_magnitude_vector is not supp"),
        (sound | {f"{Q_PROJ}.lora_B.weight": one}, r"lora_B must have shape .*, got \(2, 2\)"),
        (sound | {f"{Q_PROJ}.lora_B.weight": one.astype(np.int8)}, "must hold floats"),
        (dict(list(sound.items())[:1]), "lora_[AB] is missing"),
        ({}, "holds no tensors"),
    ]:
        save_file(arrays, tmp_path / WEIGHTS)
        with pytest.raises(ValueError, match=message):
            load_adapter(llama, tmp_path)
    assert nnx.graphdef(llama) == graph


def test_folders_that_hold_no_adapter(llama, tmp_path):
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be read"):
        load_adapter(llama, tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        load_adapter(llama, tmp_path)
    (tmp_path / CONFIG).write_text('{"fine_tune_type": "lora"}')
    with pytest.raises(ValueError, match="only PEFT's format"):
        load_adapter(llama, tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no adapter"):
        load_adapter(llama, FIXTURES / "llama")
    with pytest.raises(ValueError, match="save_adapter: the model has no adapter"):
        save_adapter(llama, tmp_path / "new")


def test_an_earlier_adapter_survives_a_refusal_and_a_full_disk(tmp_path, monkeypatch):
    def contents():
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    save_adapter(trained("llama"), tmp_path)
    before, model, room = contents(), trained("llama", rank=3), [None]

    def fsync(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    with pytest.raises(FileExistsError, match="already holds an adapter"):
        save_adapter(model, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        save_adapter(model, tmp_path, overwrite=True)
    assert contents() == before
    save_adapter(model, tmp_path, overwrite=True)
    assert_same_weights(load_pretrained(FIXTURES / "llama", adapter=tmp_path), model)
