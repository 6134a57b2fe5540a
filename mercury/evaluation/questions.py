"""Put a task's questions to a model: build the prompts, generate the replies, and grade them.

The result is a row for each reply, as `samples.jsonl` stores it. A row also records what its reply
cost. The clock runs only while prompts are tokenised and the engine works, so the time that the
caller takes to grade and write the rows is left out.
"""

import dataclasses
import functools
from collections import abc, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mercury.api import LanguageModel
from mercury.data.rows import Fields
from mercury.engine.decoding import SAMPLERS
from mercury.engine.options import Options
from mercury.engine.request import PromptTooLongError, Request
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.evaluation.costs import PROMPT_TOO_LONG
from mercury.evaluation.tasks.base import CUT_IN_REASONING, GenerativeTask, Item, ModelInfo, Prompt
from mercury.kernels.checks import steady_clock
from mercury.model.devices import cores
from mercury.model.flops import flop_costs
from mercury.text.grammar import check_format
from mercury.text.reasoning import opens_reasoning, split_reasoning

_MAX_GRADING_THREADS = 16
_MAX_TAG_TOKENS = 16  # An opening tag of reasoning, with the line ends after it, has no more.


class RowKey(NamedTuple):
    """What identifies a row of results."""

    id: int  # The item's zero-based row in the task.
    sample: int  # Which of the `task.samples` replies to that item it is.


class KeyedPrompt(NamedTuple):
    """A prompt, with the key of the row that its reply will go into."""

    key: RowKey
    prompt: Prompt


def row_key(row: Mapping[str, Any]) -> RowKey:
    """Return the key of a row of results. The rows of `task=perplexity` have no `sample`."""
    return RowKey(row["id"], row.get("sample", 0))


def row_keys(task: GenerativeTask, items: Mapping[int, Item], limit: int | None) -> list[RowKey]:
    """Return the key of every sample of the first `limit` items."""
    item_ids = list(items)[:limit]
    return [RowKey(item_id, sample) for item_id in item_ids for sample in range(task.samples)]


