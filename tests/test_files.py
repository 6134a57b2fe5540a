"""Every form of a user's file gives the same examples, and a bad one is named by its line."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SMALL, byte_tokenizer, load_rows, mercury_cli, refusal, regrade, write_rows

import mercury
from mercury import MercuryError
from mercury.data import files, formats, tables, tokenising
from mercury.data.columns import Columns
from mercury.data.corpus import load_corpus
from mercury.data.packing import Packer
from mercury.data.records import read_examples
from mercury.data.source import DataConfig, Source
from mercury.data.turns import exchange

PAIRS = [('a, "b"; c\td', "1"), ("two\nlines", " 你好 "), ("prompt", "null")]
WANTED = [exchange(*pair) for pair in PAIRS]


def table(delimiter=",", header=("prompt", "response"), above="", rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([header, *rows])
    return above + text.getvalue()


def examples(tmp_path, name, content, **columns):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_examples(tmp_path / name, columns=Columns(**columns)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("a.tsv", table("\t")),
        ("a.CSV", table(";", above="sep=;\n").encode("utf-8-sig")),
        ("a.csv", table("\t", (" Question", "ANSWER ")).encode("utf-16")),
        ("a.csv", table(above='"My prompt, and a response",,\nPrompt\n\n', quoting=csv.QUOTE_ALL)),
        ("a.csv", table("|", lineterminator="\n\n") + "|\n"),
        ("a.csv", table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:])),
        (
            "a.csv.gz",
            gzip.compress(
                table(header=("", "prompt", "output", ""), rows=[(0, *p) for p in PAIRS]).encode()
            ),
        ),
    ],
)
def test_every_form_of_a_table(tmp_path, name, content):
    assert examples(tmp_path, name, content) == WANTED


@pytest.mark.parametrize(
    "shape",
    [
        lambda p, r: {"instruction": p, "input": "", "output": r, "text": "the two in a template"},
        lambda p, r: {
            "conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": r}]
        },
        lambda p, r: {"Messages": [{"Role": "User", "Content": p}, exchange(p, r)[1]]},
        lambda p, r: {"prompt": exchange(p, r)[:1], "completion": exchange(p, r)[1:]},
        lambda p, r: {"messages": json.dumps(exchange(p, r))},
    ],
)
def test_every_shape_of_a_row(tmp_path, shape):
    rows = [shape(*pair) for pair in PAIRS]
    assert (
        examples(tmp_path, "a.txt", "\n".join(json.dumps(row, indent=1) for row in rows)) == WANTED
    )
    if "Messages" not in rows[0]:
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
        assert list(read_examples(tmp_path / "a.parquet")) == WANTED


def test_spaces_after_delimiters_are_padding_if_the_header_has_them(tmp_path):
    assert examples(tmp_path, "a.csv", '"prompt", "response"\na, "b, c"') == [exchange("a", "b, c")]


def test_an_instruction_takes_its_input_and_a_system_turn(tmp_path):
    row = {"instruction": "Add.", "input": "1 2", "output": 3, "system": "Be brief."}
    system = {"role": "system", "content": "Be brief."}
    assert examples(tmp_path, "a.json", json.dumps([row])) == [
        [system, *exchange("Add.\n\n1 2", "3")]
    ]


def test_named_columns_win(tmp_path):
    content = table(header=("Problem", "Solution", "answer"), rows=[(*pair, 7) for pair in PAIRS])
    assert examples(tmp_path, "a.csv", content, prompt="problem", response="SOLUTION") == WANTED
    assert examples(tmp_path, "a.csv", content, prompt="problem")[0] == exchange(PAIRS[0][0], "7")
    assert examples(tmp_path, "a.csv", table(), text="response") == [r for _, r in PAIRS]
    with pytest.raises(MercuryError, match=r"a\.csv:2: the row has no 'body'"):
        examples(tmp_path, "a.csv", table(), text="body")


@pytest.mark.parametrize("seed", range(4))
def test_json_is_read_in_pieces_as_it_is_whole(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["a", '"', "\\", "\n", "🙂", "é", "]", "},{", " " * 50]
    rows = [
        {"text": "".join(rng.choices(pieces, k=rng.choice([1, 40, 20_000]))), "n": [1.5e-9, None]}
        for _ in range(60)
    ]
    dumps = [json.dumps(rows, indent=2), json.dumps(rows), "\n".join(map(json.dumps, rows))]
    for dump in [*dumps, json.dumps(rows, ensure_ascii=False)]:
        (tmp_path / "a.json").write_text(dump)
        assert [row for _, row in formats.json_values(tmp_path / "a.json")] == rows


@pytest.mark.parametrize("separator", [None, "<end>", "\n--\n"])
def test_text_is_read_in_pieces_as_it_is_whole(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(formats, "_CHUNK_CHARACTERS", 1)
    rng = random.Random(0)
    documents = [
        "\n".join("ab"[n % 2] * (n + 1) for n in range(rng.randint(1, 40))) for _ in range(99)
    ]
    (tmp_path / "a.txt").write_text((separator or "\n \t\n\n").join(documents))
    assert list(read_examples(tmp_path / "a.txt", separator)) == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'title\n\nprompt,response\n"a\nb",c\nd,e,f\n', r"a\.csv:6: 3 cells under 2"),
        ("a.csv", "prompt,response\na,b\nc\n", r"a\.csv:3: expected .* found \['prompt'\]"),
        ("a.csv", 'prompt,response\na,"b\nc,d\n', r"a\.csv:2: a quote is out of place"),
        ("a.csv", "left;right\n1;2\n", r"a\.csv:1: no column is a known one; found \['left', 'r"),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "prompt,response\n", "has no rows"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', r"a\.json:3: not valid JSON"),
        ("a.json", '[{"text": "a"},', "the array is not closed"),
        ("a.jsonl", '{"text": "a\n{"text": "b"}', r"a\.jsonl:1: not valid JSON"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, r"a\.jsonl:1"),
        ("a.parquet", "text", r"cannot read .*a\.parquet"),
        ("a.xlsx", "", r"\.xlsx files are not read"),
        ("a.txt", "a\nb\0", r"a\.txt:2: null bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named(tmp_path, name, content, message):
    with pytest.raises(MercuryError, match=message):
        examples(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.txt", "a\n\nb", "b"),
        ("a.txt", "a\n\n", "b\n"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "', "b"),
        ("a.csv", 'text\na\n"', "b\n"),
    ],
)
def test_a_row_past_the_limit_is_refused_unread(tmp_path, monkeypatch, name, start, filler):
    for module in (files, formats, tables):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 1000)
    with pytest.raises(MercuryError, match=":3: a row or document may have at most 1,000"):
        examples(tmp_path, name, (start + filler * 500_000).encode() + b"\xff")


def test_folders_and_patterns_are_read_in_order(tmp_path):
    (tmp_path / "more/.cache").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "more/c.txt", "more/.cache/d.txt", "README.md", "notes.bin"):
        (tmp_path / name).write_text(name)
    assert list(read_examples(tmp_path)) == ["a.txt", "b.txt", "more/c.txt"]
    assert list(read_examples(f"{tmp_path}/**/[bc].txt")) == ["b.txt", "more/c.txt"]
    with pytest.raises(MercuryError, match="no file matches"):
        list(read_examples(f"{tmp_path}/*.csv"))


def test_a_data_set_is_streamed_once_and_no_further_than_the_limit(tmp_path, monkeypatch):
    """`datasets` opens a local folder by the same call as a hub id."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name").mkdir(parents=True)
    for split in ("train", "test"):
        rows = [{"body": f"{split} {n}"} for n in range(50)]
        write_rows(tmp_path / f"owner/name/{split}.jsonl", rows)
    options = {"columns": Columns(text="body"), "limit": 3, "cache_dir": str(tmp_path)}
    config = DataConfig("hf:owner/name", validation_path="hf:owner/name::test", **options)
    first = Source(config)
    assert list(first.examples("train")) == ["train 0", "train 1", "train 2"]
    assert len(list(first.examples("validation"))) == 50
    (tmp_path / "owner").rename("gone")
    assert Source(config).hash == first.hash
    with pytest.raises(MercuryError, match="cannot fetch hf:owner/name"):
        Source(DataConfig("hf:owner/name"))


