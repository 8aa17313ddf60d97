import json
import os
import runpy
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import headrace as hr
from headrace.check import timeline, timer
from headrace.device.stream import no_capture
from tests.models import add_one, filled, open_session
from tests.watched import cpu_devices, delay


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def slices(path, side):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == side]


def names(path, side):
    return Counter(event["name"] for event in slices(path, side))


def dropped(path):
    return json.loads(path.read_text())["otherData"]["dropped"]


@pytest.mark.parametrize(("graphs", "compute"), [(True, "replay"), (False, "engine run")])
def test_each_request_has_its_copies_its_compute_and_its_wait(device, path, graphs, compute):
    with open_session(add_one(), device, graphs=graphs, buckets={"n": [2]}, lanes=1) as session:
        session.warmup(filled(0))
        with hr.check(), hr.trace(path):
            assert [result["y"][0, 0] for result in session.map(map(filled, range(100)))] == list(range(1, 101))
    on_device, calls = slices(path, "device"), {event.get("bind_id"): event for event in slices(path, "host")}
    assert [event["name"] for event in on_device] == ["upload", compute, "download"] * 100
    assert names(path, "host")["host wait"] == 100 and dropped(path) == 0
    assert on_device[-1]["args"] == {"bytes": 32}
    assert all(first["ts"] + first["dur"] < second["ts"] for first, second in pairwise(on_device))
    assert all(calls[event["bind_id"]]["name"] == f"queue {event['name']}" for event in on_device)


@pytest.mark.parametrize("rebases", [False, True])
def test_times_are_the_devices_and_not_the_calls(device, path, monkeypatch, rebases):
    monkeypatch.setattr(timer, "_REBASE_SECONDS", 0 if rebases else 1)
    stream, block = device.stream(), device.empty(1)
    delay(stream, 0.001)
    with hr.trace(path):
        for _ in range(3):
            device.driver.fill(block.address, b"\0", 1, stream.handle)
            delay(stream, 0.04)
    starts = [event["ts"] for event in slices(path, "device") if event["name"] == "fill"]
    assert len(starts) == 3 and all(second - first > 20_000 for first, second in pairwise(starts))


@pytest.mark.parametrize(("lag", "most"), [(0, 10_000), (10, 10_000), (0, 51)], ids=["usual", "clock", "cut"])
def test_the_rules_of_perfettos_importer(device, path, monkeypatch, lag, most):
    """A GPU marks the start of work on an idle stream before the call begins, as a clock that lags does here."""
    monkeypatch.setattr(timer, "perf_counter", lambda: timeline.perf_counter() - lag)
    monkeypatch.setattr(timeline, "MOST_SLICES", most)
    with hr.trace(path), ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda value: device.upload([value]).numpy(), range(40)))
    events = json.loads(path.read_text())["traceEvents"]
    process_of = {event["tid"]: event["pid"] for event in events if event["name"] == "thread_name"}
    assert process_of.keys().isdisjoint(process_of.values()) and slices(path, "device")
    open_ends, arrows = {tid: [] for tid in process_of}, set()
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        start, length, ends = round(event["ts"] * 1e3), round(event["dur"] * 1e3), open_ends[event["tid"]]
        ends[:] = [end for end in ends if end > start]
        assert start >= 0 and length >= 0 and process_of[event["tid"]] == event["pid"]
        assert all(start + length <= end for end in ends), "slices on a track nest or are apart"
        ends.append(start + length)
        if "bind_id" in event:
            assert (event["bind_id"] in arrows) == ("flow_in" in event), "an arrow starts once, and before it ends"
            arrows.add(event["bind_id"])


def test_no_event_is_recorded_into_a_capture(device, path):
    with hr.trace(path), open_session(add_one(), device) as session:
        session.warmup(filled(0))
        assert (session.run(filled(1))["y"] == 2).all() and session.stats()["replays"] == 1
        stream, block = device.stream(), device.empty(1)
        with no_capture, device.driver.counting() as calls:  # as when an engine captures by its own means
            device.driver.fill(block.address, b"\0", 1, stream.handle)
        assert calls == {"fill": 1}
        stream.synchronize()
    assert names(path, "host")["capture"] == 1


def test_a_trace_does_not_hide_a_race(device, path):
    first, second, block = device.stream(), device.stream(), device.empty(1)
    with pytest.raises(hr.RaceError), hr.check():
        with hr.trace(path):
            device.driver.fill(block.address, b"\0", 1, first.handle)
        device.driver.fill(block.address, b"\0", 1, second.handle)
    first.synchronize()


def test_slices_and_events_are_bounded_and_the_events_given_back(path, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_SLICES", 50)
    monkeypatch.setattr(timer, "MOST_UNREAD", 10)
    (device,) = cpu_devices()
    stream, block = device.stream(), device.empty(1)
    with device.driver.counting() as calls, hr.trace(path):
        for _ in range(100):
            device.driver.fill(block.address, b"\0", 1, stream.handle)
    assert len(slices(path, "host") + slices(path, "device")) == 50 and dropped(path) == 150
    assert calls["create_event"] == calls["destroy_event"] == 21
    stream.synchronize()


def test_a_block_that_raises_or_moves_still_gets_its_file(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("elsewhere").mkdir()
    with pytest.raises(KeyError), hr.trace("trace.json"):
        device.upload([1])
        os.chdir("elsewhere")
        raise KeyError
    assert names(tmp_path / "trace.json", "device") == {"upload": 1}
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "trace.json"]


def test_a_failure_of_timing_costs_only_the_slice(device, path):
    with hr.trace(path):
        tensor = device.upload([1])
        with device.driver.failing(1, only="create_event") as failed:
            assert device.driver.fill(tensor.address, b"\0", 8, device.own_stream.handle) is None
        assert failed and tensor.numpy() == 0
    assert dropped(path) == 1


@pytest.mark.parametrize("name", ["none/t.json", "t.onnx", "folder.json", "", "a\0.json", "x" * 300 + ".json", None, 3])
def test_a_bad_path_is_refused_at_the_start(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("folder.json").mkdir()
    with pytest.raises(hr.InputError), hr.trace(name):
        pytest.fail("the block ran")
    assert os.listdir() == ["folder.json"]


def test_nvtx_ranges_only_when_asked_for(device, path, monkeypatch):
    ranges = []
    stand_in = SimpleNamespace(annotate=lambda name, domain: nullcontext(ranges.append((domain, name))))
    monkeypatch.setitem(sys.modules, "nvtx", stand_in)
    for nvtx in (False, True):
        with hr.trace(path, nvtx=nvtx):
            device.upload([1]).numpy()
    assert ranges == [("headrace", event["name"]) for event in slices(path, "host")] != []
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(hr.HeadraceError, match="pip install nvtx"), hr.trace(path, nvtx=True):
        pytest.fail("the block ran")


def test_nvidias_own_package_takes_the_ranges(device, path):
    pytest.importorskip("nvtx")
    with hr.trace(path, nvtx=True):
        assert device.upload([1]).numpy() == 1


def test_the_example_draws_a_picture(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "timeline.png"
    monkeypatch.setattr(sys, "argv", ["timeline", "cpu", str(picture), "--size", "1", "32", "32"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "timeline.py"), run_name="__main__")
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert names(picture.with_suffix(".json"), "device")["replay"] == 8
