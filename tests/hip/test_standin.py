"""The tests that start a process on the stand-in, or on a broken installation."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.hip import standin

OPEN = """
import headrace as hr
try:
    hr.Device("hip")
except hr.DeviceError as error:
    print(hr.devices()[-1], "hip:0" in hr.devices(), error)
"""


@pytest.fixture(autouse=True)
def installed():
    if lacking := standin.missing():
        (pytest.fail if os.environ.get("STANDIN_REQUIRED") else pytest.skip)(f"the HIP stand-in needs {lacking}")


def test_every_hip_test_passes_on_the_stand_in(tmp_path):
    report = tmp_path / "report.xml"
    command = standin.pytest_command("--quiet", "--timeout=60", "-p", "no:cacheprovider", f"--junitxml={report}")
    done = subprocess.run(command, cwd=standin.ROOT, env=standin.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = ElementTree.parse(report).iter("testcase")
    passed = {case.get("classname") for case in cases if case.find("skipped") is None}
    assert passed >= {"tests.drivers.test_conformance", "tests.device.test_copy", "tests.hip.test_peers"}, done.stdout


def refusal(environment):
    done = subprocess.run([sys.executable, "-c", OPEN], env=environment, capture_output=True, text=True)
    assert done.stdout.startswith("cpu False "), done.stdout + done.stderr
    return done.stdout


def test_no_gpu_is_named():
    assert "no usable AMD GPU (hipErrorNoDevice)" in refusal(standin.environment(gpus=0))


def test_a_runtime_that_cannot_be_loaded_is_named(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so").touch()
    message = refusal(os.environ | {"ROCM_PATH": str(tmp_path)})
    assert "the HIP runtime cannot be loaded" in message and "ROCM_PATH" in message


def test_rocm_5_is_refused_by_name(tmp_path):
    (tmp_path / "lib").mkdir()
    source = 'extern "C" int hipRuntimeGetVersion(int* version) { *version = 50731921; return 0; }'
    command = ["c++", "-shared", "-fPIC", "-o", tmp_path / "lib/libamdhip64.so", "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    assert "ROCm 5.7, which is too old; install ROCm 6" in refusal(os.environ | {"ROCM_PATH": str(tmp_path)})