@pytest.mark.slow
def test_workers_give_the_rows_of_one_process(tmp_path, monkeypatch):
    rows = [{"text": f"hello {n}" * n} if n % 3 else {"messages": WANTED[1]} for n in range(200)]
    path, packer = write_rows(tmp_path / "a.jsonl", rows), Packer(byte_tokenizer(), 64, False)

    def tokens(cache):
        corpus = load_corpus(
            Source(DataConfig(str(path), cache_dir=str(tmp_path / cache))), "train", packer
        )
        return [[one.tokens.tolist() for one in row] for row in corpus.take(np.arange(len(corpus)))]

    alone = tokens("alone")
    monkeypatch.setattr(tokenising, "CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(tokenising, "CHUNKS_BEFORE_WORKERS", 2)
    assert tokens("workers") == alone


def test_the_preview_shows_what_is_learnt_and_what_is_left_out(export, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(table(rows=[("12", "3\n4"), ("5", "6" * 99)]))
    options = [f"init_from={export}", f"data.path={tmp_path}/*.csv", "data.validation_share=0"]
    mercury_cli("data", "experiment=finetune", *options, "data.max_length=32")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [
        "given <|endoftext|>│<|user|>│1│2│<|assistant|>",
        "learnt 3│\\n│4│<|endoftext|>",
    ]
    assert "training 1 rows, 9 tokens, 4 of them learnt" in lines
    assert "left out 1 longer than data.max_length=32" in lines
    assert "no such file" in refusal("data", "data.path=absent.csv")


@pytest.mark.parametrize(("prompt", "counts_epochs"), [("1", True), ("", False)])
def test_the_preview_counts_epochs_only_if_a_row_is_left(tmp_path, capsys, prompt, counts_epochs):
    (tmp_path / "a.csv").write_text(table(rows=[(prompt, "2")]))
    mercury_cli("data", f"data.path={tmp_path}/a.csv", "data.validation_share=0")
    assert ("times through the data" in capsys.readouterr().out) == counts_epochs


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "Ava\nBen has 2\n", []),
        ("a.csv", "Prompts\nid;Question\n1;Ava\n2;Ben has 2\n", []),
        ("a.csv", "ask,prompt\nAva,x\nBen has 2,y\n", ["prompt_column=ask"]),
        ("a.json", json.dumps([{"messages": exchange(p, "?")} for p in ("Ava", "Ben has 2")]), []),
    ],
)
def test_prompts_come_through_the_same_reader(export, tmp_path, name, content, options):
    (tmp_path / name).write_text(content)
    paths = [f"prompts={tmp_path / name}", f"output={tmp_path / 'out.jsonl'}"]
    mercury_cli("sample", f"checkpoint={export}", *paths, *options, "seed=0")
    wanted = mercury.load(export).generate(["Ava", "Ben has 2"], seed=0)
    assert [row["token_ids"] for row in load_rows(tmp_path / "out.jsonl")] == [
        out.token_ids for out in wanted
    ]


