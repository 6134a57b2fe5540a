"""From a user's file to the rows of a step."""

import gzip
import json
import random
import re

import numpy as np
import pytest
from helpers import byte_tokenizer, diffusion_config, language_model, random_model, write_rows

from mercury import MercuryError
from mercury.api.packing import packer_for
from mercury.data.batches import MicroBatches
from mercury.data.columns import Columns
from mercury.data.corpus import load_corpus
from mercury.data.examples import Ids
from mercury.data.files import find_files
from mercury.data.packing import Packer
from mercury.data.records import example_of, read_examples
from mercury.data.source import DataConfig, Source
from mercury.data.turns import exchange, parse_tools
from mercury.data.word_problems import WordProblems
from mercury.text.bpe import train_bpe
from mercury.text.tools import check_tools

ROWS = [{"prompt": "héllo\u2028", "response": "1"}, {"prompt": "a\nb", "response": "你好"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [*exchange("hello", " world"), *exchange("and?", "there")]


def corpus_of(path, tokenizer=None, max_length=64, split="train", **config):
    packer = Packer(tokenizer or byte_tokenizer(), max_length, False)
    return load_corpus(Source(DataConfig(str(path), **config)), split, packer)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        ("\n" + LINES).replace("\n", "\r\n \r\n").encode(),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS, indent=2).encode(),
        LINES.replace("prompt", "Question").replace("response", "ANSWER").encode(),
        LINES.replace('"1"', "1").replace("response", "completion").encode(),
    ],
)
def test_the_form_of_a_file_does_not_change_its_rows(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    assert list(read_examples(tmp_path / "rows.jsonl")) == [exchange(**row) for row in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"text": "a"}\n\n{"text": ', r"rows.jsonl:3: not valid JSON"),
        (b'{"text": "a"}\n{"prompt": "b"}', r"rows.jsonl:2: expected .* found \['prompt'\]"),
        (b'{"text": ["a"]}', "rows.jsonl:1: 'text' must be text"),
        (b'[{"text": "a"}, 3]', "rows.jsonl:1: expected a JSON object"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"input_ids": [1, -2]}', "rows.jsonl:1: input_ids must be at least 0"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "labels must repeat input_ids"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (gzip.compress(LINES.encode())[:-9], "cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(MercuryError, match=message):
        corpus_of(tmp_path / "rows.jsonl", validation_share=0)


@pytest.mark.parametrize(
    ("text", "separator", "documents"),
    [
        ("a\nb\n\n\nc\n", None, ["a\nb", "c"]),
        ("a\nb\n\n", None, ["a", "b"]),
        ("a\n\nb\n<end>\nc", "<end>", ["a\n\nb", "c"]),
        ("a\n\nb\nc", "\\n", ["a", "b", "c"]),
    ],
)
def test_where_the_documents_of_a_text_end(tmp_path, text, separator, documents):
    (tmp_path / "text.txt").write_text(text)
    assert list(read_examples(tmp_path / "text.txt", separator)) == documents


@pytest.mark.parametrize("max_length", [2, 3, 7, 50])
def test_packing_makes_every_token_a_target_once(max_length):
    rng, tokenizer = random.Random(max_length), byte_tokenizer()
    texts = ["".join(rng.choices("0123456789", k=rng.randint(1, 30))) for _ in range(20)]
    rows = list(Packer(tokenizer, max_length, False).rows(texts))
    assert all(max_length - 1 <= sum(len(d.tokens) for d in row) <= max_length for row in rows[:-1])
    documents = [document for row in rows for document in row]
    wanted = [token for text in texts for token in (*tokenizer.encode(text), tokenizer.end_id)]
    assert np.concatenate([d.tokens[d.target] for d in documents]).tolist() == wanted
    assert all(tokenizer.end_id not in d.tokens[1:-1] for d in documents)
    assert all(d.ends == (d.tokens[-1] == tokenizer.end_id) for d in documents)


@pytest.mark.parametrize("whole_sequence", [False, True])
def test_every_answer_is_trained_after_exactly_its_inference_prompt(whole_sequence):
    tokenizer = byte_tokenizer()
    vocab = len(tokenizer) + 1
    lm = language_model(random_model(vocab), diffusion_config(vocab), (), tokenizer, chat=True)
    row = [document for (document,) in Packer(tokenizer, 64, whole_sequence).rows([CHAT])]
    assert len(row) == 1 + whole_sequence
    trained = [
        (d.tokens[:start].tolist(), tokenizer.decode(d.tokens[start:end]), d.tokens[end - 1])
        for d in row
        for start, end in (np.flatnonzero(np.diff(d.target, append=False)) + 1).reshape(-1, 2)
    ]
    prompts = [lm.request(prompt, lm.options()).prompt for prompt in ("hello", CHAT[:3])]
    assert trained == [
        (prompts[0], " world", tokenizer.end_id),
        (prompts[1], "there", tokenizer.end_id),
    ]


@pytest.mark.parametrize("start_token", [False, True])
def test_a_text_starts_in_training_as_it_does_in_a_prompt(start_token):
    tokenizer, model = byte_tokenizer(), random_model(400)
    lm = language_model(model, diffusion_config(400), (), tokenizer, start_token=start_token)
    ((document,),) = packer_for(lm.config, tokenizer, 64).rows(["hello world"])
    assert document.tokens[:-1].tolist() == lm.request("hello world", lm.options()).prompt


def test_splits_do_not_overlap_even_with_repeated_rows(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": f"row {i % 50}"} for i in range(150)])
    source = Source(DataConfig(str(path), validation_share=0.1))
    train, held_out = (list(source.examples(split)) for split in ("train", "validation"))
    assert (len(train), len(held_out)) == (135, 15) and not set(train) & set(held_out)


def test_the_cache_follows_the_file_and_the_tokenizer(tmp_path):
    path = tmp_path / "text.txt"

    def tokens(text, tokenizer):
        path.write_text(text)
        return corpus_of(path, tokenizer).take(np.array([0]))[0][0].tokens[1:-1].tolist()

    other = train_bpe(["jello"] * 3, 300)
    for text, tokenizer in (
        ("hello", byte_tokenizer()),
        ("jello", byte_tokenizer()),
        ("jello", other),
    ):
        assert tokens(text, tokenizer) == tokenizer.encode(text)


def test_rows_that_are_too_long_are_counted_and_never_cut(tmp_path):
    rows = [{"prompt": "1", "response": "2" * size} for size in (1, 11, 12, 40)]
    corpus = corpus_of(write_rows(tmp_path / "rows.jsonl", rows), max_length=16, validation_share=0)
    assert corpus.targets.tolist() == [2, 12] and corpus.too_long == 2


def test_an_epoch_has_every_row_once_however_steps_are_shared_out(tmp_path):
    rows = [{"prompt": "1", "response": "2" * size} for size in range(1, 11)]
    corpus = corpus_of(write_rows(tmp_path / "rows.jsonl", rows), validation_share=0)

    def drawn(parts, step):
        """Each row of a step, as its count of targets and its first random number."""
        feed = MicroBatches(corpus, diffusion_config(400), 4, parts, seed=0)
        batches = [b for part in range(parts) for b in feed[step * parts + part].batches]
        return sorted(
            (int(n), float(hit[0]))
            for b in batches
            for n, hit in zip(b.num_targets, b.uniforms.hit, strict=True)
        )

    steps = [drawn(1, step) for step in range(5)]
    assert steps == [drawn(4, step) for step in range(5)]
    rows = [row for step in steps for row in step]
    assert sorted(size for size, _ in rows) == sorted([*range(2, 12)] * 2)
    assert len(set(rows)) == 20  # each epoch has fresh noise


def test_word_problems_are_right_and_never_in_both_splits():
    def chains(split, seed):
        found = set()
        for question, answer in WordProblems(3000, seed).generate(split):
            total, *changes = map(int, re.findall(r"\d+", question))
            for change, verb in zip(changes, re.findall(r"\. \w+ (\w+)", question), strict=False):
                total += change if verb in ("buys", "finds", "is", "wins") else -change
            assert answer.endswith(f"\n#### {total}") and 2 <= len(changes) <= 4
            found.add(tuple(re.findall("<<(.*?)>>", answer)))
        return found

    assert not (chains("train", 0) | chains("train", 1)) & chains("test", 0)
    assert chains("test", 0) == chains("test", 0) != chains("test", 1)


def test_the_identities_that_name_cache_files_are_as_released(tmp_path):
    """They hold the reprs of classes, so renaming a field would orphan a run's teacher replies."""
    (tmp_path / "a.txt").write_text("a\n")
    source = Source(DataConfig(str(tmp_path / "a.txt"), limit=3))
    assert source.identity == (
        "('8fdbc4a80db472d84bf2addd8568fe31719a0df294b5f5c43bae0d10bebe291b', None,"
        " (0.02, None, Columns(text=None, prompt=None, response=None, messages=None), 3))"
    )
    assert "WordProblems(count=500, seed=0, min_steps=2, max_steps=4)" in (
        Source(DataConfig(word_problems=WordProblems())).identity
    )
    assert repr(Ids((1, 2), None)) == "Ids(tokens=(1, 2), target=None)"  # This decides its split.


def test_a_folder_leaves_out_only_what_describes_its_data(tmp_path):
    data = ["license_plates.csv", "licensed_books.txt", "readmes_github.jsonl"]
    for name in [*data, "README.md", "LICENSE_MIT.txt", "licence.txt", "dataset_infos.json"]:
        (tmp_path / name).write_text("x")
    assert [path.name for path in find_files(tmp_path)] == data


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "f"},
        {"type": "function", "name": "f"},
        {"function": {"name": "f"}, "type": "function"},
    ],
)
def test_training_and_decoding_write_a_tool_alike(tool):
    assert json.dumps(parse_tools([tool])) == json.dumps(check_tools([tool]))


def test_a_system_prompt_does_not_make_up_for_an_empty_prompt():
    assert example_of({"system": "Be kind", "prompt": "", "response": "hi"}, Columns()) == ""


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_cells_that_hold_messages_are_a_chat_and_other_json_is_text(write):
    asked, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    row = {"prompt": write([asked]), "completion": write([reply])}
    assert example_of(row, Columns()) == [asked, reply]
    text = write([{"role": "admin", "content": "x"}])
    assert example_of({"prompt": "q", "completion": text}, Columns())[1]["content"] == text


def test_reasoning_is_learnt_in_the_tags_that_decoding_looks_for():
    tokenizer = train_bpe(["hello world"] * 3, 280, markers=["[THINK]", "[/THINK]"])
    chat = example_of({"prompt": "q", "response": "four", "reasoning_content": "hmm"}, Columns())
    (learnt,) = Packer(tokenizer, 256, False).documents(chat)
    text = tokenizer.decode(learnt.tokens[learnt.target].tolist())
    assert text == "[THINK]\nhmm\n[/THINK]\n\nfour"
