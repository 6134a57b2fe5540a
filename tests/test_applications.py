"""What applications ask of the server, through the real clients: tools, reasoning and the rest."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import inceptionai
import jsonschema
import openai
import pytest
import torch
from helpers import ROOT, byte_tokenizer, python
from schemas import SCHEMAS
from servers import CHAT, ask, babbler, serving
from test_tool_calls import (
    CITY,
    HELLO,
    TOOLS,
    as_arguments,
    random_chat_model,
    tokenizer_with,
    tool,
)

import mercury
from mercury.api.decisions import Question, decision_request, probabilities_of
from mercury.engine.request import GAP
from mercury_client import MercuryClient

QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?", "criteria": {"true": "today"}},
    "team": {"type": "choice", "criteria": {"billing": None, "support": {"for": "faults"}}},
    "mood": {
        "type": "score",
        "instructions": ["How angry?"],
        "criteria": ["calm", "cross", "wild"],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random model that reasons if it is given the variable `think`."""
    tokenizer = tokenizer_with("tagged")
    tokenizer._backend.chat_template = (
        tokenizer._backend.chat_template.replace(
            "{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"
        )
        + "{{ '<think>' if think and add_generation_prompt }}"
    )
    path = tmp_path_factory.mktemp("applications") / "model"
    random_chat_model(tokenizer).save(path)
    return path


@pytest.fixture(scope="module")
def lm(folder):
    return mercury.load(folder)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as running:
        yield running


@pytest.fixture(scope="module")
def clients(server):
    settings = {"api_key": "unused", "max_retries": 0}
    return {
        "openai": openai.OpenAI(base_url=f"{server.url}/v1", **settings),
        "inception": inceptionai.Inception(base_url=server.url, **settings),
    }


@pytest.mark.parametrize("name", ["openai", "inception"])
def test_calls_and_reasoning_come_whole_and_streamed_and_go_back(clients, lm, name):
    create = clients[name].chat.completions.create
    extra = {"chat_template_kwargs": {"think": True}, "max_reasoning_tokens": 9}
    tools = {"tools": TOOLS[:1], "tool_choice": "required"}
    seed = next(
        n for n in range(99) if len(lm.generate(HELLO, **tools, **extra, seed=n).tool_calls) == 2
    )
    call = ask(**tools, extra_body=extra | {"seed": seed})
    wanted, answer = lm.generate(HELLO, **tools, **extra, seed=seed), create(**call)
    message, details = answer.choices[0].message, answer.usage.completion_tokens_details
    assert (answer.choices[0].finish_reason, message.content) == ("tool_calls", None)
    assert [
        (x.function.name, x.function.arguments) for x in message.tool_calls
    ] == wanted.tool_calls
    assert message.reasoning_content == wanted.reasoning_content != ""
    assert details.reasoning_tokens == wanted.reasoning_tokens > 0
    assert len({x.id for x in message.tool_calls}) == 2

    reasoning, calls = "", {}
    for chunk in create(**call, stream=True):
        delta = chunk.choices[0].delta
        reasoning += getattr(delta, "reasoning_content", "")
        for piece in delta.tool_calls or ():
            assert (piece.id is None) == (piece.index in calls) and not delta.content
            calls.setdefault(piece.index, [piece.function.name, ""])[1] += piece.function.arguments
    assert (reasoning, chunk.choices[0].finish_reason) == (wanted.reasoning_content, "tool_calls")
    assert list(map(tuple, calls.values())) == wanted.tool_calls

    results = [{"role": "tool", "tool_call_id": x.id, "content": "7"} for x in message.tool_calls]
    messages = [*HELLO, message.to_dict(), *results]
    usage = create(model="a", messages=messages, tools=TOOLS, max_tokens=1).usage
    prompt = lm.request(messages, lm.options(tools=TOOLS)).prompt
    assert usage.prompt_tokens == len(prompt)
    assert wanted.reasoning_content in lm.tokenizer.decode(prompt)


def test_our_client_returns_the_calls_whole_and_streamed(server, lm):
    options = {"tools": TOOLS[:1], "tool_choice": "required"}
    replies = ((seed, lm.generate(HELLO, **options, seed=seed)) for seed in range(99))
    options["seed"], wanted = next(x for x in replies if len(x[1].tool_calls) == 2)
    client = MercuryClient(base_url=server.url)
    streams = [list(client.stream(HELLO, diffusing=x, **options)) for x in (False, True)]
    for response in client.generate(HELLO, **options), *(x[-1].result for x in streams):
        assert [(x.name, x.arguments) for x in response.tool_calls] == wanted.tool_calls
        assert len({x.id for x in response.tool_calls} - {""}) == 2
    assert client.generate(HELLO, max_tokens=1).tool_calls == ()


