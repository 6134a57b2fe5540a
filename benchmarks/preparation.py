"""The time and peak memory of preparing 40 MB of text and 400 MB, drawn from a file's lines.

    python benchmarks/preparation.py text.txt

Memory is that of the largest process, on Linux.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def prepare(lines: list[str], megabytes: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as scratch:
        path, rng = Path(scratch, "text.txt"), random.Random(0)
        with path.open("w") as file:
            for _ in range(megabytes * 10**6 * len(lines) // (8 * sum(map(len, lines)))):
                file.write("".join(rng.choices(lines, k=8)) + "\n")
        command = [Path(sys.executable).with_name("mercury"), "data", f"data.path={path}"]
        began = time.perf_counter()
        process = subprocess.Popen([*map(str, command), f"data.cache_dir={scratch}", "rows=0"])
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    lines = [line for line in Path(sys.argv[1]).read_text().splitlines(True) if line.strip()]
    (short, low), (long, high) = prepare(lines, 40), prepare(lines, 400)
    print(f"time {short:.0f} s and {long:.0f} s ({long / short:.1f}x)")
    print(f"peak {low / 1e6:.0f} MB and {high / 1e6:.0f} MB ({high / low:.2f}x)")


if __name__ == "__main__":
    main()
