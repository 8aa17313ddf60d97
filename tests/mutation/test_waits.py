"""Each wait in the source is dropped in turn, and a race, a wrong result or a lost error must expose it."""

from pathlib import Path

import pytest

import headrace as hr
from tests.mutation import of_bindings, of_copies, of_engines, of_hip, of_pieces, of_requests, of_states, of_tools
from tests.mutation.trial import Trial, play, scenarios_of
from tests.mutation.waits import find_waits

WAITS = find_waits(Path(hr.__file__).parent)
IN_HIP = [wait for wait in WAITS if wait.module in [f"headrace.drivers.{n}" for n in ("gpu", "hip", "device_wait")]]
ON_CPU = Trial(
    [w for w in WAITS if w not in IN_HIP],
    scenarios_of(of_copies, of_requests, of_states, of_engines, of_tools, of_pieces, of_bindings),
)
ON_HIP = Trial(IN_HIP, scenarios_of(of_hip), "hip")
MARKS = {ON_CPU: [], ON_HIP: [pytest.mark.hip, pytest.mark.standin]}


@pytest.mark.parametrize(
    ("trial", "name"), [pytest.param(t, name, id=name, marks=MARKS[t]) for t in MARKS for name in t.scenarios]
)
def test_a_scenario_passes_with_every_wait(trial, name):
    play(trial.scenarios[name], trial.kind)


@pytest.mark.parametrize(
    ("trial", "wait"), [pytest.param(t, wait, id=wait.name, marks=MARKS[t]) for t in MARKS for wait in t.waits]
)
def test_a_dropped_wait_is_exposed(trial, wait):
    if wait.module.startswith("headrace.backends.torch"):
        pytest.importorskip("torch")
    exposer, endings = trial.expose(wait)
    assert exposer, f"Remove {wait.name}, or write the scenario that needs it. Those that reach it: {endings}"
    print(f"{exposer}: {endings[exposer]}")
