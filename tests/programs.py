"""Whole programs, for what ends or breaks a process."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

devices = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])


def run_program(body, device, quiet=True):
    """Its output. It must end well and, if `quiet`, write no error."""
    start = f"import os, headrace as hr\nfrom tests.models import *\nDEVICE = hr.Device({device!r})\n"
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", start + textwrap.dedent(body)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0 and not (quiet and done.stderr), done.stdout + done.stderr
    return done.stdout
