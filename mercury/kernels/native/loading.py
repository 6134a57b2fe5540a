"""Choose a build of the C kernels for this machine, and trust it once it has passed its check."""

import threading

import torch
from torch import Tensor, nn

from mercury.errors import MercuryError
from mercury.kernels.dispatch import INSTRUCTION_SETS, choice, passes_check
from mercury.kernels.native import build
from mercury.kernels.native.blas import faster_in_blas
from mercury.kernels.native.check import check
from mercury.kernels.native.library import Library
from mercury.kernels.native.operations import Kernels
from mercury.kernels.native.packed import Packed

_LOADED: dict[str, Kernels | None] = {}  # by the value of MERCURY_KERNELS
_LOADING = threading.Lock()
_PLAIN_TYPES = (Tensor, nn.Parameter, Packed)  # and not a sharded or a traced tensor


def kernels() -> Kernels | None:
    """The C kernels, or None if they are turned off, cannot be built or have failed their check."""
    chosen = choice()
    if chosen not in _LOADED:
        with _LOADING:
            if chosen not in _LOADED:
                _LOADED[chosen] = _load(chosen)
    return _LOADED[chosen]


def kernels_for(*activations: Tensor, weight: Tensor | None = None) -> Kernels | None:
    """The C kernels, if no gradient is wanted, all is on a CPU and `activations` are float32."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return None
    for tensor in activations:
        if tensor.dtype != torch.float32 or not _is_plain(tensor):
            return None
    if (weight is not None and not _is_plain(weight)) or torch.is_autocast_enabled("cpu"):
        return None
    return kernels()


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor) in _PLAIN_TYPES


def _load(chosen: str) -> Kernels | None:
    available, compiler = build.instruction_sets(), build.find_compiler()
    forced = chosen in INSTRUCTION_SETS
    if forced and chosen not in available:
        raise MercuryError(
            f"MERCURY_KERNELS={chosen} cannot run on this machine, which has"
            f" {', '.join(available) or 'no C kernels'}"
        )
    if forced and compiler is None:
        raise MercuryError(f"MERCURY_KERNELS={chosen} needs a C compiler; install cc or set CC")
    if chosen == "off" or compiler is None or not available:
        return None
    instruction_set, checked = chosen if forced else available[0], list[Kernels]()

    @torch.inference_mode()
    def build_and_check() -> None:
        candidate = Kernels(Library(instruction_set, build.built(instruction_set, compiler)))
        with torch.device("cpu"):
            check(candidate)
            if not forced:
                candidate.left_to_blas = faster_in_blas(candidate)
        checked.append(candidate)

    return (
        checked[0] if passes_check("the C library", torch.device("cpu"), build_and_check) else None
    )
