"""Requests that share a launch. A stalled stream keeps the session busy, so that requests collect."""

import asyncio
import concurrent.futures
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import headrace as hr
from benchmarks.workloads import encoder, minilm
from tests.models import (
    GEMM,
    add_one,
    assert_same,
    counted,
    filled,
    floats,
    is_right,
    lane_streams,
    model,
    open_session,
    plain,
)
from tests.programs import devices, run_program
from tests.watched import open_device, stalled

PATIENT = {"longest_wait": 60, "largest_batch": 8}
LOOKUP = model("(int64[n] x) => (float[n, 3] y) { y = Gather(table, x) }", table=floats(10, 3))


@contextmanager
def merging(source, feed, merge=PATIENT, **keywords):
    with open_session(source, open_device("threads"), merge=merge, lanes=1, **keywords) as session:
        session.warmup(feed)
        yield session


@pytest.fixture
def session():
    with merging(add_one(), filled(0, 1)) as session:
        yield session


def together(session, feeds):
    """The futures of requests that all come while one is on the device."""
    with stalled(*lane_streams(session)):
        first = session.submit(feeds[0])
        futures = [session.submit(feed) for feed in feeds]
    concurrent.futures.wait([first, *futures])
    return futures


def check(session, source, feeds, tolerance=1e-5):
    """Returns how many were merged."""
    before, expected = session.stats()["merged"], plain(source)
    for future, feed in zip(together(session, feeds), feeds, strict=True):
        assert_same(future.result(), expected(feed), tolerance)
    return session.stats()["merged"] - before


def until(condition):
    while not condition():
        time.sleep(0.002)


@pytest.mark.parametrize("buckets", ["auto", None, {"n": [3, 8]}])
def test_requests_share_one_launch_in_a_bucket_that_warmup_built(buckets):
    with merging(GEMM, {"x": floats(1, 4)}, buckets=buckets) as session:
        assert session.stats()["builds"] == (2 if isinstance(buckets, dict) else 4)
        for sizes in ([1, 1], [1, 2], [1, 2, 2], [1] * 7, [1, 7]):
            feeds = [{"x": floats(rows, 4, seed=n)} for n, rows in enumerate(sizes)]
            grown = counted(session, lambda feeds=feeds: check(session, GEMM, feeds))
            names = ["requests", "merged", "merged_launches", "replays", "uploads", "downloads", "builds"]
            assert [grown[name] for name in names] == [len(feeds) + 1, len(feeds), 1, 2, 2, 2, 0]
        assert "merged along 'n', up to 8" in session.explain()


@pytest.mark.parametrize("graphs", [True, False, "auto"])
def test_random_traffic_through_every_call_gets_its_own_rows(device, graphs):
    random, expected = np.random.default_rng(0), plain(GEMM)
    feeds = [{"x": floats(random.choice([0, 1, 1, 1, 2, 3, 9]), 4, seed=seed)} for seed in range(80)]

    async def awaited():
        return await asyncio.gather(*map(session.submit, feeds))

    with open_session(GEMM, device, merge={"largest_batch": 8}, graphs=graphs) as session:
        session.warmup({"x": floats(1, 4)})
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for each in (pool.map(session.run, feeds), session.map(feeds), asyncio.run(awaited())):
                for results, feed in zip(each, feeds, strict=True):
                    assert_same(results, expected(feed))
        assert session.stats()["requests"] == 3 * len(feeds) and session.stats()["merged"]


def test_callers_of_run_on_many_threads_share_a_launch(session):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        with stalled(*lane_streams(session)):
            calls = [pool.submit(session.run, filled(0, 1))]
            until(lambda: session.stats()["requests"])
            calls += [pool.submit(session.run, filled(n, 1)) for n in range(1, 6)]
            until(lambda: session._dispatcher.count == 5)
        assert all(is_right(call.result(), n) for n, call in enumerate(calls))
    assert (session.stats()["merged"], session.stats()["merged_launches"]) == (5, 1)


def test_an_idle_session_launches_at_once_on_the_callers_thread(session):
    for number in range(5):
        assert is_right(session.run(filled(number, 1)), number)
        with stalled(*lane_streams(session)):
            future = session.submit(filled(number, 1))
            assert session.stats()["replays"] == 2 * number + 2
        assert is_right(future.result(), number)
    assert not session.stats()["merged"]


