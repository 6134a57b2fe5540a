"""A real `mercury serve` under calls from loopback clients.

python benchmarks/serving.py load runs/quickstart/export
python benchmarks/serving.py latency runs/quickstart/export
python benchmarks/serving.py throughput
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
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_CHAT = "/v1/chat/completions"
_MALFORMED = b"{", b"[]", b'{"messages": 3}', b'{"prompt": "a", "max_tokens": -1}'


class Server:
    def __init__(self, port: int) -> None:
        self._port = port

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
            yield Server(int(process.stdout.readline().rpartition(b":")[2]))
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
    """Run the default workload of `mercury bench` offline and then streamed, at each batch."""
    import numpy as np
    import torch
    from workload import preset

    from mercury.api.presets import untrained
    from mercury.text.bpe import train_bpe
    from mercury.tuning.bench import BenchConfig, measure

    lm = untrained(preset("smol", 49_152, 256)[0], torch.device("cpu"), torch.float32)
    lm.tokenizer = train_bpe([Path(__file__).read_text()], 1000)
    options = BenchConfig().options(lm, "diffusion", 128)
    names = "sampler refinement_steps block_size temperature top_p seed max_tokens ignore_eos"
    body = {name: getattr(options, name) for name in names.split()}
    body |= {"stream": True, "stream_options": {"include_usage": True}}

    def call(prompt: list[int]) -> int:
        text = server.call("/v1/completions", body | {"prompt": prompt})[1].decode()
        return int(re.findall(r'"completion_tokens": (\d+)', text)[0])

    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        lm.save(scratch)
        with serving(scratch) as server:
            for batch in (1, 8, 32):
                offline = measure(lm, options, batch, 128)["tokens_per_second"]
                prompts = np.random.default_rng(batch).integers(49_000, size=(batch, 128)).tolist()
                began = time.perf_counter()
                served = sum(together(batch, call, prompts)) / (time.perf_counter() - began)
                found[f"batch {batch}"] = (
                    f"{served:.1f} tokens/s served, {offline:.1f} offline: {served / offline:.0%}"
                )
    return found


def stall(arguments: argparse.Namespace) -> dict[str, Any]:
    """Time the gaps in one stream while another call's prompt of 4,000 tokens is read, in int8."""
    body = question(0, 2000) | {"stream": True, "ignore_eos": True}
    document = {"prompt": list(range(1000, 5000)), "max_tokens": 1}
    with (
        serving(arguments.checkpoint, "quantize=int8") as server,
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
    longest, total = max(y - x for x, y in itertools.pairwise(times)), times[-1] - times[0]
    return {"longest gap": f"{longest:.2f} s of {total:.2f} s ({longest / total:.1%})"}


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
