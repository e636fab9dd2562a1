"""`train --objective block-diffusion`, and `generate --mode` on what it saves."""

import re
from pathlib import Path

import pytest

from jax_metal_ops import models
from jax_metal_ops.cli import main

TRAIN = (
    "train --objective block-diffusion --block-size 4 --hidden-size 16 --mlp-size 32 --mixers conv"
    " --batch-size 8 --sequence-length 12 --steps 150 --learning-rate 0.03 --sample-length 0"
    " --implementation xla --data text.txt"
)
GENERATE = "generate --model run/model --prompt abca --max-new-tokens 17 --implementation xla"


@pytest.fixture(autouse=True)
def _beside_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("abc" * 100)


def test_a_trained_model_continues_its_text_in_each_mode(capsys):
    assert main(f"{TRAIN} --out run".split()) == 0
    capsys.readouterr()
    assert main(f"{GENERATE} --mode draft".split()) == 0
    drafted = capsys.readouterr()
    assert drafted.out == "bca" * 5 + "bc\n"
    assert float(re.search(r"17 new, (\S+) a round", drafted.err)[1]) > 1.5
    assert main(f"{GENERATE} --mode denoise --block-size 2".split()) == 0
    assert capsys.readouterr().out == drafted.out

    model = models.load_pretrained("run/model")
    with pytest.raises(ValueError, match="tokens must not hold the model's mask token, got 255"):
        models.train(model, [255] * 64, objective="block-diffusion")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --block-size 4", "--block-size needs --objective block-diffusion"),
        (f"{TRAIN} --block-size 1", "--block-size must be 2 to 256, got 1"),
        (f"{TRAIN} --block-size 12", "--sequence-length 12 must exceed --block-size 12"),
        (f"{GENERATE} --block-size 4", "--block-size needs --mode denoise or --mode draft"),
        (f"{GENERATE} --mode draft --threshold 0.5", "--threshold needs --mode denoise"),
    ],
)
def test_a_mistake_is_one_line(command, message, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
