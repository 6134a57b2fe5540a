"""A full queue, callers that leave, requests that fail, and signals."""

import json
import queue
import signal
import socket
import threading

import pytest
import torch
from helpers import OPENING_LINE, ROOT, Scripted, diffusion_config, language_model, python, refusal
from servers import CHAT, ask, babbler, eventually, serving

from mercury import MercuryError
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.serving.async_engine import AsyncEngine, RequestGroup
from mercury.serving.limits import Limits
from mercury_client import ClientError, ConnectionFailed, MercuryClient, TimedOut

ENDLESS = {"ignore_eos": True, "max_tokens": 4000, "sampler": "euler", "refinement_steps": 4000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    babbler(4096).save(folder := tmp_path_factory.mktemp("served") / "a=b [1]")
    return folder


def wait_until_full(server):
    eventually(lambda: server.metric("mercury_requests_running") == 2)
    eventually(lambda: server.metric("mercury_requests_waiting") == 1)


def test_a_small_server_refuses_frees_and_drains(folder, tmp_path):
    limits = ["--batch-size", "2", "--max-queue=1", "max_prompt_tokens=50", "max_reply_tokens=4000"]
    with serving(
        folder, *limits, "temperature=0", "max_tokens=5", "--name", "7", fresh=True
    ) as server:
        assert server.call(CHAT, ask("x" * 60))[1]["error"]["code"] == "context_length_exceeded"
        first, again = (server.call(CHAT, ask())[1] for _ in range(2))
        assert first["choices"] == again["choices"] and first["model"] == "7"

        wordy = "task.min_steps=9", "task.max_steps=9", "limit=2", f"run_dir={tmp_path}"
        assert "server takes 50" in refusal("evaluate", f"endpoint={server.url}", *wordy)

        held = [server.send(CHAT, ask(stream=bool(n % 2), **ENDLESS)) for n in range(3)]
        wait_until_full(server)
        status, answer = server.call(CHAT, ask())
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        for connection in held:
            connection.close()
        server.settle()
        assert server.metric('mercury_replies_total{finish_reason="cancelled"}') == 3

        with pytest.raises(TimedOut, match="sent nothing for 1 s"):
            MercuryClient(base_url=server.url, timeout=1).generate("a", **ENDLESS)
        client = MercuryClient(base_url=server.url)
        next(updates := client.stream("a", diffusing=True, **ENDLESS))
        updates.close()
        server.settle()

        long = ask(ignore_eos=True, max_tokens=2000)
        held = [server.send(CHAT, long) for _ in range(3)]
        wait_until_full(server)
        server.process.send_signal(signal.SIGTERM)
        for connection in held:
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 2000
        assert server.process.wait(30) == 0 and server.log() == OPENING_LINE
        with pytest.raises(ConnectionFailed, match="mercury serve"):
            client.generate("a")


def test_a_drain_has_an_end(folder):
    with serving(folder, "drain_seconds=0.2", fresh=True) as server:
        updates = MercuryClient(base_url=server.url).stream("a", **ENDLESS)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ClientError, match="shutting down"):
            list(updates)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log()


def test_allowed_origins_and_idle_connections(folder):
    with serving(folder, "allowed_origins=[https://Chat.example/]", "idle_seconds=3") as server:
        headers = {"origin": "https://chat.example", "sec-fetch-site": "cross-site"}
        response = server.send(CHAT, ask(max_tokens=1), headers).getresponse()
        assert response.status == 200
        assert response.getheader("access-control-allow-origin") == "https://chat.example"
        assert server.call(CHAT, ask(max_tokens=1), {"host": "chat.example"})[0] == 200
        assert server.call(CHAT, ask(), headers | {"origin": "https://other.example"})[0] == 403

        busy = server.send(CHAT, ask(**ENDLESS))
        address = ("127.0.0.1", server.port)
        with (
            socket.create_connection(address, timeout=30) as silent,
            socket.create_connection(address, timeout=30) as unfinished,
        ):
            unfinished.sendall(b"GET /health HTTP/1.1\r\n")
            assert silent.recv(1) == unfinished.recv(1) == b""
        assert server.metric("mercury_requests_running") == 1
        busy.close()


def test_a_chat_with_no_limit_gets_what_the_cache_can_hold():
    lm = babbler(4096)
    lm.cache = CacheConfig(kv_budget=lm.engine(1).cache.bytes_for(1000))
    engine = AsyncEngine(lm, Limits())
    (request,) = engine.prepare([ask()["messages"]], {}, is_chat=True)
    engine.close()
    assert 700 < request.options.max_tokens < 1024


