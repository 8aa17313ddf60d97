"""When programs are compiled, loaded and freed, and who answers meanwhile."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace as hr
from headrace.backends.migraphx.instance import MOST_PROGRAMS
from headrace.device.stream import no_capture
from headrace.drivers import rocm
from tests.engines.migraphx.cases import DENSE, on_standin, rows
from tests.hip import standin
from tests.models import GEMM, assert_same, counted, open_session, plain
from tests.watched import open_device

EXPECTED = plain(DENSE)


def check(session, count, seed=0):
    assert_same(session.run(rows(count, seed)), EXPECTED(rows(count, seed)))


def wait_for_a_compile(fake, number=1):
    while len(fake.deeds("start_compile")) < number:
        time.sleep(0.001)


def test_a_bucket_is_compiled_once_and_each_lane_loads_a_program_of_its_own(start, fake):
    session = start(DENSE, {"exhaustive_tune": True}, buckets={"n": [4, 8]}, lanes=3)
    session.warmup(rows(4), rows(7))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: check(session, 1 + seed % 8, seed), range(32)))
    assert [session.stats()[key] for key in ("replays", "padded", "buckets", "lanes")] == [32, 24, 2, 3]
    assert fake.counts("compile", "load") == [2, 8]  # one load of each is for its check
    assert all(deed["exhaustive"] and not deed["fast_math"] for deed in fake.deeds("compile"))


@on_standin
def test_the_cpu_answers_while_a_worker_compiles(start, fake):
    session = start(DENSE, cold="auto", buckets=None)
    with fake.setting("holds_compiles"):
        check(session, 2), check(session, 2)
        wait_for_a_compile(fake)
        for count in (2, 3, 5, 2, 3, 7):
            check(session, count)
            assert_same(session.submit(rows(count)).result(), EXPECTED(rows(count)))
        assert session.stats()["cpu_runs"] == 14 and not fake.deeds("compile")
        assert "14 on the CPU" in session.explain() and "being built" in session.explain()
    session.warmup()
    assert counted(session, lambda: check(session, 2))["replays"] == 1
    assert os.getpid() not in {deed["process"] for deed in fake.deeds("parse") + fake.deeds("compile")}


@on_standin
def test_no_estimate_sends_a_host_request_to_the_compiler(start, fake, device):
    session = start(DENSE, cold="auto", buckets=None, graphs="warmup")
    for count in (1, 2) * 12:
        session.run({"x": device.upload(rows(count)["x"])})
    for count in (1, 1, 1, 3, 4, 300_000, 5, 4, 3):
        check(session, count)
    assert fake.counts("compile") == [2]


def test_a_compile_holds_up_neither_warm_shapes_nor_the_shared_instance(start, fake):
    session = start(DENSE, buckets=None, graphs="warmup")
    check(session, 1)
    with ThreadPoolExecutor(1) as thread:
        with fake.setting("holds_compiles"):
            warming = thread.submit(session.warmup, rows(2))
            wait_for_a_compile(fake, 2)
            check(session, 1, seed=1)
        warming.result()
        with fake.setting("holds_compiles"):
            warming = thread.submit(session.warmup, rows(3))
            wait_for_a_compile(fake, 3)
            assert counted(session, lambda: check(session, 2))["replays"] == 1
        warming.result()


def test_the_shared_instance_keeps_few_programs_and_compiles_none_twice(start, fake):
    session, before = start(DENSE, buckets=None, graphs="warmup"), fake.live_programs
    for count in [*range(1, 7)] * 2:
        check(session, count)
        assert fake.live_programs - before <= MOST_PROGRAMS
    assert fake.counts("compile", "load") == [6, 18]  # the first time, also for its check


def test_a_load_that_a_capture_spoiled_is_tried_again(start, fake):
    with fake.setting("fails_one_load"):
        check(start(DENSE), 2)


def test_a_compile_that_failed_gives_its_reason_and_is_tried_again(start, fake):
    session = start(DENSE)
    with fake.setting("fails_compiles"), pytest.raises(hr.EngineError, match=r"program_compile.*out of memory"):
        session.run(rows(2))
    check(session, 2)


def test_a_crash_costs_only_that_shape_and_is_not_repeated(start, fake):
    session = start(DENSE, graphs="warmup")
    for _ in range(2):
        with fake.setting("crashes_compiles"), pytest.raises(hr.EngineError, match=r"crashed \(Aborted\): Assertion"):
            session.run(rows(2))
    check(session, 3)
    assert fake.counts("start_compile") == [2]


def test_a_long_compile_holds_up_neither_other_builds_nor_closing(start, fake):
    slow, other = start(DENSE, buckets=None), open_session(GEMM, hr.Device("cpu"))
    with ThreadPoolExecutor(2) as threads, fake.setting("holds_compiles"), other:
        warming = threads.submit(slow.warmup, rows(2))
        wait_for_a_compile(fake)
        waiting = slow.submit(rows(3))
        wait_for_a_compile(fake, 2)
        other.warmup(rows(2))
        assert other.stats()["buckets"] == 1 and not warming.done()
        slow.close()
        assert_same(waiting.result(), EXPECTED(rows(3)))  # from the CPU
        assert isinstance(warming.exception(), hr.ClosedError | None)
        assert not any(os.path.exists(f"/proc/{deed['process']}") for deed in fake.deeds("start_compile"))


@on_standin
def test_a_warm_request_is_one_launch_and_never_enters_the_engine(start, fake, device):
    session = start(DENSE)
    session.warmup(rows(4))
    check(session, 4)
    runs = fake.counts("run")
    with device.driver.counting() as calls:
        for seed in range(10):
            check(session, 4, seed)
    assert [calls[key] for key in ("launch", "upload", "download", "allocate", "allocate_pinned")] == [10, 10, 10, 0, 0]
    assert fake.counts("run") == runs


@on_standin
@pytest.mark.parametrize(("version", "graphs"), [(2015000, True), (2016000, True), (2016000, False)])
def test_a_request_follows_the_callers_stream_and_the_host_does_not_wait(start, install, device, version, graphs):
    fake, stream = install(version), device.stream()
    session, replays = start(DENSE, graphs=graphs), graphs and version >= 2016000
    session.warmup(rows(4))
    x, staged = device.upload(rows(4)["x"], stream), device.pinned((4, 4))
    session.run({"x": x}, to="device", stream=stream)["y"].numpy()
    staged[:] = rows(4, seed=1)["x"]
    with standin.stalled(stream) as passed:
        hr.copy(x, staged, stream=stream)
        results = session.run({"x": x}, to="device", stream=stream)
        assert not passed.done()
    assert_same(results, EXPECTED(rows(4, seed=1)))
    assert session.stats()["replays" if replays else "eager_runs"] == 2 and not fake.deeds("unsafe_capture")
    assert ("graphs need 2.16" in session.explain()) == (version < 2016000)


@pytest.mark.hip
@pytest.mark.standin
def test_the_second_gpu_is_current_only_inside_the_engine(fake):
    with hr.Session(DENSE, open_device("hip:1"), cold="device") as session:
        check(session, 2)
        session.warmup(rows(2))
        check(session, 2)
        assert session.stats()["replays"] == 1
    assert {deed["device"] for deed in fake.deeds() if "device" in deed} == {1}
    assert rocm.load().bindings.hipGetDevice()[1] == 0


@pytest.mark.hip
@pytest.mark.standin
def test_with_no_keywords_an_onnx_model_runs_on_migraphx(fake):
    with hr.Session(DENSE) as session:
        session.warmup(rows(2))
        check(session, 2)
        assert session.device.name == "hip:0" and session.stats()["replays"] == 1 and fake.counts("compile") == [1]


def test_the_reference_target_takes_the_engines_own_call(fake):
    with hr.Session(DENSE, "cpu", options={"target": "ref"}) as session:
        check(session, 2), check(session, 2, seed=1)
        assert session.stats()["plain_runs"] == 2 and fake.counts("compile") == [1]


def test_closing_does_not_wait_for_a_run_that_waits_to_free_a_program(start):
    engine = start(DENSE).router.backend
    for count in (9, *range(1, MOST_PROGRAMS + 1)):
        engine.run(rows(count), ["y"])
    with ThreadPoolExecutor(1) as thread, no_capture:  # as a session's `close` holds it
        future = thread.submit(engine.run, rows(9), ["y"])
        while len(engine.shared._programs._programs) == MOST_PROGRAMS and not future.done():
            time.sleep(0.001)
        engine.close()
    assert_same({"y": future.result()[0]}, EXPECTED(rows(9)))
