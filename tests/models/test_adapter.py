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
from support import assert_bitwise_equal

from jax_metal_ops.models import (
    add_lora,
    byte_tokenizer,
    load_adapter,
    load_pretrained,
    merge_lora,
    save_adapter,
    save_pretrained,
)
from jax_metal_ops.models.checkpoints.trained_tokenizer import remember_tokenizer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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
        "lora_bias": True,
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
        (sound | {"base_model.model.score.lora_A.weight": one}, "score is no mixer or MLP"),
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
    with pytest.raises(ValueError, match=r"is truncated in tensor .*q_proj"):
        load_adapter(llama, tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        load_adapter(llama, tmp_path)
    (tmp_path / CONFIG).write_text('{"r": 2}')
    with pytest.raises(ValueError, match="neither PEFT's peft_type nor"):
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


def test_the_config_names_a_hub_id_and_never_a_folder(tmp_path, monkeypatch):
    save_adapter(trained("llama"), tmp_path)
    assert "/" not in (tmp_path / CONFIG).read_text()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: FIXTURES / "llama")
    add_lora(model := load_pretrained("owner/tiny"))
    save_adapter(model, tmp_path, overwrite=True)
    assert json.loads((tmp_path / CONFIG).read_text())["base_model_name_or_path"] == "owner/tiny"


def test_nan_weights_are_not_saved(tmp_path):
    model = trained("llama")
    model.layers[1].mlp.up_proj.lora.b[...] *= np.nan
    with pytest.raises(ValueError, match=r"up_proj\.lora_B\.weight holds NaN"):
        save_adapter(model, tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["qwen3_5_vl", "kimi_linear"])
def test_a_switch_writes_the_checkpoints_own_names(name, tmp_path):
    model = trained(name)
    save_adapter(model, tmp_path, checkpoint_names=True)
    modules = json.loads((tmp_path / CONFIG).read_text())["target_modules"]
    stored = load_file(FIXTURES / name / "model.safetensors")
    assert {f"{module}.weight" for module in modules} < stored.keys()
    expected = {f"base_model.model.{m}.lora_{half}.weight" for m in modules for half in "AB"}
    assert load_file(tmp_path / WEIGHTS).keys() == expected
    assert_same_weights(load_pretrained(FIXTURES / name, adapter=tmp_path), model)


@pytest.mark.parametrize(
    ("body", "vision", "ending"),
    [
        ("base_model.model.model.language_model", "base_model.model.model.visual", ".weight"),
        ("base_model.model.language_model.model", "base_model.model.visual", ".weight"),
        ("model.language_model.language_model", "model.language_model.visual", ".weight"),
        ("_orig_mod.base_model.model", "_orig_mod.base_model.model.visual", ".default.weight"),
    ],
)
def test_the_text_part_of_a_multimodal_adapter_loads(body, vision, ending, tmp_path):
    model = trained("qwen3_5_vl", targets="down_proj")
    save_adapter(model, tmp_path)
    arrays = {
        key.replace("base_model.model.model", body).replace(".weight", ending): array
        for key, array in load_file(tmp_path / WEIGHTS).items()
    }
    seeing = {f"{vision}.blocks.0.attn.qkv.lora_{x}{ending}": np.ones((2, 2), "f4") for x in "AB"}
    save_file(arrays | seeing, tmp_path / WEIGHTS)
    assert_same_weights(load_pretrained(FIXTURES / "qwen3_5_vl", adapter=tmp_path), model)
    save_file(seeing, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="adapts no mixer or MLP of the language model"):
        load_pretrained(FIXTURES / "qwen3_5_vl", adapter=tmp_path)


def extend(folder, arrays, **options):
    arrays = {f"base_model.model.{key}": array for key, array in arrays.items()}
    save_file(load_file(folder / WEIGHTS) | arrays, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | options))


