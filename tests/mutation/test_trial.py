"""The mutation test's own test, on a planted package."""

import sys
from importlib import import_module

import pytest

from tests.mutation.trial import Trial, WrongResultError, expect
from tests.mutation.unseen import ONES, read
from tests.mutation.waits import find_waits

ORDERS = """
def follow(first, second, events):
    second.wait(events.append(second.record()) or events[-1])
    second.wait(first.record())


def hand_over(stream, call):
    call(stream.synchronize)
"""
KINDS = """
import threading

class Kinds:
    def __init__(self):
        self.changed = threading.Condition()
        threading.Thread(target=self._wait)

    def _wait(self):
        self.event.synchronize()  # found

    def wait_for_thread(self):
        self.changed.wait()

    def all(self, wait):
        self.wait_for_thread()
        self._wait()  # found
        wait()  # found
        self.unknown.wait()  # found
        torch.cuda.current_stream().wait_stream(self.stream)  # found
        atexit.register(self.stream.synchronize)  # found
        api.cudaStreamWaitEvent(self.stream, self.event)  # found
        self._call("DeviceSynchronize")  # found
        while not self.event.done():  # found
            self.waits += 1
        raise self._error("DeviceSynchronize")
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(source):
        (package := tmp_path / "planted").mkdir()
        (package / "__init__.py").write_text(source)
        return find_waits(package)

    monkeypatch.syspath_prepend(tmp_path)
    yield plant
    sys.modules.pop("planted", None)


def test_each_kind_of_wait_is_found_and_no_wait_for_a_thread(plant):
    marked = [number for number, line in enumerate(KINDS.splitlines(), 1) if line.endswith("# found")]
    assert [wait.node.lineno for wait in plant(KINDS)] == marked


def ordered(device):
    first, second, events = device.stream(), device.stream(), []
    tensor = device.upload(ONES, first)
    import_module("planted").follow(first, second, events)
    expect(len(events) == 1)  # the argument is evaluated, with or without its wait
    expect(read(tensor, second) == 1)


def test_a_needed_wait_is_exposed_and_a_needless_one_is_not(plant):
    needless, needed, unreached = found = plant(ORDERS)
    trial = Trial(found, {"ordered": ordered})
    assert trial.expose(needed)[1]["ordered"].startswith("RaceError")
    assert trial.expose(needless) == (None, {"ordered": "passed"})
    assert trial.expose(unreached) == (None, {})


@pytest.mark.parametrize(
    ("error", "exposer"), [(AssertionError, None), (TimeoutError, None), (KeyError, None), (None, "scenario")]
)
def test_only_a_race_or_a_wrong_result_is_evidence(plant, error, exposer):
    def scenario(device):
        with device.driver.counting() as calls:
            import_module("planted").hand_over(device.stream(), lambda wait: wait())
        if not calls["synchronize"]:
            expect(error is not None)
            raise error

    found = plant(ORDERS)
    name, endings = Trial(found, {"scenario": scenario}).expose(found[-1])
    assert (name, endings) == (exposer, {"scenario": repr((error or WrongResultError)())})


def test_a_scenario_that_always_fails_exposes_nothing(plant):
    found = plant(ORDERS)
    assert Trial(found, {"wrong": lambda device: (ordered(device), expect(False))}).expose(found[0]) == (None, {})
