"""Where a run stands in optimizer steps. Lightning's hooks count micro-batches."""

import lightning


def ends_step(trainer: lightning.Trainer, micro_batch_index: int) -> bool:
    """Return whether this micro-batch is the last of its step on this device."""
    return (micro_batch_index + 1) % trainer.accumulate_grad_batches == 0


def is_due(trainer: lightning.Trainer, period: int) -> bool:
    """Return whether the steps taken are a multiple of `period`, or are all of the run's."""
    return trainer.global_step % period == 0 or trainer.should_stop
