"""The checker on raw driver calls, where nothing orders work but the test."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace.check import checker
from headrace.check.spans import Span, overlap
from headrace.device import declare
from tests.watched import cpu_devices

SIZE = 256


class Bench:
    """Two streams and some memory, all older than the check."""

    def __init__(self, device):
        self.device, self.first, self.second = device, device.stream(), device.stream()
        self.block, self.sinks = device.empty(SIZE, "u1"), {self.first: device.empty(SIZE, "u1")}
        self.sinks[self.second] = device.empty(SIZE, "u1")

    def write(self, stream, start=0, size=SIZE):
        self.device.driver.fill(self.block.address + start, b"\1", size, stream.handle)

    def read(self, stream, start=0, size=SIZE):
        self.device.driver.copy(self.sinks[stream].address, self.block.address + start, size, stream.handle)

    def write_columns(self, stream, start, width):
        source = self.sinks[stream].address
        self.device.driver.copy_rows(self.block.address + start, 16, source, width, width, 8, stream.handle)


@pytest.fixture
def bench(device):
    yield (bench := Bench(device))
    bench.first.synchronize()
    bench.second.synchronize()


def races(action):
    try:
        with hr.check():
            action()
    except hr.RaceError:
        return True
    return False


def test_a_race_shows_both_stacks_and_the_missing_wait(bench):
    with pytest.raises(hr.RaceError) as caught, hr.check():
        bench.write(bench.first, 0, 100)
        bench.read(bench.second, 90, 50)
    summary, earlier, later = str(caught.value).split("\n\n")
    assert f"reads 10 bytes at {bench.block.address + 90:#x} that the fill on stream 1" in summary
    assert f"Missing: stream 2 of {bench.device.name} must wait for an event recorded on stream 1" in summary
    assert "bench.write(bench.first, 0, 100)" in earlier and "bench.read(bench.second, 90, 50)" in later


@pytest.mark.parametrize("later", ["read", "write"])
@pytest.mark.parametrize("earlier", ["read", "write"])
@pytest.mark.parametrize("order", ["none", "early event", "stream", "third stream", "host", "query", "thread"])
def test_what_orders_two_accesses(bench, earlier, later, order):
    def work():
        early = bench.first.record()
        getattr(bench, earlier)(bench.first)
        event, third = bench.first.record(), bench.device.stream()
        third.wait(event)
        if order == "query":
            bench.device.ledger.driver.synchronize(event.handle)
            assert event.done()
        elif order == "thread":
            (thread := threading.Thread(target=event.synchronize)).start()
            thread.join()
        elif order == "host":
            event.synchronize()
        else:
            bench.second.wait({"early event": early, "stream": event, "third stream": third.record()}.get(order))
        getattr(bench, later)(bench.second)

    assert races(work) == (order in ("none", "early event") and "write" in (earlier, later))


def test_a_query_that_says_no_orders_nothing():
    bench = Bench(*cpu_devices())
    assert races(lambda: (bench.write(bench.first), bench.first.record().done(), bench.read(bench.second)))


@pytest.mark.parametrize(("start", "clashes"), [(3, True), (4, False), (12, False), (13, True)])
def test_pitched_copies_clash_only_where_they_share_bytes(bench, start, clashes):
    assert (
        races(lambda: (bench.write_columns(bench.first, 0, 4), bench.write_columns(bench.second, start, 4))) == clashes
    )


def bytes_of(span):
    return {span.start + row * span.pitch + byte for row in range(span.rows) for byte in range(span.width)}


def test_overlap_is_exact():
    for numbers in np.random.default_rng(0).integers([30, 7, 13, 6], size=(5000, 2, 4)).tolist():
        first, second = map(Span._make, numbers)
        shared, found = bytes_of(first) & bytes_of(second), overlap(first, second)
        assert bytes_of(found) <= shared if shared else found is None


@given(st.tuples(st.slices(3), st.slices(4), st.slices(5)), st.permutations(range(3)))
def test_a_pinned_view_declares_exactly_its_bytes(slices, axes):
    whole = hr.Device("cpu").pinned((3, 4, 5), "u1")
    whole.flat = range(60)
    view = whole[slices].transpose(axes)
    assert {byte - whole.ctypes.data for span in declare.spans([view]) for byte in bytes_of(span)} == set(view.flat)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_race_exactly_when_a_search_of_their_graph_says_so(seed):
    draw, devices = np.random.default_rng(seed), cpu_devices(2, "seeded", seed)
    streams = [device.stream() for device in devices * 2]
    block, sink = devices[0].empty(64, "u1"), devices[0].empty(4096, "u1")
    before, host, events, accesses = {stream: set() for stream in streams}, set(), [], []
    with suppress(hr.RaceError), hr.check() as check:
        for step in range(60):
            stream, kind = (
                streams[draw.integers(4)],
                draw.choice(["access", "record", "wait", "host"], p=[0.4, 0.3, 0.25, 0.05]),
            )
            if kind == "record" or not events:
                events.append((stream.record(), set(before[stream])))
            elif kind == "access":
                start, writes, driver = int(draw.integers(56)), draw.random() < 0.5, stream.device.driver
                unordered = [a for a in accesses if a[0] not in before[stream] | host]
                expected = any(abs(start - other) < 8 and (writes or wrote) for _, other, wrote in unordered)
                ends = block.address + start, sink.address + 8 * step
                check.races.clear()
                with suppress(hr.RaceError):
                    driver.copy(*(ends if writes else ends[::-1]), 8, stream.handle)
                    accesses.append((step, start, writes))
                    before[stream].add(step)
                assert bool(check.races) == expected
            else:
                event, known = events[-1 - draw.integers(min(3, len(events)))]
                stream.wait(event) if kind == "wait" else event.synchronize()
                (before[stream] if kind == "wait" else host).update(known)
    for stream in streams:
        stream.synchronize()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("ending", ["free", "device reuse", "pinned reuse"])
def test_a_block_is_followed_past_its_release(device, ending, waits):
    make = device.pinned if ending == "pinned reuse" else device.empty
    stream, source, blocks = device.stream(), device.empty(SIZE), [make(SIZE)]
    address = blocks[0].ctypes.data if ending == "pinned reuse" else blocks[0].address

    def work():
        device.driver.copy(address + 512, source.address, 4, stream.handle)  # behind the pool's back
        if waits:
            stream.synchronize()
        blocks.clear()
        device.trim() if ending == "free" else make(SIZE)

    assert races(work) != waits
    stream.synchronize()


@pytest.mark.parametrize("waits", [True, False])
def test_a_graph_does_its_accesses_when_launched_and_not_when_captured(bench, waits):
    def work():
        graph = bench.device.driver.capture(lambda: bench.write(bench.first), bench.first.handle)
        bench.read(bench.second)
        reached.append(graph)
        bench.first.wait(bench.second.record() if waits else None)
        bench.device.driver.launch(graph, bench.first.handle)

    reached = []
    assert races(work) != waits and reached


def test_a_graph_must_outlive_its_launch(bench):
    graph = bench.device.driver.capture(lambda: bench.write(bench.first), bench.first.handle)
    with pytest.raises(hr.RaceError, match="destruction of a graph"), hr.check():
        bench.device.driver.launch(graph, bench.first.handle)
        bench.device.driver.destroy_graph(graph)


@pytest.mark.parametrize("hiding", ["handler", "thread", "other error"])
def test_a_hidden_race_is_raised_when_the_block_ends(bench, hiding):
    def quietly():
        with suppress(hr.RaceError):
            bench.read(bench.second)

    with pytest.raises(hr.RaceError, match="'reader'" if hiding == "thread" else "MainThread"), hr.check():
        bench.write(bench.first)
        if hiding == "thread":
            (thread := threading.Thread(target=quietly, name="reader")).start()
            thread.join()
        else:
            quietly()
        if hiding == "other error":
            raise KeyError


def test_waits_that_order_nothing_are_listed_by_line(bench):
    with hr.check() as check:
        bench.write(bench.first)
        event = bench.first.record()
        line = sys._getframe().f_lineno
        bench.second.wait(event)
        bench.second.wait(event)
        bench.second.synchronize()
        bench.device.stream().synchronize()
    assert [str(wait) for wait in check.needless_waits] == [
        f"{__file__}:{line + 2}: 1 of 1 stream waits ordered nothing",
        f"{__file__}:{line + 4}: 1 of 1 host waits ordered nothing",
    ]


def test_history_is_bounded_and_forgetting_invents_no_race(bench, monkeypatch):
    monkeypatch.setattr(checker, "MOST_ACCESSES", 10)
    monkeypatch.setattr(checker, "MOST_EVENTS", 3)
    with hr.check() as check:
        for _ in range(50):
            bench.write(bench.first)
        assert (check.history, check.forgotten) == (10, 40)
        events = [bench.first.record() for _ in range(10)]
        bench.second.wait(events[0])
        bench.read(bench.second)
        bench.second.synchronize()
        assert check.history == 0


def run_python(code, setting):
    environment = os.environ | {"HEADRACE_CHECK": setting}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


RACY = """
import headrace as hr
device = hr.Device("cpu")
driver, block, streams = device.driver, device.empty(1), [device.stream(), device.stream()]
with hr.check():
    assert device.driver is not device.ledger.driver
