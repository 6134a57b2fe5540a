"""`mercury chat`, and a prompt that is piped to `mercury sample`."""

import io
import json
import sys

import pytest
from helpers import mercury_cli, refusal
from servers import babbler

import mercury
from mercury.cli import chat
from mercury.engine.engine import Engine

OPTIONS = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    babbler(512).save(folder := tmp_path_factory.mktemp("chat") / "babbler")
    return folder


@pytest.fixture
def type_in(monkeypatch):
    def install(data, is_terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(data.encode() if isinstance(data, str) else data))
        stdin.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stdin", stdin)

    return install


@pytest.fixture
def asked(monkeypatch):
    """The messages and the options of each reply."""
    calls, request = [], mercury.LanguageModel.request
    monkeypatch.setattr(
        mercury.LanguageModel, "request", lambda lm, *x: calls.append(x) or request(lm, *x)
    )
    return calls


def contents(call):
    return [message["content"] for message in call[0]]


def test_each_reply_is_that_of_the_whole_chat(folder, type_in, capsys):
    type_in('hello\n\n"""\n你好\n${there}\r\n"""\n/set refinement_steps=1\n//help\n/quit\nunread\n')
    mercury_cli("chat", folder, "--system", "Be brief, ${x}.", "temperature=0", "max_tokens=12")
    lm, messages, printed = (
        mercury.load(folder),
        [{"role": "system", "content": "Be brief, ${x}."}],
        "",
    )
    for text, steps in (("hello", 4), ("你好\n${there}", 4), ("/help", 1)):
        messages.append({"role": "user", "content": text})
        reply = lm.generate(messages, refinement_steps=steps, **OPTIONS).text
        messages.append({"role": "assistant", "content": reply})
        printed += f"{reply}\n"
    assert capsys.readouterr().out == printed


def test_its_commands_edit_the_chat(folder, type_in, asked, capsys):
    lines = ["a", "b", "/undo", "c", "/set seed=3 'stop=x, y\\n'", "/retry", "/system Be terse."]
    type_in("\n".join([*lines, "/clear", "/set seed=null stop=null", "d", "/options", "/help"]))
    mercury_cli("chat", folder, "max_tokens=4")
    assert [contents(call)[::2] for call in asked[:4]] == [
        ["a"],
        ["a", "b"],
        ["a", "c"],
        ["a", "c"],
    ]
    assert contents(asked[4]) == ["Be terse.", "d"]
    assert [(x.seed, x.stop) for _, x in asked[2:]] == [(None, ()), (3, ("x, y\n",)), (None, ())]
    printed = capsys.readouterr().out
    assert "max_tokens=4\n" in printed and "/retry" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/set temprature=1", "did you mean 'temperature'"),
        ("/set temperature=-1", "temperature must be"),
        ("/set temperature=1,2", "each with one value"),
        ("/set 'a", "name=value"),
        ("/set", "name=value"),
        ("/set response_format=.", "is no file"),
        ("/undo", "needs an earlier message"),
        ("/claer", "did you mean '/clear'"),
        ("x" * 600, "/undo and /clear make room"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_ends_a_script_and_not_a_conversation(
    folder, type_in, asked, capsys, line, message
):
    type_in(f"{line}\nhello\n")
    assert message in refusal("chat", folder, "max_tokens=4")
    type_in(f"{line}\nhello\n", is_terminal=True)
    mercury_cli("chat", folder, "max_tokens=4")
    assert message in capsys.readouterr().err and contents(asked[-1]) == ["hello"]
    assert asked[-1][1].temperature == 0.7


def test_ctrl_c_stops_the_reply_and_keeps_its_text(folder, asked, monkeypatch):
    lm, step, passes = mercury.load(folder), Engine.step, iter(range(1000))
    options = {**OPTIONS, "sampler": "autoregressive", "ignore_eos": True}
    wanted = lm.generate("a", **options | {"max_tokens": 5}).text

    def interrupted_once(engine):
        if next(passes) == 5:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted_once)
    conversation = chat.Conversation(lm, options, None)
    with pytest.raises(KeyboardInterrupt):
        conversation.take("a")
    conversation.take("b")
    assert contents(asked[-1]) == ["a", wanted, "b"] and next(passes) == 6 + 12


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("你好\nthere\n".encode(), []),
        ("你好\r\nthere\r\n".encode("utf-8-sig"), []),
        ("你好\r\nthere".encode("utf-16"), []),
        ("你好\nthere\n".encode("gb18030"), ["encoding=gb18030"]),
    ],
)
def test_sample_reads_a_piped_prompt(folder, type_in, tmp_path, data, options):
    type_in(data)
    output = tmp_path / "out.jsonl"
    mercury_cli("sample", f"checkpoint={folder}", "max_tokens=2", f"output={output}", *options)
    assert json.loads(output.read_text())["prompt"] == "你好\nthere"


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "give either --prompt"), (b"\xc4\xe3", "standard input is not UTF-8")],
)
def test_sample_refuses_a_pipe_without_text(folder, type_in, data, message):
    type_in(data)
    assert message in refusal("sample", f"checkpoint={folder}")
