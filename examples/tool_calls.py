"""Train a tiny model on generated tool conversations, and run an application's loop against it.

    python examples/tool_calls.py runs/tools

The application asks a question, runs each tool that the model calls, and sends the results back. It
is run with the clients `openai` and `inceptionai`, on conversations that training never saw.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

CITIES = "Oslo Lima Cairo Paris Tokyo Quito Delhi Rome Accra Perth Seoul Dakar".split()
ITEMS = "hinges bolts nails screws hooks clamps wires tubes valves springs".split()


def tool(name: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("weather", city={"type": "string"}),
    tool("stock", item={"type": "string"}, aisle={"type": "integer"}),
]


class Conversation(NamedTuple):
    """A question, the calls that it needs, what they return, and the right answer."""

    question: str
    calls: list[tuple[str, dict[str, Any]]]
    results: list[str]
    answer: str

    def as_row(self) -> dict[str, Any]:
        calls = [{"name": name, "arguments": arguments} for name, arguments in self.calls]
        messages = [
            {"role": "user", "content": self.question},
            {"role": "assistant", "tool_calls": calls},
            *({"role": "tool", "content": result} for result in self.results),
            {"role": "assistant", "content": self.answer},
        ]
        return {"messages": messages, "tools": TOOLS}


def conversations(seed: int) -> Iterator[Conversation]:
    """Yield conversations for ever. A third of them need two calls."""
    rng = random.Random(seed)
    while True:
        city, item, aisle = rng.choice(CITIES), rng.choice(ITEMS), rng.randint(1, 9)
        degrees, count = str(rng.randint(10, 39)), str(rng.randint(10, 99))
        weather = Conversation(
            f"How warm is it in {city}?",
            [("weather", {"city": city})],
            [degrees],
            f"It is {degrees} degrees in {city}.",
        )
        stock = Conversation(
            f"How many {item} are in aisle {aisle}?",
            [("stock", {"item": item, "aisle": aisle})],
            [count],
            f"There are {count} {item}.",
        )
        both = Conversation(
            f"{weather.question} {stock.question}",
            weather.calls + stock.calls,
            weather.results + stock.results,
            f"{weather.answer} {stock.answer}",
        )
        yield rng.choice([weather, stock, both])


def is_right(client: Any, conversation: Conversation) -> bool:
    """Run the application's loop, and return whether every call and the answer are right."""
    messages: list[Any] = [{"role": "user", "content": conversation.question}]
    settings = {"model": "tools", "tools": TOOLS, "temperature": 0, "max_tokens": 128}
    reply = client.chat.completions.create(messages=messages, **settings).choices[0]
    if reply.finish_reason != "tool_calls":
        return False
    calls = reply.message.tool_calls
    if [(x.function.name, json.loads(x.function.arguments)) for x in calls] != conversation.calls:
        return False
    messages.append(reply.message.to_dict())
    for call, result in zip(calls, conversation.results, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    final = client.chat.completions.create(messages=messages, **settings).choices[0]
    return bool(final.message.content == conversation.answer)


def main() -> None:
    import inceptionai
    import openai

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--unseen", type=int, default=100)
    arguments = parser.parse_args()
    unseen = list(itertools.islice(conversations(seed=1), arguments.unseen))
    rows = (x.as_row() for x in itertools.islice(conversations(seed=0), 8000) if x not in unseen)
    arguments.run_dir.mkdir(parents=True, exist_ok=True)
    data, run = arguments.run_dir / "conversations.jsonl", arguments.run_dir / "run"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    mercury = [sys.executable, "-m", "mercury"]
    settings = [f"data.path={data}", f"run_dir={run}", f"trainer.max_steps={arguments.steps}"]
    recipe = ["experiment=pretrain_tiny", "model=tiny", "data.batch_size=8", "data.max_length=512"]
    subprocess.run([*mercury, "train", *recipe, *settings], check=True)
    serve = [*mercury, "serve", str(run / "export"), "port=0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            (url,) = re.findall(r"http://\S+", server.stdout.readline())
            clients = {
                "openai": openai.OpenAI(base_url=f"{url}/v1", api_key="unused"),
                "inceptionai": inceptionai.Inception(base_url=url, api_key="unused"),
            }
            for name, client in clients.items():
                num_right = sum(is_right(client, conversation) for conversation in unseen)
                print(f"{name}: {num_right} of {len(unseen)} unseen conversations are right")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
