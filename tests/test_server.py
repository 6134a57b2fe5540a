"""OpenAI's client, Inception's and ours, against a real server process."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import inceptionai
import jsonschema
import openai
import pydantic
import pytest
from helpers import OPENING_LINE, evaluate, mercury_cli, python, refusal
from prometheus_client.parser import text_string_to_metric_families
from schemas import SCHEMAS, wrapped
from servers import CHAT, ask, babbler, serving

import mercury
from mercury_client import APIError, MercuryClient

KEY = "your_key"
SNIPPET = """
from mercury_client import MercuryClient
client = MercuryClient(api_key="your_key")
response = client.generate(prompt="解释量子纠缠现象", max_tokens=1000, temperature=0.7, refinement_steps=4)
print(response.text)
import sys
assert response.completion_tokens and not {"torch", "numpy", "mercury"} & sys.modules.keys()
"""  # noqa: E501


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    babbler(512).save(folder := tmp_path_factory.mktemp("served") / "babbler")
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return mercury.load(folder)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, key=KEY) as server:
        yield server
        server.settle()
        assert server.log() == OPENING_LINE


@pytest.fixture
def theirs(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, _strict_response_validation=True)


@pytest.fixture
def inception(server):
    return inceptionai.Inception(base_url=server.url, api_key=KEY, _strict_response_validation=True)


@pytest.fixture
def ours(server):
    return MercuryClient(KEY, server.url)


def test_a_whole_chat_is_the_engines(theirs, lm):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    parts = [{"type": "text", "text": text} for text in "ab"]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    extra = {"sampler": "entropy", "refinement_steps": 2, "block_size": 4, "ignore_eos": True}
    options = {"seed": 3, "temperature": 1.1, "top_p": 0.8}
    idle = {"frequency_penalty": 0, "logprobs": False, "stop": None, "user": "a"}
    found = theirs.chat.completions.create(
        model="gpt-4o", messages=sent, max_completion_tokens=30, extra_body=extra, **options, **idle
    )
    wanted, (choice,) = lm.generate(chat, max_tokens=30, **options, **extra), found.choices
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "length")
    usage, prompt = found.usage, len(lm.encode(chat))
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 30)
    assert (usage.total_tokens, usage.forward_passes) == (prompt + 30, wanted.forward_passes)
    assert found.model == "babbler" == theirs.models.list().data[0].id


@pytest.mark.parametrize("seed", range(12))
def test_a_stream_is_the_whole_reply(theirs, seed):
    rng = random.Random(seed)
    call = ask(seed=seed, max_tokens=200, temperature=1.0)
    call["extra_body"] = {"ignore_eos": True, "sampler": rng.choice(["threshold", "verified"])}
    free = theirs.chat.completions.create(**call).choices[0].message.content
    assert any(len(letter.encode()) > 1 for letter in free.replace("\ufffd", ""))
    if seed % 3:  # one that ends it, and one that keeps looking as if it might
        at = rng.randrange(60, 120)
        call["stop"] = [free[at : at + 5], free[20:24] + "never"]
    whole = theirs.chat.completions.create(**call)
    *chunks, last = theirs.chat.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert text == (free.partition(call["stop"][0])[0] if seed % 3 else free)
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop" if seed % 3 else "length"]
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 4
    if call["extra_body"]["sampler"] == "verified":  # Its drafts follow the load.
        last.usage.forward_passes = whole.usage.forward_passes
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_continue_text_for_each_prompt_and_sample(theirs, lm):
    options = {"model": "a", "max_tokens": 12, "seed": 5}
    found = theirs.completions.create(prompt=["hello", "there"], n=2, **options)
    ids = [[lm.tokenizer.start_id, *lm.tokenizer.encode(text)] for text in ("hello", "there")]
    texts = [choice.text for choice in found.choices]
    assert texts[::2] == [out.text for out in lm.generate(ids, max_tokens=12, seed=5)]
    assert len(set(texts)) == 4 and found.usage.prompt_tokens == sum(map(len, ids))
    lenient, streamed = theirs.copy(), [""] * 4  # its type for a chunk wants a finish reason
    lenient._strict_response_validation = False
    for chunk in lenient.completions.create(prompt=ids, n=2, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_inceptions_client_sees_every_draft(inception, lm):
    call = ask(temperature=0, max_tokens=20, reasoning_effort="low")
    updates = list(lm.stream("hello", temperature=0, max_tokens=20, refinement_steps=2))
    assert inception.chat.completions.create(**call).choices[0].message.content == updates[-1].text
    chunks = list(inception.chat.completions.create(**call, stream=True, diffusing=True))
    drafts = [chunk.choices[0].delta.content for chunk in chunks]
    assert list(dict.fromkeys(drafts)) == list(dict.fromkeys(update.draft for update in updates))
    assert "░" in drafts[0] and drafts[-1] == updates[-1].text
    plain = inception.chat.completions.create(**call, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in plain) == updates[-1].text


def test_more_effort_is_more_passes(inception):
    call = ask(max_tokens=16, extra_params={"ignore_eos": True, "threshold": 1.0})
    efforts = "instant", "low", "medium", "high"
    replies = [inception.chat.completions.create(**call, reasoning_effort=x) for x in efforts]
    assert [reply.usage.forward_passes for reply in replies] == [2, 4, 8, 16]


def test_filling_in(inception, ours, lm):
    gap, options = {"prompt": "def f(", "suffix": "return x"}, {"max_tokens": 12, "seed": 1}
    wanted = lm.generate(gap["prompt"], suffix=gap["suffix"], **options).text
    call = {"model": "mercury-edit", **gap, "max_tokens": 12, "extra_body": {"seed": 1}}
    assert inception.fim.completions.create(**call).choices[0].text == wanted
    chunks = inception.fim.completions.create(**call, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted
    assert ours.generate(**gap, **options).text == wanted
    assert inception.models.list_fim().data[0].context_length == 512


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_a_parsed_reply_can_be_sent_back(theirs):
    class Verdict(pydantic.BaseModel):
        good: bool

    call = ask(seed=0, tool_choice="auto", top_p=0)
    message = theirs.chat.completions.parse(**call, response_format=Verdict).choices[0].message
    call["messages"] += [message, {"role": "user", "content": "Why?"}]
    assert isinstance(message.parsed, Verdict) and theirs.chat.completions.create(**call).choices


def test_each_client_raises_its_own_errors(server, theirs, inception, ours):
    for client, module in ((theirs, openai), (inception, inceptionai)):
        with pytest.raises(module.BadRequestError, match="needs a function whose name"):
            client.chat.completions.create(**ask(tools=[{"type": "function"}]), stream=True)
        with pytest.raises(module.AuthenticationError):
            client.with_options(api_key="other").models.list()
    with pytest.raises(openai.BadRequestError) as raised:
        theirs.chat.completions.create(**ask("x" * 600))
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(APIError, match="did you mean 'temperature'") as raised:
        ours.stream("a", temprature=1)
    assert raised.value.status == 400
    with pytest.raises(APIError, match="the API key is wrong"):
        MercuryClient("other", server.url).generate("a")


@pytest.mark.parametrize(
    ("body", "message", "param"),
    [
        (b"{", "not valid JSON", None),
        (b"\xff\xfe{", "not valid JSON", None),
        (b"[]", "must be a JSON object", None),
        (b"[" * 100_000, "nested too deeply", None),
        (ask("\ud800"), "not valid JSON", None),
        (ask(temperature=float("nan")), "not valid JSON", None),
        ({"model": "a"}, "messages must be a list", None),
        ({"messages": [3]}, "messages[0] must be a mapping", "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role 'king'", "messages"),
        (ask([{"type": "image_url"}]), "only parts of type text", "messages"),
        (ask(best_of=5), "best_of is not supported", "best_of"),
        (ask(store=0), "store is not supported", "store"),
        (ask(steps=1), "unknown parameter 'steps'", "steps"),
        (ask(device="cuda"), "unknown parameter 'device'", "device"),
        (ask(suffix="a"), "/v1/fim/completions", "suffix"),
        (ask(max_tokens=0), "max_tokens must be at least 1", "max_tokens"),
        (ask(max_tokens=10**9), "at most 65536", "max_tokens"),
        (ask(temperature=10**400), "must be a finite number", "temperature"),
        (ask(temperature=1e30), "at most 100", "temperature"),
        (ask(refinement_steps=10**6), "at most 4096", "refinement_steps"),
        (ask(stop=["a"] * 17), "at most 16 strings", "stop"),
        (ask(n=10**9), "can ask for 288 replies", None),
        (ask(stream="yes"), "true or false", "stream"),
        (ask(diffusing=True), "needs stream", "diffusing"),
        (ask(reasoning_effort="max"), "unknown reasoning_effort", "reasoning_effort"),
        (ask(reasoning_effort="low", refinement_steps=2), "only one", "reasoning_effort"),
        (ask(response_format="/etc/hostname"), "unknown response_format", "response_format"),
        (ask(response_format=wrapped(json.loads('{"a":' * 99 + "1" + "}" * 99))), "depth", None),
        ({"prompt": [1, 10**30]}, "token ids", None),
        ({"prompt": []}, "token ids", None),
        ({"prompt": "a", "suffix": {}}, "text or a list of token ids", "suffix"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_is_refused_by_name(server, body, message, param):
    route = "/v1/completions" if isinstance(body, dict) and "prompt" in body else CHAT
    status, answer = server.call(route, body)
    assert status == 400 and message in answer["error"]["message"]
    assert (answer["error"]["type"], answer["error"]["param"]) == ("invalid_request_error", param)


def test_no_value_of_any_parameter_is_a_server_error(server):
    names = server.call("/v1/models")[1]["data"][0]["supported_sampling_parameters"]
    names += [
        "model",
        "n",
        "stream_options",
        "reasoning_effort",
        "extra_body",
        "messages",
        "prompt",
    ]
    values = [True, -1, 0, 3, 0.5, 10**30, "", "a", [], [[]], ["a", 1], [1], {}, {"type": []}]
    for name in names:
        for value in values:
            for route, call in ((CHAT, ask()), ("/v1/fim/completions", {"prompt": "a"})):
                status, answer = server.call(route, {**call, "max_tokens": 2, name: value})
                assert status in (200, 400), (name, value, answer)


def test_the_guards_before_a_route(server):
    assert server.call(CHAT, ask(), {})[0] == server.call("/metrics", None, {})[0] == 401
    assert server.call(CHAT, ask(), {"authorization": "Bearer é"})[0] == 401
    assert server.call("/health", None, {}) == (200, {"status": "ok"})
    assert server.call(CHAT, ask(), server.headers | {"sec-fetch-site": "cross-site"})[0] == 403
    assert server.call(CHAT, b"", server.headers | {"content-length": "2000000"})[0] == 413
    assert server.call(CHAT, iter([b" " * 2**16] * 17))[0] == 413  # in chunks, of no stated length
    for route, status in (("/v1/embeddings", 404), (CHAT, 405)):
        found = server.call(route)
        assert (found[0], found[1]["error"]["message"]) == (status, f"there is no GET {route}")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "other.example"}, 403),
        ({"host": "127.0.0.1.other.example:80"}, 403),
        ({"host": "other.example", "sec-fetch-site": "same-origin"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "LocalHost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
    ],
)
def test_a_call_that_names_another_site_is_refused(server, headers, status):
    found, answer = server.call(CHAT, ask(max_tokens=1), server.headers | headers)
    assert found == status and (status == 200 or "allowed_origins" in answer["error"]["message"])


def test_labels_and_hints_change_nothing(server):
    call = ask(seed=0, max_tokens=8, reasoning_effort="instant")
    hints = {"metadata": {"chat": "7"}, "verbosity": "medium", "service_tier": "flex", "min_p": 0}
    hints |= {"nextEdit": False, "prediction": {"type": "content", "content": "a"}}
    hints |= {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}
    hints |= {"reasoning_effort": "minimal"}
    assert server.call(CHAT, call | hints)[1]["choices"] == server.call(CHAT, call)[1]["choices"]


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(server):
    options = {"ignore_eos": True, "refinement_steps": 1}
    assert server.call(CHAT, ask(**options))[1]["usage"]["total_tokens"] == 512
    usage = server.call("/v1/completions", {"prompt": "a", **options})[1]["usage"]
    assert usage["completion_tokens"] == 256


def test_a_rendered_prompt_is_its_chat(server, lm):
    options, end = {"seed": 0, "max_tokens": 8}, lm.tokenizer.spelling(lm.tokenizer.end_id)
    rendered = lm.tokenizer.render_chat(ask()["messages"])
    chat = server.call(CHAT, ask(**options))[1]
    completion = server.call("/v1/completions", {"prompt": rendered, **options})[1]
    assert end in rendered and completion["usage"] == chat["usage"]
    assert completion["choices"][0]["text"] == chat["choices"][0]["message"]["content"]
    for route, body in ((CHAT, ask(end * 9)), ("/v1/fim/completions", {"prompt": end * 9})):
        assert server.call(route, body | options)[1]["usage"]["prompt_tokens"] > 50


def test_a_long_prompt_gets_the_reply_that_it_gets_offline(ours, lm):
    prompt, options = "x y " * 90, {"seed": 0, "max_tokens": 16}
    found, wanted = list(ours.stream(prompt, **options))[-1].result, lm.generate(prompt, **options)
    assert found.prompt_tokens > 256
    assert (found.text, found.forward_passes) == (wanted.text, wanted.forward_passes)


def test_200_replies_over_ten_schemas_are_valid_whenever_they_stop(theirs):
    def reply(seed):
        call = ask(seed=seed, max_tokens=200, response_format=wrapped(SCHEMAS[seed % 10]))
        return theirs.chat.completions.create(**call).choices[0]

    with ThreadPoolExecutor(32) as pool:
        stopped = [
            x for x in enumerate(pool.map(reply, range(200))) if x[1].finish_reason == "stop"
        ]
    for seed, choice in stopped:
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS[seed % 10])
    assert len(stopped) > 180


def test_the_snippet_runs_without_torch(server):
    done = python("-c", SNIPPET, env={"MERCURY_BASE_URL": server.url, "PYTHONUTF8": "1"})
    assert done.returncode == 0 and done.stdout.strip(), done.stderr


@pytest.mark.parametrize("diffusing", [False, True])
def test_our_client_streams_as_the_model_does(ours, lm, diffusing):
    options = {"seed": 2, "max_tokens": 40, "stop": "hello"}
    updates = list(ours.stream("你好", diffusing=diffusing, **options))
    wanted = lm.generate("你好", **options)
    assert "".join(update.delta for update in updates) == wanted.text
    assert updates[-1].result == ours.generate("你好", **options)
    assert updates[-1].result.forward_passes == wanted.forward_passes
    assert any("░" in update.draft for update in updates) == diffusing


def test_an_evaluation_gets_the_same_text_from_the_server(server, folder, tmp_path, monkeypatch):
    options = ["limit=6", "task.samples=2", "temperature=0.7", "seed=4", "max_tokens=24"]
    endpoint = f"endpoint={server.url}/v1"
    assert "set MERCURY_API_KEY" in refusal("evaluate", endpoint, f"run_dir={tmp_path}")
    monkeypatch.setenv("MERCURY_API_KEY", KEY)
    here, local = evaluate(tmp_path / "a", f"checkpoint={folder}", *options)
    there, remote = evaluate(tmp_path / "b", endpoint, *options)
    for name in ("id", "sample", "text", "tokens", "forward_passes", "finish_reason"):
        assert [row[name] for row in local] == [row[name] for row in remote]
    assert here["weights"] == there["weights"] and there["tokens_per_second"] > 0
    assert here["tokens_per_forward"] == there["tokens_per_forward"]
    assert KEY not in (tmp_path / "b/results.json").read_text()
    mercury_cli("report", tmp_path)
    effort = evaluate(
        tmp_path / "d", endpoint, "limit=1", "max_tokens=4", "reasoning_effort=instant"
    )
    assert "refinement_steps" not in effort[0]["settings"]
    filled = evaluate(tmp_path / "e", endpoint, "limit=1", 'template=["a", 3]')
    assert filled[1][0]["text"].startswith("a")
    elsewhere = f"run_dir={tmp_path / 'c'}"
    for option, message in [
        ("quantize=fp8", "quantize has no effect with endpoint"),
        ("task=needle", "needs a checkpoint"),
        ("sampler=eular", "did you mean 'euler'"),
    ]:
        assert message in refusal("evaluate", endpoint, option, elsewhere)


def test_metrics_count_what_was_served(server, ours):
    names = "completion_tokens_total", "prompt_tokens_total", "latency_seconds_count"
    before = [server.metric(f"mercury_{name}") for name in names]
    reply = ours.generate("hello", max_tokens=9)
    gained = [server.metric(f"mercury_{x}") - old for x, old in zip(names, before, strict=True)]
    assert gained == [reply.completion_tokens, reply.prompt_tokens, 1]
    families = text_string_to_metric_families(server.call("/metrics")[1])
    assert "mercury_http_requests" in [family.name for family in families]
