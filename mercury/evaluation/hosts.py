"""The former names of `executors.py`, which the command line and the benchmarks still import."""

from mercury.evaluation.executors import ExecutorCache as Hosts
from mercury.evaluation.executors import machine_of

__all__ = ["Hosts", "machine_of"]
