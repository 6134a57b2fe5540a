"""Get the Triton source that Inductor would write for our FlexAttention on a GPU, without one.

The call is traced on the CPU, its graph is relabelled as CUDA's, and Inductor lowers that. This
uses private names of the PyTorch in `constraints.txt`.
"""

import contextlib
import types
from unittest import mock

import torch
import torch._inductor.lowering
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves
from triton.compiler import ASTSource

from mercury.model.attention import Layout, block_sparse_attention

GPU = torch.device("cuda", 0)
ROWS, LENGTH = 3, 1100


class Lowered(Exception):
    """Ends the compilation, since nothing can run."""


def forward_kernel(architecture, dtype, heads, kv_heads, head_width):
    """Return the forward kernel's source, and the options with which it would be compiled."""
    kernels = []

    def template(num_stages, num_warps, triton_meta, **_):
        def keep(kernel):
            signature, constants = triton_meta["signature"], triton_meta["constants"]
            source = ASTSource(kernel, signature, constants, triton_meta["configs"][0])
            kernels.append((source, {"num_stages": num_stages, "num_warps": num_warps}))
            return kernel

        return keep

    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph,
        partition_fn=lower_forward,
        decompositions=select_decomp_table(),
    )
    torch._dynamo.reset()
    torch._inductor.utils.clear_caches()
    compiled = torch.compile(flex_attention, dynamic=True, backend=backend)
    position = torch.arange(LENGTH).repeat(ROWS, 1)
    layout = Layout(0 * position, position, position - position % 4, position < LENGTH // 2)
    query, key, value = (
        torch.empty(ROWS, LENGTH, count, head_width, dtype=dtype, requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    )
    with (
        pretending(architecture),
        mock.patch("torch._inductor.runtime.triton_heuristics.template", template),
        mock.patch("mercury.kernels.flex._function_for", lambda _: compiled),
    ):
        try:
            block_sparse_attention(layout, dtype)(0, query, key, value)
        except torch._dynamo.exc.BackendCompilerFailed as failure:
            if not isinstance(failure.inner_exception, Lowered):
                raise
    return kernels[0]


def lower_forward(joint, inputs, **options):
    forward, _ = min_cut_rematerialization_partition(joint, inputs, **options)
    graphs = [module.graph for module in forward.modules() if hasattr(module, "graph")]
    for node in (node for graph in graphs for node in graph.nodes):
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, FakeTensor):
                value.fake_device, fake_mode = GPU, value.fake_mode
    arguments = [node.meta["val"] for node in forward.graph.find_nodes(op="placeholder")]
    lowering = GraphLowering(forward, arguments, shape_env=fake_mode.shape_env)
    with (
        V.set_fake_mode(fake_mode),
        V.set_graph_handler(lowering),
        V.set_debug_handler(DebugContext()),
        V.set_extern_kernel_nodes([]),
    ):
        lowering.run(*arguments)
    raise Lowered


@contextlib.contextmanager
def pretending(architecture):
    """Answer Inductor's questions about the device as a GPU of this architecture would."""
    major, processors = architecture // 10, {80: 108, 90: 132}[architecture]
    of_torch = types.SimpleNamespace(
        major=major, minor=0, multi_processor_count=processors, name="", gcnArchName=""
    )
    of_inductor = DeviceProperties(
        "cuda", 0, processors, architecture, major, 2**16, 2048, 1024, 32
    )
    answers = {
        "torch.cuda.get_device_capability": (major, 0),
        "torch.cuda.get_device_properties": of_torch,
        "torch.cuda.current_device": 0,
        "mercury.kernels.flex._is_hopper": architecture == 90,
        "torch._inductor.runtime.hints.DeviceProperties.create": of_inductor,
        "torch.utils._triton.triton_hash_with_backend": "no driver",
        "torch.nn.attention.flex_attention._validate_device": None,
    }
    with contextlib.ExitStack() as patches:
        for name, answer in answers.items():
            patches.enter_context(mock.patch(name, lambda *_, answer=answer: answer))
        yield
