import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints.folders import FIXTURES, config_of, copy
from flax import nnx
from support import assert_bitwise_equal

import jax_metal_ops as jmo
from jax_metal_ops.models import HybridConfig, HybridLM, load_pretrained, save_pretrained
from jax_metal_ops.models.checkpoints import tensor_map
from jax_metal_ops.models.checkpoints.families import read_config

NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"


def rename(old, new):
    def alter(tensors):
        names = [name for name in tensors if old in name]
        assert names
        tensors.update({name.replace(old, new): tensors.pop(name) for name in names})

    return alter


def recut_convolutions(*widths):
    def alter(tensors):
        prefix = "model.layers.0.linear_attn."
        whole = np.concatenate([tensors.pop(f"{prefix}{x}_conv1d.weight") for x in "qkv"])
        names = [f"{x}_conv1d" for x in "qkv"] if widths else ["conv1d"]
        for name, piece in zip(names, np.split(whole, np.cumsum(widths, dtype=int)), strict=True):
            tensors[f"{prefix}{name}.weight"] = piece

    return alter


def add(name, value):
    return lambda tensors: tensors.update({name: value(tensors)})


SPELLINGS = {
    "Kimi's MLP": ("kimi_linear", rename("block_sparse_moe", "mlp")),
    "Olmo's first norm": ("olmo_hybrid", rename("attention_layer_norm", "input_layernorm")),
    "Olmo's second norm": (
        "olmo_hybrid",
        rename("feedforward_layer_norm", "post_attention_layernorm"),
    ),
    "convolutions cut by width": ("olmo_hybrid", recut_convolutions(16, 16)),
    "one convolution": ("olmo_hybrid", recut_convolutions()),
    "a text model's long prefix": ("qwen3_5", rename("model.", "model.language_model.")),
    "a prediction head": ("qwen3_5", add("mtp.fc.weight", lambda t: t[NORM])),
    "stored frequencies": (
        "qwen3",
        add("model.layers.0.self_attn.rotary_emb.inv_freq", lambda t: t[NORM]),
    ),
    "a tied head as well": ("qwen3", add("lm_head.weight", lambda t: t[TABLE])),
    "a tied head alone": ("qwen3", rename("model.embed_tokens", "lm_head")),
    "float64": ("qwen3", add(NORM, lambda t: t[NORM].astype(np.float64))),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_weights(spelling, tmp_path):
    name, alter = SPELLINGS[spelling]
    got, expected = load_pretrained(copy(name, tmp_path, alter)), load_pretrained(FIXTURES / name)
    assert_bitwise_equal(nnx.state(got), nnx.state(expected))


@pytest.mark.parametrize(
    ("name", "settings", "field", "expected"),
    [
        ("llama", {"head_dim": None}, "head_dim", 8),
        ("llama", {"rope_scaling": None, "rope_parameters": {"rope_theta": 7}}, "rope_theta", 7),
        ("llama", {"rope_scaling": None}, "rope_scaling", None),
        ("qwen3", {"head_dim": None}, "head_dim", 128),
        ("qwen3", {}, "windows", (None, 9)),
        ("qwen3", {"use_sliding_window": False}, "windows", (None, None)),
        ("qwen3", {"sliding_window": None}, "windows", (None, None)),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"]}, "windows", (9, None)),
        ("qwen3_next", {"mlp_only_layers": [1]}, "num_experts", None),
        (
            "qwen3_next",
            {"decoder_sparse_step": 1, "mlp_only_layers": [1]},
            "mlps",
            ("moe", "swiglu"),
        ),
        ("lfm2", {"block_auto_adjust_ff_dim": False}, "mlp_size", 20),
        ("lfm2", {"block_ffn_dim_multiplier": None}, "mlp_size", 13),
        ("lfm2", {"tie_embedding": None}, "tie_embeddings", True),
        ("olmo_hybrid", {"rope_theta": None}, "rope_theta", None),
        ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}, "rope_theta", None),
        ("olmo_hybrid", {"linear_key_head_dim": None}, "delta_key_dim", 12),
    ],
)
def test_reads_settings(name, settings, field, expected):
    assert getattr(read_config(config_of(FIXTURES / name) | settings), field) == expected


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "gpt2"}, 'model_type = "gpt2" is not supported, only "llama"'),
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "32"}, "hidden_size must be a Python integer"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act = "gelu" is not supported'),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, 'rope_scaling.type = "dynamic" is not'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_scaling": 2}, "rope_scaling must be an object"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config, and quantised"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, r"layer_types\[0\] = .sliding"),
        ("llama", {"layer_types": ["full_attention"]}, "layer_types must have an entry for each"),
        ("qwen3", {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention ="),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate = false is not"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob = false is not"),
        ("qwen3_5_vl", {"text_config": {}}, "text_config.num_hidden_layers is missing"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope = false is not"),
        ("kimi_linear", {"num_key_value_heads": 2}, "num_key_value_heads = 2 is not"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func ="),
    ],
)
def test_refuses_a_setting_by_name(name, settings, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=f"config.json.* {message}"):
        load_pretrained(copy(name, tmp_path, **settings))


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"missing tensors: {NORM}$"),
        (add("score.weight", lambda t: t[NORM]), "has no place for: score.weight$"),
        (add(NORM, lambda t: t[NORM][None]), rf"wrong shape: {NORM} is \[1, 32\], not \[32\]$"),
        (add(TABLE, lambda t: t[TABLE].astype(np.int8)), f"quantised .*: {TABLE} is I8$"),
        (add(NORM, lambda t: t[NORM].astype(jnp.float8_e4m3fn)), f"quantised .*: {NORM} is F8_"),
        (add(NORM, lambda t: np.full(32, -1e5, jnp.bfloat16)), f"{NORM} .* too large for float16"),
    ],
)
def test_refuses_a_tensor_by_name(alter, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_pretrained(copy("qwen3", tmp_path, alter), jnp.float16)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], f"is truncated in tensor {NORM}"),
        ("model.safetensors", lambda data: data[:100], "is truncated in its header"),
        ("model.safetensors", lambda data: b"", "is truncated in its header"),
        ("model.safetensors", lambda data: data + b"\0", "is damaged"),
        ("model.safetensors", lambda data: b"version 1\noid sha256:0\n", "is a Git LFS pointer"),
        ("config.json", lambda data: data[:-2], "is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_refuses_a_damaged_file(name, damage, message, tmp_path):
    file = copy("qwen3", tmp_path) / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} {message}"):
        load_pretrained(tmp_path)