assert device.driver is driver
print(type(driver).__name__)
for stream in streams:
    driver.fill(block.address, b"1", 1, stream.handle)
"""


NAMES = """
import sys
{}
import headrace as hr, headrace.check.timer
from headrace import check, trace
from headrace.check import check as inner_check, trace as inner_trace
assert check is hr.check is inner_check and trace is hr.trace is inner_trace
with check() as checker:
    assert checker.races == []
"""


@pytest.mark.parametrize("setting", ["0", "1"])
@pytest.mark.parametrize(
    "first", ["from headrace import check", "import headrace.check.watch", "import headrace.check"]
)
def test_the_names_are_the_functions_in_any_order_of_imports(first, setting):
    done = run_python(NAMES.format(first), setting)
    assert (done.returncode, done.stderr) == (0, "")


def test_importing_headrace_loads_no_checker():
    loaded = run_python("import sys, headrace; print(*sys.modules)", "0").stdout.split()
    ours = {name for name in loaded if name.startswith(("headrace.", "numpy"))}
    assert ours == {"headrace.check", "headrace.errors", "headrace.tune"}


def test_the_variable_checks_a_whole_process_and_off_leaves_the_bare_driver():
    on, off = run_python(RACY, "1"), run_python(RACY, "0")
    assert on.returncode == 1 and "HEADRACE_CHECK found a race" in on.stderr and "RaceError" in on.stderr
    assert (off.returncode, off.stdout, off.stderr) == (0, "CpuDriver\n", "")
