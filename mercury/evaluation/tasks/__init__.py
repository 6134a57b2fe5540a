"""Tasks: each yields its items and grades text. None of them sees a model."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from mercury.evaluation.tasks.base import TASKS, Task
from mercury.schema import build_named

for _module in pkgutil.iter_modules(__path__):  # each adds its own
    importlib.import_module(f"{__name__}.{_module.name}")


def task_from_dict(values: Mapping[str, Any]) -> Task:
    return build_named("task", TASKS, values)
