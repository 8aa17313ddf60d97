"""The split of a request in `explain()`. The device's clock is a stand-in here, so no test depends on real times."""

import re
from itertools import cycle

import pytest

from headrace.runtime.outputs import Timing
from headrace.runtime.stopwatch import split
from tests.models import add_one, counted, filled, open_session
from tests.watched import open_device

SPLIT = r"gather [\d,]+ µs, upload [\d,]+ µs, compute [\d,]+ µs, download [\d,]+ µs, waiting [\d,]+ µs: \w+ limits? it"


@pytest.mark.parametrize("graphs", [True, False])
def test_a_shape_that_repeats_is_split_at_no_extra_wait(device, graphs):
    with open_session(add_one(), device, graphs=graphs) as session:
        session.warmup(filled(0))
        assert not re.search(SPLIT, session.explain())
        feed = {"x": device.upload(filled(1)["x"])}  # host arrays on a CPU device would take the engine's own call
        assert counted(session, lambda: [session.run(feed) for _ in range(5)])["host_waits"] == 5
        assert len(re.findall(SPLIT, session.explain())) == 1


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ((0, 900, 2), "compute 900,000,000 µs, download 2,000,000 µs, waiting 0 µs: compute limits it"),
        ((0, 2, 900), "compute 2,000,000 µs, download 900,000,000 µs, waiting 0 µs: copies limit it"),
        ((900, 2, 1), "compute 2,000,000 µs, download 1,000,000 µs, waiting 0 µs: copies limit it"),
    ],
)
def test_the_events_decide_what_limits_a_request(monkeypatch, seconds, words):
    device, readings = open_device("threads"), cycle(seconds)
    with open_session(add_one(), device) as session:
        session.warmup(filled(0))
        monkeypatch.setattr(device.driver, "elapsed", lambda start, end: next(readings))
        for _ in range(4):
            session.run(filled(1))
        assert words in session.explain()


def test_few_requests_are_timed(monkeypatch):
    device, readings = open_device("threads"), []
    with open_session(add_one(), device) as session:
        session.warmup(filled(0))
        monkeypatch.setattr(device.driver, "elapsed", lambda start, end: readings.append(start) or 0)
        for _ in range(1000):
            session.run(filled(1))
        assert 8 <= len(readings) / 3 <= 12


def test_waiting_is_the_rest_and_each_part_is_a_median():
    timings = [Timing(100, 1, 2, compute, 4, 120) for compute in (3, 5, 70)]
    assert split(timings) == {"gather": 1, "upload": 2, "compute": 5, "download": 4, "waiting": 8}
