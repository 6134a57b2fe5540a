"""Run one evaluation, from its settings to its folder of results.

There are four kinds: a loaded model generates replies, a server generates them, saved replies are
graded, or a loaded model's perplexity is measured. Each is reduced to a `_Plan`, and `evaluate`
carries out any plan in the same way: it makes the rows that the folder lacks, and sums them up.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track

from mercury.atomic import locked
from mercury.checkpoint.training_summary import training_summary
from mercury.data.rows import Fields
from mercury.diffusion.likelihood import Draws
from mercury.errors import MercuryError
from mercury.evaluation import perplexity, questions
from mercury.evaluation.config import EvaluationConfig
from mercury.evaluation.costs import cost_metrics
from mercury.evaluation.endpoint import Endpoint
from mercury.evaluation.executors import Executor, ExecutorCache
from mercury.evaluation.predictions import read_predictions
from mercury.evaluation.questions import KeyedPrompt, RowKey, row_key
from mercury.evaluation.results import SAMPLES, Results, ResultsWriter
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import GenerativeTask, Item, Task
from mercury.evaluation.tasks.perplexity import Perplexity
from mercury.evaluation.tasks.spec_bench import SpecBench
from mercury.registry import plugin_options
from mercury.schema import Count, Seed, as_arguments, check, given

logger = logging.getLogger(__name__)

# These options of a task change how it is run and not its result. They are not recorded, so a run
# may resume with other values.
_UNRECORDED_TASK_OPTIONS = ("allow_unsandboxed", "judge_device", "encoding")
# The first release did not have these, or not in every task. So each is recorded only if it is set.
_LATER_TASK_OPTIONS = {
    "shots_seed": None,
    "separator": None,
    "end_each_row": False,
    "detokenise": None,
    "monte_carlo_error": Perplexity.monte_carlo_error,
}


class _Plan(NamedTuple):
    """How one kind of evaluation makes its rows and sums them up."""

    keys: list[RowKey]  # Every row that the finished evaluation has.
    make_rows: Callable[[set[RowKey]], Iterable[Fields]]  # Makes the rows with the given keys.
    metrics: Callable[[Sequence[Fields]], dict[str, Any]]
    settings: dict[str, Any]  # These are recorded, and a resume must repeat them.
    provenance: dict[str, Any]  # The machine and the hash of the weights, where they are known.
    predictions: Sequence[Fields] | None = None  # Saved replies, which are always graded afresh.


def evaluate(config: EvaluationConfig, executors: ExecutorCache) -> Results:
    """Run or resume an evaluation in `config.run_dir`, and return its `results.json`."""
    task = task_from_dict(config.task)
    if config.encoding and not task.encoding:
        task = dataclasses.replace(task, encoding=config.encoding)
    config.refuse_unused_options(measures_likelihood=isinstance(task, Perplexity))
    items = task.items()
    if not isinstance(items, Mapping) or not items:
        raise MercuryError(f"task={task.name} must give a mapping of at least one item")
    if isinstance(task, GenerativeTask):
        task.check()
    data = task.describe(items)
    plan = _make_plan(config, task, items, executors)

    settings = _task_settings(config, task) | plan.settings
    metadata: dict[str, Any] = {"settings": settings, "data": data}
    if config.label is not None:
        metadata["label"] = config.label
    if config.published:
        metadata["published"] = given(dataclasses.asdict(config.published))
    metadata |= plan.provenance
    if config.checkpoint is not None and (training := training_summary(config.checkpoint)):
        metadata["training"] = training

    folder = Path(config.run_dir)
    with locked(folder, "evaluating"):
        writer = ResultsWriter(folder, metadata, plan.predictions)
        if writer.rows:
            logger.info("%s has %d of %d rows", folder, len(writer.rows), len(plan.keys))
        missing_keys = set(plan.keys) - {row_key(row) for row in writer.rows}
        if missing_keys:
            new_rows = writer.append(plan.make_rows(missing_keys))
            _consume_with_progress_bar(new_rows, task.name, len(missing_keys))
        writer.rows.sort(key=row_key)
        return writer.finish(plan.metrics(writer.rows))


def _task_settings(config: EvaluationConfig, task: Task) -> dict[str, Any]:
    settings: dict[str, Any] = {"task": task.name, "limit": config.limit}
    for name, value in dataclasses.asdict(task).items():
        is_unset = name in _LATER_TASK_OPTIONS and value == _LATER_TASK_OPTIONS[name]
        if name not in _UNRECORDED_TASK_OPTIONS and not is_unset:
            settings[f"task.{name}"] = value
    if settings.get("task.samples") == 1 or not settings.get("task.reshuffle"):
        settings.pop("task.reshuffle", None)  # The order is then that of the first release.
    return settings


def _model_settings(config: EvaluationConfig, executor: Executor) -> dict[str, Any]:
    """Return how the model was loaded, with the checkpoint's defaults filled in."""
    lm = executor.lm
    return {
        "checkpoint": config.checkpoint,
        "dtype": config.chosen_dtype(),
        "batch_size": config.batch_size,
        "quantize": lm.config.model.quantize or "none",
        "kv_cache": lm.cache.kv_cache,
        "chat": lm.config.chat,
        "tokenizer": config.tokenizer,
        "kv_budget": config.kv_budget,
        **({"draft_model": config.draft_model} if config.draft_model else {}),
        # Those that are not set are recorded too, so that a resume cannot set one unnoticed.
        "attention": config.attention,
        "mask_token_id": config.mask_token_id,
        **{name: config.family_options.get(name) for name in plugin_options("family")},
    }


