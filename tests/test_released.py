"""Every name, member, argument, flag and `stats()` key that has been released still exists.

Lines are added to released.txt with each release, and never taken out.
"""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer.main

import headrace as hr
from headrace.cli import app
from tests.models import model

RELEASED = Path(__file__).with_name("released.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def exists():
    commands = typer.main.get_command(app).commands
    with hr.Session(model("(float[n] x) => (float[n] y) { y = Neg(x) }"), "cpu") as session:
        stats = session.stats()

    def exists(line):
        match line.split():
            case ["stats", key]:
                return key in stats
            case ["headrace", command, word]:
                return command in commands and any(word in each.opts for each in commands[command].params)
            case _:
                return in_python(line)

    return exists


def in_python(line):
    module, path, argument = re.fullmatch(r"(\w+)\.([\w.]+)(?:\((\w+)\))?", line).groups()
    found = hr if module == "hr" else importlib.import_module(f"headrace.{module}")
    for name in path.split("."):
        if not hasattr(found, name):
            return False
        found = getattr(found, name)
    return argument is None or argument in inspect.signature(found).parameters


def test_everything_released_still_exists(exists):
    assert RELEASED
    assert [line for line in RELEASED if not exists(line)] == []


@pytest.mark.parametrize(
    "line",
    ["hr.Gone", "hr.Session.gone", "hr.Session(gone)", "headrace run --gone", "headrace gone --json", "stats gone"],
)
def test_a_missing_one_is_noticed(exists, line):
    assert not exists(line)
