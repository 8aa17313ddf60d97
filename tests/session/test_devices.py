"""One session on several devices."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace as hr
from tests.models import GEMM, add_one, assert_same, filled, floats, is_right, model, open_session, plain
from tests.watched import cpu_devices, open_device, stalled


def requests(session):
    return [router.requests for router in session._routers]


@pytest.fixture
def session():
    with open_session(add_one(), cpu_devices(2, "threads"), lanes=1) as session:
        session.warmup(filled(0))
        yield session


def traffic_is_right(devices, merge):
    feeds, expected = [{"x": floats(1 + seed % 2, 4, seed=seed)} for seed in range(30)], plain(GEMM)
    with open_session(GEMM, devices, merge=merge and {"largest_batch": 4}) as session, ThreadPoolExecutor(4) as pool:
        session.warmup(*feeds[:2])
        futures = [session.submit(feed) for feed in feeds]
        for each in (session.map(feeds), pool.map(session.run, feeds), (future.result() for future in futures)):
            for results, feed in zip(each, feeds, strict=True):
                assert_same(results, expected(feed))
        assert session.stats()["requests"] == 90 and all(requests(session)) and not session.stats()["cold_runs"]
        assert all(f"on {device.name} (" in session.explain() for device in devices)
    assert session.stats()["device_bytes"] == session.stats()["pinned_bytes"] == 0


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_result_is_right_and_free_of_races_on_any_schedule(seed, merge):
    with hr.check():
        traffic_is_right(cpu_devices(3, "seeded" if seed else "late", seed), merge)


@pytest.mark.gpu
@pytest.mark.parametrize("merge", [False, True])
def test_two_sets_of_pools_and_lanes_on_one_gpu(merge):
    traffic_is_right([open_device("cuda"), open_device("cuda")], merge)


def test_requests_avoid_a_device_that_is_behind_and_idle_devices_take_turns(session):
    (bucket,) = session._routers[0].table.built
    with stalled(bucket.programs[0].lane.stream):
        held_up = session.submit(filled(0))
        assert all(is_right(session.submit(filled(n)).result(), n) for n in range(5))
        assert requests(session) == [1, 5] and not held_up.done()
    assert is_right(held_up.result(), 0)
    assert all(is_right(session.run(filled(n)), n) for n in range(4)) and requests(session) == [3, 7]


@pytest.mark.parametrize("merge", [False, {"largest_batch": 2}])
@pytest.mark.parametrize("rows", [1, 5], ids=["warm", "cold"])
@pytest.mark.parametrize("call", ["run", "submit"])
def test_requests_leave_a_lost_device_with_one_warning_and_return_if_it_answers(call, rows, merge, caplog):
    def lost(name):
        raise hr.DeviceError("it fell off the bus")

    def fails(number):
        feed = filled(number, rows)
        try:
            assert is_right(session.run(feed) if call == "run" else session.submit(feed).result(), number)
        except hr.DeviceError:
            return True
        return False

    devices = cpu_devices(2, "threads")
    with open_session(add_one(), devices, merge=merge, lanes=1, buckets=None) as session:
        session.warmup(filled(0, 1))
        stream = devices[0].stream()
        devices[0].driver.before_call = lost
        assert [fails(number) for number in range(8)] == [True] + [False] * 7
        with pytest.raises(hr.DeviceError, match="off the bus"):
            session.run(filled(1), stream=stream)
        assert caplog.messages == ["cpu has failed, so requests go to the other devices: it fell off the bus"]
        devices[0].driver.before_call, before = None, requests(session)[0]
        assert not any(map(fails, range(4))) and requests(session)[0] > before


def test_a_request_goes_where_its_tensors_or_its_stream_are(session):
    for device in [*session.devices[1:] * 2, *session.devices[:1] * 2]:
        tensor = device.upload(filled(1)["x"])
        session.warmup({"x": tensor})
        for feed, stream in [({"x": tensor}, None), (filled(1), device.stream())]:
            y = session.run(feed, to="device", stream=stream)["y"]
            assert y.device is device and (y.numpy() == 2).all()
    for stream in (7, open_device("late").stream()):
        with pytest.raises(hr.InputError, match="not known to be on one of cpu, cpu:1"):
            session.run(filled(1), stream=stream)


def test_a_bad_request_leaves_no_load_behind(session, caplog):
    for feed in ({"z": 1}, [1], {"x": floats(3)}):
        with pytest.raises(hr.InputError):
            session.run(feed)
    assert all(is_right(session.run(filled(n)), n) for n in range(4)) and requests(session) == [2, 2]
    assert not caplog.messages


def test_a_result_that_is_dropped_is_not_kept_for_counting_the_load():
    with open_session(add_one(), cpu_devices(2), merge={"largest_batch": 2}, lanes=1) as session:
        session.warmup(filled(0, 1))
        freed = threading.Event()
        weakref.finalize(session.submit(filled(0, 1)).result()["y"], freed.set)
        assert freed.wait(10)
        assert all(is_right(session.run(filled(n, 1)), n) for n in range(3)) and requests(session) == [2, 2]


def test_what_cannot_be_spread_is_refused(session):
    with pytest.raises(hr.InputError, match="names no device"):
        hr.Session(GEMM, [])
    with pytest.raises(hr.InputError, match="cpu twice"):
        hr.Session(GEMM, ["cpu", "cpu:0"])
    with pytest.raises(hr.InputError, match="random numbers"):
        hr.Session(model("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"), session.devices)
    with pytest.raises(hr.InputError, match="stage 1 is a session on several devices"):
        hr.Pipeline([session])
    with hr.Session(add_one(), ["cpu"]) as single:
        assert is_right(hr.Pipeline([single]).run(filled(1)), 1)


def test_a_pytorch_model_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(hr.InputError, match="may keep state"):
        hr.Session(torch.nn.ReLU(), ["cpu", "cpu:1"], example={"input": floats(2, 4)})
