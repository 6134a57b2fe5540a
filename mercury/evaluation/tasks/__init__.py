"""The tasks. Each one supplies items, builds their prompts and grades text; none sees a model.

`base.py` has the base classes, and each other module registers the tasks that it defines.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from mercury.evaluation.tasks.base import TASKS, Task
from mercury.schema import build_named

# Importing a module registers its tasks, so a new file in this folder needs no entry here.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def task_from_dict(values: Mapping[str, Any]) -> Task:
    """Return the task that `values["name"]` names, with the other values as its options."""
    return build_named("task", TASKS, values)
