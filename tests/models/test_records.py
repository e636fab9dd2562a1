import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny_tokenizer as tiny

from jax_metal_ops.models.data.records import encode_prompt, read_examples
from jax_metal_ops.models.data.tokenizer import byte_tokenizer, load_tokenizer
from jax_metal_ops.models.readout.questions import read_questions

END = "<|im_end|>"
TURNS = [{"role": "user", "content": "café?"}, {"role": "assistant", "content": "3 €"}]
RECORDS = [{"text": "one\ntwo"}, {"prompt": "café?", "completion": "3 €"}, {"messages": TURNS}]
CHAT = (f"<|im_start|>user\ncafé?{END}\n<|im_start|>assistant\n3 €{END}\n", f"3 €{END}")
EXPECTED = [(f"one\ntwo{END}",) * 2, CHAT, CHAT]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSONL = "\n".join(LINES) + "\n"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(tiny.write(tmp_path_factory.mktemp("tokenizer")))


def read(data, tokenizer, **options):
    """Each example's text, and the part of it that is learned."""
    return [
        (tokenizer.decode(example.ids), tokenizer.decode(example.ids[example.loss_mask]))
        for example in read_examples(data, tokenizer, **options)
    ]


def saved(folder, content, name="data.jsonl"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


FORMS = {
    "plain": JSONL,
    "byte-order mark": JSONL.encode("utf-8-sig"),
    "files joined": b"".join(line.encode("utf-8-sig") for line in LINES),
    "CRLF": JSONL.replace("\n", "\r\n"),
    "CR": JSONL.replace("\n", "\r"),
    "UTF-16": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": JSONL.encode("utf-16-be"),
    "blank lines": "\n \n" + JSONL.replace("\n", "\n\t\n\n"),
    "no last line end": JSONL.strip(),
    "end-of-file mark": JSONL + "\x1a",
    "comments": "// From a script\n" + JSONL.replace("\n", " # checked\n"),
    "Markdown fence": f"```json\n{JSONL}```\n",
    "commas": JSONL.replace("\n", ",\n"),
    "line break in a string": JSONL.replace("\\n", "\n"),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "wrapped array": json.dumps({"data": RECORDS}, indent=2),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "another case": JSONL.replace("text", "Text")
    .replace("prompt", "PROMPT")
    .replace("messages", " Messages")
    .replace("role", "Role")
    .replace("assistant", "Assistant"),
    "ShareGPT": JSONL.replace("messages", "conversations")
    .replace("role", "from")
    .replace("content", "value")
    .replace("user", "human")
    .replace("assistant", "gpt"),
    "table with nulls": "\n".join(
        json.dumps({"id": 1, "text": None, "prompt": None, "tools": None} | r) for r in RECORDS
    ),
    "nested JSON as a string": "\n".join([*LINES[:2], json.dumps({"messages": json.dumps(TURNS)})]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["data.JSONL", "data.jsonl.txt"])
def test_every_way_to_save_records_reads_the_same(tmp_path, tokenizer, form, name):
    assert read(saved(tmp_path, FORMS[form], name), tokenizer) == EXPECTED


def test_reasoning_under_another_name(tokenizer):
    record = {"messages": [TURNS[0], TURNS[1] | {"reasoning": "hm"}]}
    assert read([record], tokenizer)[0][1] == "<think>\nhm\n</think>\n\n3 €" + END


def test_a_list_of_records(tokenizer):
    assert read([*RECORDS[1:], "words"], tokenizer) == [CHAT, CHAT, ("words" + END,) * 2]
    assert [e.divisible for e in read_examples(RECORDS, tokenizer)] == [True, False, False]


@pytest.mark.parametrize(
    "text", ["one\n\n two\u2028\n", "[1] A note\n", "{braces}", '{"text": "a"} is a record.\nOK\n']
)
def test_plain_text_is_one_document(tmp_path, text):
    assert read(saved(tmp_path, text, "book.txt"), byte_tokenizer()) == [(text, text)]


def test_a_named_encoding(tmp_path):
    file = saved(tmp_path, '{"text": "café\u2026"}'.encode("cp1252"))
    assert read(file, byte_tokenizer(), encoding="cp1252") == [("café…",) * 2]
    with pytest.raises(ValueError, match="byte 0xe9 on line 1"):
        read(file, byte_tokenizer())


def test_a_document_has_one_start_and_one_end():
    for text in ("a b", "<s> a b</s>"):
        assert list(read_examples([text], tiny.sentencepiece_like())[0].ids) == [0, 5, 6, 1]


def test_without_a_template_a_completion_follows_its_prompt(tmp_path):
    tokenizer = load_tokenizer(tiny.write(tmp_path, None))
    pairs = [{"prompt": "6*7=", "completion": 42}, {"prompt": "at ", "completion": "the end"}]
    assert read(pairs, tokenizer) == [
        ("6*7=42" + END, "42" + END),
        ("at the end" + END, " the end" + END),
    ]


def test_only_the_completion_of_a_conversation_is_learned(tokenizer):
    completion = [{"role": "assistant", "content": "yes"}]
    record = {"prompt": [*TURNS, TURNS[0]], "completion": completion}
    assert read([record], tokenizer)[0][1] == "yes" + END


def test_a_record_gives_its_system_prompt_tools_and_variables(tokenizer):
    record = {
        "messages": [TURNS[0], {"role": "assistant", "content": "<think>a</think>b"}],
        "system": "Be brief.",
        "tools": [{"name": "add"}],
        "chat_template_kwargs": {"enable_thinking": True},
    }
    [(text, learned)] = read([record], tokenizer)
    assert '[{"name": "add"}]' in text and "system\nBe brief." in text
    assert learned == "a\n</think>\n\nb" + END


def chat(**changes):
    return json.dumps({"messages": [TURNS[0], TURNS[1] | changes]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a", 1}', r"not valid JSON \(Expecting property name .* line 3, column 15\)"),
        ('{"text": "cut', "not valid JSON"),
        ("{'text': 'a'}", "not valid JSON"),
        ('"text": "a"}', "not valid JSON"),
        ("7", "expected an object with keys, got 7"),
        ('{"question": "a"}', "a record needs .* got the keys 'question'"),
        ('{"prompt": "a", "completion": null}', "a record needs .* got the keys 'prompt'"),
        ('{"text": null}', "a record needs .* got no key with a value"),
        ('{"text": "a", "text": "b"}', "'text' is given twice"),
        ('{"text": "a", "TEXT": "b"}', "'text' is given twice"),
        ('{"text": ["a"]}', "text must be a string"),
        ('{"text": "\\ud83d"}', r"text holds half of a character, \\ud83d"),
        ('{"prompt": "a", "completion": 1.50}', "completion must be a string, got 1.5"),
        ('{"messages": []}', "messages must be a list of one or more"),
        (json.dumps({"messages": TURNS[:1]}), "the conversation has no assistant turn"),
        (chat(role="bot"), "the conversation has no assistant turn .* only 'user', 'bot'"),
        (
            json.dumps({"messages": [TURNS[0] | {"role": "narrator"}, TURNS[1]]}),
            "message 1: role must be .* got 'narrator'",
        ),
        (chat(content=None), "message 2: expected 'role' and 'content'"),
        (chat(content=[{"type": "image"}]), "message 2: .* a part of type 'image'"),
        (chat(weight=0.5), "message 2: weight must be 0 or 1"),
        (chat(tool_calls="add"), "message 2: tool_calls must be a list of objects"),
        (chat(function_call={"name": "add"}), "message 2: function_call is not supported"),
    ],
)
def test_a_bad_record_is_reported_with_its_file_and_line(tmp_path, tokenizer, line, message):
    file = saved(tmp_path, f"{LINES[0]}\r\n\r\n{line}\r\n{LINES[0]}\r\n")
    with pytest.raises(ValueError, match=rf"data\.jsonl', line 3: {message}"):
        read_examples(file, tokenizer)


def test_places_in_arrays_and_lists(tmp_path, tokenizer):
    records = [{"text": "a"}, {"text": "b"}, {"txt": "c"}]
    with pytest.raises(ValueError, match="line 8: a record needs"):
        read_examples(saved(tmp_path, json.dumps(records, indent=1)), tokenizer)
    with pytest.raises(ValueError, match="line 1, record 3: a record needs"):
        read_examples(saved(tmp_path, json.dumps(records)), tokenizer)
    with pytest.raises(ValueError, match=r"^record 3: a record needs"):
        read_examples(records, tokenizer)


def test_a_damaged_first_record_does_not_make_a_file_plain_text(tmp_path, tokenizer):
    with pytest.raises(ValueError, match="line 1: not valid JSON"):
        read_examples(saved(tmp_path, '{"text": "a",}\n' + JSONL, "data.txt"), tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.jsonl", "\n", "is empty"),
        ("data.json", "[]", "is empty"),
        ("data.txt", " \n", "is empty"),
        ("data.json", '[{"text": "a"},\n', "is cut short"),
        ("data.xlsx", "PK", "is a table"),
    ],
)
def test_files_that_are_refused(tmp_path, tokenizer, name, content, message):
    with pytest.raises(ValueError, match=f"{name}' {message}"):
        read_examples(saved(tmp_path, content, name), tokenizer)


def test_data_that_is_no_file(tmp_path, tokenizer):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        read_examples(tmp_path, tokenizer)
    with pytest.raises(FileNotFoundError):
        read_examples(tmp_path / "missing.jsonl", tokenizer)
    with pytest.raises(TypeError, match="a path or a list of records, got dict"):
        read_examples(RECORDS[0], tokenizer)


def test_many_blank_lines_are_scanned_once(tmp_path):
    text = '{"a": 1' + "\n" * 500_000 + "x"
    (example,) = read_examples(saved(tmp_path, text, "data.txt"), byte_tokenizer())
    assert len(example.ids) >= len(text)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": TURNS, "chat_template_kwargs": {"self": 1}}, "must not set 'self'"),
        ({"messages": "[" * 100_000}, "messages must be a list"),
    ],
)
def test_records_that_would_upset_python(tokenizer, record, message):
    with pytest.raises(ValueError, match=f"record 1: .*{message}"):
        read_examples([record], tokenizer)


