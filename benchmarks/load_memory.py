"""How far loading a checkpoint raises resident memory, over the model's size. Linux only.

python benchmarks/load_memory.py CHECKPOINT [DTYPE]
"""

import re
import sys
from pathlib import Path

import mercury


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    checkpoint, dtype = [*sys.argv[1:], "float32"][:2]
    # A first load brings in the libraries, so that the second has only the checkpoint to pay for.
    earlier = mercury.load(checkpoint, dtype=dtype)
    size = sum(tensor.nbytes for tensor in earlier.model.state_dict().values())
    before = resident("VmRSS")
    mercury.load(checkpoint, dtype=dtype)
    peak = resident("VmHWM") - before
    print(f"model {size / 1e6:.0f} MB in {dtype}   peak {peak / 1e6:.0f} MB ({peak / size:.2f}x)")


if __name__ == "__main__":
    main()
