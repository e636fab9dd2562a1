import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_metal_ops.models.data.packing import Example, pack


def examples(*sizes, divisible=False, given=0):
    """Tokens count up from 1 through all of them. The `given` first of each are no targets."""
    return [
        Example(np.arange(end - size, end) + 1, np.arange(size) >= given, f"line {i}", divisible)
        for i, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True), 1)
    ]


def test_a_worked_example():
    packed = pack(examples(2, 4, 3, 2), 6)
    assert packed.input_ids.tolist() == [[3, 4, 5, 6, 1, 2], [7, 8, 9, 10, 11, 0]]
    assert packed.segment_ids.tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, -1]]
    assert packed.loss_mask.tolist() == [[0, 1, 1, 1, 0, 1], [0, 1, 1, 0, 1, 0]]
    assert {packed.input_ids.dtype, packed.segment_ids.dtype, packed.loss_mask.dtype} == {
        np.dtype("int32")
    }
    assert (packed.examples, packed.tokens, packed.targets, packed.warnings()) == (4, 11, 7, [])


@settings(max_examples=100)
@given(st.lists(st.integers(4, 40), min_size=1), st.integers(2, 20), st.integers(1, 3))
def test_every_target_of_plain_text_comes_once_after_its_own_token(sizes, length, given):
    documents = examples(*sizes, divisible=True, given=given)
    packed = pack(documents, length)
    rows, columns = np.nonzero(packed.loss_mask)
    targets = packed.input_ids[rows, columns]
    assert sorted(targets) == [id for document in documents for id in document.ids[given:]]
    assert columns.min() > 0 and (packed.input_ids[rows, columns - 1] == targets - 1).all()
    assert (packed.segment_ids[rows, columns - 1] == packed.segment_ids[rows, columns]).all()
    assert packed.examples == len(sizes) and not packed.warnings()


def test_rows_are_tight_and_repeat():
    sizes = np.random.default_rng(0).lognormal(5, 0.8, 3000).clip(2, 1024).astype(int)
    first, second = (pack(examples(*sizes), 1024) for _ in range(2))
    assert first.tokens == sizes.sum() > 0.995 * first.input_ids.size
    np.testing.assert_array_equal(first.input_ids, second.input_ids)


def test_overlong_examples_are_reported():
    skipped = pack(examples(9, 4, 5), 4)
    assert skipped.input_ids.tolist() == [[10, 11, 12, 13]] and skipped.examples == 1
    assert skipped.warnings() == [
        "skipped 2 examples longer than 4 tokens (the longest has 9): line 1; line 3"
    ]
    cut = pack(examples(9, 4), 4, overlong="truncate")
    assert cut.input_ids.tolist() == [[1, 2, 3, 4], [10, 11, 12, 13]]
    assert cut.warnings() == [
        "truncated 1 example longer than 4 tokens (the longest has 9): line 1"
    ]
    with pytest.raises(ValueError, match="line 2: 5 tokens do not fit a row of 4"):
        pack(examples(4, 5), 4, overlong="error")


def test_every_skipped_example_is_named():
    long = [Example(np.arange(9), np.ones(9, bool), f"'a.jsonl', line {n}") for n in range(1, 6)]
    (line,) = pack([*long, *examples(3)], 4).warnings()
    assert line.endswith("has 9): 'a.jsonl', line 1; line 2; line 3; line 4; line 5")


def test_examples_with_nothing_to_learn_are_reported():
    late = examples(9, given=6)
    packed = pack([*late, *examples(3, 1, 0)], 4, overlong="truncate")
    assert (packed.skipped, packed.truncated) == (("line 1",), ())
    assert packed.warnings()[1] == "skipped 2 examples with nothing to learn: line 2; line 3"


def test_refusals():
    with pytest.raises(ValueError, match=r"no example is left: skipped 4 .*line 3; \.\.\.$"):
        pack(examples(5, 5, 5, 5), 4, overlong="skip")
    with pytest.raises(ValueError, match="sequence_length"):
        pack(examples(2), 1)
    with pytest.raises(ValueError, match="overlong"):
        pack(examples(2), 4, overlong="cut")


def test_a_warning_is_bounded():
    examples = [Example(np.ones(n, int), np.ones(n, bool), "here") for n in [2, *[9] * 500]]
    packed = pack(examples, 4, overlong="skip")
    assert len(packed.skipped) == 500 and packed.warnings()[0].count("here") == 100
