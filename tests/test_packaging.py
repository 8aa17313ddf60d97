"""The package installs and works away from the checkout, from each form that it is handed out in."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NO_COMPILER = "/no/compiler"
USE = """
import numpy as np
import onnx.parser
import headrace as hr
from headrace.device import staging

values = np.arange(100_000)
assert (hr.Device("cpu").upload(values).numpy() == values).all()
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]> g (int64[n] x) => (int64[n] y) { y = Neg(x) }')
with hr.Session(model, "cpu", graphs=True, cache_dir=False) as session:
    assert (session.run({"x": values})["y"] == -values).all()
print(hr.__file__, staging.IS_NATIVE, sep="\\n")
"""


def run(*command, cwd=None, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy without build products, so that nothing is built in the checkout or borrowed from it."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__"))
    return folder


@pytest.fixture
def git_url(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info"))
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Start"]):
        run(*git, *command, cwd=repository)
    return f"git+{repository.as_uri()}"


def modules(folder):
    return {path.relative_to(folder) for path in (folder / "headrace").rglob("*.py")}


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    return folder


def install_and_use(source, requirement, folder, *options, **environment):
    """Returns whether the installed copy is native, and what it logged."""
    target = folder / "site"
    install = ["install", "--no-deps", "--no-cache-dir", "--no-compile", "--target", target, *options, requirement]
    run(sys.executable, "-m", "pip", *install, cwd=folder, **environment)
    assert modules(target) == modules(source / "src")
    assert "doctor" in run(target / "bin/headrace", "--help", cwd=folder, PYTHONPATH=str(target)).stdout
    result = run(sys.executable, "-c", USE, cwd=folder, PYTHONPATH=str(target))
    location, is_native = result.stdout.splitlines()
    assert Path(location).is_relative_to(target)
    return is_native == "True", result.stderr


def test_a_wheel_built_from_the_sdist_is_native_and_needs_no_compiler(source, dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    assert {"headrace/py.typed", "headrace/device/_staging.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    assert install_and_use(source, wheel, tmp_path, CC=NO_COMPILER)[0]


def test_the_sdist_without_a_compiler(source, dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    is_native, logged = install_and_use(source, sdist, tmp_path, "--no-build-isolation", CC=NO_COMPILER)
    assert not is_native and "C compiler" in logged


def test_a_git_url_with_only_the_declared_build_requirements(source, git_url, tmp_path):
    assert install_and_use(source, git_url, tmp_path)[0]


def test_a_git_url_without_a_compiler(source, git_url, tmp_path):
    is_native, logged = install_and_use(source, git_url, tmp_path, "--no-build-isolation", CC=NO_COMPILER)
    assert not is_native and "C compiler" in logged


@pytest.mark.parametrize("extra", ["cpu", "cuda", "rocm"])
def test_make_run_says_when_it_leaves_the_gpu_out(extra, tmp_path):
    commands = run("make", "--dry-run", "run", f"EXTRA={extra}", f"VENV={tmp_path}", cwd=ROOT, MAKEFLAGS="").stdout
    assert ("measures the CPU" in commands) == (extra == "rocm")


def test_importing_loads_no_engine_and_no_gpu_library():
    code = "import sys, headrace; headrace.Device('cpu').upload(1); print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in run(sys.executable, "-c", code).stdout.split()}
    assert "headrace" in loaded and not loaded & {"onnxruntime", "onnx", "torch", "cuda", "rocm", "ray"}
