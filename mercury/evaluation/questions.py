"""Have a model answer prompts, and say what each answer cost.

The clock runs only while the engine does, so grading and writing are not timed. Every cost is kept
in its row, and so a run's figures survive a resume and add up over workers.
"""

import dataclasses
import time
from collections import abc, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from mercury.api import LanguageModel
from mercury.data.rows import Fields
from mercury.engine.decoding import DECODERS
from mercury.engine.options import Options
from mercury.engine.request import PromptTooLongError
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import Item, Prompt, Reader, WritingTask
from mercury.model.devices import cores
from mercury.model.flops import flop_costs
from mercury.text.grammar import check_format

Key = tuple[int, int]  # a row's `id` and `sample`

_TOO_LONG = "prompt_too_long"


class Ask(NamedTuple):
    key: Key
    prompt: Prompt


@dataclasses.dataclass
class _Timing:
    key: Key
    began: float
    seconds: float = 0.0  # its share of the passes that it took part in
    first_token: float | None = None


def protocol(task: WritingTask, chat: bool, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, seeded and with the task's own limits, unless `chosen` says otherwise."""
    stop = () if check_format(chosen.get("response_format")) else task.stop(chat)
    return {"temperature": 0.0, "seed": 0, "max_tokens": task.max_tokens, "stop": stop, **chosen}


def refuse_equal_samples(task: WritingTask, temperature: float, sampler: str | None) -> None:
    rule = DECODERS.get(sampler or "")  # a server's may be unknown here
    if task.samples > 1 and not temperature and not (rule and rule.ancestral):
        raise MercuryError(
            "task.samples needs a temperature above 0, or they would all be the same"
        )


def task_options(lm: LanguageModel, task: WritingTask, chosen: Mapping[str, Any]) -> Options:
    options = lm.options(**protocol(task, lm.config.chat, chosen))
    refuse_equal_samples(task, options.temperature, options.sampler)
    return options


def reader_of(lm: LanguageModel) -> Reader:
    return Reader(lm.config.chat, lambda prompt: len(lm.encode(prompt)))


def asks_for(
    reader: Reader, task: WritingTask, items: Mapping[int, Item], keys: abc.Sequence[Key]
) -> list[Ask]:
    prompt = task.prompter(items, reader)
    prompts = {index: prompt(items[index]) for index in dict.fromkeys(key[0] for key in keys)}
    return [Ask(key, prompts[key[0]]) for key in keys]


def fitting(lm: LanguageModel, asks: abc.Sequence[Ask], options: Options) -> Iterator[Ask]:
    """Those that leave room for a reply. It is an error if none does."""
    too_long = 0
    for ask in asks:
        try:
            lm.request(ask.prompt, options)
            yield ask
        except PromptTooLongError as error:
            if (too_long := too_long + 1) == len(asks):
                raise MercuryError(f"no prompt of the task fits; for the last, {error}") from error


def refuse_if_none_fits(lm: LanguageModel, asks: abc.Sequence[Ask], options: Options) -> None:
    next(fitting(lm, asks, options), None)


def replies(
    options: Options, batch_size: int, lm: LanguageModel, asks: abc.Sequence[Ask]
) -> Iterator[list[Fields]]:
    """The rows that each pass finishes. A request's clock starts when the batch has room for it."""
    engine, costs, clock = lm.engine(batch_size), flop_costs(lm.config.model), 0.0
    waiting, running = deque(asks), dict[Sequence, _Timing]()
    while waiting or running:
        began, rows = time.perf_counter(), []
        while waiting and len(running) < batch_size:
            key, prompt = waiting.popleft()
            try:
                request = lm.request(prompt, options.for_sample(key[1]))
                running[engine.submit(request)] = _Timing(key, clock)
            except PromptTooLongError:
                rows.append(unanswered(key))
        active = engine.step()
        clock += (spent := time.perf_counter() - began)
        for reply in active:
            timing = running[reply]
            timing.seconds += spent / len(active)
            if timing.first_token is None and (
                reply.num_committed > reply.num_prompt_tokens or reply.finish_reason
            ):
                timing.first_token = clock - timing.began
            if reply.finish_reason:
                del running[reply]
                row = {
                    "text": reply.text(),
                    "finish_reason": reply.finish_reason,
                    "tokens": len(reply.token_ids),
                    "forward_passes": reply.forward_passes,
                    "flops": costs.total(*reply.work),
                    "seconds": timing.seconds,
                    "first_token_seconds": timing.first_token,
                    "latency_seconds": clock - timing.began,
                }
                rows.append(unanswered(timing.key) | row)
        if rows:
            yield rows


def warmed_replies(
    options: Options, batch_size: int, lm: LanguageModel, asks: abc.Sequence[Ask]
) -> Iterator[list[Fields]]:
    """After an untimed request, or the first job of a sweep would pay for starting the kernels."""
    lm.warm_up(options)
    return replies(options, batch_size, lm, asks)


def unanswered(key: Key) -> Fields:
    """The row of a prompt that is too long."""
    nothing = {"tokens": 0, "forward_passes": 0}
    return {"id": key[0], "sample": key[1], "text": "", "finish_reason": _TOO_LONG, **nothing}


def assessed(
    task: WritingTask, items: Mapping[int, Item], groups: Iterable[abc.Sequence[Fields]]
) -> Iterator[Fields]:
    """Graders that run programs do so side by side."""

    def assess(row: Fields) -> Fields:
        item = items[row["id"]]
        question = {} if task.private else {"question": item.question}
        return {"id": row["id"], **question, **row, **task.assess(item, row["text"])}

    pool = ThreadPoolExecutor(min(cores(), 16))
    try:
        for rows in groups:
            yield from pool.map(assess, rows)
    finally:
        pool.shutdown(cancel_futures=True)


def cost_figures(rows: abc.Sequence[Fields]) -> dict[str, Any]:
    """Only the replies' tokens count, over all that was done for them."""
    ran = [row for row in rows if row["finish_reason"] != _TOO_LONG]
    tokens, passes, flops, seconds = (  # a server may not count the middle two
        sum(row.get(name) or 0 for row in ran)
        for name in ("tokens", "forward_passes", "flops", "seconds")
    )
    first, whole = (
        [row[f"{x}_seconds"] for row in ran] or [np.nan] for x in ("first_token", "latency")
    )
    return {
        "truncated_rate": sum(row["finish_reason"] == "length" for row in rows) / len(rows),
        "prompts_too_long": len(rows) - len(ran),
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / (seconds or np.nan),
        "tokens_per_forward": tokens / (passes or np.nan),
        "flops_per_token": (flops or np.nan) / (tokens or np.nan),
        "first_token_seconds": float(np.median(first)),
        "latency_median_seconds": float(np.median(whole)),
        "latency_p95_seconds": float(np.percentile(whole, 95)),
    }


def keys_of(task: WritingTask, items: Mapping[int, Item], limit: int | None) -> list[Key]:
    return [(index, sample) for index in list(items)[:limit] for sample in range(task.samples)]


def key_of(row: Mapping[str, Any]) -> Key:
    return row["id"], row.get("sample", 0)
