import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_metal_ops.cli import main
from jax_metal_ops.cli._terminal import for_terminal
from jax_metal_ops.cli.train import SHIPPED_TEXT

TINY = "--hidden-size 16 --mlp-size 16 --batch-size 2 --sequence-length 12"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags):
    return main(["train", *flags.split()])


def losses_in(folder):
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def test_learns_a_text_and_reports(capsys):
    Path("text.txt").write_bytes("abcé\r\n".encode("utf-16") + "abcé\r\n".encode("utf-16-le") * 49)
    flags = "--mixers conv --learning-rate 0.03 --sample-length 30 --implementation xla"
    assert train(f"{TINY} {flags} --data text.txt") == 0
    out, progress = capsys.readouterr()
    (folder,) = Path("runs").iterdir()
    losses, summary = losses_in(folder), json.loads((folder / "summary.json").read_text())
    # Eight passes over 270 bytes, 24 a step.
    assert len(losses) == 90
    assert losses[0] > 5 and summary["validation_loss"] < 0.05
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert f"saved model: {folder / 'model'}" in out
    assert all(word in progress for word in ("xla", "90/90", "loss", "tokens/s"))
    assert f"validation loss: {summary['validation_loss']:.4f}" in out
    assert out.endswith("sample:\n" + "bcé\na" * 5 + "\n")

    Path("more.txt").write_text("abcé\nabcé", "utf-8")
    assert main(f"evaluate --model {folder}/model --data more.txt --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["loss"] < 0.1


def test_kernels_give_the_losses_of_xla(target, capsys):
    Path("text.txt").write_text(SHIPPED_TEXT.read_text()[:240])
    for name in (target.executor, "xla"):
        flags = f"--num-layers 2 --steps 5 --sample-length 0 --implementation {name} --out {name}"
        assert train(f"{TINY} {flags} --data text.txt") == 0
        assert "gdn attention, float32\n" in (out := capsys.readouterr().out)
        assert f"implementation: {name}\n" in out
    np.testing.assert_allclose(losses_in(target.executor), losses_in("xla"), atol=1e-3, rtol=0)


def test_without_the_models_extra_it_says_how_to_save(capsys, monkeypatch):
    flags = f"{TINY} --mixers conv --steps 1 --sample-length 0 --implementation xla --out run"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "safetensors", None)
        assert train(flags) == 0
    assert "'models' extra: run pip install 'huggingface_hub>=" in capsys.readouterr().out
    assert not Path("run/model").exists()
    assert train(f"{flags} --resume") == 0
    assert Path("run/model/config.json").exists()


def test_divergence_on_the_shipped_text_stops_with_status_1(capsys):
    assert train(f"{TINY} --mixers conv --learning-rate 1e38 --implementation xla --out run") == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    losses = losses_in("run")
    assert last_line.startswith(f"jax-metal-ops: training diverged at step {len(losses) + 1}:")
    assert np.isfinite(losses).all()


def test_the_default_text_is_shakespeares():
    assert SHIPPED_TEXT.read_text().startswith("First Citizen:\nBefore we proceed any further")


def test_a_gradient_that_vanishes_is_a_divergence(capsys):
    flags = "--mixers conv --steps 2 --warmup-steps 2 --learning-rate 1000 --implementation xla"
    assert train(f"{TINY} {flags} --out run") == 1
    assert "the gradient's norm is 0" in capsys.readouterr().err
    assert not Path("run/model").exists()


