import io

import pytest
import tiny_tokenizer
from flax import nnx
from nn.harness import build

from jax_metal_ops import models
from jax_metal_ops.cli import main
from jax_metal_ops.cli.generate import until_stop

CONFIG = models.HybridConfig(vocab_size=128, hidden_size=16, mixers=("conv", "attention"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.save_pretrained(build(models.HybridLM, CONFIG), folder)
    tiny_tokenizer.write(folder)
    return folder


def expected(folder, ids, adapter=None):
    tokenizer = models.load_tokenizer(folder)
    (tokens,) = models.generate(models.load_pretrained(folder, adapter=adapter), [ids], 9).tolist()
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
        (["--prompt", "a", "--top-p", "2"], "top_p must be above 0 and at most 1"),
        (["--prompt", "a", "--adapter", "/no/such/adapter"], "/no/such/adapter"),
        (["--prompt", "a", "--model", "/no/such/model"], "/no/such/model"),
    ],
)
def test_a_mistake_is_one_line(folder, flags, message, capsys):
    assert command(folder, *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
