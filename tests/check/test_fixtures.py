import os
import subprocess
import sys
from pathlib import Path

TESTS = """
from contextlib import suppress

import headrace as hr
from tests.check.fixtures import no_swallowed_race
from tests.watched import open_device

def test_guilty():
    device = open_device("late")
    tensor, streams = device.empty(1), [device.stream(), device.stream()]
    with suppress(hr.RaceError):
        for stream in streams:
            device.driver.fill(tensor.address, b"0", 1, stream.handle)

def test_innocent():
    assert open_device("late").upload(1).numpy() == 1
"""


def test_a_swallowed_race_fails_its_own_test_and_no_other(tmp_path):
    (tmp_path / "test_two.py").write_text(TESTS)
    settings = {
        "HEADRACE_CHECK": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "--quiet"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    (error,) = [line for line in done.stdout.splitlines() if line.startswith(("ERROR test", "FAILED"))]
    assert "test_guilty" in error and "RaceError" in done.stdout and "2 passed, 1 error" in done.stdout