def test_bad_settings_are_one_line(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal("serve", folder, "--port", port)
    for arguments, message in [
        ([], "checkpoint is required"),
        ([folder, "--prot", "1"], "did you mean 'port'"),
        ([folder, "--port"], "--port needs a value"),
        ([folder, "port=0", "--api-key", ""], "api_key must be"),
        ([folder, "port=0", "allowed_origins=[chat.example]"], "origins such as https://"),
        ([folder, "port=0", "sampler=verified", "threshold=0.5"], "threshold has no effect"),
    ]:
        assert message in refusal("serve", *arguments)


@pytest.mark.parametrize(
    "address", ["127.0.0.1:8000", "http://127.0.0.1:x", "http://a@127.0.0.1", "http://127.0.0.1/é"]
)
def test_the_client_refuses_a_bad_address(address):
    with pytest.raises(ClientError, match="must look like"):
        MercuryClient(base_url=address)


def test_the_clients_default_address_is_loopback(monkeypatch):
    monkeypatch.delenv("MERCURY_BASE_URL", raising=False)
    assert MercuryClient().base_url == "http://127.0.0.1:8000"


@pytest.mark.parametrize("fault", ["raises", "is not finite"])
def test_one_failing_request_leaves_the_others_whole(fault):
    table, poison, gate = torch.randn(512, 24), 22, threading.Event()
    table[:, poison] = -99

    def logits(tokens, layout, sigma):
        rows = table[layout.position]
        if (tokens == poison).any() and fault == "raises":
            gate.set()
            raise RuntimeError("out of memory")
        return rows * torch.nan if (tokens == poison).any() else rows

    lm = language_model(Scripted(24, logits), diffusion_config())
    engine, outputs = AsyncEngine(lm, Limits()), queue.Queue()
    requests = engine.prepare([[1], [2, 3], [4, poison], [5]], {"max_tokens": 40}, 1, True)
    engine.submit(RequestGroup(lambda *pair: outputs.put(pair), "final"), requests)
    found = dict(outputs.get(timeout=30) for _ in requests)
    engine.close()
    assert isinstance(found.pop(2), Exception) and gate.is_set() == (fault == "raises")
    for index, update in found.items():
        assert update.result == next(lm.run([requests[index]], 1))
    assert (engine.num_running, engine.num_waiting, engine.cache_bytes) == (0, 0, 0)
    with pytest.raises(RuntimeError if fault == "raises" else MercuryError):
        lm.generate([[1], [poison]])


def test_a_stream_that_is_run_again_repeats_nothing(monkeypatch):
    lm, outputs = babbler(), queue.Queue()
    engine = AsyncEngine(lm, Limits())
    step, calls = engine._engine.step, iter(range(10**6))
    monkeypatch.setattr(
        engine._engine, "step", lambda strict: 1 / (next(calls) - 9) and step(strict)
    )
    requests = engine.prepare(["a", "b"], {"max_tokens": 60, "ignore_eos": True}, 1, False)
    engine.submit(RequestGroup(lambda *pair: outputs.put(pair), "text"), requests)
    engine.close(30)
    texts = ["", ""]
    for index, update in outputs.queue:
        texts[index] += update.delta
    assert texts == [out.text for out in lm.run(requests, 2)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_no_caller_waits_for_an_engine_that_is_dead(monkeypatch):
    engine, outputs = AsyncEngine(babbler(), Limits(batch_size=1)), queue.Queue()
    for name in ("step", "reset"):
        monkeypatch.setattr(engine._engine, name, lambda **_: 1 / 0)
    requests = engine.prepare(["a", "b"], {}, 1, False)
    engine.submit(group := RequestGroup(lambda *pair: outputs.put(pair), "final"), requests)
    assert all(isinstance(outputs.get(timeout=30)[1], Exception) for _ in requests)
    eventually(lambda: not engine.is_alive)
    with pytest.raises(MercuryError, match="shutting down"):
        engine.submit(group, requests)


@pytest.mark.slow
def test_2000_calls_from_64_unruly_clients(folder):
    done = python(ROOT / "benchmarks/serving.py", "load", folder, "--json", "--max-tokens=16")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["outcomes"] == {"200": 1600, "400": 200, "left": 200}
    assert found["server errors"] == found["slots held"] == found["cache bytes held"] == 0
