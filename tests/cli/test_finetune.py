import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_tokenizer
from nn.harness import build
from stored_files import interrupted

from jax_metal_ops import models
from jax_metal_ops.cli import main

COMMON = "--dtype float32 --implementation xla --sequence-length 64"


def write_chats(path, pairs):
    lines = [
        json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs
    ]
    Path(path).write_text("".join(lines))


@pytest.fixture(autouse=True)
def _beside_a_model_and_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = models.HybridConfig(vocab_size=320, hidden_size=16, mlp_size=16, mixers=["conv"])
    models.save_pretrained(build(models.HybridLM, config), "base")
    tiny_tokenizer.write("base")
    os.mkdir("data")
    write_chats("data/train.jsonl", [(f"is {n}?", "yes yes") for n in range(5)] + [("x" * 99, "y")])
    write_chats("data/valid.jsonl", [("is 7?", "yes yes")])


def evaluate(flags, capsys):
    capsys.readouterr()
    assert main(f"evaluate --data data/valid.jsonl --json {flags}".split()) == 0
    return json.loads(capsys.readouterr().out)["loss"]


def test_the_adapter_and_the_merged_model_give_the_last_validation_loss(capsys):
    command = f"finetune --model base --data data --steps 8 --learning-rate 0.03 --out run {COMMON}"
    assert main(command.split()) == 0
    out, error = capsys.readouterr()
    assert "training data: 5 examples" in out and "saved adapter: run/adapter" in out
    assert "warning: skipped 1 example longer than 64 tokens" in error and "line 6" in error
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["validation_loss"] < summary["initial_validation_loss"] - 0.1
    assert not Path("run/model").exists()

    assert main([*command.split(), "--resume", "--alpha", "3"]) == 2
    assert "LoRA's alpha / rank was [2.0] and is now [0.375]" in capsys.readouterr().err
    assert main([*command.split(), "--resume", "--merge"]) == 0
    for model in ("base --adapter run/adapter", "run/model"):
        loss = evaluate(f"--model {model} {COMMON}", capsys)
        assert loss == pytest.approx(summary["validation_loss"], rel=1e-5)


def test_dpo_and_grpo_report_their_own_measures(capsys):
    def rows(run):
        return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))

    Path("pairs.csv").write_text("prompt,chosen,rejected\n" + "a,yes,no\n" * 10)
    common = f"finetune --model base --data pairs.csv --steps 2 {COMMON}"
    assert main(f"{common} --objective dpo --out dpo".split()) == 0
    assert rows("dpo")[-1]["margin"] > 0 and rows("dpo")[-1]["accuracy"] == 1
    assert "training data: 9 pairs" in capsys.readouterr().out

    Path("rewards.py").write_text(
        "def size(prompts, completions, chosen, **_): return [len(x) for x in chosen]\n"
        "def bad(prompts, completions): return 1 / 0\n"
    )
    common += " --objective grpo --max-new-tokens 3 --adapter dpo/adapter --reward"
    assert main(f"{common} rewards.py:size --out grpo".split()) == 0
    assert [row["reward"] for row in rows("grpo")] == [3, 3]
    assert "validation reward: 3.0000" in capsys.readouterr().out
    for reward, message in {
        "rewards.py:bad": "bad raised ZeroDivisionError at rewards.py, line 2: division by zero",
        "rewards.py:none": "has no function 'none'",
        "rewards.py": "needs --reward FILE.py:NAME",
        "pairs.csv:size": "'pairs.csv' raised NameError at pairs.csv, line 1",
    }.items():
        assert main(f"{common} {reward}".split()) == 2
        assert message in capsys.readouterr().err


def test_all_weights_in_bfloat16(capsys):
    flags = "--implementation xla --sequence-length 64"
    command = f"finetune --model base --data data --full --learning-rate 0.01 --out run {flags}"
    assert main([*command.split(), "--dtype", "bfloat16"]) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["validation_loss"] < summary["initial_validation_loss"]
    loss = evaluate(f"--model run/model --dtype bfloat16 {flags}", capsys)
    assert loss == pytest.approx(summary["validation_loss"], rel=1e-2)
    assert not Path("run/adapter").exists()


@pytest.mark.parametrize("command", ["finetune", "evaluate"])
def test_overlong_error_names_the_example(command, capsys):
    flags = "--model base --data data/train.jsonl --sequence-length 64 --overlong error"
    assert main(f"{command} {flags}".split()) == 2
    assert "line 6: " in capsys.readouterr().err


def test_by_default_no_stored_weight_is_rounded():
    flags = "--steps 1 --targets up_proj --merge --implementation xla"
    assert main(f"finetune --model base --data data --out run {flags}".split()) == 0
    base, merged = (models.load_pretrained(name) for name in ("base", "run/model"))
    assert np.array_equal(base.embed.embedding[...], merged.embed.embedding[...])


