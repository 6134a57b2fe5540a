"""The training loss as a class that users can extend, and the functions of its built-in terms."""

from mercury.diffusion.losses.base import (
    LOSSES,
    DefaultLoss,
    Loss,
    Noise,
    Targets,
    Term,
    loss_from_dict,
    loss_to_dict,
)

__all__ = [
    "LOSSES",
    "DefaultLoss",
    "Loss",
    "Noise",
    "Targets",
    "Term",
    "loss_from_dict",
    "loss_to_dict",
]