@pytest.mark.parametrize(("merge", "count"), [({"longest_wait": 0.01, "largest_batch": 8}, 1), (PATIENT, 8)])
def test_a_batch_goes_out_behind_a_busy_device_when_it_is_full_or_has_waited(merge, count):
    with merging(add_one(), filled(0, 1), merge) as session:
        with stalled(*lane_streams(session)):
            futures = [session.submit(filled(n, 1)) for n in range(1 + count)]
            until(lambda: session.stats()["replays"] == 2)
        assert all(is_right(future.result(), n) for n, future in enumerate(futures))


@pytest.mark.parametrize("width", [4, 20_000, 70_000])
def test_inputs_are_read_at_once_and_results_are_each_callers_own(width):
    source, x = model(f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = Neg(x) }}"), floats(1, width)
    with merging(source, {"x": x}) as session:
        with stalled(*lane_streams(session)):
            futures = []
            for number in range(5):
                x[:] = number
                futures.append(session.submit({"x": x}))
            x[:] = np.nan
        for number, future in enumerate(futures[1:], 1):
            y = future.result()["y"]
            assert (y == -number).all() and y.flags.writeable and y.flags.c_contiguous and y.flags.aligned
            assert y.base is None or len(y.base) == y.nbytes
            y[:] = np.nan
        assert session.stats()["merged"] == 4


def test_other_layouts_merge_and_other_shapes_and_outputs_keep_apart():
    source = model("(float[n, m] x) => (float[n, m] y, float[n, m] z) { y = Softmax(x) z = Neg(x) }")
    with merging(source, {"x": floats(1, 4)}) as session:
        alike = [floats(1, 4), floats(4, 2, seed=1).T, floats(1, 4, seed=2).astype(">f4")]
        futures = together(session, [{"x": x} for x in [*alike, alike[0].tolist(), floats(1, 5)]])
        for future, x in zip(futures, [*alike, alike[0], floats(1, 5)], strict=True):
            assert_same(future.result(), plain(source)({"x": np.ascontiguousarray(x, np.float32)}))
        assert session.stats()["merged"] == 4
        with stalled(*lane_streams(session)):
            futures = [session.submit({"x": floats(1, 4)}, names) for names in (["y"], ["z"], ["z", "y"], ["z"])]
        assert [list(future.result()) for future in futures] == [["y"], ["z"], ["z", "y"], ["z"]]


def test_an_input_without_the_axis_must_be_equal_and_an_output_without_it_goes_to_all():
    source = model("(float[n, 4] x, float[4] k) => (float[n, 4] y, float[4] m) { y = Mul(x, k) m = Neg(k) }")
    feeds = [{"x": floats(1, 4, seed=n), "k": floats(4, seed=n % 2)} for n in range(6)]
    with merging(source, feeds[0]) as session:
        assert check(session, source, feeds) == 6 and session.stats()["merged_launches"] == 2
        one, _, other = (future.result()["m"] for future in together(session, feeds[:3]))
        assert not np.shares_memory(one, other)


def test_the_queue_counts_each_requests_copy_of_an_input_without_the_axis():
    source = model("(float[n, 4] x, float[m] k) => (float[n, 4] y) { t = ReduceSum(k) y = Mul(x, t) }")
    feed = {"x": floats(1, 4), "k": floats(1 << 16)}
    with merging(source, feed, memory_limit="16MiB") as session, busy(session):
        for _ in range(4):
            session.submit(feed, block=False)
        with pytest.raises(hr.BusyError, match="4 requests"):
            session.submit(feed, block=False)


@pytest.mark.parametrize("graphs", [True, "auto"])
def test_large_results_make_batches_smaller_from_warmup_or_the_first_launch(monkeypatch, graphs):
    monkeypatch.setattr("headrace.serving.merge.merger._MOST_BYTES", 10_000)
    source = model("(float[n, 1] x) => (float[n, m] y) { y = Tile(x, k) }", k=np.array([1, 1000]))
    with merging(source, {"x": floats(1, 1)}, graphs=graphs) as session:
        assert session.stats()["builds"] == (2 if graphs is True else 0)
        for count in (1, 6):
            with busy(session):
                futures = [session.submit({"x": floats(1, 1, seed=n)}) for n in range(count)]
            assert all((future.result()["y"] == floats(1, 1, seed=n)).all() for n, future in enumerate(futures))
        assert session.stats()["merged_launches"] == 3


