import io
import json
import shutil

import jax
import pytest
import tiny_tokenizer
from checkpoints.folders import copy
from flax import nnx
from nn.harness import build

from jax_metal_ops import models
from jax_metal_ops.cli import main
from jax_metal_ops.cli._answer import until_stop

CONFIG = models.HybridConfig(vocab_size=128, hidden_size=16, mixers=("conv", "attention"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.save_pretrained(build(models.HybridLM, CONFIG), folder)
    tiny_tokenizer.write(folder)
    return folder


def expected(folder, ids, adapter=None, **options):
    tokenizer = models.load_tokenizer(folder)
    model = models.load_pretrained(folder, adapter=adapter)
    (tokens,) = models.generate(model, [ids], 9, **options).tolist()
    stops = [index for index, token in enumerate(tokens) if token in tokenizer.stop_tokens]
    return tokenizer.decode(tokens[: min(stops, default=9)]) + "\n"


def command(folder, *flags):
    return main(["generate", "--model", str(folder), "--max-new-tokens", "9", *flags])


def test_the_prompt_goes_through_the_chat_template(folder, capsys):
    assert command(folder, "--prompt", "{{ hi }}", "--system", "be brief") == 0
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "{{ hi }}"}]
    ids, _ = models.load_tokenizer(folder).encode_chat(messages, add_generation_prompt=True)
    printed = capsys.readouterr()
    assert printed.out == expected(folder, ids)
    assert printed.err.startswith(f"{len(ids)} prompt tokens, ")


def test_raw_text_from_standard_input_with_an_adapter(folder, tmp_path, monkeypatch, capsys):
    model = models.load_pretrained(folder)
    models.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    for _, weight in nnx.iter_graph(model):
        if isinstance(weight, models.LoRAParam):
            weight[...] += 0.3
    models.save_adapter(model, tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("the end"))
    assert command(folder, "--prompt", "-", "--raw", "--adapter", str(tmp_path)) == 0
    ids = models.load_tokenizer(folder).encode("the end")
    assert capsys.readouterr().out == expected(folder, ids, tmp_path) != expected(folder, ids)


def test_a_stop_may_span_pieces():
    assert list(until_stop(["a <", "b", " <e", "nd> c"], ["<end>", "c"])) == ["a ", "<b", " ", ""]
    assert "".join(until_stop(["a <", "e"], ["<end>"])) == "a <e"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "a", "--mode", "draft"], "--mode draft needs a block-diffusion model"),
        (["--prompt", "a", "--raw", "--thinking"], "--thinking cannot go with --raw"),
        (["--prompt", "a", "--top-p", "2"], "top_p must be above 0 and at most 1"),
        (["--prompt", "a", "--adapter", "/no/such/adapter"], "/no/such/adapter"),
        (["--prompt", "a", "--model", "/no/such/model"], "/no/such/model"),
    ],
)
def test_a_mistake_is_one_line(folder, flags, message, capsys):
    assert command(folder, *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


QWEN = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def asking(folder, copy, config):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / "generation_config.json").write_text(json.dumps(config))
    return copy


def test_the_command_samples_as_the_checkpoint_asks(folder, tmp_path, capsys):
    assert command(asking(folder, tmp_path, QWEN), "--prompt", "hi", "--raw") == 0
    ids, printed = models.load_tokenizer(folder).encode("hi"), capsys.readouterr()
    sampled = expected(folder, ids, temperature=0.6, top_k=20, top_p=0.95)
    assert printed.out == sampled != expected(folder, ids)
    assert printed.err.endswith("temperature 0.6, top-k 20, top-p 0.95\n")


@pytest.fixture
def asked(monkeypatch):
    """The model and the options of each generation, which then gives no token."""
    calls = []

    def record(model, prompts, **options):
        calls.append((model, options))
        return []

    monkeypatch.setattr("jax_metal_ops.cli.generate.stream_generate", record)
    return calls


@pytest.mark.parametrize(
    ("config", "flags", "settings"),
    [
        ({}, "", {}),
        ({}, "--top-p 0.5", {"temperature": 1, "top_p": 0.5}),
        ({"do_sample": True}, "", {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "min_p": 0.1}, "", {"temperature": 1, "min_p": 0.1}),
        (QWEN, "--temperature 2 --top-k 0", {"temperature": 2, "top_p": 0.95}),
        (QWEN, "--temperature 0", {"temperature": 0, "top_k": 20, "top_p": 0.95}),
        (QWEN | {"num_beams": 4}, "--ignore-generation-config", {}),
        (QWEN | {"do_sample": False, "typical_p": 0.5, "num_beams": 1}, "", {}),
        ({"repetition_penalty": 1.05, "suppress_tokens": []}, "", {"repetition_penalty": 1.05}),
    ],
)
def test_flags_go_over_the_generation_config(folder, tmp_path, asked, config, flags, settings):
    assert command(asking(folder, tmp_path, config), "--prompt", "hi", *flags.split()) == 0
    ((_, options),) = asked
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    assert {name: options[name] for name in names if name in options} == settings


def test_the_checkpoints_length_and_stop_strings(folder, tmp_path, capsys):
    text = expected(folder, models.load_tokenizer(folder).encode("hi"))
    assert (
        command(asking(folder, tmp_path, {"stop_strings": text[2:4]}), "--prompt", "hi", "--raw")
        == 0
    )
    assert capsys.readouterr().out == text[: text.index(text[2:4])] + "\n"
    asking(folder, tmp_path, {"max_new_tokens": 2})
    assert main(["generate", "--model", str(tmp_path), "--prompt", "hi", "--raw"]) == 0
    assert " 2 new" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size = 3 is not supported"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id = 0 is not supported"),
        (QWEN | {"typical_p": 0.5}, "typical_p = 0.5 is not supported"),
        (QWEN | {"temperature": "warm"}, "temperature must be"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(folder, tmp_path, config, message, capsys):
    assert command(asking(folder, tmp_path, config), "--prompt", "hi") == 2
    assert f"generation_config.json: {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backend", "flags", "dtype"),
    [("gpu", [], "bfloat16"), ("gpu", ["--dtype", "float32"], "float32"), ("cpu", [], "float32")],
)
def test_a_gpu_uses_the_checkpoints_dtype(folder, tmp_path, monkeypatch, backend, flags, dtype):
    models.save_pretrained(models.load_pretrained(folder), tmp_path, dtype="bfloat16")
    (tmp_path / "text.txt").write_text("the end")
    monkeypatch.setattr(jax, "default_backend", lambda: backend)

    loaded = []

    def load(*arguments):
        loaded.append(models.load_pretrained(*arguments).embed)
        raise KeyboardInterrupt

    for words in (["generate", "--prompt", "a"], ["evaluate", "--data", f"{tmp_path}/text.txt"]):
        monkeypatch.setattr(f"jax_metal_ops.cli.{words[0]}.load_pretrained", load)
        main([*words, "--model", str(tmp_path), "--implementation", "xla", *flags])
    assert [(x.dtype, x.embedding.dtype) for x in loaded] == [(dtype, dtype)] * 2


def test_a_prompt_past_the_trained_context_is_warned_of(tmp_path, capsys):
    folder = copy("llama", tmp_path, max_position_embeddings=4)
    tiny_tokenizer.write(folder)
    assert command(folder, "--raw", "--prompt", "!!!!!!", "--max-new-tokens", "1") == 0
    assert "tokens, and the model knows 4\n" in capsys.readouterr().err
