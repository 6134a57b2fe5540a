"""Files as people and spreadsheets save them are read rightly, or refused with the cause."""

import csv
import io
import json
import random

import pytest
from helpers import CASES, OPENING_LINE, evaluate, load_rows, mercury_cli, refusal, write_rows

from mercury import MercuryError
from mercury.cli.options import with_grouped_options
from mercury.data import hub
from mercury.data.columns import Columns
from mercury.data.omissions import Omissions
from mercury.data.records import example_of, prompt_of, read_examples
from mercury.data.rows import read_rows
from mercury.data.source import DataConfig, Source
from mercury.data.turns import exchange
from mercury.evaluation.tasks.maths import GSM8K
from mercury.text.grammar import check_format

FILES = CASES / "files"


def records(path, **options):
    return list(read_rows(path, dict, Columns().known(), **options))


@pytest.mark.parametrize("path", sorted(FILES.glob("header_in*.csv")), ids=lambda path: path.name)
def test_a_line_inside_a_cell_is_never_the_header(path):
    assert records(path) == list(csv.DictReader(io.StringIO(path.read_text())))


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, delimiter):
    rng = random.Random(delimiter)
    pieces = ["question", "answer", "text", ",", ";", " | ", '"', "\n", "\t", "x y", "5"]
    num_refused = 0
    for _ in range(150):
        columns = rng.choice([["text"], ["prompt", "response"], ["id", "text", "label"]])
        rows = [{x: "a" + "".join(rng.choices(pieces, k=5)) for x in columns} for _ in range(4)]
        path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
        with path.open("w", newline="") as file:
            # A file of one column does not show its delimiter, so that must be the usual one.
            is_usual = len(columns) > 1 or delimiter == "\t"
            writer = csv.DictWriter(file, columns, delimiter=delimiter if is_usual else ",")
            writer.writeheader()
            writer.writerows(rows)
        try:
            assert records(path) == rows
        except MercuryError as error:
            assert delimiter == "\t" and "could also be a row" in str(error)
            num_refused += 1
    assert num_refused < 25


@pytest.mark.parametrize(
    "content",
    [
        "review,label\nGood,1\nThe form has; question; answer,1\nFine,0\n",
        'review\n"A table:\nquestion,answer\n2+2,4"\nFine\n',
        "word\ncat\ntext\ndog\n",
        "q,a\n1,2\nquestion,answer\n3,4\n",
    ],
)
def test_a_row_under_unknown_headings_is_not_the_header(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(MercuryError, match=r"a\.csv:1: no column is a known one"):
        records(tmp_path / "a.csv")


def test_quotes_in_a_tsv_file(tmp_path):
    assert [tuple(row.values()) for row in records(FILES / "tsv_quotes.tsv")] == [
        ('"Hello" in French?', "Bonjour"),
        ("Say it", '"Bye"'),
    ]
    with pytest.raises(MercuryError, match=":2: a quote opens a cell of 3 lines"):
        records(FILES / "tsv_open_quote.tsv")
    (tmp_path / "a.tsv").write_text('prompt\tresponse\nWho?\t"To be\nNext\tfine\n')
    assert [row["response"] for row in records(tmp_path / "a.tsv")] == ['"To be', "fine"]
    (tmp_path / "a.tsv").write_text('prompt\tresponse\n"Hello"\t"Hi"\n"Two?"\t2\n')
    assert [row["response"] for row in records(tmp_path / "a.tsv")] == ["Hi", "2"]
    (tmp_path / "a.tsv").write_text('prompt\tresponse\nCode?\t"def f():\n\treturn 1"\n')
    assert [row["response"] for row in records(tmp_path / "a.tsv")] == ["def f():\n\treturn 1"]


@pytest.mark.parametrize("name", ["nan.jsonl", "nan_input.jsonl", "nan_text.jsonl"])
def test_nan_is_null(tmp_path, name):
    def outcome(text):
        (tmp_path / name).write_text(text)
        try:
            return list(read_examples(tmp_path / name))
        except MercuryError as error:
            return str(error)

    text = (FILES / name).read_text()
    assert outcome(text) == outcome(text.replace("NaN", "null"))
    row = {
        "instruction": "a",
        "input": float("nan"),
        "output": "b",
    }  # as Parquet and pandas give it
    assert example_of(row, Columns()) == exchange("a", "b")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (load_rows(FILES / "question_context.jsonl")[0], "Ann won the race.\n\nWho won?"),
        (load_rows(FILES / "prompt_input.jsonl")[0], "Translate to French\n\nGood morning"),
        (load_rows(FILES / "question_choices.jsonl")[0], "Which is a fruit?\n\nA) car\nB) apple"),
        ({"question": "q", "Passage": ["p", "r"]}, "p\n\nr\n\nq"),
        ({"question": "q", "options": "['x', 'y']"}, "q\n\nA) x\nB) y"),
        ({"question": "q", "choices": {"text": ["x", 0], "label": ["1", "2"]}}, "q\n\n1) x\n2) 0"),
        ({"question": "q", "A": "x", "B": "y", "C": ""}, "q\n\nA) x\nB) y"),
        ({"question": "q", "options": ["A. x", "B. y"]}, "q\n\nA. x\nB. y"),
        ({"input": "q"}, "q"),
        ({"question": "q A. x B. y", "choices": ["x", "y"]}, "q A. x B. y"),
    ],
)
def test_a_prompt_has_its_context_input_and_choices(row, prompt):
    omissions = Omissions()
    answered = row if {"answer", "output"} & row.keys() else {**row, "output": "a"}
    assert prompt_of(row, Columns()) == prompt
    assert example_of(answered, Columns(), omissions)[0]["content"] == prompt
    assert not omissions.to_dict()["columns"]


