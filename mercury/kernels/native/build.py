"""Compile the C kernels for one instruction set, into the user's cache folder."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from mercury.atomic import made_once
from mercury.kernels.dispatch import INSTRUCTION_SETS

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = "-std=gnu11 -O2 -fno-strict-aliasing -fno-math-errno -ffp-contract=fast -fPIC".split()


def instruction_sets() -> list[str]:
    """The builds that this machine can run, best first. The kernels need Linux or macOS."""
    if sys.platform not in ("linux", "darwin"):
        return []
    present = {
        "fma" if name == "fma3" else name.replace("_", "")
        for name, value in torch.cpu.get_capabilities().items()
        if value is True
    }
    return [name for name, features in INSTRUCTION_SETS.items() if present.issuperset(features)]


def find_compiler() -> str | None:
    return shutil.which(os.environ.get("CC") or "cc")


def built(instruction_set: str, compiler: str) -> Path:
    """The shared library, which is compiled unless the cache has it. A failure is an OSError."""
    flags = [*FLAGS, *(f"-m{feature}" for feature in INSTRUCTION_SETS[instruction_set]), "-shared"]

    def compile_to(path: Path) -> None:
        files = [str(source) for source in SOURCES if source.suffix == ".c"]
        command = [compiler, *flags, *files, "-o", str(path), "-lm"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise OSError(errors[0] if errors else f"{compiler} failed")

    # A home folder may serve several kinds of machine.
    origin = compiler, flags, sys.platform, platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr([*origin, *map(Path.read_bytes, SOURCES)]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mercury")
    return made_once(folder / f"kernels-{instruction_set}-{digest[:16]}.so", compile_to)
