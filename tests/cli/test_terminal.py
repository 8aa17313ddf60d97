import os
import subprocess
import sys

import pytest


def explain(stdout, **variables):
    command = [sys.executable, "-m", "headrace", "explain", "gemm.onnx", "--device", "cpu"]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | variables)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_behind_stdout_is_one_line():
    with open("/dev/full", "w") as full:
        done = explain(full, PYTHONUNBUFFERED="")
    assert (done.returncode, done.stderr) == (1, "headrace: cannot write to stdout: No space left on device\n")


def test_what_the_encoding_lacks_is_escaped():
    done = explain(subprocess.PIPE, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert r"\xb5s" in done.stdout