PAIR = RECORDS[1]
SQUAD = {"context": "In Argyll.", "question": "Where?", "answers": [{"text": "Argyll"}]}


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (SQUAD, "a record needs"),
        (["What is 6*7?", "42"], "a list does not say what its items are"),
    ],
)
def test_lines_are_never_taken_apart(tmp_path, tokenizer, record, message, count, name):
    with pytest.raises(ValueError, match=message):
        read_examples(saved(tmp_path, f"{json.dumps(record)}\n" * count, name), tokenizer)


def test_only_a_whole_file_can_wrap_or_list_records(tmp_path, tokenizer):
    wrapper = json.dumps({"version": "1", "data": RECORDS})
    assert read(saved(tmp_path, wrapper), tokenizer) == EXPECTED
    assert len(read(saved(tmp_path, '["one", "two"]', "texts.json"), tokenizer)) == 2
    for content in (f"{wrapper}\n{wrapper}", f"[{wrapper}]", '[{"text": "a"}]\n[{"text": "b"}]'):
        with pytest.raises(ValueError, match=r"a record needs|a list does not say"):
            read_examples(saved(tmp_path, content), tokenizer)


@pytest.mark.parametrize("name", ["data.jsonl.txt", "data.txt"])
def test_records_under_another_line_are_no_plain_text(tmp_path, tokenizer, name):
    assert read(saved(tmp_path, "# comment\n" + JSONL, name), tokenizer) == EXPECTED
    for content in ("My data\n" + JSONL, "\n".join(map(repr, RECORDS))):
        with pytest.raises(ValueError, match="line 1: not valid JSON"):
            read_examples(saved(tmp_path, content, name), tokenizer)


