"""Ctrl-C, closing, garbage collection, exit and fork."""

import gc
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import headrace as hr
from tests.models import add_one, filled, is_right, lane_streams, open_session
from tests.programs import devices, run_program
from tests.watched import delay, open_device


@pytest.fixture
def ctrl_c():
    """A timer that presses it. A process that was started in the background would ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    yield timer
    timer.cancel()
    signal.signal(signal.SIGINT, previous)


WAITS = {
    "run": lambda session, _: session.run(filled(1)),
    "result": lambda session, _: session.submit(filled(1)).result(),
    "map": lambda session, _: list(session.map([filled(1)] * 3)),
    "slot": lambda session, _: [session.submit(filled(1)) for _ in range(100)],
    "numpy": lambda session, stream: session.run(filled(1), to="device", stream=stream)["y"].numpy(),
    "synchronize": lambda _, stream: stream.synchronize(),
    "host stage": lambda session, _: hr.Pipeline([session, lambda y: {"z": y}]).run(filled(1)),
    "close": lambda session, _: session.close(),
}


@pytest.mark.parametrize("kind", ["threads", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_frees_nothing_early(kind, wait, ctrl_c):
    device = open_device(kind)
    with open_session(add_one(), device, lanes=1) as session:
        session.warmup(filled(0))
        (stream,) = lane_streams(session, built=True)
        delay(stream, 0.4)
        earlier = session.submit(filled(7))
        with device.driver.counting() as calls, pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            WAITS[wait](session, stream)
            ctrl_c.cancel()  # it would end the whole test run
        assert not earlier.done()
        assert not any(name.startswith(("free", "destroy")) for name in calls)
        assert is_right(earlier.result(), 7) and (wait == "close" or is_right(session.run(filled(2)), 2))
    assert not session.stats()["device_bytes"] or wait != "close"


def test_ctrl_c_ends_a_warmup_and_the_build_is_finished_later(ctrl_c):
    device, gate = open_device("threads"), threading.Event()
    with open_session(add_one(), device) as session:
        device.driver.before_call = lambda name: name == "capture" and gate.wait()
        try:
            with pytest.raises(KeyboardInterrupt):
                ctrl_c.start()
                session.warmup(filled(0))
        finally:
            gate.set()
        session.warmup()
        assert is_right(session.run(filled(1)), 1) and session.stats()["replays"] == 1


class Owner:
    """As users write them: it closes its session when it dies, and only the collector finds it."""

    def __init__(self, session):
        self.session, self.cycle = session, self

    def __del__(self):
        self.session.close()


def wait_until_nothing_is_held(device):
    while device.driver.blocks:
        time.sleep(0.002)
        device.trim()


@pytest.mark.timeout(60)
def test_the_collector_may_close_a_session_inside_any_driver_call_of_its_build():
    for nth in itertools.count(1):
        device, calls = open_device("late"), itertools.count(1)
        session = open_session(add_one(), device, buckets=None)
        owners = [Owner(session)]

        def collect(_, nth=nth, calls=calls, owners=owners):
            if next(calls) == nth:
                owners.clear()
                gc.collect()

        device.driver.before_call = collect
        with suppress(hr.ClosedError):
            session.warmup(filled(0))
            assert is_right(session.submit(filled(1)).result(), 1) and is_right(session.run(filled(2)), 2)
        device.driver.before_call = None
        if owners:
            break
        wait_until_nothing_is_held(device)
    assert nth > 30


@pytest.mark.timeout(60)
@pytest.mark.parametrize("built", [False, True])
def test_a_signal_handler_may_close_a_session_inside_any_driver_call_of_a_request(built, request):
    previous = signal.signal(signal.SIGUSR1, lambda *_: session.close())
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous))
    for nth in itertools.count(1):
        device, countdown = open_device("late"), itertools.count(1 - nth)
        session = open_session(add_one(), device, buckets=None)
        session.warmup(*[filled(0)] * built)

        def interrupt(_, countdown=countdown):
            if threading.current_thread() is threading.main_thread() and not next(countdown):
                signal.raise_signal(signal.SIGUSR1)

        device.driver.before_call = interrupt
        with suppress(hr.ClosedError):  # if it had no lane yet
            assert is_right(session.run(filled(1)), 1)
        device.driver.before_call = None
        if next(countdown) <= 0:
            break
        with pytest.raises(hr.ClosedError):
            session.run(filled(1))
        wait_until_nothing_is_held(device)
    signal.raise_signal(signal.SIGUSR1)  # outside any call of ours, it has ended on return
    assert nth > 4 and not session.stats()["device_bytes"]


def test_ctrl_c_during_a_collection_is_not_swallowed():
    body = """
        import _thread, gc
        import headrace.runtime.ending

        class Garbage:
            __del__ = staticmethod(_thread.interrupt_main)  # no Python code, so the signal stays pending

        try:
            garbage = Garbage()
            garbage.cycle = garbage
            del garbage
            gc.collect()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_program(body, "cpu").split() == ["interrupted"]


@pytest.mark.parametrize("graphs", [True, "auto"])
def test_ctrl_c_after_any_call_that_queues_a_request_leaves_the_count_right(graphs):
    def interrupt(_frame, event, _):
        nonlocal calls
        calls -= event in ("call", "c_return")
        if not calls:
            raise KeyboardInterrupt

    with open_session(add_one(), open_device("late"), graphs=graphs, queue=1) as session:
        session.warmup(filled(0))
        for nth in range(1, 40):
            assert is_right(session.submit(filled(nth)).result(10), nth) and session._dispatcher.count == 0
            pending, calls = session._start(filled(0), session._everything, None, False), nth
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                session._dispatcher.track(pending, None)
                sys.setprofile(None)
        assert calls > 0


