"""Scenarios for the floor, doctor and the timeline, whose results are what they report."""

import json
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import headrace as hr
from headrace.backends import open_backend
from headrace.cli import doctor, driver_checks
from headrace.cli.floor import Floor
from tests.models import add_one, filled
from tests.mutation.trial import expect, raises
from tests.mutation.unseen import ONES


def the_floor_runs_and_is_closed_after_a_failed_launch(device):
    with closing(open_backend("auto", add_one(), device, device.own, {}, instances=True)) as engine:
        with closing(Floor(device.stream(), filled(0), {"y": ONES})) as floor:
            floor.capture(engine, filled(0))
            expect(floor.run(filled(1))["y"] == 2)
            with device.driver.failing(1, only="record"):
                assert raises(hr.DeviceError, floor.launch)
        del floor
        device.trim()


def doctor_finds_a_sound_driver_sound(device, monkeypatch):
    monkeypatch.setattr(driver_checks, "_BUSY_COPIES", 1)
    monkeypatch.setattr(driver_checks, "_expect", lambda actual, expected, what: expect(actual == expected))
    driver_checks.ordering(device)


def doctor_finds_a_driver_that_a_failed_capture_breaks(device):
    device.driver.recover = lambda stream: -1
    expect(raises(hr.DeviceError, lambda: driver_checks.graphs(device)))


def doctor_times_a_whole_copy(device, monkeypatch):
    events = []

    def take_turns(ways, *_):
        for move in ways.values():
            move(None)
            expect(events[-1].done())
        return {way: SimpleNamespace(median_us=1) for way in ways}

    monkeypatch.setattr(doctor, "_COPY_BYTES", 64)
    monkeypatch.setattr(doctor, "copy", lambda *ends: events.append(hr.copy(*ends)) or events[-1])
    monkeypatch.setattr(doctor, "take_turns", take_turns)
    doctor._bandwidth(device)


def a_timeline_has_the_work_still_queued_at_its_end(device):
    with TemporaryDirectory() as folder:
        with hr.trace(path := Path(folder, "timeline.json")):
            device.upload(ONES)
        events = json.loads(path.read_text())["traceEvents"]
    expect([event["name"] for event in events if event.get("cat") == "device"] == ["upload"])
