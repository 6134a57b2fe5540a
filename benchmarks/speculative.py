"""Verified decoding against our autoregressive decoding, llama.cpp and transformers, in one run.

    python benchmarks/speculative.py spec_bench question.jsonl [--draft-model EXPORT]
    python benchmarks/speculative.py gsm8k test.jsonl --draft-model EXPORT --limit 200

Every contender answers a batch of prompts before any goes on to the next batch, so a slow minute of
the machine costs them all. The prompts' time is included. Mercury runs in int8, llama.cpp in Q8_0,
and transformers, which has no int8 for a CPU, in float32. Their replies may therefore differ, so
speeds are compared in tokens per second.

A contender of ours is `lookup`, `drafter` (alone) or `both`. By default the size of its trees
follows the load, and a suffix such as `both:7` fixes it. `llama.cpp:3` and `transformers:3` draft
that many tokens with their own prompt lookup, and without a suffix they draft nothing.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from llama_cpp_peer import LlamaCpp, Reply
from workload import SMOL, machine

import mercury
from mercury.api import LanguageModel
from mercury.checkpoint.location import Location
from mercury.evaluation.questions import model_info
from mercury.evaluation.tasks import task_from_dict

BASELINE = "autoregressive"
MAX_CHARACTERS = 2400  # of a prompt of Spec-Bench
_PROMPTS_BETWEEN_TABLES = 20  # A run is long, so it shows its figures so far.

Ids = list[int]
# Each prompt's costs, and the reply's ids if they must equal the baseline's.
Answers = list[tuple[Reply, Ids | None]]
Contender = Callable[[list[Ids]], Answers]


class Contenders:
    """Makes contenders by name."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self.plain = self._load()

    def named(self, name: str) -> Contender:
        kind, _, suffix = name.partition(":")
        size = int(suffix) if suffix else None
        if kind == BASELINE:
            return self._ours(self.plain, sampler=BASELINE)
        if kind == "lookup":
            return self._ours(self._load(), sampler="verified", draft_tokens=size)
        if kind in ("drafter", "both"):
            lookup = "own" if kind == "both" else "none"
            assert self._arguments.draft_model, f"{name} needs --draft-model"
            lm = self._load(self._arguments.draft_model)
            return self._ours(lm, draft_tokens=size, draft_lookup=lookup)
        answer = {"llama.cpp": self._by_llama_cpp, "transformers": self._by_transformers}[kind]
        return lambda prompts: [(answer(prompt, size or 0), None) for prompt in prompts]

    def _ours(self, lm: LanguageModel, **options: object) -> Contender:
        arguments = self._arguments
        options |= {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
        lm.warm_up(lm.options(**options))

        def answer(prompts: list[Ids]) -> Answers:
            began = time.perf_counter()
            replies = lm.generate(prompts, seed=0, batch_size=arguments.batch_size, **options)
            seconds = (time.perf_counter() - began) / len(prompts)
            return [
                (Reply(len(x.token_ids), x.forward_passes, seconds), x.token_ids) for x in replies
            ]

        return answer

    def _load(self, draft_model: str | None = None) -> LanguageModel:
        """Each contender has its own model, so that it learns nothing from another's replies."""
        return mercury.load(self._arguments.checkpoint, quantize="int8", draft_model=draft_model)

    def _by_llama_cpp(self, prompt: Ids, drafted: int) -> Reply:
        text, arguments = str(self._tokenizer.decode(prompt)), self._arguments
        return self._llama_cpp.reply(text, arguments.max_tokens, arguments.temperature, drafted)

    def _by_transformers(self, prompt: Ids, drafted: int) -> Reply:
        model, temperature, passes = self._transformer, self._arguments.temperature, []
        with model.register_forward_hook(lambda *_: passes.append(1)):
            began = time.perf_counter()
            ids = model.generate(
                torch.tensor([prompt]),
                attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
                max_new_tokens=self._arguments.max_tokens,
                prompt_lookup_num_tokens=drafted or None,
                do_sample=temperature > 0,
                temperature=temperature or None,
            )
        return Reply(ids.shape[1] - len(prompt), len(passes), time.perf_counter() - began)

    @functools.cached_property
    def _tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return transformers.AutoTokenizer.from_pretrained(self._arguments.checkpoint)

    @functools.cached_property
    def _transformer(self) -> Any:
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self._arguments.checkpoint, dtype=torch.float32)

    @functools.cached_property
    def _llama_cpp(self) -> LlamaCpp:
        assert self._arguments.llama_cpp, "llama.cpp needs --llama-cpp or LLAMA_CPP"
        folder = Location(self._arguments.checkpoint).weight_files()[0].parent
        return LlamaCpp(self._arguments.llama_cpp, folder, "int8", self._scratch)