def test_rows_may_lie_on_any_axis_and_a_broadcast_row_goes_alone():
    source = model("(float[3, n] a, float[n, 3] b) => (float[3, n] y) { t = Transpose(b) y = Add(a, t) }")
    feeds = [{"a": floats(3, rows, seed=n), "b": floats(rows, 3, seed=n + 9)} for n, rows in enumerate([1, 2, 2])]
    with merging(source, feeds[0]) as session:
        assert check(session, source, [*feeds, {"a": floats(3, 2), "b": floats(1, 3)}]) == 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Softmax<axis = 0>(x)", "Softmax"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "all rows by one range"),
        ("r = RandomUniformLike(x) z = Sub(r, r) y = Add(x, z)", "random"),
    ],
)
def test_a_model_whose_rows_meet_is_not_merged_and_says_why(body, reason):
    source = model(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}")
    feeds = [{"x": floats(2, 4, seed=n) * 10**n} for n in range(4)]
    with open_session(source, open_device("late"), merge=True) as session:
        session.warmup(feeds[0])
        for results, feed in zip(session.map(feeds), feeds, strict=True):
            assert_same(results, plain(source)(feed))
        line = session.explain().splitlines()[-1]
        assert not session.stats()["merged"] and "not merged" in line and reason in line


def test_the_experiment_can_overrule_the_structure():
    source = model("(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
    with open_session(source, open_device("late"), merge=True) as session:
        session.router.backend.run_on_cpu = lambda feed, names: [feed["x"] - feed["x"].max(0)]
        session.warmup({"x": floats(1, 4)})
        assert "not merged: 'n': a row gave another result" in session.explain()


@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_the_encoder_is_merged_unless_it_is_quantized_even_with_a_row_that_is_all_masked(name):
    path, feeds = minilm(f"onnx/{name}.onnx"), encoder().feeds(4, 1, 6)
    feeds[1]["attention_mask"][:, 3:] = 0
    feeds[2]["attention_mask"][:] = 0
    buckets = {"batch_size": [4], "sequence_length": [8]} if name == "model" else "auto"
    with merging(path, feeds[0], buckets=buckets) as session:
        assert check(session, path, feeds, 1e-4) == (4 if name == "model" else 0), session.explain()


def test_a_pytorch_model_is_merged_only_on_a_named_axis_and_while_it_is_unchanged():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4)).eval()
    feeds = [{"input": floats(2, 4, seed=n)} for n in range(3)]
    keywords = {"example": feeds[0], "options": None}
    with merging(module, feeds[0], **keywords) as session:
        assert "not merged: the model's structure cannot be read" in session.explain()
    with merging(module, feeds[0], buckets={"input:0": [2, 8]}, **keywords) as session:
        for future, feed in zip(together(session, feeds), feeds, strict=True):
            (result,) = future.result().values()
            np.testing.assert_allclose(result, module(torch.from_numpy(feed["input"])).detach(), atol=1e-6)
        module.train()
        session.warmup()
        list(session.map(feeds))
        assert session.stats()["merged"] == 3 and "not merged" in session.explain()


@pytest.mark.parametrize("graphs", [True, False])
def test_one_bad_request_fails_alone(graphs):
    feeds = [{"x": np.array([index])} for index in (1, 2, 99, 3)]
    with open_session(LOOKUP, open_device("late"), merge=PATIENT, graphs=graphs) as session:
        with pytest.raises(hr.EngineError):
            session.run(feeds[2])  # the experiment must not take it for the model's fault
        session.warmup()
        session.warmup(feeds[0])
        with busy(session):
            futures = [session.submit(feed) for feed in feeds]
            with pytest.raises(hr.InputError, match="'x'"):
                session.submit({"x": np.zeros((1, 1), np.int64)})
            assert session.stats()["requests"] == 1
        assert isinstance(futures.pop(2).exception(), hr.EngineError)
        for future, feed in zip(futures, feeds[:2] + feeds[3:], strict=True):
            assert_same(future.result(), plain(LOOKUP)(feed))
        assert session.stats()["requests"] == 5


@contextmanager
def busy(session):
    """As if a request were on the device, on a route where none can be held up."""
    launcher = session._mergers[0].launcher
    launcher.flying.add(session)
    yield
    launcher.landed(session)


def test_a_failed_driver_call_in_a_merged_launch_costs_no_request(session):
    for nth in range(1, 6):
        with session.device.driver.failing(nth) as failed:
            with busy(session):
                futures = [session.submit(filled(n, 1)) for n in range(3)]
            assert all(is_right(future.result(), n) for n, future in enumerate(futures)) and failed


def test_a_fatal_error_fails_every_request_and_close_returns(session):
    def lost(name):
        raise hr.DeviceError("lost")

    with busy(session):
        futures = [session.submit(filled(n, 1)) for n in range(5)]
        session.device.driver.before_call = lost
    assert all(isinstance(future.exception(), hr.DeviceError) for future in futures)