def test_refuses_bad_shards(tmp_path):
    index = copy("llama", tmp_path) / "model.safetensors.index.json"
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="is in an earlier shard too"):
        load_pretrained(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name} is missing"):
        load_pretrained(tmp_path)
    index.write_text(json.dumps({"weight_map": {NORM: "../model.safetensors"}}))
    with pytest.raises(ValueError, match="must name safetensors files beside it"):
        load_pretrained(tmp_path)


def test_says_what_is_wrong_with_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub id"):
        load_pretrained(tmp_path / "absent")
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(FileNotFoundError, match=r"no config\.json\. It holds an adapter"):
        load_pretrained(tmp_path)
    (copy("qwen3", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickles such as pytorch_model\.bin are never"):
        load_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="give a folder"):
        load_pretrained(tmp_path / "config.json")
    with pytest.raises(ValueError, match="revision 'main' needs a hub id"):
        load_pretrained(tmp_path, revision="main")


def test_fetches_weights_from_the_commit_of_a_config_that_passed(tmp_path, monkeypatch):
    snapshot, requests = copy("llama", tmp_path / "0a1b"), []

    def download(name, revision, allow_patterns):
        requests.append((name, revision, {file for file in allow_patterns if "-of-" in file}))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    origin = load_pretrained("owner/tiny", revision="v2").origin
    shards = {file.name for file in snapshot.glob("*.safetensors")}
    assert requests == [("owner/tiny", "v2", set()), ("owner/tiny", "0a1b", shards)]
    assert (origin.family, origin.source, origin.revision) == ("llama", "owner/tiny", "0a1b")
    copy("llama", snapshot, hidden_act="gelu")
    with pytest.raises(ValueError, match="hidden_act"):
        load_pretrained("owner/tiny")
    assert len(requests) == 3


def test_dtypes():
    ids = np.zeros((1, 3), np.int32)
    for param_dtype, expected in ((None, jnp.bfloat16), (jnp.float32, jnp.float32)):
        model = load_pretrained(FIXTURES / "kimi_linear", jnp.bfloat16, param_dtype=param_dtype)
        assert all(x.dtype == expected for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
        assert model.layers[1].mlp.selection_bias.dtype == jnp.float32
    with jmo.default_implementation("xla"):
        assert jax.eval_shape(model, ids).dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="load_pretrained: dtype must be float32, bfloat16 or"):
        load_pretrained(FIXTURES / "llama", jnp.int8)


def test_the_map_gives_the_rows_of_a_fused_projection():
    tensors = tensor_map(load_pretrained(FIXTURES / "qwen3_next"))
    fused = next(tensor for tensor in tensors if tensor.name.endswith("in_proj_ba.weight"))
    assert fused.paths == tuple(
        ("layers", 0, "mixer", x, "kernel") for x in ("beta_proj", "decay_proj")
    )
    assert [part.rows.tolist() for part in fused.parts] == [[0, 1, 4, 5], [2, 3, 6, 7]]


MEASURE_PEAK = """
import pathlib, re, sys
from jax_metal_ops.models import load_pretrained

def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\\s*(\\d+)", status)[1])

load_pretrained(sys.argv[1])
before = resident("VmRSS")
model = load_pretrained(sys.argv[2], "bfloat16")
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's counters")
def test_loading_peaks_under_1_3_times_the_weights(tmp_path):
    # The embedding is a third of the weights, as in Qwen3.5-0.8B.
    config = HybridConfig(vocab_size=65536, hidden_size=512, mlp_size=10240, tie_embeddings=True)
    graph, state = nnx.split(
        nnx.eval_shape(lambda: HybridLM(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    )
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
    save_pretrained(nnx.merge(graph, state), tmp_path)
    command = [sys.executable, "-P", "-c", MEASURE_PEAK, FIXTURES / "qwen3_5", tmp_path]
    peak = int(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}))
    assert 0.9 < peak / (tmp_path / "model.safetensors").stat().st_size < 1.3


def test_a_wrong_number_of_layers_is_refused_before_any_is_built(tmp_path):
    with pytest.raises(ValueError, match="has 3,000 layers, but the weights have only"):
        load_pretrained(copy("llama", tmp_path, num_hidden_layers=3000))


def test_a_null_flag_is_false():
    config = config_of(FIXTURES / "mamba2")
    assert not read_config(config | {"residual_in_fp32": None}).float32_residual
    config.pop("residual_in_fp32", None)
    assert read_config(config).float32_residual


def test_a_float32_residual_keeps_what_bfloat16_would_round_away():
    def error(wide):
        config = HybridConfig(hidden_size=16, mixers=[None] * 24, float32_residual=wide)
        narrow, exact = (HybridLM(config, dtype=t, rngs=nnx.Rngs(0)) for t in ("bfloat16", None))
        for model in (narrow, exact):
            model.embed.embedding[...] = jnp.sign(model.embed.embedding[...]) * 64
        ids = np.arange(8)[None]
        return jnp.abs(narrow(ids).astype(jnp.float32) - exact(ids)).mean()

    with jmo.default_implementation("xla"):
        assert error(True) < error(False) / 1.5
