"""Compile kernels for an A100 and an H100 with no GPU, and print what each uses, as JSON.

    python tests/compile_kernels.py sampling|loss|attention|flex

The shapes are those of an 8B model, and of a small one with heads of 64. The interpreter must be
off. As at a real launch, pointers count as aligned.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mercury.kernels import fp8_rows, paged_attention, paging, score_entropy
from mercury.kernels.sampling import fused

ARCHITECTURES = 80, 90
WIDTH, MLP_WIDTH, VOCAB = 4096, 14_336, 126_464
HEADS = {64: (12, 4), 128: (32, 8)}  # query heads and KV heads, by their width
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def usage(source, architecture, **options):
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        text = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))
    return {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared}


def build(name, kernel, types, constants, architectures=ARCHITECTURES, **options):
    kinds = types.split() + ["constexpr"] * len(constants)
    signature = dict(zip(kernel.arg_names, kinds, strict=True))
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(kinds) if "*" in kind}
    for architecture in architectures:
        source = ASTSource(kernel, signature, constants, aligned)
        yield f"{name}, sm_{architecture}", usage(source, architecture, **options)


def sampling():
    shape = {"WIDTH": WIDTH, "VOCAB_TILE": fused.VOCAB_TILE, "DEPTH": fused.DEPTH, "UPCAST": False}
    for dtype in ("fp32", "bf16", "fp16"):
        shape["ROWS"] = fused.ROWS[int(dtype[2:]) // 8]
        types = f"*{dtype} *{dtype} *fp32 *i64 *fp32 *i64 *i32 *fp32 *i32 i32 i32 i32 i32"
        yield from build(f"tile, {dtype}", fused.tile_kernel, types, shape, num_warps=fused.WARPS)
    types = "*fp32 *i32 *fp32 *fp32 *i64 *fp32 *i64 *i32 *fp32 i32 i32 i32"
    yield from build("reduce", fused.reduce_kernel, types, {"PADDED_TILES": 2048})
    shape = {"WIDTH": MLP_WIDTH, "COLUMNS": fp8_rows.COLUMNS}
    yield from build("FP8", fp8_rows.fp8_kernel, "*bf16 *fp8e4nv *fp32", shape, [90])


def loss():
    kernels = {"masked": " i32", "uniform": ""}
    for (dtype, free, vocab), name in itertools.product(
        [("fp32", True, 50_258), ("bf16", False, VOCAB)], kernels
    ):
        shape = {"FREE_SCORES": free, "VOCAB": vocab, "STRIDE": vocab + -vocab % 64}
        shape["VOCAB_TILE"] = score_entropy.VOCAB_TILE
        kernel = getattr(score_entropy, f"{name}_kernel")
        types = f"*{dtype} *i64 *fp32 *fp32{kernels[name]}"
        yield from build(f"{name}, {dtype}", kernel, types, shape, num_warps=score_entropy.WARPS)


def attention():
    shape = {"SIZE": 2048, "PADDED_SIZE": 2048}
    yield from build("write", paged_attention.write_kernel, "*bf16 *i64 *i64", shape)
    shape = {"TO_POOL": True, "SIZE": 2**17, "COPIED_BYTES": paged_attention.COPIED_BYTES}
    yield from build("copy", paged_attention.copy_kernel, "*u8 *i64 *i64", shape)
    few, many = paging.FEW_ROWS, paging.MANY_ROWS
    forms = [("bf16", 1, few), ("bf16", 1, many), ("bf16", 3, few), ("fp32", 1, few)]
    for (dtype, formats, rows), width, is_split in itertools.product(forms, HEADS, [False, True]):
        heads, kv_heads = HEADS[width]
        shape = {"FORMATS": formats, "PAGE": 64, "KV_HEADS": kv_heads, "GROUP": heads // kv_heads}
        shape |= {"WIDTH": width, "PADDED_WIDTH": width, "ROWS": rows, "SPLIT": is_split}
        shape |= {"KEYS": paged_attention.KEYS[int(dtype[2:]) // 8], "UPCAST": False}
        out = "fp32" if is_split else dtype
        types = f"*{dtype} *{out} *{out} *i64 *i64 *i64 *i64 *i64 *i64 i32"
        name = f"attention, {dtype}, head {width}, {formats} formats, {rows} rows, {is_split=}"
        kernel = paged_attention.attention_kernel
        yield from build(name, kernel, types, shape, **paged_attention.LAUNCH)


def flex():
    from flex_for_gpu import forward_kernel

    forms = [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float32, 128)]
    for (dtype, width), architecture in itertools.product(forms, ARCHITECTURES):
        source, options = forward_kernel(architecture, dtype, *HEADS[width], width)
        name = f"flex, {dtype}, head {width}, sm_{architecture}"
        yield name, usage(source, architecture, **options)


if __name__ == "__main__":
    group = {"sampling": sampling, "loss": loss, "attention": attention, "flex": flex}[sys.argv[1]]
    print(json.dumps(dict(group())))
