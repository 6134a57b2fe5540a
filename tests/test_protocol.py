"""Request bodies, with no server."""

import dataclasses

import pytest

from mercury import MercuryError, registry
from mercury.serving.protocol import (
    ChatCompletionBody,
    CompletionBody,
    FillInBody,
    SamplingParameters,
    refuse_conflicting_options,
)

HELLO = {"role": "user", "content": "hello"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"messages": [HELLO, {"role": "user"}]}, "messages[1].content is required"),
        ({"messages": [HELLO | {"content": 3}]}, "messages[0].content must be text, got 3"),
        (
            {"messages": [HELLO | {"content": [{"type": "text", "text": 3}]}]},
            "messages[0].content[0].text must be text, got 3",
        ),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function is required",
        ),
        ({"n": True}, "n must be a whole number, got True"),
        ({"max_completion_tokens": 0}, "max_completion_tokens must be at least 1, got 0"),
        ({"stream_options": []}, "stream_options must be a mapping, got []"),
        ({"stream_options": {"include_usage": True}}, "stream_options needs stream to be true"),
        ({"stream": True, "stream_options": {"a": 1}}, "stream_options.a is not supported"),
        ({"straem": True}, "unknown parameter 'straem'; did you mean 'stream'?"),
    ],
)
def test_an_error_gives_the_path_to_the_value(values, message):
    with pytest.raises(MercuryError) as raised:
        ChatCompletionBody.parse({"messages": [HELLO]} | values)
    assert str(raised.value) == message


def test_the_apis_spellings_become_decoding_options():
    sent = {"prompt": [[1], "a"], "max_tokens": 9, "max_completion_tokens": 5, "seed": -1}
    body = FillInBody.parse(sent | {"reasoning_effort": "low", "best_of": 1, "user": "a"})
    assert body.prompts() == [[1], "a"]
    wanted = {"suffix": "", "max_tokens": 5, "seed": 2**64 - 1, "refinement_steps": 2}
    assert body.options() == wanted


def test_a_plugin_samplers_options_are_parameters(monkeypatch):
    def add_sampler(*names):
        cls = dataclasses.make_dataclass("Mine", [(name, int, 1) for name in names])
        registry.Registry("sampler").add("mine", cls, "my_plugin")

    monkeypatch.setattr(registry, "_REGISTRIES", {})
    add_sampler("patience", "best_of")
    refuse_conflicting_options()
    options = {"sampler": "mine", "patience": 3, "best_of": 5}
    assert CompletionBody.parse({"prompt": "a", **options}).options() == options
    assert SamplingParameters.parse(options).options() == options
    add_sampler("n")
    with pytest.raises(MercuryError, match="option 'n', and the server's API already uses"):
        refuse_conflicting_options()