@pytest.mark.parametrize(
    "switch",
    [
        *({key: False} for key in ("train", "Training", "trainable", "loss", "lossMask")),
        *({"weight": 0.0}, {"step_loss_mask": 0}, {"loss_scale": 0}, {"train": "false"}),
        {"masked": True},
    ],
    ids=str,
)
def test_a_turn_or_record_that_is_switched_off_is_not_learned(tokenizer, switch):
    messages = [TURNS[0], TURNS[1] | switch, TURNS[0], {"role": "assistant", "content": "yes"}]
    assert read([{"messages": messages}], tokenizer)[0][1] == "yes" + END
    assert read([PAIR | switch], tokenizer) == [(CHAT[0], "")]


SYSTEM = {"role": "system", "content": "Be kind."}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"system": "Be brief.", "messages": [SYSTEM, *TURNS]}, "a 'system' key and another"),
        (PAIR | {"completion": float("nan")}, "completion must be a string, got nan, which is not"),
        (PAIR | {"input": "Oban"}, "'input' would be ignored"),
        (PAIR | {"input": "[7, 1, 2]"}, "'input' would be ignored"),
        (PAIR | {"input": 7.5}, "'input' would be ignored"),
        (PAIR | {"input": "ca"}, "'input' would be ignored"),
        ({"text": "Is it?", "answer": True}, "'answer' would be ignored"),
        (PAIR | {"chat_template_kwargs": {"custom_instructions": "Rhyme."}}, "no place for custom"),
        (PAIR | {"history": [["a?", "b."]]}, "'history' would be ignored"),
        (PAIR | {"reasoning": "hm"}, "'reasoning' would be ignored"),
        (PAIR | {"images": ["cat.png"]}, "'images' would be ignored"),
        (PAIR | {"messages": [SYSTEM, *TURNS]}, "'messages' would be ignored"),
        (PAIR | {"text": "Other words."}, "'text' would be ignored"),
        (PAIR | {"label": False}, "its label is false"),
        (PAIR | {"weight": 0.5}, "weight must be 0 or 1"),
        (PAIR | {"chat_template_kwargs": {"documents": ["a"]}}, "no place for documents"),
        ({"text": "6*7?", "answer": 42}, "'answer' would be ignored"),
        ({"text": "a", "system": "Be brief."}, "'system' would be ignored"),
        ({"text": "a", "from": "human"}, "this is one message"),
        ({"messages": [TURNS[0] | {"train": True}, TURNS[1]]}, "only the assistant's turns"),
        ({"messages": [TURNS[0] | {"images": ["a.png"]}, TURNS[1]]}, "images is not supported"),
        (json.loads(chat(train=True, weight=0)), "'train' asks to learn it, and 'weight' not"),
        (json.loads(chat(train_detail=[{"train": False}])), "'train_detail' seems to choose"),
        (
            json.loads(chat(content=[{"type": "text", "text": "a", "train": False}])),
            "'train' seems",
        ),
        (json.loads(chat(thinking="a", reasoning="b")), "reasoning is given twice"),
    ],
)
def test_what_would_not_be_learned_as_written_is_refused(tmp_path, tokenizer, record, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read_examples(saved(tmp_path, json.dumps(record)), tokenizer)


@pytest.mark.parametrize(
    "record",
    [
        PAIR | {"id": float("nan"), "source": "a shop", "score": 0.3, "loss": 0.3, "label": True},
        PAIR | {"messages": TURNS, "text": CHAT[0], "input": "", "question": "café?"},
        PAIR | {"reasoning": "off", "context": float("nan"), "image": False},
        PAIR | {"tools": "null", "chat_template_kwargs": ""},
        json.loads(chat(system_fingerprint="fp_1")),
        {"messages": TURNS, "prompt": "café?", "answer": "three", "solution": "Ask."},
        json.loads(chat(id="m 1", finish_reason="stop", toxic=False, refusal=None, train=True)),
    ],
)
def test_metadata_and_copies_pass(tokenizer, record):
    assert read([record], tokenizer) == [CHAT]


def test_a_prompt_that_spells_its_bos_is_not_learned(tmp_path):
    tiny.sentencepiece_like().save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    [example] = read_examples([{"prompt": "<s> a", "completion": " b"}], load_tokenizer(tmp_path))
    assert list(example.ids[example.loss_mask]) == [6, 1]


def test_a_reply_that_the_template_leaves_open_learns_to_end(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' }}{% endfor %}"
    assert read([PAIR], load_tokenizer(tiny.write(tmp_path, template)))[0][1] == "3 €" + END


ROWS = [
    {"prompt": 'a, "b";\nc', "completion": " 007"},
    {"prompt": "NA", "completion": "1.50"},
    {"messages": json.dumps(TURNS)},
    {"prompt": json.dumps(TURNS[:1]), "completion": json.dumps(TURNS[1:])},
    {"text": "a" * 140_000},
]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.txt", "\t")]
)
def test_a_table_reads_as_its_records(tmp_path, tokenizer, name, delimiter, encoding):
    with open(tmp_path / name, "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(
            file, ["prompt", "completion", "messages", "text"], delimiter=delimiter
        )
        writer.writeheader()
        writer.writerows([*ROWS, {}])
    got = read(tmp_path / name, tokenizer)
    assert got == read(ROWS, tokenizer) and got[2:4] == [CHAT, CHAT]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nc,d\n", "must start with a line that names its columns"),
        ("a,b\ntext,c\nd,e\n", "must start with a line that names its columns"),
        ("text\none, two\n", "line 2: .*' two' is in no column"),
        ('text\n"one\ntwo"\n"three\nfour\n', "line 4: not a valid row"),
        ("text,text\na,b\n", "'text' is given twice"),
        ("prompt,completion\na,\n", "line 2: a record needs"),
    ],
)
def test_a_bad_table_is_reported(tmp_path, tokenizer, content, message):
    with pytest.raises(ValueError, match=message):
        read_examples(saved(tmp_path, content, "data.csv"), tokenizer)


