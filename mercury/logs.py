"""Show the library's log messages, as the commands do.

Library code does not print. It logs to a logger below `mercury`, at INFO for progress and at
WARNING for what a user must see. A Python caller configures those loggers like any others.
"""

import logging
import sys


class _CurrentStderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each message, since progress bars and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def log_to_stderr() -> None:
    """Print every `mercury` message of level INFO or above on stderr, with no prefix.

    Each command calls this, and so must the entry point of a worker process that may log, because
    a spawned process inherits no handlers. Calling it again changes nothing.
    """
    logger = logging.getLogger("mercury")
    if not any(isinstance(handler, _CurrentStderrHandler) for handler in logger.handlers):
        logger.addHandler(_CurrentStderrHandler())
    logger.setLevel(logging.INFO)
    # Other libraries put handlers on the root logger, which would print each message again.
    logger.propagate = False