def _consume_with_progress_bar(rows: Iterable[Fields], description: str, total: int) -> None:
    console = Console(stderr=True)
    hidden = not console.is_terminal
    for _ in track(rows, description, total, console=console, transient=True, disable=hidden):
        pass


def _make_plan(
    config: EvaluationConfig, task: Task, items: Mapping[int, Any], executors: ExecutorCache
) -> _Plan:
    if config.checkpoint is not None:
        executor = executors.get(config.checkpoint, config.load_options(), config.workers)
        config.log_device(config.workers, advice="workers=N uses N of them")
        if isinstance(task, Perplexity):
            return _plan_perplexity(config, task, items, executor)
        assert isinstance(task, GenerativeTask)
        return _plan_generation_by_model(config, task, items, executor)
    assert isinstance(task, GenerativeTask)
    if config.endpoint is not None:
        endpoint = Endpoint(config.endpoint, config.endpoint_model)
        return _plan_generation_by_server(config, task, items, endpoint)
    return _plan_grading_of_predictions(config, task, items)


def _plan_generation_by_model(
    config: EvaluationConfig, task: GenerativeTask, items: Mapping[int, Item], executor: Executor
) -> _Plan:
    lm = executor.lm
    options = questions.task_options(lm, task, config.decoding)
    tuned = {name: value for name, value in lm.config.tuned.items() if name not in config.decoding}
    if tuned:
        logger.info("using the checkpoint's tuned %s", as_arguments(tuned))
    keys = questions.row_keys(task, items, config.limit)
    prompts = questions.build_prompts(questions.model_info(lm), task, items, keys)
    questions.refuse_if_none_fits(lm, prompts, options)
    function = functools.partial(questions.generate_rows_after_warm_up, options, config.batch_size)
    generate = functools.partial(executor.run, function)
    settings = _model_settings(config, executor) | options.to_dict()
    return _plan_generation(task, items, prompts, generate, settings, executor.provenance)


def _plan_generation_by_server(
    config: EvaluationConfig, task: GenerativeTask, items: Mapping[int, Item], endpoint: Endpoint
) -> _Plan:
    options = questions.with_task_defaults(task, endpoint.model_info.chat, config.decoding)
    if config.reasoning_effort:
        options["reasoning_effort"] = config.reasoning_effort
    endpoint.check_options(options)
    # The server checks the other options, but each sample's seed is derived from this one here.
    check("seed", options["seed"], Seed)
    settings: dict[str, Any] = {**endpoint.settings, "batch_size": config.batch_size}
    settings |= endpoint.defaults | options
    if config.reasoning_effort and "refinement_steps" not in options:
        settings.pop("refinement_steps", None)  # The effort replaces the server's default.
    questions.refuse_equal_samples(task, settings["temperature"], settings.get("sampler"))
    keys = questions.row_keys(task, items, config.limit)
    prompts = questions.build_prompts(endpoint.model_info, task, items, keys)
    generate = functools.partial(endpoint.generate_rows, options, config.batch_size, len(prompts))
    return _plan_generation(task, items, prompts, generate, settings, endpoint.provenance)