def test_parquet_reads_as_its_records(tmp_path, tokenizer):
    def calling(**arguments):
        call = {"function": {"name": "add", "arguments": arguments}}
        return {"messages": [TURNS[0], {"role": "assistant", "tool_calls": [call]}]}

    records = [*RECORDS, calling(a=1), calling(b="x")]
    pq.write_table(pa.Table.from_struct_array(pa.array(records)), tmp_path / "data.parquet")
    assert read(tmp_path / "data.parquet", tokenizer) == read(records, tokenizer)
    with pytest.raises(ValueError, match="not a valid Parquet file"):
        read_examples(saved(tmp_path, JSONL, "other.parquet"), tokenizer)


def test_a_fraction_as_an_option_keeps_its_spelling(tmp_path):
    record = '{"state": "a", "questions": [{"question": "b", "options": [3.10, 3.1]}]}'
    assert read_questions(saved(tmp_path, record))[0].questions[0].options == ("3.10", "3.1")
    with pytest.raises(ValueError, match="option 1 must be a string, got nan"):
        read_questions(saved(tmp_path, record.replace("3.10", "NaN")))


@pytest.mark.parametrize("score", ["NaN", "[-Infinity]", "1e999"])
def test_a_state_with_a_score_that_is_no_number_is_refused(tmp_path, score):
    questions = '"questions": [{"question": "b", "options": ["c", "d"]}]'
    with pytest.raises(ValueError, match="line 1: state cannot be written as JSON"):
        read_questions(saved(tmp_path, f'{{"state": {{"score": {score}}}, {questions}}}'))


