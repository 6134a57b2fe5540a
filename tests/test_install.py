"""The installed package, used from an empty folder."""

import json
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import QUICK, ROOT

pytestmark = pytest.mark.slow


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_commands_work_from_an_empty_folder(tmp_path, origin):
    source, env, empty = tmp_path / "source", tmp_path / "env", tmp_path / "empty"
    for name in ("mercury", "mercury_client", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
        (package,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            call(*git, *command, cwd=source)
        package = f"git+{source.as_uri()}"

    # A new environment that borrows this one's dependencies, and not its editable install.
    venv.create(env)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": env}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(env / "bin/python", "-m", "pip", "install", *flags, package, cwd=tmp_path)
    shutil.rmtree(source)

    empty.mkdir()
    where = call(
        env / "bin/python", "-c", "from mercury.cli.launch import CONF; print(CONF)", cwd=empty
    )
    assert Path(where.strip()) == packages.resolve() / "mercury/_conf"
    assert (packages / "mercury/kernels/native/vectors.h").exists()
    assert (packages / "mercury/serving/playground.html").exists()
    assert (packages / "mercury_client/client.py").exists()
    mercury, model = env / "bin/mercury", "checkpoint=runs/quickstart/export"
    call(mercury, "train", *QUICK, "trainer.max_steps=20", cwd=empty)
    assert call(
        mercury, "sample", model, "--prompt", "Ava", "ignore_eos=true", "seed=0", cwd=empty
    ).strip()
    call(mercury, "evaluate", model, "limit=3", "max_tokens=8", "run_dir=runs/e", cwd=empty)
    assert json.loads((empty / "runs/e/results.json").read_text())["n"] == 3
    assert [path.name for path in empty.iterdir()] == ["runs"]
