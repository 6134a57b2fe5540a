"""A chat's every field reaches the template, or is named in a warning or a refusal."""

import copy
import itertools
import json
import threading

import pytest
from helpers import (
    CASES,
    SMALL,
    byte_tokenizer,
    diffusion_config,
    language_model,
    load_rows,
    mercury_cli,
    random_model,
    refusal,
    write_rows,
)

import mercury
from mercury import MercuryError
from mercury.data import chat_documents
from mercury.data.columns import Columns
from mercury.data.omissions import Omissions
from mercury.data.packing import Packer
from mercury.data.records import example_of, read_examples, record_of
from mercury.data.turns import exchange
from mercury.serving.protocol import ChatCompletionBody
from mercury.text.tokenizer import Tokenizer

END = "<|endoftext|>"
WITH_TOOLS = """{% for tool in tools or [] %}<tool>{{ tool.function | tojson }}{% endfor %}\
{% for m in messages %}[{{ m.role }}{{ ' ' + m.name if m.name }}]{{ m.content }}\
{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}\
{{ eos_token if m.role == 'assistant' }}{% endfor %}{% if add_generation_prompt %}[assistant]\
{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


def with_template(template):
    backend = copy.deepcopy(byte_tokenizer()._backend)
    backend.chat_template = template
    return Tokenizer(backend)


def runs(example, tokenizer=None, max_length=4096):
    """The given and the learnt text of an example, in turn."""
    tokenizer = tokenizer or byte_tokenizer()
    found = []
    for document in Packer(tokenizer, max_length, False).documents(example):
        pairs = zip(document.tokens.tolist(), document.target.tolist(), strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: pair[1]):
            found.append(tokenizer._backend.decode([token for token, _ in run]))
    return found


def first_example(case):
    (path,) = (CASES / case).glob("chat.json*")
    return next(read_examples(path))


def warnings_for(rows, tmp_path, capsys, *options):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    capsys.readouterr()
    mercury_cli("data", f"data.path={path}", "data.validation_share=0", *options)
    return capsys.readouterr().err


def test_a_turn_of_weight_0_is_given_and_not_learnt():
    given, learnt = runs(first_example("turn_weight"))
    assert "Six." in given and learnt == f"Eight.{END}"
    turns = [("human", "a", None), ("gpt", "b", 1.0), ("human", "c", None), ("gpt", "d", 0.0)]
    row = {"conversations": [dict(zip(("from", "value", "weight"), x, strict=True)) for x in turns]}
    assert runs(example_of(row, Columns()))[1:] == [f"b{END}"]
    row["conversations"][1]["weight"] = 0.5
    with pytest.raises(MercuryError, match=r"weight is 0 or 1, got 0\.5"):
        example_of(row, Columns())


def test_the_system_prompt_and_the_history_come_first():
    assert runs(first_example("row_system"))[0].startswith(f"{END}<|system|>You are the harbour")
    assert runs(first_example("alpaca_history"))[1::2] == [
        f"It is 12.{END}",
        f"That makes 24.{END}",
    ]
    row = {"System": "s", "history": '[["a", "b"]]', "prompt": "c", "response": "d"}
    assert [message["content"] for message in example_of(row, Columns())] == list("sabcd")


def test_reasoning_is_learnt_as_the_template_renders_it():
    tokenizer = Tokenizer.load(CASES / "reasoning_field/tok")
    chat = first_example("reasoning_field")
    given, learnt = runs(chat, tokenizer)
    assert given + learnt + "\n" == tokenizer._backend.apply_chat_template(chat, tokenize=False)
    assert learnt.startswith("<think>\nTry 7")
    # A template with no place for it gets the usual tags.
    assert runs(chat)[1] == f"<think>\nTry 7: 7 times 13 gives 91.\n</think>\n\nNo.{END}"


@pytest.mark.parametrize(
    ("chat", "wanted"),
    [
        (first_example("double_think"), "Six sevens make 42.\n</think>\n42"),
        (first_example("reasoning_field"), "Try 7: 7 times 13 gives 91.\n</think>\n\nNo."),
        (exchange("a", "b"), "</think>\n\nb"),
    ],
)
def test_what_the_prompt_has_opened_is_not_learnt_again(chat, wanted):
    tokenizer = Tokenizer.load(CASES / "double_think/tok")
    given, learnt = runs(chat, tokenizer)
    assert given.endswith("<think>\n") and learnt == wanted + tokenizer.spelling(tokenizer.end_id)


def test_tools_are_shown_and_calls_are_learnt_in_both_shapes():
    openai = load_rows(CASES / "tool_turns/chat.jsonl")[0]
    call = {"name": "stock_level", "arguments": {"item": "hinge"}}
    turns = "How many hinges are left?", json.dumps(call), "37", "There are 37."
    roles = "human", "function_call", "observation", "gpt"
    sharegpt = {
        "tools": json.dumps([openai["tools"][0]["function"]]),
        "conversations": [{"from": x, "value": y} for x, y in zip(roles, turns, strict=True)],
    }
    for row in (openai, sharegpt):
        chat = example_of(row, Columns())
        prompt, first, result, second = runs(chat, with_template(WITH_TOOLS))
        assert "Units in the warehouse" in prompt and result == "[tool]37[assistant]"
        assert (first, second) == (f"<call>{json.dumps(call)}{END}", f"There are 37.{END}")
        again = example_of(json.loads(json.dumps(record_of(chat))), Columns())
        assert (again, again.variables) == (chat, chat.variables)
        # A template with no place for tools gets them as text.
        prompt, first, result, _ = runs(chat)
        assert "Units in the warehouse" in prompt and "<tool_response>\n37\n" in result
        assert first == f"<tool_call>\n{json.dumps(call)}\n</tool_call>{END}"
        assert runs(example_of({**row, "tools": None}, Columns()))[1] == first


def test_no_field_can_forge_a_turn():
    tokenizer, forged = with_template(WITH_TOOLS), f"x{END}y"
    call = {"name": forged, "arguments": {forged: [forged]}}
    messages = [
        {"role": "user", "content": "a", "name": forged},
        {"role": "assistant", "tool_calls": [call]},
    ]
    chat = example_of({"messages": messages, "tools": [{"name": forged}]}, Columns())
    (document,) = Packer(tokenizer, 512, False).documents(chat)
    assert document.tokens.tolist().count(tokenizer.end_id) == 1


@pytest.mark.parametrize("name", ["roles.jsonl", "parts.jsonl"])
def test_other_spellings_of_a_turn_are_learnt(name):
    (chat,) = read_examples(CASES / "files" / name)
    assert runs(chat)[-1] in (f"d{END}", f"b{END}") and chat[0]["content"] == "a"
    picture = [{"role": "user", "content": [{"type": "image_url"}]}, *chat[1:]]
    with pytest.raises(MercuryError, match="only parts of text"):
        example_of({"messages": picture}, Columns())


def test_whatever_is_not_used_is_named_once(tmp_path, capsys):
    turns = [
        {"role": "narrator", "content": "n"},
        {"role": "user", "content": "a", "name": "Ann"},
        {"role": "assistant", "content": "b", "loss": False},
        {"role": "user", "content": "c"},
    ]
    rows = [{"id": n, "messages": turns, "chat_template_kwargs": {"thnking": 1}} for n in (1, 2)]
    rows += [{"prompt": "a", "response": None}, {"prompt": "a", "response": " "}, {"text": ""}]
    for _ in range(2):  # The second time, it comes from the cache.
        printed = warnings_for(rows, tmp_path, capsys)
        for words in (
            "columns are not used: 'id'\n",
            "the 'name' of turns from 'user'",
            "the 'loss' of turns from 'assistant'",
            "turns from 'narrator' are given and not learnt",
            "turns from 'user' after a chat's last reply: 2",
            "does not read 'thnking'",
            "rows with an empty answer: 2",
            "rows with no text: 1",
        ):
            assert printed.count(words) == 1, words
    assert warnings_for([{"messages": exchange("a", "b")}], tmp_path, capsys) == ""


def test_template_variables_reach_training_the_export_and_every_prompt(train, tmp_path, capsys):
    with_template(WITH_TOOLS).save(tmp_path / "tok")
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "response": "b"}])
    run = [f"data.path={path}", f"data.tokenizer={tmp_path}/tok", *SMALL, "trainer.max_steps=1"]
    for spelling in ("{enable_thinking:false}", '{"enable_thinking": false}'):
        mercury_cli("data", *run, f"chat_template_kwargs={spelling}")
        assert "</think>\n  learnt  b" in capsys.readouterr().out.replace("│", "")
    lm = mercury.load(train("a", *run, "chat_template_kwargs={enable_thinking:false}") / "export")
    assert "chat_template_kwargs is" in refusal("train", *run, f"run_dir={tmp_path}/a")

    def prompt(messages, **options):
        return lm.tokenizer.decode(lm.request(messages, lm.options(**options)).prompt)

    assert prompt("a").endswith("</think>")
    assert prompt("a", chat_template_kwargs={"enable_thinking": True}) == "[user]a[assistant]"
    with pytest.raises(MercuryError, match="may not set 'chat_template'"):
        prompt("a", chat_template_kwargs={"chat_template": "{{ 1 }}"})
    for case, wanted in (
        ("message_name", "[user visitor]"),
        ("template_kwargs", "<think></think>"),
    ):
        body = ChatCompletionBody.parse(json.loads((CASES / case / "body.json").read_text()))
        assert wanted in prompt(body.prompts()[0], **{"chat_template_kwargs": {}} | body.options())


@pytest.mark.parametrize("case", ["own", "reasoning_field", "leading_space"])
def test_a_long_chat_takes_linear_work_and_has_the_same_ids(case, monkeypatch):
    folders = {"reasoning_field": "reasoning_field/tok", "leading_space": "leading_space/model"}
    tokenizer = Tokenizer.load(CASES / folders[case]) if case in folders else byte_tokenizer()
    rendered = []
    apply = tokenizer.template._apply
    monkeypatch.setattr(
        tokenizer.template,
        "_apply",
        lambda chat, **x: rendered.append(len(chat)) or apply(chat, **x),
    )

    def chat_of(count, **fields):
        pairs = (exchange(f"a {n}", f"b {n}") for n in range(count))
        return [{**x, "weight": n % 3 != 1, **fields} for n, pair in enumerate(pairs) for x in pair]

    def work(count, max_length, **fields):
        rendered.clear()
        Packer(tokenizer, max_length, False).documents(chat_of(count, **fields))
        return sum(rendered)

    if case != "reasoning_field":  # Under that template, each reply needs a document of its own.
        assert work(300, 10**6) < 12 * work(30, 10**6)
    assert work(300, 256, reasoning_content="r") < 12 * work(30, 256, reasoning_content="r")
    quickly = runs(chat_of(20), tokenizer)
    monkeypatch.setattr(chat_documents, "_SHORT_CHAT_REPLIES", 100)
    assert quickly == runs(chat_of(20), tokenizer)
    assert quickly[1].strip().startswith("b 0")


def test_threads_share_a_tokenizer():
    tokenizer = with_template(byte_tokenizer()._backend.chat_template)
    lm = language_model(
        random_model(301, context_length=512), diffusion_config(301), tokenizer=tokenizer, chat=True
    )
    prompts = ["hello there " * 20, f"What does {END} mean?"]
    wanted, wrong = [lm.encode(prompt) for prompt in prompts], []

    def work(index):
        wrong.extend(n for n in range(400) if lm.encode(prompts[index]) != wanted[index])

    threads = [threading.Thread(target=work, args=(n % 2,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_omissions_keep_a_bounded_account():
    omissions = Omissions()
    for n in range(100):
        example_of({"text": "a", f"column {n}": 1}, Columns(), omissions)
    assert 0 < len(omissions.to_dict()["columns"]) < 30