def test_openais_helper_assembles_a_stream(clients):
    named = {"type": "function", "function": {"name": "get"}}
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    with clients["openai"].chat.completions.stream(**ask(tools=[strict], tool_choice=named)) as x:
        message = x.get_final_completion().choices[0].message
    jsonschema.validate(message.tool_calls[0].function.parsed_arguments, CITY)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "7"}
    again = {"model": "a", "messages": [*HELLO, message, result], "max_tokens": 1}
    assert clients["openai"].chat.completions.create(**again).choices


@pytest.mark.slow
def test_200_forced_calls_over_ten_schemas_are_valid(clients):
    def check(seed):
        schema = as_arguments(SCHEMAS[seed % 10])
        named = {"type": "function", "function": {"name": "f"}}
        call = ask(tools=[tool("f", schema)], tool_choice=named, seed=seed)
        (choice,) = clients["openai"].chat.completions.create(**call).choices
        assert choice.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), schema)

    with ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(check, range(200)))) == 200


def test_the_default_requests_of_open_webui_and_continue(server):
    search = {"query": {"type": "string"}, "count": {"type": "integer", "default": 5}}
    search["after"] = {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "When."}
    tools = [tool("search_notes", {"type": "object", "properties": search, "required": ["query"]})]
    tools.append(tool("get_current_timestamp", {"type": "object", "properties": {}}))
    open_webui = ask(tools=tools, stream=True, max_tokens=9)
    continue_ = ask(nextEdit=False, presence_penalty=1.5, stop=["<|endoftext|>"], max_tokens=9)
    for body in (open_webui, continue_, continue_ | {"tools": tools, "tool_choice": "auto"}):
        status, text = server.call(CHAT, body)
        assert status == 200 and '"error"' not in str(text)


def test_a_chats_logprobs_whole_and_streamed(clients, lm):
    create = clients["openai"].chat.completions.create
    call = ask(logprobs=True, top_logprobs=3, seed=0, max_tokens=40, stop="zz")
    wanted = lm.generate(HELLO, logprobs=3, seed=0, max_tokens=40, stop="zz")
    entries = create(**call).choices[0].logprobs.content
    assert [x.logprob for x in entries] == pytest.approx(
        [x.logprob for x in wanted.logprobs], abs=1e-3
    )
    assert {len(x.top_logprobs) for x in entries} == {3}
    ordinary = [x for x in entries if not x.token.startswith("<|")]
    assert bytes(byte for x in ordinary for byte in x.bytes).decode(errors="replace") == wanted.text
    streamed = [chunk.choices[0].logprobs for chunk in create(**call, stream=True)]
    assert [x.bytes for part in streamed if part for x in part.content] == [
        x.bytes for x in entries
    ]
    assert create(**ask(logprobs=False, max_tokens=1)).choices[0].logprobs is None


