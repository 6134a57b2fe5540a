"""`mercury export-triton`, under a real Triton Inference Server. `make setup-triton` fetches it."""

import contextlib
import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import urllib.request

import pytest
from helpers import ROOT, mercury_cli, refusal
from servers import babbler, eventually

import mercury

HOME = ROOT / ".venv/triton"
VERSION = "{}.{}".format(*sys.version_info)
PACKAGES = HOME / f"lib/python{VERSION}/site-packages"

# Run by Triton's own Python, which has tritonclient.
CLIENT = """
import json, queue, sys
import numpy as np
from tritonclient import grpc, http
from tritonclient.utils import np_to_triton_dtype

def inputs(kind, prompts, options=None, stream=None):
    columns = {"text_input": np.array([[p.encode()] for p in prompts], object)}
    if options is not None:
        columns["sampling_parameters"] = np.array([[json.dumps(options)]] * len(prompts), object)
    if stream is not None:
        columns["stream"] = np.full([len(prompts), 1], stream)
    return [
        kind.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in columns.items()
    ]

def column(result, name):
    return [x.decode() for x in result.as_numpy(name).ravel()]

def streamed(*call):
    client.async_stream_infer("mercury", inputs(grpc, *call))
    parts = []
    while True:
        result, error = answers.get(timeout=60)
        if error:
            return str(error)
        parts.append(column(result, "text_output"))
        if all(column(result, "finish_reason")):
            return parts

(prompts, options), answers = json.loads(sys.argv[3]), queue.Queue()
whole = http.InferenceServerClient(sys.argv[1]).infer("small", inputs(http, prompts, options))
with grpc.InferenceServerClient(sys.argv[2]) as client:
    client.start_stream(lambda result, error: answers.put((result, error)))
    print(json.dumps({
        "refused": streamed(["a"], {"logprobs": 3}),
        "streamed": streamed(prompts, options, True),
        "whole": streamed(prompts[:1], options),
        "defaults": streamed(["a"]),
        "fp8": column(whole, "text_output"),
    }))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    babbler().save(folder := tmp_path_factory.mktemp("served") / "model")
    return folder


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


@contextlib.contextmanager
def triton(repository, scratch):
    wheel, backend = PACKAGES / "pytriton/tritonserver", scratch / "backends/python"
    shutil.copytree(wheel / "backends/python", backend)
    shutil.copy(wheel / f"python_backend_stubs/{VERSION}/triton_python_backend_stub", backend)
    # Its Python takes no notice of PYTHONPATH.
    (PACKAGES / "mercury.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES / 'nvidia_pytriton.libs'}"
    own = {"PATH": f"{HOME}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": libraries}
    addresses = {"http": free_address(), "grpc": free_address()}
    command = [wheel / "bin/tritonserver", f"--model-repository={repository}"]
    command += [f"--backend-directory={backend.parent}", "--allow-metrics=false"]
    for kind, address in addresses.items():
        command += [f"--{kind}-address=127.0.0.1", f"--{kind}-port={address.partition(':')[2]}"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ready():
        assert process.poll() is None, (scratch / "log").read_text()
        with contextlib.suppress(OSError):
            return direct.open(f"http://{addresses['http']}/v2/health/ready", timeout=5)

    with (scratch / "log").open("w") as log:
        process = subprocess.Popen(
            command, env=os.environ | own, stdout=log, stderr=log, start_new_session=True
        )
    try:
        eventually(ready, 240)
        yield addresses.values()
        process.terminate()
        assert process.wait(60) == 0, (scratch / "log").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.skipif(not (PACKAGES / "pytriton").exists(), reason="run `make setup-triton` first")
def test_triton_answers_tritonclient_with_the_same_text(folder, tmp_path):
    repository = tmp_path / "repository"
    mercury_cli("export-triton", folder, repository, "device=cpu", "temperature=0", "max_tokens=9")
    small = "--name", "small", "streaming=false", "quantize=fp8", "device=cpu"
    mercury_cli("export-triton", folder, tmp_path / "other", *small)
    (tmp_path / "other/small").rename(repository / "small")
    prompts = [f"你好 {number}" for number in range(32)]
    options = {"seed": 1, "temperature": 0.9, "max_tokens": 40, "refinement_steps": 3}
    with triton(repository, tmp_path) as addresses:
        command = [HOME / "bin/python", "-c", CLIENT, *addresses, json.dumps([prompts, options])]
        local = os.environ | {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=90, env=local)
        assert done.returncode == 0, done.stderr + (tmp_path / "log").read_text()
    found, lm = json.loads(done.stdout), mercury.load(folder)
    wanted = [out.text for out in lm.generate(prompts, **options)]
    assert list(map("".join, zip(*found["streamed"], strict=True))) == wanted
    assert len(found["streamed"]) > 64 and found["whole"] == [wanted[:1]]
    assert found["defaults"] == [[lm.generate("a", temperature=0, max_tokens=9).text]]
    assert "logprobs is not supported" in found["refused"]
    fp8 = mercury.load(folder, quantize="fp8")
    assert found["fp8"] == [out.text for out in fp8.generate(prompts, **options)] != wanted


def test_the_repository_holds_an_export_and_overwrites_nothing(folder, tmp_path):
    mercury_cli("export-triton", folder, tmp_path / "a", "quantize=fp8", "kv_cache=int4", "seed=3")
    lm = mercury.load(tmp_path / "a/mercury/1/export")
    assert (lm.config.model.quantize, lm.options().seed) == ("fp8", 3)
    config = (tmp_path / "a/mercury/config.pbtxt").read_text()
    assert "max_batch_size: 32" in config and "decoupled: true" in config and '"int4"' in config
    assert "exists already" in refusal("export-triton", folder, tmp_path / "a")
    assert "name may hold" in refusal("export-triton", folder, tmp_path / "b", "name=../c")
    assert "output is required" in refusal("export-triton", folder)