def _plan_generation(
    task: GenerativeTask,
    items: Mapping[int, Item],
    prompts: list[KeyedPrompt],
    generate: Callable[[list[KeyedPrompt]], Iterable[list[Fields]]],
    settings: dict[str, Any],
    provenance: dict[str, Any],
) -> _Plan:
    """Return the plan that grades whatever `generate` answers, be it a model or a server."""

    def make_rows(keys: set[RowKey]) -> Iterable[Fields]:
        ungraded = generate([keyed for keyed in prompts if keyed.key in keys])
        return questions.grade_rows(task, items, ungraded)

    def metrics(rows: Sequence[Fields]) -> dict[str, Any]:
        return task.metrics(rows) | cost_metrics(rows)

    return _Plan([keyed.key for keyed in prompts], make_rows, metrics, settings, provenance)


def _plan_perplexity(
    config: EvaluationConfig, task: Perplexity, items: Mapping[int, Any], executor: Executor
) -> _Plan:
    seed = check("seed", config.decoding.get("seed", 0), Seed)
    block_size = check("block_size", config.decoding.get("block_size"), Count | None)
    diffusion = perplexity.with_block_size(executor.lm.config.diffusion, block_size)
    texts = perplexity.windowed_texts(executor.lm, task, items, seed, config.limit)
    if not any(text.windows for text in texts):
        raise MercuryError("no row of the task fits in task.window and the model's context")
    settings = _model_settings(config, executor) | {"seed": seed, "block_size": block_size}
    if perplexity.joins_documents(executor.lm, task, items):
        # A higher `limit` changes the last window, so it cannot extend this run.
        settings["joined_documents"] = min(len(items), config.limit or len(items))

    def make_rows(keys: set[RowKey]) -> Iterable[Fields]:
        pilot = functools.partial(perplexity.pilot_rows, diffusion, task, config.batch_size)
        (chosen,) = itertools.chain.from_iterable(executor.run(pilot, [texts]))
        draws = Draws(**chosen)
        if diffusion.denoises and not task.draws:
            logger.info(
                "each window gets %d draws of noise; a larger task.monte_carlo_error needs fewer",
                draws.total,
            )
        measure = functools.partial(perplexity.likelihood_rows, diffusion, draws, config.batch_size)
        groups = executor.run(measure, [text for text in texts if text.key in keys])
        return itertools.chain.from_iterable(groups)

    return _Plan(
        keys=[text.key for text in texts],
        make_rows=make_rows,
        metrics=perplexity.perplexity_metrics,
        settings=settings,
        provenance=executor.provenance,
    )


def _plan_grading_of_predictions(
    config: EvaluationConfig, task: GenerativeTask, items: Mapping[int, Item]
) -> _Plan:
    assert config.predictions is not None
    if isinstance(task, SpecBench):
        raise MercuryError("task=spec_bench times a model; it has nothing to grade in predictions")
    if Path(config.predictions).resolve() == Path(config.run_dir, SAMPLES).resolve():
        raise MercuryError("grading would overwrite the predictions; give another run_dir")
    predictions = read_predictions(task, items, config.predictions, config.limit, config.encoding)

    def make_rows(keys: set[RowKey]) -> Iterable[Fields]:
        # This kind of run never resumes, so `keys` are those of all the predictions.
        return questions.grade_rows(task, items, [predictions])

    def metrics(rows: Sequence[Fields]) -> dict[str, Any]:
        return task.metrics(rows) | {"tokens_per_second": None, "tokens_per_forward": None}

    keys = [row_key(row) for row in predictions]
    return _Plan(keys, make_rows, metrics, {"predictions": config.predictions}, {}, predictions)