def test_echo_scores_the_prompt(clients, lm):
    create = clients["openai"].completions.create
    prompts = [lm.tokenizer.encode(text) for text in ("hello there " * 90, "h", "a b c")]
    for max_tokens in (0, 2):
        call = {"model": "a", "prompt": prompts, "max_tokens": max_tokens, "n": 2, "seed": 0}
        answer = create(**call, echo=True, logprobs=1, extra_body={"min_tokens": max_tokens})
        assert answer.usage.completion_tokens == 6 * max_tokens
        for choice in answer.choices:
            ids, found = prompts[choice.index // 2], choice.logprobs
            assert choice.text.startswith(lm.tokenizer.decode(ids))
            assert len(found.tokens) == len(found.text_offset) == len(ids) + max_tokens
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            total = sum(found.token_logprobs[1 : len(ids)])
            assert total == pytest.approx(lm.score(ids[:1], ids[1:]), abs=1e-2)
    ending = {str(lm.tokenizer.end_id): 100}
    found = create(model="a", prompt="hi", echo=True, logprobs=1, max_tokens=1, logit_bias=ending)
    assert found.choices[0].logprobs.tokens[:3] == ["<|endoftext|>", "h", "i"]
    assert found.choices[0].logprobs.text_offset == [0, 0, 1, 2]
    assert create(model="a", prompt="hi", echo=True, max_tokens=0).choices[0].text == "hi"


@pytest.mark.slow
def test_lm_eval_scores_through_the_server_as_it_does_locally(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    lm = babbler(chat=False)
    lm.config = type(lm.config)(**vars(lm.config) | {"start_token": False})
    lm.save(tmp_path / "model")
    greedy = lm.generate("hello", sampler="autoregressive", temperature=0, max_tokens=1).text
    pairs = [("hello", " world"), ("a b", " c d e"), ("hello", greedy)]
    requests = [Instance("loglikelihood", {}, pair, n) for n, pair in enumerate(pairs)]
    wanted = mercury.HarnessModel(str(tmp_path / "model"), device="cpu").loglikelihood(requests)
    with serving(tmp_path / "model") as running:
        url, name = f"{running.url}/v1/completions", str(tmp_path / "model")
        found = LocalCompletionsAPI(base_url=url, model=name, batch_size=2).loglikelihood(requests)
    assert [x[0] for x in found] == pytest.approx([x[0] for x in wanted], abs=1e-3)
    assert [x[1] for x in found] == [x[1] for x in wanted]


def test_an_edit_is_a_chat_of_one_message(clients, lm):
    text = "<|code_to_edit|>\nx = <|cursor|>\n<|/code_to_edit|>"
    call = ask(text, temperature=0, max_tokens=8, presence_penalty=1)
    answer = clients["inception"].edit.completions.create(**call)
    wanted = lm.generate(text, temperature=0, max_tokens=8, presence_penalty=1)
    assert (answer.object, answer.choices[0].message.content) == ("edit.completion", wanted.text)
    assert clients["inception"].models.list_edit().data


def test_eight_decisions_take_one_pass(clients, server):
    questions = QUESTIONS | {f"q{n}": {"type": "noul"} for n in range(5)}
    before = server.metric("mercury_forward_passes_total")
    decision = clients["inception"].decisions.create(model="a", state={"a": 1}, questions=questions)
    assert (decision.usage.forward_passes, decision.usage.output_tokens) == (1, 8)
    # The prompt is long, and so is read in chunks.
    chunks = decision.usage.input_tokens // 128
    assert server.metric("mercury_forward_passes_total") - before <= 1 + chunks
    urgent, team, mood = (decision.answers[name] for name in QUESTIONS)
    assert 0 < urgent.noul < 1 and team.probabilities[team.choice] >= 0.5
    assert sum(mood.probabilities.values()) == pytest.approx(1) and 0 <= mood.confidence <= 1
    assert mood.score == pytest.approx(mood.probabilities["1"] + 2 * mood.probabilities["2"])
    assert mood.legend == {"0": "calm", "1": "cross", "2": "wild"}


@pytest.mark.parametrize("kind", ["causal", "whole sequence", "blocks", "uniform"])
def test_a_decision_is_the_probability_of_its_label(kind):
    objectives = {"causal": {"score_entropy_weight": 0}, "whole sequence": {"whole_sequence": True}}
    lm = babbler(1024, "uniform" if kind == "uniform" else "absorbing", **objectives.get(kind, {}))
    questions = [Question("a?", "xyz"), Question("b?", "xy", is_yes_or_no=True), Question("c", "x")]
    request = decision_request(lm, "state", questions)
    (reply,) = lm.run([request], 1)
    found = probabilities_of(reply)
    assert reply.forward_passes == (3 if kind == "causal" else 1) and found[2] == [1]
    assert all(x in (y, GAP) for x, y in zip(request.template, reply.token_ids, strict=True))
    assert all(math.isclose(sum(values), 1) for values in found)
    if kind in ("causal", "whole sequence"):
        masked = [len(byte_tokenizer()) if x == GAP else x for x in request.template]
        logits = lm.logits([*request.prompt, *(reply.token_ids if kind == "causal" else masked)])[0]
        first_row = len(request.prompt) - (kind == "causal")
        for (index, labels), values in zip(request.choices.items(), found, strict=True):
            wanted = logits[first_row + index, labels].softmax(0)
            assert torch.allclose(torch.tensor(values), wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (CHAT, ask(top_logprobs=2), "top_logprobs needs logprobs"),
        (CHAT, ask(echo=True), "echo is not supported"),
        ("/v1/completions", {"prompt": "a", "tools": TOOLS}, "tools needs a prompt of chat"),
        ("/v1/completions", {"prompt": "a", "echo": True, "stream": True}, "echo cannot go with"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "max_tokens must be at least 1"),
        ("/v1/edit/completions", {"messages": HELLO * 2}, "one message from the user"),
        ("/v1/decisions", {"questions": QUESTIONS}, "state is required"),
        ("/v1/decisions", {"state": "", "questions": {}}, "questions must have 1 to 128"),
        ("/v1/decisions", {"state": "", "questions": {"a": {"type": "x"}}}, "questions.a.type"),
        ("/v1/decisions", {"state": "", "questions": {"a": {"type": "score"}}}, "a.criteria must"),
        ("/v1/decisions", {"state": [{"type": "image_url"}], "questions": QUESTIONS}, "images"),
        ("/v1/decisions", {"state": "a " * 9000, "questions": QUESTIONS}, "too long"),
        (
            "/v1/decisions",
            {"state": "", "questions": {"a": {"type": "score", "criteria": ["x"] * 99}}},
            "at most 52 options",
        ),
    ],
)
def test_a_bad_call_is_named(server, route, body, message):
    status, answer = server.call(route, body)
    assert status == 400 and message in answer["error"]["message"]


@pytest.mark.slow
@pytest.mark.long
def test_a_model_trained_on_tool_conversations_runs_an_applications_loop(tmp_path):
    done = python(ROOT / "examples/tool_calls.py", tmp_path, timeout=1800)
    scores = [int(line.split()[1]) for line in done.stdout.splitlines() if "unseen conv" in line]
    assert len(scores) == 2 and min(scores) >= 90