@pytest.mark.parametrize(
    "others",
    [
        {"a": 3, "b": 4},
        {"options": {"temperature": 1}},
        {"choices": [{}]},
        {"history": "User: hi"},
        {"tools": "none"},
    ],
)
def test_a_usual_name_with_another_meaning_is_reported_and_left_alone(others):
    omissions = Omissions()
    row = {"question": "q", "answer": "a", **others}
    assert example_of(row, Columns(), omissions) == exchange("q", "a")
    assert omissions.to_dict()["columns"] == list(others)


def test_a_named_column_is_read_once():
    assert example_of({"history": exchange("a", "b")}, Columns(messages="history")) == exchange(
        "a", "b"
    )


@pytest.mark.parametrize(
    "title", ['Sizes of 5" disks\n\n', "Context\nSome notes\n\n", "Exported on May 3, 2024\n"]
)
def test_a_title_above_the_header_is_skipped_with_a_note(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"{title}prompt,response\na,b\n")
    notes = []
    assert records(tmp_path / "a.csv", note=notes.append) == [{"prompt": "a", "response": "b"}]
    assert "the lines above it are skipped" in notes[0]


def test_a_released_run_keeps_its_examples(tmp_path):
    rows = [
        {"question": "q", "context": "c", "answer": ""},
        {
            "system": "s",
            "messages": [
                {"role": "user", "content": "a"},
                {"role": "gpt", "content": "b", "weight": 0},
            ],
        },
        {"instruction": "i", "input": "n", "output": "o", "history": [["x", "y"]]},
    ]
    path = write_rows(tmp_path / "a.jsonl", rows)
    source = Source(DataConfig(str(path), validation_share=0.3, cache_dir=str(tmp_path)))
    assert len([*source.examples("train"), *source.examples("validation")]) == 1
    old = source.as_first_release()
    found = [*old.examples("train"), *old.examples("validation")]
    assert sorted(found, key=str) == [
        exchange("a", "b"),
        exchange("i\n\nn", "o"),
        exchange("q", ""),
    ]


def test_empty_answers_are_left_out_and_counted():
    omissions = Omissions()
    examples = list(read_examples(FILES / "empty_answers.csv", omissions=omissions))
    assert examples == [exchange("Hello", "Hi")]
    assert omissions.to_dict()["counts"] == {"rows with an empty answer": 2}