def with_task_defaults(
    task: GenerativeTask, chat: bool, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `chosen` decoding options, over an evaluation's defaults.

    By default decoding is greedy and seeded, and has the task's length limit and stop strings.
    """
    if chosen.get("template") is not None:  # It sets the reply's length and its end.
        return {"temperature": 0.0, "seed": 0, **chosen}
    # A stop string could cut JSON short, so the engine refuses the two together.
    stop = () if check_format(chosen.get("response_format")) else task.stop(chat)
    return {"temperature": 0.0, "seed": 0, "max_tokens": task.max_tokens, "stop": stop, **chosen}


def task_options(lm: LanguageModel, task: GenerativeTask, chosen: Mapping[str, Any]) -> Options:
    """Return the checked options with which `lm` answers `task`."""
    options = lm.options(**with_task_defaults(task, lm.config.chat, chosen))
    refuse_equal_samples(task, options.temperature, options.sampler)
    lm.warn_of_unread_variables(options)
    return options


def refuse_equal_samples(task: GenerativeTask, temperature: float, sampler: str | None) -> None:
    """Raise an error if the task wants several samples and decoding is deterministic."""
    # A server may have a sampler that is not registered in this process.
    decoder = SAMPLERS.get(sampler or "")
    is_random = bool(temperature) or (decoder is not None and decoder.ancestral)
    if task.samples > 1 and not is_random:
        raise MercuryError(
            "task.samples needs a temperature above 0, or they would all be the same"
        )


def model_info(lm: LanguageModel) -> ModelInfo:
    """Return what a task may know of `lm` when it builds a prompt."""
    return ModelInfo(
        chat=lm.config.chat,
        count_tokens=lambda prompt: len(lm.encode(prompt)),
        context_length=lm.config.model.context_length,
        pretrained=lm.config.origin is not None,
    )


def build_prompts(
    model: ModelInfo,
    task: GenerativeTask,
    items: Mapping[int, Item],
    keys: abc.Sequence[tuple[int, int]],
) -> list[KeyedPrompt]:
    """Return a prompt for each of `keys`. The samples of one item usually share theirs."""
    make_prompt = task.prompter(items, model)
    shared_prompt = functools.cache(lambda item_id: make_prompt(items[item_id]))
    prompts = []
    for item_id, sample in keys:
        item = task.for_sample(items[item_id], sample)
        prompt = shared_prompt(item_id) if item is items[item_id] else make_prompt(item)
        prompts.append(KeyedPrompt(RowKey(item_id, sample), prompt))
    return prompts


def prompts_that_fit(
    lm: LanguageModel, prompts: abc.Sequence[KeyedPrompt], options: Options
) -> Iterator[KeyedPrompt]:
    """Yield the prompts that leave room for a reply in the context. It is an error if none does."""
    num_too_long = 0
    for keyed in prompts:
        try:
            lm.request(keyed.prompt, options)
        except PromptTooLongError as error:
            num_too_long += 1
            if num_too_long == len(prompts):
                raise MercuryError(f"no prompt of the task fits; for the last, {error}") from error
        else:
            yield keyed


def refuse_if_none_fits(
    lm: LanguageModel, prompts: abc.Sequence[KeyedPrompt], options: Options
) -> None:
    """Raise an error if every prompt is too long. It stops at the first that fits."""
    next(prompts_that_fit(lm, prompts, options), None)


@dataclasses.dataclass
class _Timing:
    """The times of one sequence, in seconds on the clock of `generate_rows`."""

    key: RowKey
    submitted_at: float
    seconds: float = 0.0  # Its equal share of each pass that it took part in.
    first_token_seconds: float | None = None

    def add_pass(self, sequence: Sequence, share: float, clock: float) -> None:
        self.seconds += share
        has_output = sequence.num_committed > sequence.num_prompt_tokens
        if self.first_token_seconds is None and (has_output or sequence.finish_reason):
            self.first_token_seconds = clock - self.submitted_at


def generate_rows(
    options: Options, batch_size: int, lm: LanguageModel, prompts: abc.Sequence[KeyedPrompt]
) -> Iterator[list[Fields]]:
    """Answer `prompts`, and yield the ungraded rows that each pass finishes.

    A request's latency counts from the moment at which the batch has room for it. Checking a
    kernel or recording a pass is not timed. A prompt that is too long gets an `unanswered_row`.
    """
    flops = flop_costs(lm.config.model)
    finished_rows: list[Fields] = []
    submitted_keys: deque[RowKey] = deque()
    timings: dict[Sequence, _Timing] = {}

    def requests() -> Iterator[Request]:
        # The engine reads a request when it has room for it, so tokenising is on the clock.
        for key, prompt in prompts:
            try:
                request = lm.request(prompt, options.for_sample(key.sample))
            except PromptTooLongError:
                finished_rows.append(unanswered_row(key))
            else:
                submitted_keys.append(key)
                yield request

    engine = lm.engine(batch_size)
    clock = 0.0
    resumed_at = steady_clock()
    for step in engine.drain(requests()):
        elapsed = steady_clock() - resumed_at
        for sequence in step.submitted:
            timings[sequence] = _Timing(submitted_keys.popleft(), submitted_at=clock)
        clock += elapsed
        for sequence in step.running:
            timings[sequence].add_pass(sequence, elapsed / len(step.running), clock)
        for sequence in step.finished:
            timing = timings.pop(sequence)
            finished_rows.append(
                {
                    "id": timing.key.id,
                    "sample": timing.key.sample,
                    **reply_columns(sequence),
                    "flops": flops.total(*sequence.work),
                    "seconds": timing.seconds,
                    "first_token_seconds": timing.first_token_seconds,
                    "latency_seconds": clock - timing.submitted_at,
                }
            )
        if finished_rows:
            yield finished_rows.copy()
            finished_rows.clear()
        resumed_at = steady_clock()
    if finished_rows:  # The last prompts were too long, so no pass followed them.
        yield finished_rows


def reply_columns(sequence: Sequence) -> Fields:
    """Return what a row says of a finished reply, apart from its cost in FLOPs and time."""
    return {
        "text": sequence.text(),
        "finish_reason": sequence.finish_reason,
        "tokens": len(sequence.token_ids),
        "forward_passes": sequence.forward_passes,
        **({CUT_IN_REASONING: True} if _is_cut_in_reasoning(sequence) else {}),
    }


def _is_cut_in_reasoning(sequence: Sequence) -> bool:
    decode = sequence.request.decode
    if decode is None or sequence.finish_reason != "length":
        return False
    prompt_end = decode(sequence.request.prompt[-_MAX_TAG_TOKENS:])
    return opens_reasoning(prompt_end) and not split_reasoning(sequence.text()).reasoning


def generate_rows_after_warm_up(
    options: Options, batch_size: int, lm: LanguageModel, prompts: abc.Sequence[KeyedPrompt]
) -> Iterator[list[Fields]]:
    """Run one untimed request now, and return `generate_rows`.

    Without that request, the first job of a sweep would pay for building and checking the kernels.
    """
    lm.warm_up(options)
    return generate_rows(options, batch_size, lm, prompts)


def unanswered_row(key: RowKey) -> Fields:
    """Return the row of a prompt that is too long. Its empty text is graded as wrong."""
    return {
        "id": key.id,
        "sample": key.sample,
        "text": "",
        "finish_reason": PROMPT_TOO_LONG,
        "tokens": 0,
        "forward_passes": 0,
    }


def grade_rows(
    task: GenerativeTask, items: Mapping[int, Item], groups: Iterable[abc.Sequence[Fields]]
) -> Iterator[Fields]:
    """Yield each row of `groups` with its question and its grade added.

    The rows of one group are graded in parallel, since some graders wait for another process.
    """

    def graded(row: Fields) -> Fields:
        item = task.for_sample(items[row["id"]], row["sample"])
        text = "" if row.get(CUT_IN_REASONING) else row["text"]
        question = {} if task.private else {"question": item.question}
        return {"id": row["id"], **question, **row, **task.assess(item, text)}

    pool = ThreadPoolExecutor(min(cores(), _MAX_GRADING_THREADS))
    try:
        for rows in groups:
            yield from pool.map(graded, rows)
    finally:
        pool.shutdown(cancel_futures=True)
