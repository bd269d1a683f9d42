"""Prompt files as people, Windows and spreadsheets save them, and the requests that they hold."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from dflash_plugin.cli.dry_run import bodies_of
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import read_prompts, read_sets
from dflash_plugin.cli.replay import BenchLoad

ASKED = [[{"role": "user", "content": text}] for text in ("Où est $HOME?", "Two\u2028parts")]
LINES = [json.dumps({"prompt": messages[0]["content"]}, ensure_ascii=False) for messages in ASKED]
ANSWERED = [
    {"messages": [*messages, {"role": "assistant", "content": "No."}]} for messages in ASKED
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\r\n" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("a", "\n".join(LINES)),
        ("a.txt", "\n".join(LINES)),
        ("a.txt", json.dumps(ANSWERED, indent=2)),
        ("a.json", json.dumps(ANSWERED)),
        ("a.json", json.dumps(ANSWERED, indent=2)),
        ("a.jsonl", "\n".join(json.dumps({"turns": [m[0]["content"], "And?"]}) for m in ASKED)),
        (
            "a.jsonl",
            "\n".join(
                json.dumps(
                    {
                        "conversations": [
                            {"from": "human", "value": m[0]["content"]},
                            {"from": "gpt", "value": "No."},
                        ]
                    }
                )
                for m in ASKED
            ),
        ),
        ("a.txt", "\r\n\r\n".join(messages[0]["content"] + " " for messages in ASKED)),
    ],
)
def test_prompts_as_people_save_them(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ASKED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "has no prompts"),
        (b'\n\n{"prompt": oops}\n', "line 3 is not valid JSON"),
        (b'\n{"answer": "b"}\n{"answer": "c"}', "line 2 has no prompt among 'answer'"),
        (b'"a"\n{"prompt": "caf\xe9"}', "is not UTF-8 text. Save it as UTF-8"),
        (b'[\n"a",\n"b"\n', "line 3 is not valid JSON"),
    ],
)
def test_bad_prompts_name_the_line(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(CommandError, match=message):
        read_sets([tmp_path], None)


def sent(capsys, path, column=None, **load):
    """The requests that `bench` would send, and what it says beside them."""
    (records,) = read_sets([path], None, column).values()
    bodies = [bodies_of(record, place, BenchLoad(**load)) for place, record in enumerate(records)]
    return [body for each in bodies for body in each], capsys.readouterr().err


def as_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def user(text):
    return {"role": "user", "content": text}


TEXTS = ['Say "où", then stop; or go on.', "Mend this:\n\n  x = 1,\t2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "separator", "above", "header"),
    [
        ("a.csv", ",", [], ["id", "prompt"]),
        ("a.csv", ",", [], ["Prompt"]),
        ("a.CSV", ";", [["sep=;"]], ["Id", " PROMPT "]),
        ("a.csv", ";", [["Our prompts, March", ""], ["", ""]], ["id", "Question"]),
        ("a.csv", ",", [["Messages", ""]], ["id", "prompt"]),
        ("a.tsv", "\t", [], ["", "instruction"]),
        ("a.txt", "\t", [["Exported on Monday"]], ["id", "prompt"]),
    ],
)
def test_tables(name, separator, above, header, encoding, tmp_path):
    rows = [[str(number), text][-len(header) :] for number, text in enumerate(TEXTS)]
    content = io.StringIO()
    blank = [""] * len(header)
    csv.writer(content, delimiter=separator).writerows(
        [*above, header, rows[0], blank, rows[1], []]
    )
    (tmp_path / name).write_bytes(content.getvalue().encode(encoding))
    assert read_prompts(tmp_path / name) == [[user(text)] for text in TEXTS]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_bare_list_keeps_its_commas_and_braces(name, tmp_path):
    lines = ["{x} is a set, is it not?", "Name a prompt, text or question.", "Why?"]
    (tmp_path / name).write_text("\n".join(lines))
    assert read_prompts(tmp_path / name) == [[user(line)] for line in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,problem\n1,Why?\n", "among 'id', 'problem'. Name one with --prompt-column"),
        ("a.csv", b"problem\nWhy?\n", "among 'problem'"),
        ("a.csv", b"1,Why is that?\n2,And how is it?\n", "has no header"),
        (
            "a.csv",
            b"\nid,prompt\n1,a\n2,b, c\n",
            "line 4 is not a row of the table: it has 3 cells",
        ),
        ("a.csv", b'id,prompt\n1,"a\nb"\n2,"c\n', "line 4 is not a row of the table"),
        ("a.csv", b"prompt;temperature\nWhy?;0,7\n", "line 2: temperature is '0,7'"),
        ("a.csv", b"prompt\nOk\ncaf\xe9\n", "a.csv is not UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\xff", r"in one of these forms: .*\.csv"),
        ("a.jsonl.gz", gzip.compress(b'"a"\n' * 99, mtime=0)[:-9], "truncated or is not gzip"),
        ("a.parquet", b"PAR1", "truncated or is not Parquet"),
        ("a.json", b'{"conversations": [{"from": "hen", "value": "a"}]}', "a turn is from 'hen'"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CommandError, match=message):
        read_sets([tmp_path / name], None)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "text,Problem\nno,Why?\n"), ("a.jsonl", '{"text": "no", "problem": "Why?"}')],
)
def test_a_column_can_be_picked(name, content, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    (request,), _ = sent(capsys, tmp_path / name, "problem")
    assert request["messages"] == [user("Why?")]
    with pytest.raises(CommandError, match="has no column 'task' among 'text'"):
        read_sets([tmp_path / name], None, "task")


FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
WHOLE = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Is it cold?"),
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call_1_0", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "call_1_0", "content": "3 degrees"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "response_format": {"type": "json_object"},
    "temperature": 0.7,
    "presence_penalty": 1.5,
    "seed": 11,
    "max_tokens": 300,
}


@pytest.mark.parametrize("form", ["log", "batch", "gzip", "parquet", "csv", "sharegpt"])
def test_a_whole_request_is_replayed_as_it_was(form, tmp_path, capsys):
    answer = {"role": "assistant", "content": "Yes."}
    logged = WHOLE | {"messages": [*WHOLE["messages"], answer], "model": "old", "stream": False}
    path = as_lines(tmp_path / "a.jsonl", logged)
    if form == "batch":
        as_lines(path, {"custom_id": "1", "url": "/v1/chat/completions", "body": logged})
    elif form == "gzip":
        (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(path.read_bytes()))
    elif form == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist([logged]), tmp_path / "a.parquet")
    elif form == "csv":
        with (tmp_path / "a.csv").open("w") as file:
            csv.writer(file).writerows([WHOLE, map(json.dumps, WHOLE.values())])
    elif form == "sharegpt":
        said = ["Is it cold?", json.dumps(CALL), "3 degrees", "Yes."]
        speakers = ["human", "function_call", "observation", "gpt"]
        turns = [{"from": who, "value": text} for who, text in zip(speakers, said, strict=True)]
        record = {"system": "Be brief.", "conversations": turns, "tools": json.dumps([FUNCTION])}
        as_lines(path, {key: WHOLE[key] for key in WHOLE.keys() - {"messages"}} | record)
    if form in ("gzip", "parquet", "csv"):
        path.unlink()
    assert sent(capsys, tmp_path)[0] == [WHOLE]


def test_flags_replace_a_requests_settings_and_defaults_do_not(tmp_path, capsys):
    path = as_lines(tmp_path / "a.jsonl", WHOLE, "Why?")
    defaults = {"temperature": 0, "max_tokens": 128, "seed": 1}
    assert sent(capsys, path)[0] == [WHOLE, {"messages": [user("Why?")], **defaults}]
    first, _ = sent(capsys, path, temperature=0, length=9)[0]
    assert first == WHOLE | {"temperature": 0, "max_tokens": 9}


def test_context_and_input_join_the_instruction(tmp_path):
    dolly = {"instruction": "Who won?", "context": "Ada won.", "response": "Ada"}
    alpaca = {"instruction": "Add.", "input": "1, 2", "text": "Add. 1, 2 ### 3", "seed": "sums"}
    prompts = read_prompts(as_lines(tmp_path / "a.jsonl", dolly, alpaca))
    assert prompts == [[user("Who won?\n\nAda won.")], [user("Add.\n\n1, 2")]]


def test_records_that_ask_nothing_are_counted(tmp_path, capsys):
    turns = [[], [{"from": "human", "value": "Why?"}], [{"from": "gpt", "value": "No."}]]
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"id": 1, "conversations": each} for each in turns], indent=1))
    (request,), said = sent(capsys, path)
    assert request["messages"] == [user("Why?")]
    assert said.count("it asks nothing") == 2 and "a.json, line 2:" in said


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt": "cut o', "it is not valid JSON"),
        ('{"answer": "b"}', "it has no prompt among 'answer'"),
        ("7", "it has no prompt"),
        ('{"prompt": "b", "temperature": "hot"}', "temperature is 'hot'"),
        ('{"conversations": [{"from": "hen", "value": "a"}]}', "conversations cannot be read"),
    ],
)
def test_a_bad_record_is_named_and_the_others_are_read(line, reason, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(f'"a"\n\n{line}\n"c"\n')
    requests, said = sent(capsys, tmp_path / "a.jsonl")
    assert [each["messages"] for each in requests] == [[user("a")], [user("c")]]
    assert f"Skipping {tmp_path / 'a.jsonl'}, line 3: {reason}" in said


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_only_as_much_is_read_as_is_needed(name, tmp_path):
    """The file's end is not even valid."""
    record = json.dumps({"prompt": "a" * 1000})
    start, row = {"a.jsonl": ("", f"{record}\n"), "a.json": ("[", f"{record},")}.get(
        name, ("prompt\n", "a" * 1000 + "\n")
    )
    (tmp_path / name).write_bytes((start + row * 40_000).encode() + b"\xff")
    tracemalloc.start()
    try:
        assert len(read_sets([tmp_path / name], 5)["a"]) == 5
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("ids", ["123", "abc"])
def test_a_row_that_holds_a_columns_name_is_no_header(ids, separator, tmp_path):
    rows = [["id", "category", "query"], [ids[0], "task", "Add"], [ids[1], "question", "Why"]]
    rows.append([ids[2], "text", "How do I stop it?"])
    (path := tmp_path / "a.csv").write_text("\n".join(map(separator.join, rows)))
    with pytest.raises(CommandError, match="has no prompt among 'id', 'category', 'query'"):
        read_prompts(path)
    records = read_sets([path], None, "query")["a"]
    assert [each.request["messages"] for each in records] == [[user(row[2])] for row in rows[1:]]


