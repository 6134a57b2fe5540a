"""`endpoint=` against a mock of another project's server, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import evaluate, refusal, write_rows

from mercury.evaluation import endpoint


@contextlib.contextmanager
def mock(answer):
    """`answer(body)` returns a stream's chunks, or a status, a JSON body and headers, or None."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, text, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.send(200, json.dumps({"data": [{"id": "other"}]}))

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            reply = answer(bodies[-1])
            if isinstance(reply, tuple):
                self.send(reply[0], json.dumps(reply[1]), reply[2:])
            elif reply is not None:
                self.send(
                    200, "".join(f"data: {x}\n\n" for x in [*map(json.dumps, reply), "[DONE]"])
                )

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"endpoint=http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def chunks(finish_reason="stop", **delta):
    return [{"choices": [{"delta": delta, "finish_reason": finish_reason}]}]


@pytest.fixture
def task(tmp_path):
    rows = [{"question": question, "answer": "7"} for question in ("short", "long")]
    return "task=gsm8k", f"task.path={write_rows(tmp_path / 'task.jsonl', rows)}"


def test_seeds_differ_in_31_bits_and_no_usage_is_no_speed(task, tmp_path):
    options = ["task.samples=4", "temperature=1", "reasoning_effort=low", "limit=1"]
    with mock(lambda body: chunks(content="7")) as (address, bodies):
        results, _ = evaluate(tmp_path / "a", address, *task, *options)
        assert "refinement_steps is an option of Mercury" in refusal(
            "evaluate", address, *task, "refinement_steps=8"
        )
    seeds = {body["seed"] for body in bodies}
    assert len(seeds) == 4 and max(seeds) < 2**31 and bodies[0]["reasoning_effort"] == "low"
    assert (results["accuracy"], results["tokens_per_second"]) == (1, None)


@pytest.mark.parametrize(
    "error",
    [
        {"object": "error", "message": "This model's maximum context length is 8", "code": 400},
        {"error": {"message": "the request exceeds the available context size", "code": 400}},
    ],
)
def test_a_long_prompt_costs_one_row(task, tmp_path, error):
    def answer(body):
        return (400, error) if "long" in body["messages"][0]["content"] else chunks(content="7")

    with mock(answer) as (address, _):
        results, _ = evaluate(tmp_path / "a", address, *task)
    assert (results["accuracy"], results["prompts_too_long"]) == (0.5, 1)


def test_a_passing_failure_is_retried_and_the_wait_is_not_timed(task, tmp_path, monkeypatch):
    waits, now = [], [0.0]

    class Recording(threading.Event):
        def wait(self, seconds):
            waits.append(seconds)
            now[0] += seconds
            return False

    monkeypatch.setattr(endpoint, "threading", type("Module", (), {"Event": Recording}))
    monkeypatch.setattr(endpoint, "time", type("Module", (), {"perf_counter": lambda: now[0]}))
    usage = {"usage": {"prompt_tokens": 3, "completion_tokens": 10}}
    replies = [(503, {}), None, (429, {}, ("Retry-After", "4")), [*chunks(content="7"), usage]]

    def answer(body):
        now[0] += 1
        return replies.pop(0) if replies else (500, {"error": {"message": "down"}})

    with mock(answer) as (address, _):
        results, _ = evaluate(tmp_path / "a", address, *task, "limit=1")
        assert waits == [0.5, 1, 4] and results["tokens_per_second"] == 10
        assert "down (HTTP 500)" in refusal(
            "evaluate", address, *task, "limit=1", f"run_dir={tmp_path}/b"
        )


def test_reasoning_and_a_warning_are_shown(task, tmp_path, capsys):
    reply = [{"warning": "temperature was raised"}, *chunks("length", reasoning_content="so 7")]
    with mock(lambda body: reply) as (address, _):
        results, rows = evaluate(tmp_path / "a", address, *task, "batch_size=1")
    printed = capsys.readouterr().err
    assert printed.count("temperature was raised") == printed.count("ended in its reasoning") == 1
    assert results["accuracy"] == 0 and rows[0]["reasoning"] == "so 7"
