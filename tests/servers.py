"""A real `mercury serve` on a free loopback port, and a model for it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time

import torch
from helpers import byte_tokenizer, diffusion_config, interpreter, language_model, random_model

from mercury.text.fill_in import FillIn

CHAT = "/v1/chat/completions"


def babbler(context_length=256, noise="absorbing", chat=True, **objective):
    """It writes random bytes, so its text is full of characters that span tokens."""
    tokenizer = byte_tokenizer()
    vocab = len(tokenizer) + 1
    model = random_model(vocab, context_length=context_length)
    with torch.no_grad():
        model.head.weight.mul_(0.3)
    diffusion = diffusion_config(vocab, noise, 8, **objective)
    fill_in = None if diffusion.objective.whole_sequence else FillIn.of(tokenizer)
    return language_model(
        model, diffusion, [tokenizer.end_id], tokenizer, chat=chat, fill_in=fill_in
    )


def ask(text="hello", **options):
    return {"model": "any", "messages": [{"role": "user", "content": text}], **options}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Server:
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        found = re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())
        assert found, self.log()
        self.url, self.port = found[0], int(found[1])

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def send(self, route, body=None, headers=None):
        """The connection, with its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        method, own = (
            "GET" if body is None else "POST",
            self.headers if headers is None else headers,
        )
        connection.request(method, route, data, own)
        return connection

    def call(self, route, body=None, headers=None):
        with contextlib.closing(self.send(route, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = "json" in response.getheader("content-type")
        return response.status, json.loads(text) if is_json else text

    def metric(self, name):
        lines = self.call("/metrics")[1].splitlines()
        return sum(float(x.split()[-1]) for x in lines if re.match(rf"{re.escape(name)}[ {{]", x))

    def settle(self):
        names = "requests_running", "requests_waiting", "cache_bytes"
        eventually(lambda: not any(self.metric(f"mercury_{name}") for name in names))


@contextlib.contextmanager
def serving(checkpoint, *arguments, key=None, fresh=False):
    """Run a server. Only a `fresh` one can be sent signals, and shows what its imports print."""
    command = [*interpreter(fresh), "-m", "mercury", "serve"]
    command += [str(checkpoint), "--port", "0", "device=cpu", *arguments]
    environment = os.environ | {"MERCURY_API_KEY": key or ""}
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
        )
        try:
            yield Server(process, log, key)
        finally:
            process.kill()
            process.communicate()