def test_a_run_keeps_its_held_out_rows_and_stays_out_of_its_data(tmp_path):
    def chat(n):
        turns = {"user": f"{n}?", "assistant": f"{n}."}
        return [
            *({"role": k, "content": v} for k, v in turns.items()),
            {"role": "user", "content": "!"},
        ]

    (tmp_path / "d").mkdir()
    write_rows(tmp_path / "d/a.jsonl", [{"messages": chat(n)} for n in range(20)])
    run = ["experiment=finetune", "data.validation_share=0.2", "trainer.max_steps=1", *SMALL]
    for data in (tmp_path / "d", tmp_path / "d/**/*.jsonl"):
        assert "is inside the data" in refusal(
            "train", *run, f"data.path={data}", f"run_dir={tmp_path}/d/r"
        )
    mercury_cli("train", *run, f"data.path={tmp_path}/d", f"run_dir={tmp_path}/r")
    kept = tmp_path / "r/logs/held_out.jsonl"
    trained = list(Source(DataConfig(str(tmp_path / "d"), validation_share=0.2)).examples("train"))
    held = list(read_examples(kept))
    assert len(held) == 4 and sorted(map(str, held + trained)) == sorted(
        str(chat(n)) for n in range(20)
    )
    task = "task=custom", f"task.path={kept}"
    assert regrade(tmp_path / "e", [held[0][1]["content"]], *task)[0]["accuracy"] == 1
