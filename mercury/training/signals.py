"""The signals on which a run saves a checkpoint and stops."""

import signal

# SIGUSR2 is submitit's warning of a pre-emption or a time limit. Windows does not have it.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGUSR2", "SIGTERM", "SIGINT") if hasattr(signal, name)
]


def ignore_stop_signals(worker_id: int) -> None:
    """Keep a data worker alive, since a signal to the whole job must not break the last step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
