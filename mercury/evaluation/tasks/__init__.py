"""Tasks: each yields its items and grades text. None of them sees a model."""

from collections.abc import Mapping
from typing import Any

from mercury.evaluation.tasks.base import Task
from mercury.evaluation.tasks.code import MBPP, HumanEval
from mercury.evaluation.tasks.custom import Custom
from mercury.evaluation.tasks.generation import Generation
from mercury.evaluation.tasks.gpqa import GPQA
from mercury.evaluation.tasks.lcb import LiveCodeBench
from mercury.evaluation.tasks.maths import AIME, GSM8K, MATH, WordProblemsTask
from mercury.evaluation.tasks.needle import Needle
from mercury.evaluation.tasks.perplexity import Perplexity
from mercury.schema import build_named

_QUESTIONS = (
    WordProblemsTask,
    GSM8K,
    MATH,
    AIME,
    GPQA,
    HumanEval,
    MBPP,
    LiveCodeBench,
    Custom,
    Needle,
)
TASKS: dict[str, Any] = {task.name: task for task in (*_QUESTIONS, Generation, Perplexity)}


def task_from_dict(values: Mapping[str, Any]) -> Task:
    return build_named("task", TASKS, values)
