"""Score answers to a task's questions: generated here and timed, or saved earlier."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from mercury.api import LanguageModel
from mercury.data.rows import Fields, field, read_rows, text_field
from mercury.errors import MercuryError
from mercury.evaluation.results import Outcome
from mercury.evaluation.tasks import Item, QuestionTask
from mercury.sampling.options import Options
from mercury.sampling.reply import PromptTooLongError
from mercury.schema import given


def task_options(lm: LanguageModel, task: QuestionTask, chosen: Mapping[str, Any]) -> Options:
    """Greedy, seeded and with the task's own limits, unless `chosen` says otherwise."""
    protocol = {"temperature": 0.0, "seed": 0, "max_tokens": task.max_tokens}
    return lm.options(**{**protocol, "stop": task.stop(lm.card.chat), **given(chosen)})


def answer_questions(
    lm: LanguageModel, task: QuestionTask, items: Sequence[Item], options: Options, batch_size: int
) -> Outcome:
    """The clock covers tokenising, prefill and every pass. Only the replies' tokens count."""
    began = time.perf_counter()
    requests, refusal = {}, None
    for index, item in enumerate(items):
        try:
            requests[index] = lm.request(task.prompt(item, lm.card.chat), options)
        except PromptTooLongError as error:
            refusal = error
    if refusal and not requests:
        raise refusal
    console = Console(stderr=True)
    running = lm.run(list(requests.values()), batch_size)
    shown = track(
        running,
        task.name,
        len(requests),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    replies = dict(zip(requests, shown, strict=True))
    seconds = time.perf_counter() - began

    samples = []
    for index, item in enumerate(items):
        reply = replies.get(index)
        sample = _graded(task, index, item, reply.text if reply else "")
        sample["finish_reason"] = reply.finish_reason if reply else "prompt_too_long"
        sample["tokens"] = len(reply.token_ids) if reply else 0
        sample["forward_passes"] = reply.forward_passes if reply else 0
        samples.append(sample)
    tokens = sum(sample["tokens"] for sample in samples)
    figures = {
        **_scores(samples),
        "truncated_rate": sum(s["finish_reason"] == "length" for s in samples) / len(samples),
        "prompts_too_long": len(items) - len(requests),
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "tokens_per_forward": tokens / sum(sample["forward_passes"] for sample in samples),
    }
    return Outcome(figures, samples)


def grade_predictions(
    task: QuestionTask, items: Sequence[Item], path: Path, limit: int | None
) -> Outcome:
    seen = set[int]()

    def graded(row: Fields) -> Fields:
        name = text_field(row, "id")
        if not (name.isdecimal() and int(name) < len(items)):
            raise MercuryError(f"id must be a row of the task, 0 to {len(items) - 1}; got {name}")
        if (index := int(name)) in seen:
            raise MercuryError(f"id {index} appears twice")
        seen.add(index)
        asked = field(row, "question")
        if isinstance(asked, str) and items[index].question.strip() not in asked:
            raise MercuryError(f"its question is not row {index} of task={task.name} as given")
        text = "" if field(row, "text") is None and "text" in row else text_field(row, "text")
        return _graded(task, index, items[index], text)

    samples = sorted(read_rows(path, graded, ("id", "text")), key=lambda sample: sample["id"])[
        :limit
    ]
    untimed = {"tokens_per_second": None, "tokens_per_forward": None}
    return Outcome({**_scores(samples), **untimed}, samples)


def _graded(task: QuestionTask, index: int, item: Item, text: str) -> Fields:
    answer, correct = task.grade(item, text)
    return {
        "id": index,
        "question": item.question,
        "text": text,
        "answer": answer,
        "gold": str(item.gold),
        "correct": correct,
    }


def _scores(samples: Sequence[Fields]) -> dict[str, Any]:
    count = len(samples)
    accuracy = sum(sample["correct"] for sample in samples) / count
    return {
        "n": count,
        "accuracy": accuracy,
        "accuracy_stderr": math.sqrt(accuracy * (1 - accuracy) / count),
        "unparsed_rate": sum(sample["answer"] is None for sample in samples) / count,
    }