def test_sample_says_how_it_split_a_file_and_keeps_every_field(export, tmp_path, capsys):
    def sample(path, *options):
        mercury_cli("sample", f"checkpoint={export}", "max_tokens=2", f"prompts={path}", *options)
        printed = capsys.readouterr()
        return [json.loads(line) for line in printed.out.splitlines()], printed.err

    capsys.readouterr()
    rows, note = sample(FILES / "one_stray_blank_line.txt")
    assert len(rows) == 2 and "5 lines into 2 documents" in note and "separator='\\n'" in note
    rows, note = sample(FILES / "one_stray_blank_line.txt", "separator=\\n")
    assert (len(rows), note) == (5, OPENING_LINE)
    ((row,), _) = sample(FILES / "id_and_text.csv")
    assert (row["id"], row["prompt"]) == ("7", "Mia has 47 stamps.") and "text" in row
    ((row,), _) = sample(write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "text": "earlier"}]))
    assert (row["prompt"], row["given_text"]) == ("a", "earlier")


def test_a_tool_gives_its_parameters_and_an_example_is_no_schema():
    def schema(text):
        options = with_grouped_options({"response_format": str(text)})["decoding"]
        return check_format(options["response_format"])["json_schema"]["schema"]

    tool = json.loads((FILES / "schema_tool.json").read_text())
    assert schema(FILES / "schema_tool.json") == tool["parameters"]
    assert schema(json.dumps({"type": "function", "function": tool})) == tool["parameters"]
    for example in (FILES / "schema_example.json", '{"title": "Dune", "year": 1965}'):
        with pytest.raises(MercuryError, match="constrains nothing"):
            schema(example)


@pytest.mark.parametrize(("encoding", "city"), [("gb18030", "北京"), ("cp1252", "Zürich")])
def test_a_table_in_another_encoding_and_readable_results(tmp_path, capsys, encoding, city):
    (tmp_path / "a.csv").write_bytes(f"question,answer\n{city}?,{city}\nb?,b\n".encode(encoding))
    (tmp_path / "p.csv").write_bytes(f"id,text\n0,{city}\n1,b\n".encode(encoding))
    task = ["task=custom", f"task.path={tmp_path}/a.csv", f"predictions={tmp_path}/p.csv"]
    assert "encoding=gb18030" in refusal("evaluate", *task)
    assert "unknown encoding 'gb1'" in refusal("evaluate", *task, "encoding=gb1")
    assert evaluate(tmp_path / "e", *task, f"encoding={encoding}")[0]["accuracy"] == 1
    assert city in (tmp_path / "e/samples.jsonl").read_text(encoding="utf-8")

    capsys.readouterr()
    mercury_cli("report", tmp_path / "e", "--samples", 2)
    lines = capsys.readouterr().out.strip().splitlines()[-4:]
    assert len({len(line.encode("gb18030" if city == "北京" else encoding)) for line in lines}) == 1
    mercury_cli("data", f"data.path={tmp_path}/a.csv", f"data.encoding={encoding}")
    assert "1 rows" in capsys.readouterr().out


def test_a_task_from_the_hub_is_fetched_once_and_a_download_resumes(tmp_path, monkeypatch):
    """`datasets` opens a local folder by the same call as a hub id."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/sums").mkdir(parents=True)
    rows = [{"question": f"{n}?", "answer": str(n)} for n in range(25)]
    write_rows(tmp_path / "owner/sums/train.jsonl", rows)
    monkeypatch.setattr(hub, "RECORDS_PER_PART", 10)
    fetched, real = [], hub._records

    def failing_once(name, dataset):
        for record in real(name, dataset):
            fetched.append(record["answer"])
            if len(fetched) == 14:
                raise MercuryError("the connection broke")
            yield record

    monkeypatch.setattr(hub, "_records", failing_once)
    task = GSM8K(path="hf:owner/sums")
    with pytest.raises(MercuryError, match="the connection broke"):
        task.items()
    assert [item.gold for item in task.items().values()] == list(range(25))
    assert fetched[14:] == [str(n) for n in range(10, 25)]
    (tmp_path / "owner").rename("gone")
    assert len(task.items()) == 25
