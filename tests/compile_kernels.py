"""Compile the Triton kernels into a folder, with no GPU. The interpreter must be off."""

import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mercury.kernels.sampling import fused


def build(kernel, types, constants, name, warps):
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    for arch in (80, 90):
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", arch, 32)
        compiled = triton.compile(source, target, {"num_warps": warps})
        assert compiled.metadata.shared <= 160 * 1024  # an A100's limit
        Path(sys.argv[1], f"{name}.sm_{arch}.cubin").write_bytes(compiled.asm["cubin"])


if __name__ == "__main__":
    shape = {"WIDTH": 4096, "ROWS": fused.ROWS, "TILE": fused.TILE, "DEPTH": fused.DEPTH}
    for dtype in ("fp32", "bf16", "fp16"):
        types = f"*{dtype} *{dtype} *fp32 *i64 *fp32 *i64 *fp32 *i32 i32 i32 i32 i32".split()
        build(fused.tile_kernel, types, {**shape, "UPCAST": False}, f"tile.{dtype}", fused.WARPS)
    types = "*fp32 *i32 *fp32 *i64 *fp32 *i64 i32 i32".split()
    build(fused.reduce_kernel, types, {"TILES": 2048}, "reduce", 4)
