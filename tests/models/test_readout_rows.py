import pytest
import tiny_tokenizer
from readout_support import PROMPTS, RECORDS

from jax_metal_ops.models import byte_tokenizer, load_tokenizer, pack_questions

BYTES = byte_tokenizer()


def groups_of(rows, tokenizer=BYTES):
    return [
        [tokenizer.decode(ids[groups == group]) for group in range(groups.max() + 1)]
        for ids, groups in zip(rows.input_ids, rows.group_ids, strict=True)
    ]


def one_question(tokenizer, options):
    """Its text, and each option's tokens."""
    record = {"state": "b", "questions": [{"question": "q", "options": options}]}
    rows = pack_questions(tokenizer, [record])
    spellings = [{token for token in row if token >= 0} for row in rows.spellings[0, 0].tolist()]
    return groups_of(rows, tokenizer)[0][1], spellings


def test_a_row_is_the_state_and_then_its_questions():
    rows = pack_questions(BYTES, RECORDS)
    assert groups_of(rows) == [[state, *(text for text, _ in rest)] for state, *rest in PROMPTS]
    assert rows.slots.tolist() == [[30, 56], [22, -1]]
    assert rows.answers.tolist() == [[2, 0], [1, -1]]
    assert groups_of(rows.take([1])) == groups_of(rows)[1:]


@pytest.mark.parametrize(
    ("limits", "counts"),
    [
        ({}, [16, 16, 1]),
        ({"questions_per_row": 11}, [11, 11, 11]),
        ({"max_length": 5 + 20 * 15}, [15, 15, 3]),
        ({"max_length": 5 + 20 * 15 - 1}, [14, 14, 5]),
        ({"max_length": 25}, [1] * 33),
    ],
)
def test_more_questions_start_a_row_that_repeats_the_state(limits, counts):
    questions = [{"question": f"{n:02}", "options": ["x", "y"]} for n in range(33)]
    rows = groups_of(pack_questions(BYTES, [{"state": "state", "questions": questions}], **limits))
    assert [(state, len(rest)) for state, *rest in rows] == [("state", count) for count in counts]
    assert [int(text[:4]) for _, *rest in rows for text in rest] == list(range(33))


def test_one_token_options_are_spelled_in_any_case_and_after_a_space(tmp_path):
    tokenizer = load_tokenizer(tiny_tokenizer.write(tmp_path))
    text, spellings = one_question(tokenizer, ["a", "user"])
    assert text == "\n\nq\n- a\n- user\nAnswer:"
    assert [{tokenizer.decode([t]) for t in own} for own in spellings] == [
        {"a", " a", "A"},
        {"user"},
    ]


def test_a_word_start_is_a_spelling_and_only_the_state_has_bos():
    tokenizer = tiny_tokenizer.sentencepiece_like()
    assert {3, 5} <= one_question(tokenizer, ["a", "b"])[1][0]
    ids = pack_questions(tokenizer, RECORDS[:1]).input_ids[0].tolist()
    assert (ids.index(0), ids.count(0)) == (0, 1)


def test_options_that_differ_in_case_alone_share_no_token():
    assert one_question(BYTES, ["m", "M"])[1] == [set(b"m"), set(b"M")]


def test_one_longer_option_gives_every_option_a_label():
    text, spellings = one_question(BYTES, ["x", "é", "x\nB. y", True, 0.5])
    assert text == "\n\nq\nA. x\nB. é\nC. x\n  B. y\nD. true\nE. 0.5\nAnswer:"
    assert spellings == [{label} for label in b"ABCDE"]


def test_an_accent_reads_the_same_however_it_is_stored():
    question = {"question": " e\u0301? ", "options": ["a", "e\u0301 "], "answer": "\xe9"}
    rows = pack_questions(BYTES, [{"state": "e\u0301\n", "questions": [question]}])
    assert groups_of(rows) == [["\xe9", "\n\n\xe9?\nA. a\nB. \xe9\nAnswer:"]]
    assert rows.answers.tolist() == [[1]]


def test_labels_are_distinct_until_they_run_out():
    assert len(set().union(*one_question(BYTES, list(range(62)))[1])) == 62
    with pytest.raises(ValueError, match=r"question 1: it has 63 options, .* only 62"):
        one_question(BYTES, list(range(63)))