def test_a_cancelled_or_interrupted_caller_leaves_its_neighbours_alone(session):
    with stalled(*lane_streams(session)):
        futures = [session.submit(filled(n, 1)) for n in range(4)]
        assert futures[2].cancel()
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(filled(9, 1))
    assert all(is_right(futures[n].result(), n) for n in (0, 1, 3)) and futures[2].cancelled()
    assert is_right(session.run(filled(7, 1)), 7) and not session._dispatcher.count


def test_a_session_is_idle_again_after_ctrl_c_at_the_end_of_a_lone_run(session, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session._mergers[0].launcher, "landed", lambda _: signal.raise_signal(signal.SIGINT))
        session.run(filled(0, 1))
    assert is_right(session.submit(filled(1, 1)).result(10), 1)  # it would wait a minute for company


@pytest.mark.parametrize("end", ["closed", "dropped"])
def test_requests_that_wait_for_company_run_before_the_session_ends(end):
    session = open_session(add_one(), open_device("late"), merge=PATIENT)
    session.warmup(filled(0, 1))
    session._mergers[0].launcher.flying.add(None)
    futures = [session.submit(filled(n, 1)) for n in range(3)]
    if end == "closed":
        session.close()
        assert all(future.done() for future in futures)
        with pytest.raises(hr.ClosedError):
            session.submit(filled(0, 1))
    del session
    assert all(is_right(future.result(30), n) for n, future in enumerate(futures))


@devices
def test_requests_that_wait_for_company_run_at_exit(name):
    body = """
        session = hr.Session(add_one(), DEVICE, merge={"longest_wait": 60, "largest_batch": 4})
        session.warmup(filled(0, 1))
        session._mergers[0].launcher.flying.add(None)
        for n in range(3):
            session.submit(filled(n, 1)).add_done_callback(lambda done: print(done.result()["y"][0, 0]))
    """
    assert run_program(body, name).split() == ["1.0", "2.0", "3.0"]


@devices
def test_a_thread_that_outlives_the_main_one_is_served_and_its_last_requests_run_at_exit(name):
    body = """
        import threading, time

        def dawdle(x):
            time.sleep(0.05)
            return {"x": x}

        def serve(sessions):
            threading.main_thread().join()
            for session in sessions:
                print(is_right(session.submit(filled(1)).result(), 1), is_right(*session.map([filled(2, 3)]), 2))
                future = hr.Pipeline([dawdle, session]).submit(filled(3))
            future.add_done_callback(lambda done: print(is_right(done.result(), 3)))

        sessions = [hr.Session(add_one(), DEVICE, merge=merge) for merge in (False, True)]
        threading.Thread(target=serve, args=[sessions]).start()
    """
    assert run_program(body, name).split() == ["True"] * 5


def test_device_tensors_and_pipelines_go_alone(session):
    with hr.Pipeline([session]) as pipeline, busy(session):
        assert is_right(session.run({"x": session.device.upload(filled(1, 1)["x"])}), 1)
        assert (session.run(filled(1, 1), to="device")["y"].numpy() == 2).all()
        assert is_right(pipeline.run(filled(2, 1)), 2) and "requests are not merged" in pipeline.explain()


@pytest.mark.parametrize(
    "keywords",
    [{"merge": value} for value in (8, "yes", None, {"wait": 1}, {"longest_wait": -1}, {"longest_wait": np.nan})]
    + [{"merge": {"largest_batch": 1}}, {"merge": {"largest_batch": 2.5}}, {"queue": 0}, {"queue": True}],
)
def test_bad_keywords_are_named(keywords):
    with pytest.raises(hr.InputError, match=next(iter(keywords))):
        hr.Session(GEMM, "cpu", **keywords)


@pytest.mark.parametrize("merge", [False, PATIENT])
def test_a_full_queue_refuses_or_waits_as_the_caller_chooses(merge):
    with merging(add_one(), filled(0, 1), merge, queue=3) as session, concurrent.futures.ThreadPoolExecutor() as pool:
        with stalled(*lane_streams(session)):
            futures = [session.submit(filled(n, 1), block=False) for n in range(3)]
            with pytest.raises(hr.BusyError, match="3 requests"):
                session.submit(filled(9, 1), block=False)
            waiting = pool.submit(session.submit, filled(3, 1))
            assert not concurrent.futures.wait([waiting], 0.03).done
        assert all(is_right(future.result(), n) for n, future in enumerate([*futures, waiting.result()]))
        assert (session.stats()["requests"], session.stats()["refused"]) == (4, 1)