def test_a_checkpoint_that_cannot_be_written_gets_one_message():
    program = (
        "import resource, sys; from jax_metal_ops.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); sys.exit(main())"
    )
    command = f"train {TINY} --mixers conv --steps 1 --implementation xla --out run".split()
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, *command], capture_output=True, text=True
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.endswith("jax-metal-ops: cannot write in 'run': File too large\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "cannot read 'missing.txt': No such file"),
        ("--data short.txt/inside", "cannot read 'short.txt/inside': Not a directory"),
        ("--data old", "'old' is a folder"),
        ("--data empty.txt", "'empty.txt' is empty"),
        ("--data mark.txt", "'mark.txt' is empty"),
        ("--data short.txt", "too short: it has 127 bytes, and --sequence-length 64 needs 128"),
        (
            "--data legacy.txt",
            "(byte 0xe9 on line 1): if it is text, name its encoding with --encoding",
        ),
        ("--data legacy.txt --encoding cp1252", "it has 5 bytes"),
        ("--encoding cp1252", "--encoding needs --data"),
        ("--out old", "'old' already holds a run"),
        ("--out old --resume", "but no run.json to resume from"),
        ("--resume", "--resume needs --out"),
        ("--devices 5 --implementation xla", "--devices is 5, but JAX has"),
        ("--shard-weights", "--shard-weights needs several devices"),
        ("--process-id 1", "--coordinator, --num-processes and --process-id go together"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:0 --num-processes 2 --process-id 0", "must be HOST:PORT"),
        ("--out short.txt", "'short.txt' is a file"),
        ("--out short.txt/run", "cannot write in 'short.txt/run': Not a directory"),
        ("--steps 0", "--steps: expected a positive whole number, got '0'"),
        ("--seed -1", "--seed: expected a whole number"),
        ("--sequence-length 1", "--sequence-length must be at least 2"),
        ("--learning-rate nan", "--learning-rate: expected a finite number"),
        ("--learning-rate 0", "--learning-rate must be more than 0"),
        ("--num-heads 3", "--hidden-size 64 with --num-heads 3: "),
        ("--mixers mamba2 --hidden-size 512 --num-heads 2", "mamba_head_dim"),
        ("--mixers mla", "some of attention, conv, gdn, gla, kda, mamba2, got 'mla'"),
        ("--mixers gdn,mamba", "gla, kda, mamba2, got 'mamba'"),
        ("--mixers gdn,kda --num-layers 1", "--mixers names 2 layers, but --num-layers is 1"),
        ("--num-layers 1000000000000", "GiB of memory"),
        ("--batch-size 1000000000000", "GiB of memory"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(flags, message, capsys):
    os.mkdir("old")
    files = {
        "old/metrics.jsonl": b"{}\n",
        "empty.txt": b"",
        "mark.txt": b"\xff\xfe",
        "short.txt": b"x" * 127,
        "legacy.txt": b"caf\xe9",
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    assert train(flags) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert {str(p): p.read_bytes() for p in Path().rglob("*") if p.is_file()} == files
    assert not Path("runs").exists()


def test_two_processes_match_one_and_need_no_shared_folder():
    flags = f"{TINY} --mixers conv --steps 6 --sample-length 0 --implementation xla"
    assert train(f"{flags} --out alone") == 0
    # A run to resume, which only process 0 can see.
    with pytest.MonkeyPatch.context() as patch:
        presses = [signal.SIGINT]
        patch.setattr("tqdm.tqdm.update", lambda _: presses and signal.raise_signal(presses.pop()))
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        assert train(f"{flags} --out 0/run") == 130
        signal.signal(signal.SIGINT, before)
    assert os.listdir("0/run/checkpoints") == ["step-2"]
    os.mkdir("1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags += f" --coordinator 127.0.0.1:{free.getsockname()[1]} --num-processes 2"
    program = "import sys; from jax_metal_ops.cli import main; sys.exit(main())"
    command = f"train {flags} --shard-weights --out run --resume --process-id".split()
    environment = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    processes = [
        subprocess.Popen([sys.executable, "-c", program, *command, i], cwd=i, env=environment)
        for i in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    np.testing.assert_allclose(losses_in("0/run"), losses_in("alone"), atol=1e-5, rtol=0)
    assert os.listdir("0/run/checkpoints") == ["step-6"] and os.listdir("1") == []


def test_a_sample_cannot_drive_the_terminal():
    assert for_terminal("a\x1b[2J\r\x9b\u202eé\n\t", "utf-8") == "a\ufffd[2J\ufffd\ufffd\ufffdé\n\t"
    assert for_terminal("é\x07", "ascii") == "??"


def test_a_run_outlives_the_reader_of_its_output():
    program = "import sys; from jax_metal_ops.cli import main; sys.exit(main())"
    command = f"train {TINY} --mixers conv --steps 2 --implementation xla --out run".split()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = subprocess.run([sys.executable, "-c", program, *command], stdout=pipe, stderr=pipe)
    assert done.returncode == 0
    assert {"model", "summary.json", "loss.png"} <= set(os.listdir("run"))
