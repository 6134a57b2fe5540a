"""The real Lightning module and strategies on random tokens, with no files and no checkpoints."""

import importlib.util
import itertools
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import lightning
import numpy as np

# A machine that is borrowed for a check may lack these. Only the readers of data files use them.
_ABSENT = [name for name in ("datasets", "pyarrow") if importlib.util.find_spec(name) is None]
sys.modules.update(dict.fromkeys(_ABSENT, mock.MagicMock()))
from mercury.data.batches import MicroBatch  # noqa: E402
from mercury.diffusion.layout import Document, Row, make_batch  # noqa: E402
from mercury.diffusion.objective import Objective  # noqa: E402
from mercury.training import batch_sources, callbacks, cluster, module, run, sizing, start  # noqa: E402
from mercury.training.config import RunConfig  # noqa: E402

for _name in _ABSENT:
    del sys.modules[_name]


class RandomRows(batch_sources.BatchSource):
    """Full rows of random tokens."""

    def __init__(self, config: RunConfig, planned: Any) -> None:
        super().__init__(config)
        self.diffusion = planned.config.diffusion
        self._vocab_size = planned.config.model.vocab_size

    def micro_batches(self) -> Any:
        return map(self._micro_batch, itertools.count())

    def loader(self, first_step: int, rank: int) -> Any:
        return self.micro_batches()

    def _micro_batch(self, index: int) -> MicroBatch:
        data = self.config.data
        shape = data.batch_size // self.config.micro_batches_per_step, data.max_length
        tokens = np.random.default_rng(index).integers(self._vocab_size - 1, size=shape)
        is_target = np.arange(data.max_length) > 0
        rows = [Row([Document(row, is_target)], [index, n]) for n, row in enumerate(tokens)]
        num_targets = data.batch_size * (data.max_length - 1)
        return MicroBatch([make_batch(rows, self.diffusion)], tokens.size, num_targets)


def fit(config: RunConfig, watchers: Sequence[lightning.Callback] = ()) -> module.DiffusionModule:
    """Train a new model for `trainer.max_steps`, and return its module."""
    callbacks.quieten_libraries()
    config = cluster.resolve_devices(config)
    trainer = run.make_trainer(config)
    trainer.callbacks += watchers  # type: ignore[attr-defined]
    planned = start.planned_model(config)
    trainer.accumulate_grad_batches = sizing.accumulations(config)[0]
    config = config.with_trainer(accumulate_grad_batches=trainer.accumulate_grad_batches)
    objective = Objective(planned.config.diffusion, planned.config.model.vocab_size)
    source = RandomRows(config, planned)
    trained = module.DiffusionModule(planned.model, objective, config, source)
    trainer.strategy.read_weights = planned.read_weights  # type: ignore[attr-defined]
    trainer.fit(trained)
    return trained