def prompts_of(lm: LanguageModel, arguments: argparse.Namespace) -> list[Ids]:
    own = {"max_characters": MAX_CHARACTERS} if arguments.task == "spec_bench" else {}
    task = task_from_dict({"name": arguments.task, "path": arguments.path, **own})
    items = task.items()
    prompt_of = task.prompter(items, model_info(lm))  # type: ignore[attr-defined]
    chosen = list(items.values())[:: arguments.every][: arguments.limit]
    return [lm.encode(prompt_of(item)) for item in chosen]


def table(results: dict[str, Answers]) -> str:
    totals = {
        name: Reply(*map(sum, zip(*(cost for cost, _ in replies), strict=True)))
        for name, replies in results.items()
    }
    speeds = {name: total.tokens / total.seconds for name, total in totals.items()}
    wanted = [ids for _, ids in results[BASELINE]]
    lines = []
    for name, total in totals.items():
        cells = [f"{total.tokens:6} tokens", f"{total.tokens / total.passes:.2f} a pass"]
        cells.append(f"{speeds[name]:6.1f} a second")
        cells += [
            f"{speeds[name] / speeds[x]:.2f}x {x}" for x in (BASELINE, "llama.cpp") if x in speeds
        ]
        found = [ids for _, ids in results[name]]
        if None not in found and name != BASELINE:
            equal = sum(x == y for x, y in zip(found, wanted, strict=True))
            cells.append(f"{equal} of {len(wanted)} replies equal")
        lines.append("  ".join([f"{name:16}", *cells]))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task")
    parser.add_argument("path")
    parser.add_argument("--checkpoint", default=SMOL)
    parser.add_argument("--draft-model")
    parser.add_argument("--contenders", nargs="+", help="by default, each that has what it needs")
    parser.add_argument("--llama-cpp", type=Path, default=os.environ.get("LLAMA_CPP"))
    parser.add_argument("--every", type=int, default=1, help="ask only every n-th prompt")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--batch-size", type=int, default=1, help="for our contenders")
    arguments = parser.parse_args()
    names = arguments.contenders or [
        *("lookup", "lookup:7"),
        *("drafter:7", "both", "both:7") * bool(arguments.draft_model),
        *("llama.cpp", "llama.cpp:3") * bool(arguments.llama_cpp),
        *("transformers", "transformers:3"),
    ]
    results: dict[str, Answers] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        source = Contenders(arguments, Path(scratch))
        contenders = {name: source.named(name) for name in [BASELINE, *names]}
        prompts = prompts_of(source.plain, arguments)
        # With twice as many prompts as places, a batch stays full for most of its time.
        at_once = 1 if arguments.batch_size == 1 else 2 * arguments.batch_size
        for first in range(0, len(prompts), at_once):
            for name, contender in contenders.items():
                results[name] += contender(prompts[first : first + at_once])
            if (first + at_once) % _PROMPTS_BETWEEN_TABLES == 0:
                print(f"After {first + at_once} of {len(prompts)} prompts:", file=sys.stderr)
                print(table(results), file=sys.stderr, flush=True)
    prompt_tokens = sum(map(len, prompts))
    print(f"{arguments.checkpoint} on {machine()}")
    print(f"{len(prompts)} prompts of {arguments.task}, with {prompt_tokens} tokens in all")
    print(table(results))


if __name__ == "__main__":
    main()