@pytest.mark.parametrize(
    "first", ["1,question,Why is it?\n", "1,task,Add it up.\nb,question,Why?\n"]
)
def test_a_table_of_such_rows_alone_has_no_header(first, tmp_path):
    (tmp_path / "a.csv").write_text(first + "3,task,Sum them.\n")
    with pytest.raises(CommandError, match="has no header"):
        read_prompts(tmp_path / "a.csv")


def test_a_bare_list_may_hold_a_columns_name(tmp_path):
    lines = ["What does this word mean?", "prompt", "Why is that?"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    assert read_prompts(tmp_path / "a.csv") == [[user(line)] for line in lines]


def peak_memory_of(read):
    tracemalloc.start()
    try:
        read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "repeated", "line"),
    [
        ("a.csv.gz", 'id,prompt\n1,a\n2,"b', "c" * 999 + "\n", 3),
        ("a.txt.gz", "a\n", "c" * 1000, 2),
        ("a.jsonl.gz", '"a"\n{"prompt": "', "c" * 1000, 2),
        ("a.json.gz", '[\n"a",\n{"turns": [', '"' + "c" * 996 + '",\n', 3),
    ],
    ids=["an open quote", "a line", "a string", "a list"],
)
def test_a_record_that_never_ends_is_refused_at_the_limit(name, start, repeated, line, tmp_path):
    megabyte = gzip.compress(repeated.encode() * 1000)
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + megabyte * 400)

    def read():
        with pytest.raises(CommandError, match=f"{name}, line {line} starts a record of more than"):
            read_prompts(tmp_path / name)

    assert peak_memory_of(read) < 300_000_000


