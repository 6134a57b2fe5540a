"""One rank of `test_scale.py`: it runs many commands, since starting a process takes seconds.

A command is a list of options, the step after which it is cut off, and a step to fill with NaN.
"""

import contextlib
import functools
import gc
import json
import math
import sys

from helpers import AfterStep, CutOff, mercury_cli
from speedups import speed_up_hydra

from mercury.model import mlp
from mercury.training import memory, run


def meddle(last, poisoned, trainer, module):
    if trainer.global_step == last:
        raise CutOff
    if trainer.global_step + 1 == poisoned and trainer.is_global_zero:
        hook = module.model.norm.register_forward_hook(
            lambda *call: (hook.remove(), call[2] * math.nan)[1]
        )


if __name__ == "__main__":
    gc.freeze()  # The collector need not search the libraries again and again.
    speed_up_hydra()
    real, mlp.MIN_WIDTH_TO_RECOMPUTE = run.train, 1  # as at full size
    for options, last, poisoned in json.loads(sys.argv[1]):
        # A run of this name validates a layer at a time, as a model too large to copy does.
        memory._MAX_VALIDATION_SHARE = 0 if options[-1].endswith("streamed") else 1
        callback = AfterStep(functools.partial(meddle, last, poisoned))
        run.train = functools.partial(real, callbacks=[callback])
        with contextlib.suppress(CutOff):
            mercury_cli("train", *options)