def test_no_collection_starts_during_a_capture(device):
    """It could destroy another library's graph or session, whose device-wide wait would spoil ours."""
    collects = []
    device.driver.before_call = lambda name: name == "capture" and collects.append(gc.isenabled())
    with open_session(add_one(), device) as session:
        session.warmup(filled(0))
    assert collects == [False] and gc.isenabled()


@pytest.mark.timeout(60)
def test_a_dropped_session_finishes_its_requests_and_gives_back_its_memory(device):
    session = open_session(add_one(), device)
    session.warmup(filled(0))
    futures = [session.submit(filled(number)) for number in range(10)]
    del session
    assert all(is_right(future.result(), number) for number, future in enumerate(futures))
    wait_until_nothing_is_held(device)


def test_a_stage_may_close_its_own_pipeline():
    def last(y):
        pipeline.close()
        return {"y": y}

    with open_session(add_one(), open_device("late")) as session:
        pipeline = hr.Pipeline([session, last])
        assert is_right(pipeline.submit(filled(1)).result(), 1)
        with pytest.raises(hr.ClosedError):
            pipeline.run(filled(1))


def test_close_may_race_submit_and_repeat_and_results_outlive_it(device):
    session, futures = open_session(add_one(), device), []
    session.warmup(filled(0))
    large, tensor = session.run(filled(3, 1 << 17)), session.run(filled(4), to="device")["y"]
    started = threading.Barrier(5)

    def submit_until_closed():
        started.wait()
        with pytest.raises(hr.ClosedError):
            for number in itertools.count():
                futures.append((session.submit(filled(number, 1 + number % 3)), number))

    with ThreadPoolExecutor(6) as pool:
        tasks = [pool.submit(submit_until_closed) for _ in range(4)]
        started.wait()
        while len(futures) < 50:
            time.sleep(0.001)
        for task in [*tasks, pool.submit(session.close), pool.submit(session.close)]:
            task.result()
    assert all(is_right(future.result(0), number) for future, number in futures)
    assert is_right(large, 3) and (tensor.numpy() == 5).all()


@devices
def test_exit_with_requests_and_builds_in_flight_is_clean(name):
    program = """
        session = open_session(add_one(), DEVICE)
        session.warmup(filled(0))
        futures = [session.submit(filled(n, 1 + n % 7)) for n in range(200)]
        print("submitted")
    """
    assert run_program(program, name) == "submitted\n"


@devices
def test_a_forked_child_is_told_to_spawn_and_its_parent_goes_on(name):
    program = """
        session = open_session(add_one(), DEVICE)
        session.warmup(filled(0))
        if not os.fork():
            try:
                session.run(filled(1))
            except hr.ClosedError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        session.warmup(filled(0, 9))
        print(session.run(filled(1, 9))["y"].max())
    """
    assert run_program(program, name) == "True\n2.0\n"


@devices
def test_sessions_end_cleanly_with_the_engines_pinned_tables_pending(name, tmp_path):
    program = f"""
        import contextlib, onnx, pytest
        names = [f"x{{index}}" for index in range(64)]  # so many, and of unequal widths, that Concat uploads tables
        inputs = ", ".join(f"float[n, {{1 + index % 3}}] {{name}}" for index, name in enumerate(names))
        steps = f"all = Concat<axis = 1>({{', '.join(names)}}) y = MatMul(all, w) z = Reshape(y, pairs)"
        weights = {{"w": np.eye(127, dtype=np.float32), "pairs": np.array([-1, 2])}}
        source = model(f"({{inputs}}) => (float[n, 127] y, float[m, 2] z) {{{{ {{steps}} }}}}", **weights)
        path = {str(tmp_path / "model.onnx")!r}
        onnx.save(onnx.load_from_string(source), path, save_as_external_data=True)

        def feed(rows):
            return {{name: floats(rows, 1 + index % 3) for index, name in enumerate(names)}}

        for given in (source, path):
            for graphs, last_rows in [(True, 2), (False, 2), (True, 3)]:
                with open_session(given, DEVICE, graphs=graphs, buckets=None) as session:
                    session.warmup(feed(2))
                    for rows in range(2, 20, 2):
                        assert (session.run(feed(rows))["y"] == np.hstack(list(feed(rows).values()))).all()
                    with pytest.raises(hr.HeadraceError) if last_rows % 2 else contextlib.nullcontext():
                        session.run(feed(last_rows))
        survivor = open_session(source, DEVICE).run(feed(2), to="device")
        print("closed")
    """
    assert run_program(program, name) == "closed\n"


def test_a_child_forked_during_a_capture_can_open_a_session_of_its_own():
    program = """
        import gc, threading, time
        from tests.watched import open_device
        device, capturing = open_device("threads"), threading.Event()
        device.driver.before_call = lambda name: name == "capture" and (capturing.set(), time.sleep(0.2))
        session = open_session(add_one(), device)
        threading.Thread(target=session.warmup, args=[filled(0)]).start()
        capturing.wait()
        if not os.fork():
            with open_session(add_one(), hr.Device("cpu")) as own:
                own.warmup(filled(0))
                print(own.run(filled(1))["y"].max(), own.stats()["replays"], gc.isenabled(), flush=True)
            os._exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_program(program, "cpu") == "2.0 1 True\n3\n"
