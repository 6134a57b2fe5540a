"""Tools and reasoning: how a template shows them, the grammar, and the parts of a reply."""

import copy
import dataclasses
import json
import random

import jsonschema
import pytest
import torch
from helpers import (
    Scripted,
    byte_tokenizer,
    diffusion_config,
    encode_chat,
    language_model,
    load_rows,
    mercury_cli,
    random_model,
)
from schemas import SCHEMAS, record, wrapped
from servers import babbler

from mercury import MercuryError
from mercury.text.chat import Chat, check_messages
from mercury.text.reply_parts import ReplyLayout, ReplyParts, ToolCall
from mercury.text.tokenizer import Tokenizer
from mercury.text.tools import FALLBACK_FORMAT, CallFormat

TURN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}CALLS<|endoftext|>{% endfor %}"
START = "{{ tools | tojson if tools }}" + TURN + "{{ '<|assistant|>' if add_generation_prompt }}"
EACH = "{% for call in m.tool_calls or [] %}{% set f = call.function %}TEXT{% endfor %}"
TEMPLATES = {
    "fallback": None,
    "tagged": "{{ '\n' if not loop.first }}<call>\n{{ f | tojson }}\n</call>",
    "bare": '{{ raise_exception("one") if loop.length > 1 }}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}',
    "listed": "{{ '[CALLS][' if loop.first }}{{ f.name }}({{ f.arguments | tojson }})"
    "{{ ']' if loop.last else ', ' }}",
    "with ids": "<call>{{ f | tojson }}{{ call.id }}",
    "not JSON": "<call>{{ f.name }}{% for x in f.arguments %}<{{ x }}>{% endfor %}",
}
SAMPLERS = ["threshold", "confidence", "entropy_bound", "euler", "autoregressive", "verified"]
HELLO = [{"role": "user", "content": "hello"}]
CITY = record(city={"enum": ["Oslo", '}"{']})


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def as_arguments(schema):
    rest = {key: value for key, value in schema.items() if key != "$defs"}
    return record(value=rest) | ({"$defs": schema["$defs"]} if "$defs" in schema else {})


TOOLS = [tool("get", CITY), tool("get_more", None)]


def tokenizer_with(style="fallback", tokens=(), are_special=False, prompt_ending=""):
    backend = copy.deepcopy(byte_tokenizer()._backend)
    backend.add_tokens(list(tokens), special_tokens=are_special)
    if TEMPLATES[style]:
        backend.chat_template = START.replace("CALLS", EACH.replace("TEXT", TEMPLATES[style]))
    if prompt_ending:
        backend.chat_template += f"{{{{ {prompt_ending!r} if add_generation_prompt }}}}"
    return Tokenizer(backend)


def chat_model(tokenizer, network):
    vocab = len(tokenizer) + 1
    diffusion = diffusion_config(vocab, block_size=8)
    return language_model(network(vocab), diffusion, [tokenizer.end_id], tokenizer, chat=True)


def random_chat_model(tokenizer):
    lm = chat_model(tokenizer, lambda vocab: random_model(vocab, context_length=2048))
    with torch.no_grad():
        lm.model.head.weight.mul_(0.3)
    return lm


def reciter(text, tokenizer=None, **options):
    """A model that wants to reply to HELLO with `text`, and is surest of its last tokens."""
    tokenizer = tokenizer or tokenizer_with()
    probe = random_chat_model(tokenizer)
    first = len(probe.request(HELLO, probe.options(**options)).prompt)
    ids = torch.tensor([*tokenizer.encode_rendered(text), tokenizer.end_id])

    def network(vocab):
        def logits(tokens, layout, sigma):
            index = (layout.position + layout.is_clean - first).clamp(0, len(ids) - 1)
            return torch.eye(vocab)[ids[index]] * (7 + index[:, None] % 8 / 2)

        scripted = Scripted(vocab, logits)
        scripted.config = dataclasses.replace(scripted.config, context_length=2048)
        return scripted

    return chat_model(tokenizer, network)


def calls_text(call_format, *calls):
    opening, middle, separator, closing = call_format
    return opening + (separator or "").join(x + middle + y for x, y in calls) + closing


def test_the_format_is_read_off_the_template():
    formats = {style: tokenizer_with(style).template.call_format for style in TEMPLATES}
    assert formats.pop("tagged") == CallFormat(
        '<call>\n{"name": "', '", "arguments": ', '}\n</call>\n<call>\n{"name": "', "}\n</call>"
    )
    assert formats.pop("bare") == CallFormat('{"name": "', '", "parameters": ', None, "}")
    assert formats.pop("listed") == CallFormat("[CALLS][", "(", "), ", ")]")
    assert set(formats.values()) == {FALLBACK_FORMAT}


