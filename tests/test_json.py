"""`response_format`, judged by the jsonschema package."""

import json
import threading

import jsonschema
import numpy as np
import pytest
import torch
from helpers import (
    Scripted,
    byte_tokenizer,
    diffusion_config,
    evaluate,
    language_model,
    mercury_cli,
    reciting,
    refusal,
)
from schemas import SCHEMAS, record, wrapped
from scipy.stats import chisquare
from servers import babbler

from mercury import MercuryError
from mercury.text.grammar import MAX_OBJECTS

WHOLE = {"whole_sequence": True, "next_token_weight": 0.0}


def speaker(model):
    tokenizer = byte_tokenizer()
    diffusion = diffusion_config(len(tokenizer) + 1, block_size=8)
    return language_model(model, diffusion, [tokenizer.end_id], tokenizer)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *[({}, {"sampler": name}) for name in ("threshold", "entropy", "euler", "verified")],
        ({}, {"refinement_steps": 1, "temperature": 1.5}),
        ({}, {"sampler": "autoregressive", "suffix": "end"}),
        ({"noise": "uniform"}, {}),
        (WHOLE, {"block_size": 16, "cache": "dual"}),
    ],
)
def test_a_reply_that_stops_is_valid(model, options):
    lm, stopped = babbler(**model), 0
    for number, schema in enumerate(SCHEMAS):
        seeds, form = [number, number + 100], wrapped(schema)
        for out in lm.generate(
            ["a", "b"], response_format=form, seed=seeds, max_tokens=96, **options
        ):
            if out.finish_reason == "stop":
                jsonschema.validate(json.loads(out.text), schema)
                stopped += 1
    assert stopped >= 12


def test_a_block_keeps_within_its_passes():
    form = wrapped({"type": "string", "minLength": 200})
    for steps in (1, 2, 4):
        out = babbler().generate("a", response_format=form, max_tokens=64, refinement_steps=steps)
        assert len(out.token_ids) == 64 and out.forward_passes <= 8 * steps


def test_a_valid_reply_is_left_as_it_is_and_costs_no_more_passes():
    tokenizer, text = byte_tokenizer(), '{\n  "hello": [1, 2.5e3, "你好"],\n  "there": null\n}'
    lm = speaker(reciting([*tokenizer.encode(text), tokenizer.end_id], len(tokenizer) + 1))
    free, held = (lm.generate([0], response_format=form) for form in ("text", "json_object"))
    assert free.text == held.text == text and held.forward_passes <= free.forward_passes


def test_verified_stays_autoregressive_and_a_stream_is_the_reply():
    lm = babbler()
    for seed, schema in enumerate(SCHEMAS):
        options = {"response_format": wrapped(schema), "seed": seed, "max_tokens": 48}
        plain = lm.generate("a", sampler="autoregressive", **options)
        updates = list(lm.stream("a", sampler="verified", **options))
        assert "".join(update.delta for update in updates) == plain.text
        assert lm.generate(["b", "a"], **options)[1] == lm.generate("a", **options)


def test_a_legal_token_is_drawn_in_proportion_to_its_probability():
    tokenizer = byte_tokenizer()
    chances = torch.full([len(tokenizer) + 1], 1e-9)
    chances[[tokenizer.encode(x)[0] for x in "123x"]] = torch.tensor([0.05, 0.1, 0.25, 0.6])
    lm = speaker(Scripted(len(chances), lambda ids, *_: chances.log().expand(len(ids), -1)))
    options = {"response_format": wrapped({"enum": [1, 2, 3]}), "temperature": 1, "top_p": 1}
    outs = lm.generate([[0]] * 600, seed=list(range(600)), sampler="autoregressive", **options)
    counts = np.bincount([int(out.text) for out in outs])[1:]
    assert chisquare(counts, 600 * np.array([1, 2, 5]) / 8).pvalue > 1e-3


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string", "pattern": '^[^"]*$'}, r'"a\"b"'),
        ({"type": "string", "pattern": r"^[^-\\]+$"}, r'"A\\b"'),
        ({"patternProperties": {'^[^"]+$': {}}, "additionalProperties": False}, r'{"\"":1}'),
        ({"properties": {"a": {"type": "integer"}}, "required": ["a"]}, r'{"a":1,"\u0061":"x"}'),
        ({"type": "integer", "maximum": 2**63 - 1, "minimum": -(2**63)}, str(2**63)),
    ],
)
def test_a_model_that_is_sure_of_an_invalid_reply_does_not_get_it(schema, text):
    tokenizer = byte_tokenizer()
    ids = [*tokenizer.encode(text), tokenizer.end_id]
    lm = speaker(reciting(ids, len(tokenizer) + 1))
    out = lm.generate([0], response_format=wrapped(schema), max_tokens=len(ids), temperature=0)
    assert out.text.startswith(text[:2]) and not out.text.startswith(text)


