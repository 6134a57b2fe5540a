"""Two pretend H100s on a CPU, so that Mercury takes its CUDA branches unchanged.

    pytest -p simulated_gpu tests/test_on_gpu.py        (with tests/ on PYTHONPATH)

Every tensor lies in host memory, and its storage carries the number of the GPU that it is meant to
be on. A `TorchFunctionMode` reports that as its device, and raises `DeviceFault` where CUDA would:

- for an operation on tensors of several devices;
- for a host tensor that is given to Triton or to a collective, or a GPU's that is given to NumPy;
- for a wait for the device, or an upload, while a graph is being captured.

A captured graph replays its operations on the same tensors, and none of the Python around them.
Streams, memory, cuBLAS, NCCL and compiled FlexAttention are not simulated. It replaces private
names of the PyTorch in `constraints.txt`, for the whole process.
"""

import contextlib
import functools
import os
import threading
import types
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import lightning  # noqa: F401 (These two ask at import whether there is a GPU.)
import torch
import torch._dynamo
import torch.distributed as dist
import torch.utils._device as default_device
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter

NUM_GPUS = 2
CAPABILITY = 9, 0
HOST = None

# These return a value of the tensor to the host, or a tensor whose shape depends on its values.
WAITING = {"item", "tolist", "equal", "nonzero", "unique", "unique_consecutive", "masked_select"}
WAITING |= {"__bool__", "__int__", "__float__", "__index__", "__contains__", "bincount"}
# These look only at a tensor's shape or memory.
DESCRIBING = {"untyped_storage", "size", "stride", "dim", "numel", "data_ptr", "element_size"}
DESCRIBING |= {"__len__", "__hash__", "__reduce_ex__", "__set__", "_parse_to", "device"}
DESCRIBING |= {"_has_compatible_shallow_copy_type", "backward", "register_hook", "is_contiguous"}
# For these, only the first tensor's device counts.
FOLLOWING_THE_FIRST = {"view_as", "expand_as", "grad"}
COLLECTIVES = {"all_reduce", "broadcast", "all_gather", "all_to_all_single"}


class DeviceFault(RuntimeError):
    """What CUDA would have refused."""


class State(threading.local):
    graph = None  # that is being captured
    backward_gpu = HOST  # that of the loss, during a backward pass


STATE = State()
PROCESS = types.SimpleNamespace(current_gpu=0)


def storage_of(tensor):
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def gpu_of(tensor):
    """Autograd makes gradients out of the mode's sight, so they count as on the loss's device."""
    if tensor.is_meta:
        return HOST
    return getattr(storage_of(tensor), "gpu", STATE.backward_gpu)


def gpu_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST
    return PROCESS.current_gpu if device.index is None else device.index


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [x for part in value for x in tensors_in(part)] if isinstance(value, (list, tuple)) else []
    )


def placed(result, gpu):
    for tensor in tensors_in(result):
        if not tensor.is_meta:
            storage_of(tensor).gpu = gpu
    return result


def wait_for_device(reason):
    if STATE.graph is not None:
        raise DeviceFault(f"{reason} makes the host wait, which a capture does not allow")


def launch(work, gpu):
    """Run an operation of `gpu`, and add it to any graph that is being captured."""
    result = placed(work(), gpu)
    if STATE.graph is not None and gpu is not HOST:
        STATE.graph.operations.append((work, tensors_in(result)))
    return result


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.operations = []

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for work, outputs in self.operations:
                for output, again in zip(outputs, tensors_in(work()), strict=True):
                    if again.data_ptr() != output.data_ptr():
                        output.copy_(again)


@contextlib.contextmanager
def capturing(graph, *_, **__):
    with mock.patch.object(STATE, "graph", graph):
        yield


