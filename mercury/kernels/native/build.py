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

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = "-std=gnu11 -O2 -fno-strict-aliasing -fno-math-errno -ffp-contract=fast -fPIC".split()

_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The builds, best first, each with the compiler's names for the processor features that it uses.
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512vnni", "avx512bf16"),
    "avx512_vnni": (*_AVX512, "avx512vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}


def instruction_sets() -> list[str]:
    """Return the builds that this machine can run, best first. They need Linux or macOS."""
    if sys.platform not in ("linux", "darwin"):
        return []
    # PyTorch spells the features differently from the compiler.
    present = {
        "fma" if name == "fma3" else name.replace("_", "")
        for name, value in torch.cpu.get_capabilities().items()
        if value is True
    }
    return [name for name, features in INSTRUCTION_SETS.items() if present.issuperset(features)]


def find_compiler() -> str | None:
    """Return the path of `$CC`, or of `cc` if that is not set, or None if it is not installed."""
    return shutil.which(os.environ.get("CC") or "cc")


def compile_library(instruction_set: str, compiler: str) -> Path:
    """Return the path of the shared library, which is compiled unless the cache has it.

    A failure of the compiler is raised as an OSError.
    """
    feature_flags = [f"-m{feature}" for feature in INSTRUCTION_SETS[instruction_set]]
    flags = [*FLAGS, *feature_flags, "-shared"]

    def compile_to(path: Path) -> None:
        files = [str(source) for source in SOURCES if source.suffix == ".c"]
        command = [compiler, *flags, *files, "-o", str(path), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise OSError(errors[0] if errors else f"{compiler} failed")

    # The file's name depends on the platform too, since machines may share a home folder.
    toolchain = [compiler, flags, sys.platform, platform.machine(), platform.libc_ver()]
    contents = [source.read_bytes() for source in SOURCES]
    digest = hashlib.sha256(repr([*toolchain, *contents]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mercury")
    return made_once(folder / f"kernels-{instruction_set}-{digest[:16]}.so", compile_to)
