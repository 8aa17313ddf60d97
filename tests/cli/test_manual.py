import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.models import floats, model

MANUAL = Path(__file__).parents[2] / "docs" / "cli.md"


def test_the_manuals_commands_work_in_a_pipe(headrace):
    pytest.importorskip("matplotlib")
    Path("model.onnx").write_bytes(model("(float[batch_size, 4] x) => (float[batch_size, 4] y) { y = Neg(x) }"))
    np.savez("inputs.npz", x=floats(2, 4))
    Path("app.py").write_text("print('app')")
    commands = re.findall(r"^headrace (\w+) ?(.*)", MANUAL.read_text(), re.MULTILINE)
    assert len(commands) == 8
    for name, rest in commands:
        if name in ("tune", "compile", "cache"):  # in this process, which is quicker
            assert "\x1b" not in headrace.text(name, *["--device", "cpu"] * (name != "cache"), *rest.split())
            continue
        command = [sys.executable, "-m", "headrace", name, "--device", "cpu", *rest.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + done.stdout
        assert "\x1b" not in done.stdout + done.stderr
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")
    np.testing.assert_array_equal(np.load("outputs.npz")["y"], -floats(2, 4))


@pytest.mark.parametrize("command", ["run", "bench", "explain", "doctor", "exec", "tune", "compile", "cache"])
def test_help_has_examples(headrace, command):
    assert f"Examples:\n    headrace {command}" in headrace.text(command, "--help")


def test_progress_goes_to_a_terminal_on_stderr():
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "headrace", "bench", "gemm.onnx", "--device", "cpu", "--seconds", "0.1", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as bench:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while piece := os.read(reader, 4096):
                shown += piece
        os.close(reader)
        assert bench.stdout.read().startswith(b"{")
    assert b"Measuring" in shown
