import json
import subprocess
import sys
from pathlib import Path

import pytest

SELF_PORTRAIT = """
import atexit, sys
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
print(vars(sys.modules["__main__"]) is globals())
atexit.register(print, "bye")
sys.exit(7)
"""
LATE_THREAD = """
import sys, threading
def report():
    threading.main_thread().join()
    print(vars(sys.modules["__main__"]) is globals(), sys.argv, sys.path, __package__)
threading.Thread(target=report).start()
"""
CLIENT = """
import numpy as np, onnxruntime as ort
session = ort.InferenceSession("gemm.onnx", providers=["CPUExecutionProvider"])
for _ in range(3):
    (y,) = session.run(None, {"x": np.ones((2, 4), np.float32)})
print("client", y.shape, *session.get_providers())
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], input="typed", capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def execute(*arguments):
    return python("-m", "headrace", "exec", *arguments)


@pytest.mark.parametrize("program", [["tools/app.py"], ["-m", "tools.app"]], ids=["script", "module"])
def test_the_program_sees_what_python_would_show_it(program):
    Path("tools").mkdir()
    Path("tools/app.py").write_text(SELF_PORTRAIT)
    arguments = [*program, "--help", "--", "-m", "--device", "x", "--json", "", "a b"]
    expected = python(*arguments)
    assert expected[0] == 7
    assert execute(*arguments)[:2] == expected[:2]


@pytest.mark.parametrize("program", [["app/__main__.py"], ["app"], ["-m", "app"]], ids=["script", "folder", "module"])
def test_a_thread_that_outlives_the_program_keeps_its_main(program):
    Path("app").mkdir()
    Path("app/__main__.py").write_text(LATE_THREAD)
    expected = python(*program)
    assert expected[1].startswith("True")
    assert execute(*program)[:2] == expected[:2]


def test_a_folder_runs_its_main():
    Path("app").mkdir()
    Path("app/__main__.py").write_text("import sys; print(sys.argv)")
    assert execute("app", "-h")[:2] == (0, "['app', '-h']\n")


@pytest.mark.parametrize("source", ["import headrace\nraise headrace.InputError('mine')", "import absent", "def f(:"])
def test_the_programs_error_is_shown_as_python_shows_it(source):
    Path("app.py").write_text(source)
    code, _, err = execute("app.py")
    assert code == 1
    assert err.endswith(python("app.py")[2])
    assert "exec.py" not in err


def test_json_has_stdout_to_itself_and_the_device_overrides_the_client(device_name):
    Path("app.py").write_text(CLIENT)
    code, out, err = execute("--json", "--graphs", "--device", device_name, "app.py")
    assert code == 0, err
    (summary,) = json.loads(out)["models"]
    assert "gemm.onnx" in summary["model"]
    assert summary["stats"]["requests"] == 3
    assert f"client (2, 3) CPUExecutionProvider{' CUDAExecutionProvider' * (device_name != 'cpu')}\n" in err


def test_a_summary_follows_even_a_failure():
    Path("app.py").write_text(CLIENT + "raise SystemExit(3)")
    code, out, err = execute("--summary", "--graphs", "app.py")
    assert (code, out) == (3, "client (2, 3) CPUExecutionProvider\n")
    assert "3 requests on cpu" in err


def test_bad_arguments(headrace):
    assert "there is no script 'absent.py'" in headrace.refusal("exec", "absent.py")
    assert "SCRIPT" in headrace.refusal("exec")
    assert "unknown device" in headrace.refusal("exec", "--device", "gpu", "gemm.onnx")
    code, _, err = execute("-m", "absent")
    assert (code, err.splitlines()[-1]) == (2, "headrace: No module named absent")


def test_trace_covers_the_program_to_its_exit(headrace):
    late = "import atexit, headrace as hr\natexit.register(hr.Device('cpu').upload, [1])\nraise SystemExit(7)"
    Path("app.py").write_text(late)
    assert "no folder" in headrace.refusal("exec", "--trace", "none/trace.json", "app.py")
    done = subprocess.run([sys.executable, "-m", "headrace", "exec", "--trace", "trace.json", "app.py"])
    assert done.returncode == 7
    assert "upload" in {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
