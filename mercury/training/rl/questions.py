"""The questions that an RL run trains on. Validation asks the task's own."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable

from mercury.data.batches import shuffled_draws
from mercury.data.source import Source
from mercury.errors import MercuryError
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import FileTask, Item, QuestionTask, content_hash
from mercury.training.config import RunConfig

logger = logging.getLogger(__name__)


class Questions(Source):
    """The data of an RL run, which has questions and no examples to imitate.

    The questions are those of `data.path`, which is a file in the task's format. Without one, the
    task generates them. A task that cannot is trained on its own questions.
    """

    def __init__(self, config: RunConfig) -> None:
        super().__init__(dataclasses.replace(config.data, path=None))
        assert config.task is not None
        task = task_from_dict(config.task)
        if not isinstance(task, QuestionTask):
            raise MercuryError(f"task={task.name} has no right answers for RL to reward")
        self.task = task
        self._seed = config.seed
        tested = task.items().values()
        asked = {item.question for item in tested}
        found = self._find(config)
        candidates = list(itertools.islice(tested if found is None else found, config.data.limit))
        unseen = [item for item in candidates if item.question not in asked]
        self._is_tested_on_them = not unseen
        self.items = dict(enumerate(unseen or candidates))
        if not self.items:
            raise MercuryError(f"task={task.name} has no questions to train on")
        self.hash = content_hash(self.items)

    def of_round(self, number: int, count: int) -> list[int]:
        """Return the ids of a round's `count` questions. Each epoch has an order of its own."""
        return shuffled_draws(len(self.items), self._seed, number, count)[1]

    def log(self) -> None:
        logger.info(f"data: {len(self.items):,} questions of task={self.task.name}")
        if self._is_tested_on_them:
            logger.warning(
                "warning: validation asks the questions that are trained on; give others to train"
                " on as data.path"
            )

    def _find(self, config: RunConfig) -> Iterable[Item] | None:
        if not config.data.path:
            return self.task.training_items(config.rl.questions)
        if not isinstance(self.task, FileTask):
            raise MercuryError(f"task={self.task.name} reads no file, so it takes no data.path")
        task = self.task.with_path(config.data.path)
        return (
            dataclasses.replace(task, encoding=config.data.encoding or task.encoding)
            .items()
            .values()
        )