@pytest.mark.parametrize("depth", [101, 2000, 100_000])
@pytest.mark.parametrize("form", ["one line", "lines", "a cell"])
def test_a_record_that_is_too_deep_is_refused(form, depth, tmp_path):
    nested = '{"a": ' * depth + "1" + "}" * depth
    path = tmp_path / ("a.csv" if form == "a cell" else "a.jsonl")
    if form == "a cell":
        with path.open("w") as file:
            csv.writer(file).writerows([["prompt", "response_format"], ["Why?", nested]])
    else:
        gap = "\n" * (form == "lines")
        path.write_text(f'\n{{"prompt": "Why?", "response_format": {nested}{gap}}}')
    with pytest.raises(CommandError, match=r"line 2.* is nested more than 100 deep"):
        read_prompts(path)


def test_a_long_and_deep_record_within_the_limits_is_read(tmp_path):
    schema = json.loads('{"a": ' * 90 + "1" + "}" * 90)
    record = {"prompt": "word " * 2_000_000, "response_format": schema}
    (read,) = read_sets([as_lines(tmp_path / "a.jsonl", record)], None)["a"]
    assert read.request == {"messages": [user(record["prompt"])], "response_format": schema}


@pytest.mark.parametrize("indent", [None, 1])
def test_records_under_data_are_read_one_at_a_time(indent, tmp_path):
    records = [{"prompt": f"{number} " + "a" * 1000} for number in range(40_000)]
    path = tmp_path / "a.json"
    for count in (3, 3000):
        path.write_text(json.dumps({"version": 2, "data": records[:count], "n": 1}, indent=indent))
        assert read_prompts(path) == [[user(each["prompt"])] for each in records[:count]]
    path.write_text(json.dumps({"data": records}, indent=indent))
    assert peak_memory_of(lambda: read_sets([path], 5)) < 10_000_000
    path.write_text(json.dumps({"data": [1, 2], "prompt": "Why?"}, indent=indent))
    assert read_prompts(path) == [[user("Why?")]]
