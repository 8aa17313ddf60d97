"""Driver failures, Ctrl-C, closing, exit and fork."""

import itertools
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import headrace as hr
from tests.models import add_one, filled, lane_streams, open_session
from tests.watched import delay, open_device, stalled


def is_right(results, number):
    return (results["y"] == number + 1).all()


@pytest.mark.parametrize("step", ["cold", "build", "warm"])
def test_whichever_driver_call_fails_a_retry_works_and_nothing_leaks(step):
    for nth in itertools.count(1):
        device = open_device("late")
        with open_session(add_one(), device, buckets=None) as session:
            if step == "warm":
                session.warmup(filled(0))
            with device.driver.failing(nth) as failed:
                try:
                    assert session.warmup(filled(0)) is None if step == "build" else is_right(session.run(filled(1)), 1)
                except hr.DeviceError:
                    assert failed
            session.warmup(filled(0))
            assert is_right(session.run(filled(2)), 2) and session.stats()["replays"], (failed, session.explain())
        device.trim()
        assert not device.driver.on_device and not device.driver.pinned, failed
        if not failed:
            break
    assert nth > 5


def test_a_fatal_error_fails_every_pending_future_and_close_returns():
    device, futures = open_device("threads"), []
    session = open_session(add_one(), device, lanes=1)
    session.warmup(filled(0))

    def fail(name):
        raise hr.DeviceError("the device fell off the bus")

    def submit_all():
        for number in range(100):
            try:
                futures.append(session.submit(filled(number)))
            except hr.DeviceError:
                futures.append(None)

    with stalled(*lane_streams(session)):
        session.submit(filled(0))  # the waiter is inside the driver with this one
        caller = threading.Thread(target=submit_all)
        caller.start()
        caller.join(0.3)
        device.driver.before_call = fail
    caller.join()
    errors = [future.exception() for future in futures if future is not None]
    assert len(futures) == 100 and errors and all("off the bus" in str(error) for error in errors)
    session.close()


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("kind", ["threads", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wait", ["run", "result", "map", "slot"])
def test_ctrl_c_ends_a_wait_and_frees_nothing_early(kind, wait):
    with open_session(add_one(), open_device(kind), lanes=1) as session:
        session.warmup(filled(0))
        (stream,) = lane_streams(session, built=True)
        delay(stream, 0.6)
        earlier = session.submit(filled(7))
        ctrl_c = threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            {
                "run": lambda: session.run(filled(1)),
                "result": earlier.result,
                "map": lambda: list(session.map([filled(1)] * 3)),
                "slot": lambda: [session.submit(filled(1)) for _ in range(100)],
            }[wait]()
            ctrl_c.cancel()  # it would end the whole test run
        assert not earlier.done()
        assert is_right(session.run(filled(2)), 2) and is_right(earlier.result(), 7)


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


def run_program(body, device):
    start = f"import os, headrace as hr\nfrom tests.models import *\nDEVICE = hr.Device({device!r})\n"
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", start + textwrap.dedent(body)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


devices = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])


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