class SimulatedGpus(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            return attribute(function, arguments[0])
        if name in DESCRIBING:
            return function(*arguments, **options)
        if name in ("to", "cpu", "cuda"):
            return moved(name, *arguments, **options)
        options.pop("pin_memory", None)
        if options.get("device") is None and function in default_device._device_constructors():
            options["device"] = default_device.CURRENT_DEVICE  # as in `with torch.device("cuda")`
        gpu = gpu_of_operation(name, arguments, options)
        if gpu is HOST:
            return function(*arguments, **options)
        if name == "numpy" and options.get("force"):
            wait_for_device(name)
        elif name in ("numpy", "__array__"):
            raise DeviceFault("a tensor on a GPU cannot be given to NumPy")
        if options.get("generator") is not None:
            raise DeviceFault(f"{name} on a GPU was given a generator of the host")
        if name in WAITING or (name.endswith("grouped_mm") and arguments[0].itemsize == 4):
            wait_for_device(name)
        function = CUDA_ONLY.get(name, function)
        return launch(functools.partial(function, *arguments, **options), gpu)


def attribute(getter, tensor):
    name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
    if name not in ("device", "is_cuda", "is_cpu", "grad") or (gpu := gpu_of(tensor)) is HOST:
        return value
    if name == "grad":
        return placed(value, gpu)
    return torch.device("cuda", gpu) if name == "device" else name == "is_cuda"


def gpu_of_operation(name, arguments, options):
    """Return where an operation runs, after checking its tensors. Its `device` becomes the host."""
    tensors = tensors_in([arguments, list(options.values())])
    if name in FOLLOWING_THE_FIRST:
        return gpu_of(tensors[0])
    # An operation on a GPU may take a single number from the host.
    places = {gpu_of(x) for x in tensors if not x.is_meta and (x.ndim or gpu_of(x) is not HOST)}
    if name in COLLECTIVES and HOST in places and not is_gloo(options.get("group")):
        raise DeviceFault(f"NCCL's {name} was given a tensor on the host")
    if name in ("copy_", "__getitem__", "__setitem__"):
        gpu = gpu_of(arguments[0])
        indices = [] if name == "copy_" else tensors_in(arguments[1])
        if gpu is HOST and any(gpu_of(index) is not HOST for index in indices):
            raise DeviceFault("a tensor on the host was indexed by one on a GPU")
        if len(places) > 1 or (gpu is not HOST and any(x.dtype == torch.bool for x in indices)):
            wait_for_device(name)
        return gpu
    if len(places) > 1:
        raise DeviceFault(f"{name} was given tensors on several devices: {places}")
    device = options.get("device")
    if device is None or torch.device(device).type == "meta":
        return next(iter(places), HOST)
    options["device"] = "cpu"
    if gpu_named(device) is not HOST and name in ("tensor", "as_tensor"):
        wait_for_device("an upload")
    return gpu_named(device)


def is_gloo(group):
    return getattr(group, "group_desc", None) == "asked for gloo"


def moved(name, tensor, *arguments, **options):
    target, dtype = gpu_of(tensor), options.get("dtype", tensor.dtype)
    for given in (*arguments, options.get("device"), None if name == "to" else name):
        if isinstance(given, torch.dtype):
            dtype = given
        elif isinstance(given, torch.Tensor):
            target, dtype = gpu_of(given), given.dtype
        elif isinstance(given, (str, torch.device)):
            if torch.device(given).type == "meta":
                return tensor.to("meta", dtype)
            target = gpu_named(given)
    crosses = target != gpu_of(tensor)
    if crosses:
        wait_for_device("a copy between devices")
    return launch(lambda: tensor.to(dtype, copy=crosses or options.get("copy", False)), target)


def mm(first, second, out_dtype=None):
    dtype = out_dtype or first.dtype
    return torch.mm(first.to(dtype), second.to(dtype))


def scaled_grouped_mm(x, weight, x_scale, weight_scale, group_ends, out_dtype):
    weight = (weight.mT.float() * weight_scale[..., None]).mT
    return torch._grouped_mm(x.float() * x_scale[:, None], weight, group_ends).to(out_dtype)


CUDA_ONLY = {"mm": mm, "_scaled_grouped_mm": scaled_grouped_mm}


class Inert(contextlib.AbstractContextManager):
    """Stands in for a stream, an event or a device guard, since all work is done at once."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return Inert

    def __exit__(self, *_):
        pass


def wrap(owner, name):
    """Replace `owner.name` by the decorated function, which gets the original first."""

    def replace(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *rest, **options: replacement(original, *rest, **options))

    return replace


def replace_cuda_module():
    properties = types.SimpleNamespace(
        name="NVIDIA H100 80GB HBM3", total_memory=80 << 30, multi_processor_count=132
    )
    answers = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated"], 0),
        "device_count": NUM_GPUS,
        "get_device_capability": CAPABILITY,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (2**30, properties.total_memory),
        "get_rng_state_all": [],
        "get_rng_state": torch.zeros(1),
        "is_current_stream_capturing": False,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    inert = "Stream Event stream current_stream device device_of graph_pool_handle empty_cache"
    inert += " set_rng_state set_rng_state_all manual_seed_all reset_peak_memory_stats _lazy_init"
    for name in [*inert.split(), "set_sync_debug_mode"]:
        setattr(torch.cuda, name, Inert)
    torch.cuda.synchronize = lambda *_: wait_for_device("synchronize")
    torch.cuda.current_device = lambda: PROCESS.current_gpu
    torch.cuda.set_device = lambda device: setattr(PROCESS, "current_gpu", gpu_named(device))
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capturing


def replace_autocast():
    """CUDA's autocast becomes the CPU's."""

    def on_host(device_type):
        return "cpu" if device_type == "cuda" else device_type

    for name in "is_autocast_enabled", "get_autocast_dtype":
        wrap(torch, name)(lambda original, device_type="cpu": original(on_host(device_type)))

    @wrap(torch.autocast, "__init__")
    def _(original, self, device_type, *rest, **options):
        original(self, on_host(device_type), *rest, **options)


def extend_mode():
    """Keep the mode on in backward passes and in new threads."""

    @wrap(torch.autograd, "_engine_run_backward")
    def _(original, losses, *rest, **options):
        with mock.patch.object(STATE, "backward_gpu", gpu_of(losses[0])), SimulatedGpus():
            return original(losses, *rest, **options)

    @wrap(threading.Thread, "_bootstrap_inner")
    def _(original, thread):
        with SimulatedGpus():
            original(thread)

    # Checkpointing compares devices, of which it reads one inside an operation and one outside.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def replace_launches():
    @wrap(interpreter.GridExecutor, "__call__")
    def _(original, executor, *arguments, **options):
        if "UPCAST" in options:  # The interpreter cannot multiply bfloat16.
            options["UPCAST"] = True
        with torch._C.DisableTorchFunction():
            places = set(map(gpu_of, tensors_in([arguments, list(options.values())])))
            if HOST in places or len(places) > 1:
                raise DeviceFault(f"a Triton kernel was given pointers to {places}")
            launch(lambda: original(executor, *arguments, **options), places.pop())

    @wrap(interpreter, "_convert_float")
    def _(original, values, source, target, rounding):
        if not target.is_fp8e4nv():
            return original(values, source, target, rounding)
        # The interpreter's own rounding loses the carry into the exponent.
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    @wrap(dist, "init_process_group")
    def _(original, backend, **options):
        original("gloo", **options | {"device_id": None})

    @wrap(dist, "new_group")
    def _(original, *arguments, backend=None, **options):
        options["group_desc"] = "asked for gloo" if backend == "gloo" else None
        return original(*arguments, backend=backend, **options)

    wrap(dist.distributed_c10d, "_get_object_coll_device")(
        lambda _, group=None: "cpu" if is_gloo(group) else "cuda"
    )


replace_cuda_module()
replace_autocast()
extend_mode()
replace_launches()
SimulatedGpus().__enter__()
