"""One evaluation, from its settings to its folder of results."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track

from mercury.atomic import locked
from mercury.data.rows import Fields
from mercury.errors import MercuryError
from mercury.evaluation import perplexity, questions
from mercury.evaluation.config import EvaluationConfig
from mercury.evaluation.endpoint import Endpoint
from mercury.evaluation.hosts import Here, Hosts, Workers
from mercury.evaluation.predictions import read_predictions
from mercury.evaluation.questions import Key, key_of
from mercury.evaluation.results import SAMPLES, Journal, Results
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import WritingTask
from mercury.evaluation.tasks.perplexity import Perplexity
from mercury.schema import Count, Seed, as_arguments, check, given

# They change how a reply is graded safely or where, and not its grade.
_UNRECORDED = ("allow_unsandboxed", "judge_device")


class _Plan(NamedTuple):
    keys: list[Key]
    make: Callable[[set[Key]], Iterable[Fields]]  # the rows of these keys
    figures: Callable[[Sequence[Fields]], dict[str, Any]]
    settings: dict[str, Any]


def evaluate(config: EvaluationConfig, hosts: Hosts) -> Results:
    task, folder = task_from_dict(config.task), Path(config.run_dir)
    config.refuse_unused(isinstance(task, Perplexity))
    if not (isinstance(items := task.items(), Mapping) and items):
        raise MercuryError(f"task={task.name} must give a mapping of at least one item")
    if isinstance(task, WritingTask):
        task.check()
    settings: dict[str, Any] = {"task": task.name, "limit": config.limit}
    own = dataclasses.asdict(task).items()
    settings |= {f"task.{name}": value for name, value in own if name not in _UNRECORDED}
    record: dict[str, Any] = {"data": task.describe(items), **given({"label": config.label})}
    if config.published:
        record["published"] = given(dataclasses.asdict(config.published))

    if config.endpoint is not None:
        assert isinstance(task, WritingTask)
        endpoint = Endpoint(config.endpoint, config.endpoint_model)
        record |= endpoint.facts
        plan = _calling(config, task, items, endpoint)
    elif config.checkpoint is None:
        assert isinstance(task, WritingTask)
        plan = _regrading(config, task, items)
    else:
        host = hosts.get(config.checkpoint, config.load_options(), config.workers)
        record |= host.facts
        settings |= {name: getattr(config, name) for name in ("checkpoint", "dtype", "batch_size")}
        settings["quantize"] = host.lm.config.model.quantize or "none"
        settings["kv_cache"] = host.lm.cache.kv_cache
        settings["chat"] = host.lm.config.chat
        settings |= {name: getattr(config, name) for name in ("tokenizer", "kv_budget")}
        planner: Any = _reading if isinstance(task, Perplexity) else _writing
        plan = planner(config, task, items, host)

    with locked(folder, "evaluating"):
        record = {"settings": settings | plan.settings, **record}
        journal = Journal(folder, record, resume=config.predictions is None)
        wanted = set(plan.keys).difference(map(key_of, journal.rows))
        if journal.rows:
            print(f"{folder} has {len(journal.rows)} of {len(plan.keys)} rows", file=sys.stderr)
        if wanted:
            console = Console(stderr=True)
            rows, hidden = journal.extend(plan.make(wanted)), not console.is_terminal
            list(
                track(rows, task.name, len(wanted), console=console, transient=True, disable=hidden)
            )
        journal.rows.sort(key=key_of)
        return journal.finish(plan.figures(journal.rows))


def _writing(
    config: EvaluationConfig, task: WritingTask, items: Mapping[int, Any], host: Here | Workers
) -> _Plan:
    options = questions.task_options(host.lm, task, config.decoding)
    if tuned := {k: v for k, v in host.lm.config.tuned.items() if k not in config.decoding}:
        print(f"using the checkpoint's tuned {as_arguments(tuned)}", file=sys.stderr)
    keys = questions.keys_of(task, items, config.limit)
    asks = questions.asks_for(questions.reader_of(host.lm), task, items, keys)
    questions.refuse_if_none_fits(host.lm, asks, options)
    work = functools.partial(questions.warmed_replies, options, config.batch_size)
    return _asking(task, items, asks, functools.partial(host.run, work), options.to_dict())


def _calling(
    config: EvaluationConfig, task: WritingTask, items: Mapping[int, Any], endpoint: Endpoint
) -> _Plan:
    options = questions.protocol(task, endpoint.reader.chat, config.decoding)
    check("seed", options["seed"], Seed)
    settings = {
        **endpoint.settings,
        "batch_size": config.batch_size,
        **endpoint.defaults,
        **options,
    }
    questions.refuse_equal_samples(task, settings["temperature"], settings.get("sampler"))
    keys = questions.keys_of(task, items, config.limit)
    asks = questions.asks_for(endpoint.reader, task, items, keys)
    answer = functools.partial(endpoint.replies, options, config.batch_size, len(asks))
    return _asking(task, items, asks, answer, settings)


def _asking(
    task: WritingTask,
    items: Mapping[int, Any],
    asks: list[questions.Ask],
    answer: Callable[[list[questions.Ask]], Iterable[list[Fields]]],
    settings: dict[str, Any],
) -> _Plan:
    def make(wanted: set[Key]) -> Iterable[Fields]:
        return questions.assessed(task, items, answer([ask for ask in asks if ask.key in wanted]))

    def figures(rows: Sequence[Fields]) -> dict[str, Any]:
        return task.figures(rows) | questions.cost_figures(rows)

    return _Plan([ask.key for ask in asks], make, figures, settings)


def _reading(
    config: EvaluationConfig, task: Perplexity, items: Mapping[int, Any], host: Here | Workers
) -> _Plan:
    seed = check("seed", config.decoding.get("seed", 0), Seed)
    size = check("block_size", config.decoding.get("block_size"), Count | None)
    diffusion = perplexity.with_block_size(host.lm.config.diffusion, size)
    every = perplexity.readings_for(host.lm, task, items, seed)
    readings = list(itertools.islice(every, config.limit))
    if not any(reading.windows for reading in readings):
        raise MercuryError("no row of the task fits in task.window and the model's context")
    work = functools.partial(perplexity.likelihoods, diffusion, config.batch_size)

    def make(wanted: set[Key]) -> Iterable[Fields]:
        return itertools.chain.from_iterable(
            host.run(work, [r for r in readings if r.key in wanted])
        )

    keys = [reading.key for reading in readings]
    return _Plan(keys, make, perplexity.perplexity_figures, {"seed": seed, "block_size": size})


def _regrading(config: EvaluationConfig, task: WritingTask, items: Mapping[int, Any]) -> _Plan:
    assert config.predictions is not None
    if Path(config.predictions).resolve() == Path(config.run_dir, SAMPLES).resolve():
        raise MercuryError("grading would overwrite the predictions; give another run_dir")
    saved = read_predictions(task, items, config.predictions, config.limit)
    untimed = {"tokens_per_second": None, "tokens_per_forward": None}
    return _Plan(
        list(map(key_of, saved)),
        lambda wanted: questions.assessed(task, items, [saved]),
        lambda rows: task.figures(rows) | untimed,
        {"predictions": config.predictions},
    )
