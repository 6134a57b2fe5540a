"""A real `mercury serve` under calls from loopback clients.

python benchmarks/serving.py load runs/quickstart/export
python benchmarks/serving.py latency runs/quickstart/export
python benchmarks/serving.py throughput HuggingFaceTB/SmolLM2-135M-Instruct
python benchmarks/serving.py stall HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_CHAT = "/v1/chat/completions"
_MALFORMED = b"{", b"[]", b'{"messages": 3}', b'{"prompt": "a", "max_tokens": -1}'


class Server:
    def __init__(self, port: int, process: subprocess.Popen[bytes]) -> None:
        self._port, self.process = port, process

    def send(self, route: str, body: Any = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=900)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", route, data)
        return connection

    def call(self, route: str, body: Any = None) -> tuple[int, bytes]:
        with contextlib.closing(self.send(route, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def metric(self, pattern: str) -> float:
        page = self.call("/metrics")[1].decode()
        return sum(map(float, re.findall(rf"^{pattern} (\S+)$", page, re.MULTILINE)))


@contextlib.contextmanager
def serving(checkpoint: object, *options: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "mercury", "serve", str(checkpoint), "port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            yield Server(int(process.stdout.readline().rpartition(b":")[2]), process)
        finally:
            process.terminate()


def together(clients: int, work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(work, jobs))


def question(number: int, max_tokens: int) -> dict[str, Any]:
    text = (
        f"Mia has {20 + number % 53} stamps. Mia buys {2 + number % 7} more."
        f" Mia gives away {2 + number % 8}. How many stamps does Mia have now?"
    )
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


def load(arguments: argparse.Namespace) -> dict[str, Any]:
    """A tenth of the calls leave early and a tenth are malformed. Of the rest, half stream."""

    def call(number: int) -> str:
        body = question(number, arguments.max_tokens) | {"stream": bool(number // 10 % 2)}
        if number % 10 == 0:
            return str(server.call(_CHAT, _MALFORMED[number // 10 % len(_MALFORMED)])[0])
        if number % 10 == 1:
            with contextlib.closing(server.send(_CHAT, body | {"ignore_eos": True})) as connection:
                if body["stream"]:
                    connection.getresponse().readline()
                else:
                    time.sleep(0.01)
            return "left"
        status, text = server.call(_CHAT, body | {"diffusing": body["stream"] and number % 2 == 0})
        whole = text.endswith(b"data: [DONE]\n\n") or not body["stream"]
        return str(status) if whole else "broken"

    with serving(arguments.checkpoint) as server:
        outcomes, memory = collections.Counter[str](), []
        for first in range(0, arguments.calls, part := arguments.calls // 4):
            outcomes.update(together(64, call, range(first, min(first + part, arguments.calls))))
            memory.append(round(server.metric("process_resident_memory_bytes") / 1e6, 1))
        time.sleep(1)
        return {
            "outcomes": outcomes,
            "server errors": server.metric(r'mercury_http_requests_total{.*status="5.."}'),
            "slots held": server.metric("mercury_requests_(?:running|waiting)"),
            "cache bytes held": server.metric("mercury_cache_bytes"),
            "MB after each quarter": memory,
        }


def latency(arguments: argparse.Namespace) -> dict[str, Any]:
    """Time whole replies, with each client calling again as soon as it is answered."""

    def call(number: int) -> float:
        began = time.perf_counter()
        status, text = server.call(_CHAT, question(number, arguments.max_tokens))
        assert status == 200, text
        return 1000 * (time.perf_counter() - began)

    found = {}
    with serving(arguments.checkpoint) as server:
        together(8, call, range(32))
        for clients in (1, 8, 32):
            cuts = statistics.quantiles(together(clients, call, range(arguments.calls // 4)), n=20)
            found[f"{clients} clients"] = f"median {cuts[9]:.0f} ms, p95 {cuts[18]:.0f} ms"
    return found


def throughput(arguments: argparse.Namespace) -> dict[str, Any]:
    """Write 128 tokens after prompts of 128 in int8, offline and streamed in turns."""
    import numpy as np

    import mercury

    lm = mercury.load(arguments.checkpoint, quantize="int8")
    options: dict[str, Any] = {"max_tokens": 128, "ignore_eos": True, "seed": 0}
    body = options | {"stream": True, "stream_options": {"include_usage": True}}
    rng = np.random.default_rng(0)

    def call(prompt: list[int]) -> int:
        text = server.call("/v1/completions", body | {"prompt": prompt})[1].decode()
        return int(re.findall(r'"completion_tokens": (\d+)', text)[0])

    def speeds(batch: int) -> tuple[float, float]:
        prompts = rng.integers(lm.config.model.vocab_size, size=(batch, 128)).tolist()
        began = time.perf_counter()
        offline = sum(len(reply.token_ids) for reply in lm.generate(prompts, **options))
        between = time.perf_counter()
        served = sum(together(batch, call, prompts))
        return offline / (between - began), served / (time.perf_counter() - between)

    found = {}
    with serving(arguments.checkpoint, "quantize=int8") as server:
        for batch, turns in ((1, 9), (8, 5), (32, 3)):
            pairs = [speeds(batch) for _ in range(turns)]
            share = statistics.median(served / offline for offline, served in pairs)
            speed = statistics.median(served for _, served in pairs)
            found[f"batch {batch}"] = f"{speed:.1f} tokens/s served, {share:.0%} of offline"
    return found


def stall(arguments: argparse.Namespace) -> dict[str, Any]:
    """Time the gaps in one stream while another call's prompt of 4,000 tokens is read, in int8."""
    body = question(0, 2000) | {"stream": True, "ignore_eos": True}
    document = {"prompt": list(range(1000, 5000)), "max_tokens": 1}
    with (
        serving(arguments.checkpoint, "quantize=int8", "drain_seconds=1") as server,
        contextlib.closing(server.send(_CHAT, body)) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        stream = connection.getresponse()
        stream.readline()
        times = [time.perf_counter()]
        reading = pool.submit(server.call, "/v1/completions", document)
        while not reading.done() and stream.readline():
            times.append(time.perf_counter())
        assert reading.result()[0] == 200
        pool.submit(server.call, "/v1/completions", document | {"prompt": list(range(4000))})
        time.sleep(1)
        signalled = time.perf_counter()
        server.process.terminate()
        server.process.wait()
        shutdown = time.perf_counter() - signalled
    longest, total = max(y - x for x, y in itertools.pairwise(times)), times[-1] - times[0]
    return {
        "longest gap": f"{longest:.2f} s of {total:.2f} s ({longest / total:.1%})",
        "SIGTERM during such a prompt": f"exit after {shutdown:.2f} s, with a drain of 1 s",
    }


def main() -> None:
    modes = {work.__name__: work for work in (load, latency, throughput, stall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("checkpoint", nargs="?", default="runs/quickstart/export")
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    found = modes[arguments.mode](arguments)
    print(json.dumps(found) if arguments.json else "\n".join(f"{k}: {v}" for k, v in found.items()))


if __name__ == "__main__":
    main()
