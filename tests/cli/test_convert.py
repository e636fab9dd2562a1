"""`convert`, and the other commands on what it writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_tokenizer
from checkpoints.folders import FIXTURES, config_of, copy, tensors_of
from flax import nnx
from lora_support import as_if_trained
from nn.harness import build
from support import assert_bitwise_equal, assert_close

from jax_metal_ops import models
from jax_metal_ops.cli import main
from jax_metal_ops.nn.packed import Packed, packed_weights

MOE = FIXTURES / "qwen3_5_moe"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(words):
    assert main(words.split()) == 0


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5_vl", "qwen3_next", "kimi_linear", "lfm2"])
def test_it_writes_what_quantize_model_holds_and_unpacks_it_again(name):
    run(f"convert --model {FIXTURES / name} --out packed --bits 3 --group-size 32")
    expected = models.load_pretrained(FIXTURES / name, "auto")
    models.quantize_model(expected, 3, 32)
    packed = models.load_pretrained("packed", "auto")
    assert packed.config == expected.config
    assert packed_weights(packed).keys() == packed_weights(expected).keys()
    # mlx-lm adds 1 to some norms, in 16 bits.
    assert_close(nnx.state(packed, nnx.Param), nnx.state(expected, nnx.Param), 0.02)
    assert_bitwise_equal(nnx.state(packed, Packed), nnx.state(expected, Packed))

    models.save_pretrained(packed, "again")
    np.testing.assert_equal(tensors_of(Path("again")), tensors_of(Path("packed")))
    run("convert --model packed --out plain --dequantize")
    assert "quantization" not in config_of(Path("plain"))
    models.dequantize_model(packed)
    assert_close(nnx.state(models.load_pretrained("plain")), nnx.state(packed), 1e-6)


def test_an_adapter_is_merged_first():
    run(f"convert --model {MOE} --out packed --mode mxfp8")
    model = models.load_pretrained("packed", "auto")
    models.add_lora(model, rank=2)
    models.save_adapter(as_if_trained(model), "adapter", format="mlx")
    models.merge_lora(model)
    models.dequantize_model(model)
    run("convert --model packed --adapter adapter --out plain --dequantize")
    assert_close(nnx.state(models.load_pretrained("plain")), nnx.state(model), 1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model packed --out new", "packed is packed already: give --dequantize"),
        ("--model packed --out packed --dequantize", "already holds config.json: choose another"),
        ("--model packed --out new --dequantize --bits 4", "--bits cannot go with --dequantize"),
        ("--model packed --out new --bits 7", "--bits must be one of 2, 3, 4, 5, 6, 8"),
        ("--model packed --out new --group-size 128", "groups of 128 divide no width"),
        ("--model . --out new", "has no config.json"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(flags, message, capsys):
    run(f"convert --model {FIXTURES / 'llama'} --out packed --group-size 32")
    assert main(["convert", *flags.split()]) == 2
    assert message in (error := capsys.readouterr().err) and error.count("\n") == 1
    assert not list(Path("new").glob("*"))


SCALES = "model.layers.0.self_attn.q_proj.scales"


@pytest.mark.parametrize(
    ("alter", "settings", "message"),
    [
        (lambda t: t.pop(SCALES), {}, f"missing tensors: {SCALES}"),
        (lambda t: t.update({SCALES: t[SCALES][1:]}), {}, f"{SCALES} is BF16"),
        (None, {"quantization": {"bits": 8, "group_size": 32}}, r"\.weight is U32 .* at 8 bits"),
        (None, {"quantization": None}, "quantization_config"),
    ],
)
def test_an_inconsistent_file_is_refused_by_tensor(alter, settings, message, tmp_path):
    run(f"convert --model {FIXTURES / 'llama'} --out packed --group-size 32")
    with pytest.raises(ValueError, match=message):
        models.load_pretrained(copy(tmp_path / "packed", tmp_path / "bad", alter, **settings))


def test_a_truncated_file_is_refused_by_tensor():
    run(f"convert --model {FIXTURES / 'llama'} --out packed --group-size 32")
    file = Path("packed/model.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        models.load_pretrained("packed")


def test_a_damaged_tokenizer_is_not_copied(capsys):
    (copy("llama", Path("base")) / "tokenizer.json").write_text('{"cut')
    assert main(["convert", "--model", "base", "--out", "packed", "--group-size", "32"]) == 2
    assert "tokenizer.json is not valid JSON" in capsys.readouterr().err
    assert not Path("packed").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_output_that_cannot_be_written_is_one_line():
    words = f"-m jax_metal_ops.cli convert --model {FIXTURES / 'llama'} --out packed --bits 8"
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, *words.split(), "--group-size", "32"],
            stdout=full,
            stderr=subprocess.PIPE,
        )
    assert (done.returncode, done.stderr) == (
        2,
        b"jax-metal-ops: [Errno 28] No space left on device\n",
    )


@pytest.fixture
def packed_chat_model():
    config = models.HybridConfig(vocab_size=128, hidden_size=32, mlp_size=32, mixers=["attention"])
    models.save_pretrained(build(models.HybridLM, config), "base")
    tiny_tokenizer.write("base", "{% for m in messages %}{{ m.content }}{% endfor %}")
    Path("data.jsonl").write_text((json.dumps({"prompt": "Hi", "completion": "Yes"}) + "\n") * 4)
    run("convert --model base --out packed --group-size 32")


def test_qlora(packed_chat_model, capsys):
    common = "--model packed --data data.jsonl --sequence-length 16 --implementation xla"
    finetune = f"finetune {common} --steps 30 --learning-rate 0.02 --no-remat"

    def loss(flags):
        capsys.readouterr()
        run(f"evaluate {common} --json {flags}")
        return json.loads(capsys.readouterr().out)["loss"]

    run(f"{finetune} --out merged --merge")
    assert not packed_weights(models.load_pretrained("merged/model"))
    tuned = loss("--adapter merged/adapter")
    assert tuned < loss("") - 1
    assert loss("--model merged/model") == pytest.approx(tuned, abs=1e-4)

    run(f"{finetune} --out repacked --merge --repack")
    assert "loss before packing again" in capsys.readouterr().out
    summary = json.loads(Path("repacked/summary.json").read_text())
    assert summary["loss_before_repacking"] == pytest.approx(tuned, abs=0.03)
    assert summary["loss_after_repacking"] == pytest.approx(
        loss("--model repacked/model"), abs=0.03
    )
    assert config_of(Path("repacked/model"))["quantization"]["group_size"] == 32

    for flags, message in (
        ("--full", "packed weights are frozen"),
        ("--repack", "--repack needs --merge"),
        ("--merge --repack --model base", "--repack needs a packed model"),
    ):
        assert main(f"{finetune} --out refused {flags}".split()) == 2
        assert message in capsys.readouterr().err


COUNTED = """
import sys, jax
from jax_metal_ops.cli import main
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
assert main(sys.argv[1:]) == 0
print(events.count("cache_misses"), events.count("cache_hits"))
"""


def test_a_second_run_of_generate_compiles_nothing(packed_chat_model, tmp_path):
    def misses_and_hits(flags):
        words = f"generate --model packed --max-new-tokens 2 --implementation xla {flags}".split()
        environment = os.environ | {"JAX_METAL_OPS_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-c", COUNTED, *words], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0 and done.stderr.count("\n") == 1, done.stderr
        return list(map(int, done.stdout.split()[-2:]))

    compiled, _ = misses_and_hits("--prompt Hi")
    assert compiled >= 2
    assert misses_and_hits("--prompt Hello --top-p 0.5") == [0, compiled]
    # As a kill or a full disk leaves it.
    for entry in (tmp_path / "cache/xla").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:99])
    assert misses_and_hits("--prompt Hi")[1] == 0
    assert misses_and_hits("--prompt Hi")[1] > 0
