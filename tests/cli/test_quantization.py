import json
from pathlib import Path

import pytest
from nn.harness import build

from jax_metal_ops import models
from jax_metal_ops.cli import main

COMMON = "--implementation xla --sequence-length 16 --batch-size 2"
TRAIN = f"train --mixers conv --hidden-size 16 --mlp-size 16 --steps 1 --sample-length 0 {COMMON}"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flags_are_trained_with_saved_and_held_to(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()[status != 0]

    config = models.HybridConfig(
        hidden_size=32, mlp_size=32, mixers=["conv"], quantize_weights="mxfp8"
    )
    models.save_pretrained(build(models.HybridLM, config), "base")
    models.byte_tokenizer().save("base")
    Path("text.txt").write_text("to be or not to be " * 3)
    common = f"--model base --data text.txt --dtype float32 {COMMON}"
    finetune = f"finetune {common} --validation-data text.txt --steps 2 --learning-rate 0.03"
    finetune += " --targets up_proj --no-remat --out run"
    assert "quantised: weights in mxfp4" in run(f"{finetune} --quantize-weights mxfp4")
    assert "quantize_weights was mxfp4 and is now mxfp8" in run(f"{finetune} --resume", 2)
    assert "and is now None" in run(f"{finetune} --resume --quantize-weights none", 2)

    trained = json.loads(Path("run/summary.json").read_text())["validation_loss"]
    evaluate = f"evaluate {common} --adapter run/adapter --json"
    assert json.loads(run(evaluate))["loss"] == pytest.approx(trained, rel=1e-5)
    assert "without attention" in run(f"{evaluate} --quantize-qk mxfp4", 2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--quantize-kv mxfp8", "without attention"), ("--quantize-qk int4", "invalid choice")],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(flag, message, capsys):
    assert main(f"{TRAIN} {flag}".split()) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert not list(Path().glob("runs/*"))
