import json

import jax
import numpy as np
import pytest
from nn.harness import weights_of
from readout_support import MODEL, PROMPTS, RECORDS, plain_probabilities

import jax_metal_ops as jmo
from jax_metal_ops import models
from jax_metal_ops.cli import main

EXPECTED = [plain_probabilities(weights_of(MODEL), prompt) for prompt in PROMPTS]
APART = {"temperature": 3, "questions_per_row": 1}
QUESTION = {"question": "q", "options": ["x", "y"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.save_pretrained(MODEL, folder)
    models.byte_tokenizer().save(folder)
    return folder


@pytest.fixture
def decide(folder, tmp_path, capsys):
    def run(content, *flags):
        file = tmp_path / "questions.json"
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        files = ["--model", str(folder), "--data", str(file)]
        status = main(["decide", *files, "--implementation", "xla", *flags])
        return status, *capsys.readouterr()

    return run


def test_a_saved_model_prints_a_line_of_json_for_each_state(decide):
    status, out, err = decide(RECORDS, "--json")
    assert status == 0

    def answer(question, options, chances, **id):
        probabilities = pytest.approx(dict(zip(options, chances, strict=True)), rel=1e-4)
        best = options[chances.argmax()]
        return {**id, "question": question, "answer": best, "probabilities": probabilities}

    (a, b), (c,) = EXPECTED
    assert list(map(json.loads, out.splitlines())) == [
        {"answers": [answer("a?", "xyz", a), answer("b?", ["one", "two"], b, id="second")]},
        {"id": 7, "answers": [answer("c?", "12", c)]},
    ]
    matched = sum([a.argmax() == 2, b.argmax() == 0, c.argmax() == 1])
    assert err.startswith(f"matched {matched} of the file's 3 answers")


def test_plain_output_marks_the_answer_and_obeys_no_escape(decide):
    record = json.loads(json.dumps(RECORDS[0]).replace("second", r"se\ncond\u001b"))
    heading, *lines = decide([record, RECORDS[1]])[1].splitlines()
    assert [heading, lines[7]] == ["# state 1", "# state 7"]
    assert [lines[0], lines[4]] == ["a?", "[se cond\ufffd] b?"]
    chances = EXPECTED[0][1]
    assert [line.split() for line in lines[5:7]] == [
        ["*"] * int(p == chances.max()) + [f"{p:.1%}", option]
        for p, option in zip(chances, ["one", "two"], strict=True)
    ]


def test_questions_in_rows_of_their_own_keep_their_order():
    (state, *questions), tokenizer = PROMPTS[0], models.byte_tokenizer()
    asked = RECORDS[0]["questions"][::-1]
    with jmo.default_implementation("xla"):
        decisions = models.decide(MODEL, tokenizer, state, asked, **APART)
    for decision, question in zip(decisions, questions[::-1], strict=True):
        (expected,) = plain_probabilities(weights_of(MODEL), (state, question), 3)
        np.testing.assert_allclose(list(decision.probabilities.values()), expected, rtol=1e-4)


def test_a_broken_model_gives_no_answer():
    broken = jax.tree.map(lambda weight: weight * np.nan, MODEL)
    asked = RECORDS[0]
    with jmo.default_implementation("xla"), pytest.raises(FloatingPointError, match="not finite"):
        models.decide(broken, models.byte_tokenizer(), **asked, **APART)


def asking(**changes):
    return {"state": "s", "questions": [QUESTION, QUESTION | changes]}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", [], "is empty"),
        ('{"state": "s",\n"questions": [', [], "not valid JSON (Expecting value at line 2"),
        ('{"state": "s", "state": "t"}', [], "'state' is given twice"),
        ("3", [], "expected an object with keys, got 3"),
        ({"questions": [QUESTION]}, [], "'state' is missing"),
        (asking() | {"state": " "}, [], "state is empty"),
        (asking() | {"state": 3}, [], "state must be a string, an object or a list, got 3"),
        (asking() | {"questions": []}, [], "questions must be a list of 1 or more, got []"),
        (asking() | {"questions": ["q"]}, [], "question 1: expected an object with keys"),
        (asking() | {"context": "c"}, [], "unknown key 'context': the keys are 'state', "),
        (asking() | {"questions": [QUESTION | {"id": 0}] * 2}, [], "two questions have the id 0"),
        (asking(options=None), [], "line 1, question 2: 'options' is missing"),
        (asking(options=[]), [], "options must be a list of 2 or more, got []"),
        (asking(options="xy"), [], "options must be a list of 2 or more, got 'xy'"),
        (asking(options=[1, "1 "]), [], "the option '1' is given twice"),
        (asking(options=["x", ""]), [], "option 2 is empty"),
        (asking(options=["x", None]), [], "option 2 must be a string, got None"),
        (asking(options=["x", "\ud800"]), [], "option 2 holds half of a character"),
        (asking(options=["\xe9", "e\u0301"]), [], "is given twice"),
        (asking(id=0.5), [], "id must be a string or an integer, got 0.5"),
        (asking(choices=[]), [], "question 2: unknown key 'choices'"),
        (asking(question=["q"]), [], "question must be a string, got ['q']"),
        (asking(answer=0), [], "answer must be one of the options, ['x', 'y'], got 0"),
        (asking(question="q" * 4096), [], "question 2: it does not fit: its 4,114 tokens and"),
        (
            asking(),
            ["--max-length", "19"],
            "the state's 1 are more than a row's maximum length, 19",
        ),
        (asking(question="é"), [], "token 195 is outside the model's vocabulary of 128"),
        (asking(), ["--temperature", "0"], "temperature must be at least 1e-06, got 0.0"),
        (asking(), ["--questions-per-row", "17"], "questions_per_row must be 1 to 16, got 17"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line(decide, content, flags, message):
    status, out, err = decide(content, *flags)
    (line,) = err.splitlines()
    assert (status, out) == (2, "")
    assert message in line