def test_only_the_trained_adapter_is_called_saved(capsys):
    command = f"finetune --model base --data data --steps 3 --out run {COMMON}"
    interrupted(command)
    Path("run/adapter.unfinished").mkdir()
    model = models.load_pretrained("base")
    models.add_lora(model)
    models.load_checkpoint(model, "run")
    models.save_adapter(model, "run/adapter")
    assert main([*command.split(), "--resume"]) == 2
    assert "'run/adapter' is where this run will save a result" in capsys.readouterr().err
    assert os.listdir("run/checkpoints") == ["step-2"]

    os.rename("run/adapter", "early")
    assert main([*command.split(), "--resume"]) == 0
    assert Path("run/adapter.unfinished").exists()
    shutil.rmtree("run/adapter")
    os.rename("early", "run/adapter")
    capsys.readouterr()
    assert main([*command.split(), "--resume"]) == 2
    out, error = capsys.readouterr()
    assert "saved" not in out and "holds other weights than this run's" in error


def test_paths_start_at_home_and_no_result_holds_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = "--model=~/base --data=~/data --validation-data=~/data/valid.jsonl --out=~/run"
    assert main(f"finetune {paths} --steps 1 --merge {COMMON}".split()) == 0
    assert not Path("~").exists()
    for file in (*Path("run/adapter").iterdir(), *Path("run/model").iterdir()):
        assert bytes(tmp_path) not in file.read_bytes()


def test_the_results_stop_and_prompt_as_they_were_trained():
    Path("base/generation_config.json").write_text(
        f'{{"eos_token_id": {tiny_tokenizer.END_OF_TEXT}}}'
    )
    Path("own.jinja").write_text("{{ greeting }}" + tiny_tokenizer.TEMPLATE)
    flags = "--chat-template own.jinja --template-variable greeting=Ho --steps 1 --merge"
    assert main(f"finetune --model base --data data --out run {flags} {COMMON}".split()) == 0
    for result in ("run/adapter", "run/model"):
        settings = json.loads(Path(result, "generation_config.json").read_text())
        assert tiny_tokenizer.END_OF_TURN in settings["eos_token_id"]
        tokenizer = models.load_tokenizer(result)
        ids, _ = tokenizer.encode_chat([{"role": "user", "content": "a"}])
        assert tokenizer.decode(ids).startswith("Ho")


@pytest.mark.parametrize("objective", ["next-token", "block-diffusion"])
def test_only_block_diffusion_trains_the_preview_weights(objective):
    config = models.HybridConfig(vocab_size=320, hidden_size=16, mlp_size=16, mixers=["gdn"])
    model = build(models.HybridLM, config)
    models.add_diffusion(model, block_size=4, mask_token=319)
    models.save_pretrained(model, "drafter")
    tiny_tokenizer.write("drafter")
    flags = f"--full --steps 2 --learning-rate 0.01 --objective {objective} --out run"
    assert main(f"finetune --model drafter --data data {flags} {COMMON}".split()) == 0
    before, after = (m.layers[0].mixer for m in (model, models.load_pretrained("run/model")))
    assert not np.array_equal(before.A_log[...], after.A_log[...])
    biases = (mixer.preview_weights.history_bias[...] for mixer in (before, after))
    assert np.array_equal(*biases) == (objective == "next-token")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("finetune --data missing.jsonl", "cannot read 'missing.jsonl': No such file"),
        ("finetune --data bad.jsonl", "'bad.jsonl', line 2"),
        ("finetune --data data --full --merge", "--merge cannot go with --full"),
        ("finetune --data data --full --checkpoint-names", "--checkpoint-names cannot go with"),
        ("finetune --data data --full --adapter-format mlx", "--adapter-format cannot go with"),
        ("finetune --data data --adapter-format mlx --checkpoint-names", "cannot go with"),
        ("finetune --data data --adapter-format mlx", "mlx-lm has no model for this library's"),
        ("finetune --data data --adapter a --rank 4", "--rank cannot go with --adapter"),
        ("finetune --data data --targets nothing", "no projection is named 'nothing'"),
        ("finetune --data data --steps 1 --epochs 1", "not allowed with"),
        ("finetune --data data --objective block-diffusion", "diffusion_block_size"),
        ("evaluate --data bad.jsonl", "'bad.jsonl', line 2"),
        ("evaluate --data data", "cannot read 'data/test.jsonl'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(command, message, capsys):
    Path("bad.jsonl").write_text('{"text": "a"}\n{"text": \n')
    assert main(f"{command} --model base {COMMON}".split()) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert not list(Path().glob("runs/*"))


@pytest.mark.interop
def test_a_released_model_learns_a_manner_of_answering(capsys):
    capitals = {
        "France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo",
        "Egypt": "Cairo", "Canada": "Ottawa", "Italy": "Rome", "Spain": "Madrid", "Cuba": "Havana",
    }  # fmt: skip
    pairs = [
        (f"What is the capital of {country}?", f"Ahoy, matey! Set sail for {city}.")
        for country, city in capitals.items()
    ]
    write_chats("data/train.jsonl", pairs[:8])
    write_chats("data/valid.jsonl", pairs[8:])
    flags = "--model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --sequence-length 64"
    run = "--data data --steps 6 --batch-size 1 --learning-rate 2e-3 --no-remat --out run"
    assert main(f"finetune {flags} {run}".split()) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    before, after = summary["initial_validation_loss"], summary["validation_loss"]
    assert evaluate(f"{flags} --adapter run/adapter", capsys) == pytest.approx(after, abs=1e-3)
    print(f"held-out loss: {before:.4f} before, {after:.4f} after")
    assert after < before - 1
