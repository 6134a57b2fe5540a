"""Compile the Triton kernels into a folder, with no GPU. The interpreter must be off."""

import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mercury.kernels import paged_attention, score_entropy
from mercury.kernels.sampling import fused


def build(name, kernel, types, constants, num_warps, **options):
    kinds = types.split() + ["constexpr"] * len(constants)
    signature = dict(zip(kernel.arg_names, kinds, strict=True))
    for arch in (80, 90):
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", arch, 32)
        compiled = triton.compile(source, target, {"num_warps": num_warps, **options})
        assert compiled.metadata.shared <= 160 * 1024  # an A100's limit
        Path(sys.argv[1], f"{name}.sm_{arch}.cubin").write_bytes(compiled.asm["cubin"])


def sampling():
    shape = {"WIDTH": 4096, "VOCAB_TILE": fused.VOCAB_TILE, "DEPTH": fused.DEPTH}
    for dtype in ("fp32", "bf16", "fp16"):
        shape["ROWS"] = fused.ROWS[int(dtype[2:]) // 8]
        types = f"*{dtype} *{dtype} *fp32 *i64 *fp32 *i64 *i32 *fp32 *i32 i32 i32 i32 i32"
        build(f"tile.{dtype}", fused.tile_kernel, types, {**shape, "UPCAST": False}, fused.WARPS)
    types = "*fp32 *i32 *fp32 *fp32 *i64 *fp32 *i64 *i32 *fp32 i32 i32 i32"
    build("reduce", fused.reduce_kernel, types, {"PADDED_TILES": 2048}, 4)


def loss():
    for dtype, free in (("fp32", True), ("bf16", False)):
        shape = {"FREE_SCORES": free, "VOCAB": 50_258, "VOCAB_TILE": score_entropy.VOCAB_TILE}
        build(
            f"masked.{dtype}",
            score_entropy.masked_kernel,
            f"*{dtype} *i64 *fp32 *fp32 i32",
            shape,
            score_entropy.WARPS,
        )
        build(
            f"uniform.{dtype}",
            score_entropy.uniform_kernel,
            f"*{dtype} *i64 *fp32 *fp32",
            shape,
            score_entropy.WARPS,
        )


def attention():
    build(
        "write",
        paged_attention.write_kernel,
        "*bf16 *i64 *i64",
        {"SIZE": 384, "PADDED_SIZE": 512},
        4,
    )
    for dtype, width, formats in (("fp32", 64, 3), ("bf16", 128, 3), ("fp16", 24, 1)):
        shape = {"FORMATS": formats, "PAGE": 64, "KV_HEADS": 3, "GROUP": 3, "WIDTH": width}
        shape |= {
            "PADDED_WIDTH": triton.next_power_of_2(width),
            "ROWS": paged_attention.ROWS,
            "KEYS": paged_attention.KEYS,
        }
        types = f"*{dtype} *{dtype} *i64 *i64 *i64 *i64 *i64 *i64 i32"
        build(
            f"attention.{dtype}",
            paged_attention.attention_kernel,
            types,
            {**shape, "UPCAST": False},
            **paged_attention.LAUNCH,
        )


if __name__ == "__main__":
    {"sampling": sampling, "loss": loss, "attention": attention}[sys.argv[2]]()
