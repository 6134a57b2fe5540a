"""What this processor can do at best: the bytes that it reads and the FLOPs in a second."""

import mmap

import torch

from mercury.kernels import dispatch
from mercury.model.devices import prefer_huge_pages
from mercury.model.peak import decoding_peak, least_seconds

WEIGHT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


@torch.inference_mode()
def bytes_per_second() -> float:
    """Time PyTorch's sum and our one-row product on 1 GB in huge pages, and take the faster."""
    memory = mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE)
    prefer_huge_pages(memory, len(memory))
    values = torch.frombuffer(memory, dtype=torch.float32).fill_(1).view(-1, 1024)
    kernels = dispatch.c_kernels()
    assert kernels is not None, "this needs the C kernels"
    row, packed = torch.ones(1, values.shape[1]), kernels.pack(values)
    product_seconds = least_seconds(lambda: kernels.linear(row, packed))
    return len(memory) / min(least_seconds(values.sum), product_seconds)


def flops_per_second(precision: str) -> float:
    """Time a large product in PyTorch and in our kernel, which alone has int8. Take the faster."""
    int8 = precision == "int8"
    dtype = torch.float32 if int8 else WEIGHT_DTYPES[precision]
    return decoding_peak(torch.device("cpu"), dtype, int8)
