"""Driver calls that fail, memory that runs out, and a device that is lost."""

import gc
import itertools
import threading
from contextlib import suppress

import pytest

import headrace as hr
from tests.models import add_one, filled, is_right, lane_streams, open_session
from tests.programs import run_program
from tests.watched import cpu_devices, open_device, stalled


@pytest.mark.parametrize("error", [hr.DeviceError, hr.OutOfMemoryError])
@pytest.mark.parametrize("step", ["cold", "build", "warm"])
def test_whichever_driver_call_fails_a_retry_works_and_nothing_leaks(step, error):
    for nth in itertools.count(1):
        device = open_device("late")
        with open_session(add_one(), device, buckets=None) as session:
            if step == "warm":
                session.warmup(filled(0))
            with device.driver.failing(nth, error) as failed:
                try:
                    assert session.warmup(filled(0)) is None if step == "build" else is_right(session.run(filled(1)), 1)
                except hr.DeviceError:
                    assert failed
            session.warmup(filled(0))
            assert is_right(session.run(filled(2)), 2) and session.stats()["replays"], (failed, session.explain())
        device.trim()
        assert not device.driver.blocks, failed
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


def test_whichever_driver_call_fails_while_a_session_opens_or_closes_nothing_is_left_half_made():
    for nth in itertools.count(1):
        device, session = open_device("late"), None
        with device.driver.failing(nth) as failed, suppress(hr.DeviceError):
            session = open_session(add_one(), device, buckets=None)
            session.warmup(filled(0))
            session.submit(filled(1))
            session.close()
        if session is not None:
            session.close()
        with open_session(add_one(), device) as again:
            assert is_right(again.run(filled(2)), 2)
        if device.driver.pinned:
            gc.collect()  # a future's error holds its request in a cycle
        device.trim()
        assert not device.driver.blocks, failed
        if not failed:
            break
    assert nth > 20


def test_out_of_memory_fails_one_request_and_a_retry_works_once_there_is_room():
    (device,) = cpu_devices(capacity=64 << 20)
    with open_session(add_one(), device, buckets=None) as session:
        session.warmup(filled(0))
        hog = device.empty(56 << 20, "uint8")
        with pytest.raises(hr.OutOfMemoryError):
            session.run(filled(1, 1 << 19))
        assert is_right(session.run(filled(2)), 2) and session.stats()["replays"] == 1
        del hog  # it is idle in the device's own pool, which the session must make give it up
        assert is_right(session.run(filled(3, 1 << 19)), 3)


@pytest.mark.gpu
def test_a_full_gpu_fails_requests_and_builds_cleanly_and_they_work_once_there_is_room():
    program = """
        import pytest
        driver, hogs = DEVICE.driver, []
        graph = "(float[n, 4] x) => (float[n, 1] y) { wide = Tile(x, times) y = ReduceMax(wide, last) }"
        session = open_session(model(graph, times=np.array([1, 1024]), last=np.array([1])), DEVICE, buckets=None)
        session.warmup(filled(0))
        session.run(filled(0, 3))
        for size in (1 << 30, 1 << 25, 1 << 21):
            with pytest.raises(hr.OutOfMemoryError):
                while True:
                    hogs.append(driver.allocate(size))
        for rows in (1 << 14, 1 << 20):  # the first is too much for the engine, the second for our own pool
            with pytest.raises(hr.OutOfMemoryError):
                session.run(filled(1, rows))
        with pytest.raises(hr.OutOfMemoryError):
            session.warmup(filled(0, 1 << 14))
        assert "its build failed" in session.explain()
        assert counted(session, lambda: print(session.run(filled(2))["y"].max()))["replays"] == 1
        for address in hogs:
            driver.free(address)
        print(session.run(filled(3, 1 << 14))["y"].max())
        session.warmup(filled(0, 1 << 14))
        assert counted(session, lambda: print(session.run(filled(4, 1 << 14))["y"].max()))["replays"] == 1
        session.close()
    """
    assert run_program(program, "cuda:0") == "2.0\n3.0\n4.0\n"


@pytest.mark.gpu
def test_a_kernel_that_traps_fails_every_pending_future_and_the_program_ends_cleanly():
    pytest.importorskip("torch")
    program = """
        import pytest, torch
        from tests.watched import delay
        sessions = [open_session(GEMM, DEVICE, lanes=1) for _ in range(3)]
        for session in sessions:
            session.warmup(filled(0))
            session.run(filled(0, 5))
        kept = sessions[0].run(filled(1, 1 << 15))["y"]
        before, verdicts = kept.copy(), torch.tensor([True, False], device="cuda")
        torch._assert_async(verdicts[0])  # loading a kernel waits for the device
        for session in sessions[:2]:
            session.warmup()
            for stream in lane_streams(session):
                delay(stream, 1)
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
                    torch._assert_async(verdicts[1])
        futures = [sessions[number % 2].submit(filled(number)) for number in range(100)]
        assert not any(future.done() for future in futures)
        errors = [future.exception(30) for future in futures]
        assert all(isinstance(error, hr.DeviceError) and "restart" in str(error) for error in errors), errors
        for rows in (2, 7):
            with pytest.raises(hr.DeviceError):
                sessions[0].run(filled(1, rows))
        assert (kept == before).all()
        sessions[0].close()
        del sessions[1], session  # the third is left for the exit
        print("closed")
    """
    assert run_program(program, "cuda:0", quiet=False).endswith("closed\n")