def test_options_that_leave_the_result_alone_are_accepted(llama, tmp_path):
    options = {"init_lora_weights": "nora", "fan_in_fan_out": True, "bias": "lora_only"}
    extend(tmp_path, {}, corda_config={"corda_method": "ipm"}, **options)
    load_adapter(llama, tmp_path)
    assert llama.layers[0].mixer.q_proj.lora.scale == 1.5


@pytest.mark.parametrize("change", ["a trained head", "both tables", "adapted tables"])
def test_changes_to_tied_tables_and_norms_are_followed_and_saved_again(change, tmp_path):
    model = trained("qwen3", targets="q_proj")
    save_adapter(model, tmp_path)
    table, norm = np.asarray(model.embed.embedding[...]), np.full(32, 0.7, np.float32)
    rng = np.random.default_rng(0)
    rows, columns = (rng.normal(size=(size, 2)).astype(np.float32) for size in table.shape)
    update = 1.5 * rows @ columns.T
    arrays, copied, expected = {
        "a trained head": ({"lm_head.weight": -table}, ["lm_head"], (table, -table)),
        "both tables": (
            {"lm_head.weight": -table, "model.embed_tokens.weight": -table},
            ["lm_head", "embed_tokens"],
            (-table, -table),
        ),
        "adapted tables": (
            {
                "model.embed_tokens.base_layer.weight": table,
                "model.embed_tokens.lora_embedding_A": rows.T.copy(),
                "model.embed_tokens.lora_embedding_B": columns,
                "lm_head.lora_A.weight": columns.T.copy(),
                "lm_head.lora_B.weight": -rows,
            },
            [],
            (table + update, table - update),
        ),
    }[change]
    extend(tmp_path, arrays | {"model.norm.weight": norm}, modules_to_save=[*copied, "model.norm"])
    model = load_pretrained(FIXTURES / "qwen3", adapter=tmp_path)
    tables = model.embed.embedding[...], model.output_table.embedding[...]
    np.testing.assert_allclose(tables, expected, atol=1e-5)
    np.testing.assert_array_equal(model.norm.scale[...], norm)
    assert model.config.tie_embeddings == (change == "both tables")
    save_adapter(model, tmp_path / "again")
    assert_same_weights(load_pretrained(FIXTURES / "qwen3", adapter=tmp_path / "again"), model)
    merge_lora(model)
    save_pretrained(model, tmp_path / "merged")
    assert_bitwise_equal(nnx.state(load_pretrained(tmp_path / "merged")), nnx.state(model))


def test_a_resized_vocabulary_is_refused(llama, tmp_path):
    extend(tmp_path, {"lm_head.weight": np.ones((999, 32), np.float32)})
    with pytest.raises(ValueError, match="resized vocabulary"):
        load_adapter(llama, tmp_path)


def test_the_tokenizer_of_the_training_is_saved_and_replaces_another_only_when_asked(tmp_path):
    model = trained("llama")
    remember_tokenizer(model, byte_tokenizer())
    (tmp_path / "chat_template.jinja").write_text("theirs")
    with pytest.raises(FileExistsError, match=r"already holds chat_template\.jinja"):
        save_adapter(model, tmp_path)
    assert os.listdir(tmp_path) == ["chat_template.jinja"]
    save_adapter(model, tmp_path, overwrite=True)
    assert set(os.listdir(tmp_path)) == {CONFIG, WEIGHTS, *byte_tokenizer().saved_files()}


@pytest.mark.parametrize("targets", [None, ["q_proj", "up_proj"]])
def test_an_adapter_that_lost_a_module_is_refused(targets, tmp_path):
    save_adapter(trained("llama", targets=["q_proj", "up_proj"]), tmp_path)
    arrays, config = load_file(tmp_path / WEIGHTS), json.loads((tmp_path / CONFIG).read_text())
    save_file({name: x for name, x in arrays.items() if Q_PROJ not in name}, tmp_path / WEIGHTS)
    config["target_modules"] = targets or config["target_modules"]
    (tmp_path / CONFIG).write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"no tensors for model\.layers\.0\.self_attn\.q_proj"):
        load_pretrained(FIXTURES / "llama", adapter=tmp_path)
