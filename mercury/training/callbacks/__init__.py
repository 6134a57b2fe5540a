"""What a run does between its steps, apart from saving: it logs, shows progress and validates."""

from mercury.training.callbacks.loggers import MetricsLogger
from mercury.training.callbacks.progress import ProgressBar, quieten_libraries
from mercury.training.callbacks.validation import Validation

__all__ = ["MetricsLogger", "ProgressBar", "Validation", "quieten_libraries"]