def test_a_reply_that_is_complete_at_its_limit_has_stopped():
    options = {"response_format": wrapped({"const": {"minProperties": 2}}), "seed": 1}
    whole = babbler().generate("a", **options)
    for spare, reason in {0: "stop", -1: "length"}.items():
        limit = len(whole.token_ids) + spare
        assert babbler().generate("a", max_tokens=limit, **options).finish_reason == reason


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": "json"}, "unknown response_format type 'json'"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "no field 'schema'"),
        ({"response_format": {"type": "json_schema"}}, "json_schema must be a mapping"),
        ({"response_format": wrapped({"type": "text"})}, "Invalid type: text"),
        ({"response_format": wrapped({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": wrapped({"$ref": "#"})}, "no text can continue it"),
        ({"response_format": wrapped({"$ref": "http://127.0.0.1:9/a"})}, "cannot be enforced"),
        ({"response_format": wrapped({"const": {1, 2}})}, "not JSON"),
        ({"response_format": wrapped({"enum": [2**53 + 1]})}, "too large"),
        ({"response_format": wrapped({"minimum": 2**53 + 1})}, "too large"),
        ({"response_format": wrapped({"minProperties": 2})}, "minProperties"),
        ({"response_format": wrapped({"x-guidance": {"lenient": True}})}, "x-guidance"),
        ({"response_format": wrapped(nested(500))}, "depth is more than 64"),
        ({"response_format": wrapped({"anyOf": [{}] * 1000})}, "more than 1000 objects"),
        ({"response_format": "json_object", "stop": "}"}, "stop cannot go with"),
        ({"response_format": "json_object", "ignore_eos": True}, "ignore_eos cannot go with"),
    ],
)
def test_what_cannot_be_guaranteed_is_refused(options, message):
    with pytest.raises(MercuryError, match=message) as raised:
        babbler().generate("a", **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("link", [{}, {"type": "integer"}])
def test_the_longest_chain_of_references_fits_a_threads_stack(link):
    count = MAX_OBJECTS - 3
    links = {f"n{i}": {"$ref": f"#/$defs/n{i + 1}", **link} for i in range(count)}
    form = wrapped({"$defs": {**links, f"n{count}": {"const": 7}}, "$ref": "#/$defs/n0"})
    texts = []
    work = lambda: texts.append(babbler().generate("a", response_format=form).text)  # noqa: E731
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert texts == ["7"]


def test_a_checkpoints_defaults_give_way():
    lm = babbler()
    lm.prefer({"stop": '"', "revision": 0.3, "refinement_steps": 8})
    assert lm.generate("a", response_format=wrapped({"const": "a"})).text == '"a"'


def test_on_the_command_line(export, tmp_path, capsys):
    schema = record(a={"const": None}, b={"const": "${x}"})
    (tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    options = [f"checkpoint={export}", "max_tokens=96", "temperature=0"]
    for form in (tmp_path / "schema.json", json.dumps(schema), json.dumps(wrapped(schema))):
        mercury_cli("sample", *options, "--prompt", "a", f"response_format={form}")
        assert json.loads(capsys.readouterr().out) == {"a": None, "b": "${x}"}
    results, rows = evaluate(tmp_path / "e", *options, "limit=2", f"response_format={form}")
    assert results["settings"]["response_format"] == wrapped(schema)
    assert [json.loads(row["text"])["b"] for row in rows] == ["${x}"] * 2
    assert "is no file" in refusal("sample", *options, "prompt=a", "response_format=json")
    assert "not valid JSON" in refusal("sample", *options, "prompt=a", "response_format={a:1}")
