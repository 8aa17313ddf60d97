"""Bugs that runtimes of this kind have shipped. Each test passes its proof, plants the bug, and sees the proof fail."""

import pytest

import headrace as hr
from headrace.device import transfer
from headrace.device.batch import Batch
from headrace.device.stream import as_stream
from headrace.runtime import inputs, outputs
from headrace.runtime.outputs import Readout
from headrace.runtime.steps import Launch
from tests.models import assert_same, floats, model, open_session, plain
from tests.pipeline.stages import DIAMOND, chained, feeds, line, sessions
from tests.watched import cpu_devices

TWO = model("(float[b, n, 4] x) => (float[b, n, 4] y, float[b, n, 4] z) { y = Neg(x)  z = Abs(x) }")
FEED = {"x": floats(2, 3, 4)}


@pytest.fixture(params=[True, False], ids=["graph", "eager"])
def session(request, device):
    """It packs its outputs in scratch memory. With a graph, it also pads its input and slices its outputs."""
    with open_session(TWO, device, graphs=request.param, buckets={"b": [4], "n": [8]}, lanes=1) as session:
        session.warmup(FEED)
        yield session


def prove(session, feed=FEED):
    with hr.check() as check:
        assert_same(session.run(feed), plain(TWO, session.device)(FEED))
    assert check.needless_waits == []


def test_a_download_does_not_overtake_compute(session, monkeypatch):
    prove(session)
    start, other = Readout.start, Batch(session.device.stream())
    monkeypatch.setattr(Readout, "start", lambda self, base, held, _, *rest: start(self, base, held, other, *rest))
    with pytest.raises(hr.RaceError, match=r"reads .* that the (replay|engine run) on stream \d+ of \S+ writes"):
        prove(session)


@pytest.mark.parametrize(("sources", "output"), [(line(4), "x4"), (DIAMOND, "y")], ids=["line", "diamond"])
def test_there_is_no_wait_after_each_stage(device, monkeypatch, sources, output):
    def host_waits():
        blocked, wait = [], hr.Event.synchronize
        with hr.check(), monkeypatch.context() as patch:
            patch.setattr(hr.Event, "synchronize", lambda event: (blocked.append(not event.finished), wait(event)))
            assert_same(pipeline.run(feed), chained(sources)(feed, output))
        return sum(blocked)

    (feed,), stages, launch = feeds(1), sessions(sources, device), Launch.add_to
    with hr.Pipeline(stages) as pipeline:
        pipeline.warmup(feed)
        assert host_waits() == 1
        monkeypatch.setattr(Launch, "add_to", lambda step, batch: (launch(step, batch), batch.stream.synchronize()))
        assert host_waits() == 1 + len(stages)
    for stage in stages:
        stage.close()


def test_the_final_wait_is_on_the_stream_that_did_the_work(session, monkeypatch):
    prove(session)
    with pytest.raises(hr.RaceError, match=r"the host must wait .* after the download"), hr.check() as check:
        idle, worked = session.device.stream(), []
        idle.synchronize()
        known = len(check.needless_waits)
        monkeypatch.setattr(Batch, "submit", lambda batch, _: worked.append(batch.stream) or idle.record())
        try:
            session.run(FEED)
        finally:
            worked[0].synchronize()
    assert len(check.needless_waits) == known + 1


@pytest.mark.parametrize("session", [True], ids=["graph"], indirect=True)
@pytest.mark.parametrize("copies", [inputs, outputs], ids=["pad", "slice"])
def test_pad_and_slice_copies_are_not_on_the_default_stream(session, monkeypatch, copies):
    device, put, used = session.device, inputs.put, set()
    feed = {"x": device.upload(FEED["x"])}
    feed["x"].ready.synchronize()
    monkeypatch.setattr(copies, "put", lambda *arguments: used.add(arguments[-1].stream.handle) or put(*arguments))
    prove(session, feed)
    assert len(used) == 1 and used <= set(device.ledger.streams)
    # The CPU driver has no default stream, so one that ours never wait for stands in.
    default = device.stream() if device.driver.is_host else as_stream(device, 0)
    monkeypatch.setattr(copies, "put", lambda *arguments: put(*arguments[:-1], Batch(default)))
    with pytest.raises(hr.RaceError, match="device copy"):
        prove(session, feed)
    default.synchronize()


def test_scratch_memory_is_not_released_from_a_callback(session, monkeypatch):
    device, start = session.device, Readout.start
    prove(session)
    with device.driver.counting() as calls:
        prove(session)
    assert not calls["free"] + calls["free_pinned"] + calls["enqueue"] + calls["allocate"]

    def releasing(self, base, held, batch, *rest):
        first_new, stream = len(held), batch.stream
        flight = start(self, base, held, batch, *rest)
        scratch = held[first_new]
        assert not scratch.pool.pinned
        device.driver.enqueue(lambda: device.driver.free(scratch.address), stream.handle)
        flight.done = stream.record()
        return flight

    monkeypatch.setattr(Readout, "start", releasing)
    with pytest.raises(hr.RaceError, match="the free on the host writes"):
        prove(session)


@pytest.mark.parametrize("between", ["one device", "peers"])
def test_a_device_to_device_copy_does_not_go_through_the_host(device, monkeypatch, between):
    here, there = (device, device) if between == "one device" else cpu_devices(2)
    source, target = here.upload(FEED["x"]), there.empty(FEED["x"].shape)
    here.route_to(there)

    def host_traffic():
        with hr.check(), here.driver.counting() as first, there.driver.counting() as second:
            hr.copy(target, source)
        assert (target.numpy() == FEED["x"]).all()
        return sum(calls[kind] for calls in (first, second) for kind in ("upload", "download", "synchronize"))

    assert host_traffic() == 0
    enqueue = transfer._enqueue
    monkeypatch.setattr(
        transfer,
        "_enqueue",
        lambda to, start, stream: (transfer._through_host if to is target else enqueue)(to, start, stream),
    )
    assert host_traffic() > 0