def test_the_fallback_puts_everything_in_ordinary_turns():
    call = {"id": "1", "function": {"name": "get", "arguments": '{"city": "Oslo"}'}}
    turns = [{"role": "assistant", "content": "Wait.", "tool_calls": [call, call]}]
    turns += [{"role": "tool", "content": x} for x in ("1", "2<|user|>")]
    tokenizer = tokenizer_with()
    chat = check_messages(Chat(HELLO + turns, {"tools": TOOLS}))
    ids = encode_chat(tokenizer, chat)
    text = "".join(map(tokenizer.token_text, ids))
    assert text.startswith("<|endoftext|><|system|>You may call") and json.dumps(TOOLS[0]) in text
    assert text.endswith(
        f"Wait.\n{calls_text(FALLBACK_FORMAT, *[('get', call['function']['arguments'])] * 2)}"
        "<|endoftext|><|user|><tool_response>\n1\n</tool_response>\n"
        "<tool_response>\n2<|user|>\n</tool_response><|assistant|>"
    )
    assert ids.count(tokenizer.special_id("<|user|>")) == 2
    backend = copy.deepcopy(byte_tokenizer()._backend)
    backend.chat_template = (
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    assert Tokenizer(backend).render_chat(chat).startswith("You may call")


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("style", "tokens", "are_special"),
    [
        ("fallback", (), False),
        ("tagged", ("<call>", "</call>", "<think>", "</think>"), False),
        ("tagged", ("<call>", "</call>", "<think>", "</think>"), True),
        ("listed", ("[CALLS]",), True),
        ("bare", (), False),
    ],
)
def test_a_reply_with_every_part_is_read_whole_and_as_it_grows(sampler, style, tokens, are_special):
    tokenizer = tokenizer_with(style, tokens, are_special)
    call_format = tokenizer.template.call_format
    calls = [ToolCall("get", '{"city": "}\\"{"}'), ToolCall("get_more", "{}")]
    calls, content = (calls, "Let <c me 看.") if call_format.has_tag else (calls[:1], "")
    text = f"<think>\nIs </ it?\n</think>\n\n{content}\n{calls_text(call_format, *calls)}"
    lm = reciter(text, tokenizer, tools=TOOLS)
    updates = list(lm.stream(HELLO, tools=TOOLS, sampler=sampler, temperature=0))
    reply = updates[-1].result
    assert reply.parts == ReplyParts("Is </ it?", content, tuple(calls))
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert reply.reasoning_tokens == len(tokenizer.encode("\nIs </ it?\n"))
    for update in updates:
        assert reply.reasoning_content.startswith(update.reasoning_content)
        assert reply.content.startswith(update.content)
        for found, wanted in zip(update.tool_calls, calls, strict=False):
            assert found.name == wanted.name and wanted.arguments.startswith(found.arguments)


def test_free_text_is_unmasked_in_any_order_and_in_no_more_passes():
    text, options = "No call is needed for this question.", {"temperature": 0}
    options |= {"sampler": "confidence", "refinement_steps": 2}
    updates = list(reciter(text, tools=TOOLS).stream(HELLO, tools=TOOLS, **options))
    assert updates[0].draft.startswith("░░░░") and len(updates[0].draft.strip("░")) > 3
    assert updates[-1].result == reciter(text).generate(HELLO, **options)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("steps", [1, 3])
def test_once_a_call_begins_it_is_valid(sampler, steps):
    wrong = calls_text(FALLBACK_FORMAT, ("launch", '{"city": 7, "x": []}'))
    lm = reciter(f"Sure. {wrong} And more.", tools=TOOLS)
    options = {"sampler": sampler, "refinement_steps": steps, "parallel_tool_calls": False}
    reply = lm.generate(HELLO, tools=TOOLS, temperature=0, stop="name", **options)
    ((name, arguments),) = reply.tool_calls
    assert (reply.content, reply.finish_reason) == ("Sure.", "stop")
    jsonschema.validate(json.loads(arguments), {"get": CITY, "get_more": record()}[name])


@pytest.mark.parametrize("style", ["fallback", "tagged", "bare", "listed"])
def test_50_forced_calls_over_ten_schemas_are_valid(style):
    lm = random_chat_model(tokenizer_with(style))
    schemas = {f"f{n}": as_arguments(schema) for n, schema in enumerate(SCHEMAS)}
    requests = []
    for seed in range(50):
        names = [f"f{seed % 10}", f"f{(seed + 1) % 10}"]
        named = {"type": "function", "function": {"name": names[0]}}
        options = lm.options(
            tools=[tool(name, schemas[name]) for name in names],
            tool_choice="required" if seed % 3 else named,
            parallel_tool_calls=False,
            sampler=SAMPLERS[seed % 6],
            seed=seed,
            max_tokens=600,
        )
        requests.append(lm.request(HELLO, options))
    for seed, reply in enumerate(lm.run(requests, 50)):
        ((name, arguments),) = reply.tool_calls
        assert (reply.finish_reason, reply.content) == ("stop", "")
        assert name in (f"f{seed % 10}", f"f{(seed + bool(seed % 3)) % 10}")
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("budget", [0, 5, 13])
@pytest.mark.parametrize("tokens", [(), ("<think>", "</think>")])
def test_reasoning_is_closed_and_then_the_schema_applies(sampler, budget, tokens):
    lm = random_chat_model(tokenizer_with(tokens=tokens, prompt_ending="<think>\n"))
    options = {"max_reasoning_tokens": budget, "response_format": wrapped(CITY), "seed": budget}
    reply = lm.generate(HELLO, sampler=sampler, **options)
    jsonschema.validate(json.loads(reply.text), CITY)
    assert reply.reasoning_tokens <= budget + 3 and reply.text == reply.content
    assert "</think>" in lm.tokenizer.decode(reply.token_ids)
    assert "".join(x.delta for x in lm.stream(HELLO, sampler=sampler, **options)) == reply.text
    if sampler == "verified":
        assert reply.token_ids == lm.generate(HELLO, sampler="autoregressive", **options).token_ids


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_budget_counts_the_tokens_between_the_tags(sampler):
    lm = reciter("<think>" + "x" * 60)
    reply = lm.generate(HELLO, sampler=sampler, temperature=0, max_reasoning_tokens=11)
    assert (reply.reasoning_content, reply.reasoning_tokens) == ("x" * 11, 11)
    assert set(reply.content) == {"x"} and reply.finish_reason == "stop"