@pytest.mark.parametrize("above", ["sep=,\n", "My data,\n\n", "# Made today, by me\n", "```csv\n"])
def test_lines_above_a_tables_header(tmp_path, tokenizer, above):
    table = f"{above}Prompt, Completion\ncafé?, 3 €\n" + "```\n" * above.startswith("`")
    assert read(saved(tmp_path, table, "data.csv"), tokenizer) == [CHAT]


def test_a_dialogue_that_the_model_is_to_write_stays_text(tokenizer):
    dialogue = json.dumps(TURNS)
    assert (
        read([{"prompt": "Write one.", "completion": dialogue}], tokenizer)[0][1] == dialogue + END
    )


def test_the_last_suffix_names_the_format(tmp_path, tokenizer):
    assert read(saved(tmp_path, JSONL, "export.csv.jsonl"), tokenizer) == EXPECTED


@pytest.mark.parametrize("adds_end", [False, True])
@pytest.mark.parametrize("prompt", ["a", "<s> a"])
def test_a_raw_prompt_has_the_ids_that_were_trained(tmp_path, prompt, adds_end):
    tiny.sentencepiece_like().save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    if adds_end:
        definition = json.loads((tmp_path / "tokenizer.json").read_text())
        added = definition["post_processor"]
        added["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
        added["special_tokens"]["</s>"] = {"id": "</s>", "ids": [1], "tokens": ["</s>"]}
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = load_tokenizer(tmp_path)
    [example] = read_examples([{"prompt": prompt, "completion": " b"}], tokenizer)
    assert encode_prompt(tokenizer, prompt) == example.ids[~example.loss_mask].tolist()


@pytest.mark.parametrize("separator", [", ", "\n "], ids=["pandas", "datasets"])
def test_a_table_of_messages_as_python_prints_them(separator, tokenizer, tmp_path):
    whole, prompt, reply = (f'"[{separator.join(map(repr, x))}]"' for x in (TURNS, *zip(TURNS)))
    table = f"messages,prompt,completion\n{whole},,\n,{prompt},{reply}\n"
    assert read(saved(tmp_path, table, "data.csv"), tokenizer) == [CHAT] * 2


def test_joined_tables_follow_each_header(tokenizer, tmp_path):
    table = "prompt,completion\ncafé?,3 €\n\ufeffCompletion,Prompt\n3 €,café?\n"
    assert read(saved(tmp_path, table, "data.csv"), tokenizer) == [CHAT] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (r"{\rtf1\ansi Some text.}", "is rich text"),
        ("{“text”: “one”}\n", "has curly quotes"),
        ("messages,system\n[{'role': user}],a\n", "neither JSON nor Python"),
    ],
)
def test_what_an_editor_spoiled_is_refused(content, message, tokenizer, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(saved(tmp_path, content, "data.txt"), tokenizer)