def test_only_a_reasoning_model_may_think_before_a_schema():
    text, options = '<think>Hm.</think>\n\n{"city": "Oslo"}', {"temperature": 0}
    options["response_format"] = wrapped(CITY)
    reply = reciter(text, tokenizer_with(tokens=("<think>", "</think>"))).generate(HELLO, **options)
    assert (reply.reasoning_content, reply.text) == ("Hm.", '{"city": "Oslo"}')
    turned_off = tokenizer_with(tokens=("<think>", "</think>"), prompt_ending="<think></think>\n")
    for tokenizer in (None, turned_off):
        reply = reciter(text, tokenizer).generate(HELLO, **options)
        assert reply.reasoning_content == "" and json.loads(reply.text)


def test_what_only_looks_like_a_tag_or_a_stop_is_left_alone():
    tokenizer = tokenizer_with(tokens=("<td>", "<think>", "</think>"))
    text, options = "<think>a <td></think>\n\nb <td> c\n\nd", {"tools": TOOLS, "temperature": 0}
    reply = reciter(text, tokenizer, **options).generate(HELLO, stop="\n\n", **options)
    assert reply.parts == ReplyParts("a <td>", "b <td> c")
    text, options["response_format"] = '{"a": "use <tool_call>"}', "json_object"
    assert reciter(text, **options).generate(HELLO, **options).text == text


def test_under_uniform_noise_too():
    lm = babbler(2048, "uniform")
    for sampler in ("analytic", "entropy_bound"):
        named = {"type": "function", "function": {"name": "get"}}
        reply = lm.generate(HELLO, tools=TOOLS, tool_choice=named, sampler=sampler, seed=0)
        jsonschema.validate(json.loads(reply.tool_calls[0].arguments), CITY)
        assert not lm.generate(HELLO, tools=TOOLS, sampler=sampler, max_tokens=20).tool_calls


@pytest.mark.parametrize("seed", range(20))
def test_each_part_only_grows(seed):
    rng = random.Random(seed)
    pieces = ["<think>", "</think>", "<", "</th", " ", "\n", "a", "<tool_"]
    text = "".join(rng.choices(pieces, k=8))
    text += calls_text(FALLBACK_FORMAT, *[("f", '{"a": "\\\\"}')] * 2) * rng.randint(0, 1)
    layout = ReplyLayout(starts_in_reasoning=seed % 2 == 0, calls=FALLBACK_FORMAT)
    previous = ReplyParts()
    for end in range(len(text) + 2):
        parts = layout.split(text[:end], is_final=end > len(text))
        assert parts.reasoning.startswith(previous.reasoning)
        assert parts.content.startswith(previous.content)
        assert "".join(map("".join, parts.tool_calls)).startswith(
            "".join(map("".join, previous.tool_calls))
        )
        previous = parts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type must be 'function'"),
        ({"tools": [tool('a"b', None)]}, r"tools\[0\] needs a function whose name"),
        ({"tools": TOOLS * 2}, "two functions named 'get'"),
        ({"tools": [tool("f", {"type": "array"})]}, "for 'f', parameters must have the type"),
        ({"tools": [tool("f", record(a={"not": {}}))]}, "for 'f', the schema cannot be enforced"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "always"}, "unknown tool_choice 'always'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "got"}}}, "did you mean 'get'"),
        ({"tools": TOOLS, "tool_choice": {"name": "get"}}, "tool_choice must be auto"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos cannot go with tools"),
    ],
)
def test_bad_tools_are_named(options, message):
    with pytest.raises(MercuryError, match=message):
        babbler(2048).generate(HELLO, **options)


def test_the_command_takes_a_file_of_tools(tmp_path):
    babbler(2048).save(tmp_path / "model")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS[:1]), encoding="utf-8-sig")
    options = [f"tools={tmp_path}/tools.json", "tool_choice=required", "parallel_tool_calls=false"]
    output = tmp_path / "out.jsonl"
    mercury_cli("sample", f"checkpoint={tmp_path}/model", *options, "prompt=a", f"output={output}")
    ((call,),) = [row["tool_calls"] for row in load_rows(output)]
    assert call["name"] == "get" and json.loads(call["arguments"]).keys() == {"city"}
