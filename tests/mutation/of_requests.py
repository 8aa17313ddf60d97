"""Scenarios for sessions and pipelines."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np

import headrace as hr
from headrace.buckets import capture
from headrace.device.native_batch import NativeBatch
from headrace.runtime.steps import Launch
from tests.check import test_requests as checked
from tests.models import ONE, add_one, filled, model, open_session
from tests.mutation.trial import expect, raises
from tests.mutation.unseen import ONES, foreign, ones_after, overwrite, read
from tests.pipeline.test_failures import BAD, GOOD, LOOKUP

REUSED = [
    (checked.test_a_lane_is_retired_only_after_its_request, {}),
    (checked.test_a_large_pinned_array_is_read_after_the_copy_that_fills_it, {"reader": "request"}),
    (checked.test_a_large_pinned_array_is_read_after_the_copy_that_fills_it, {"reader": "strided upload"}),
]
_FORK = [add_one("x", "y"), add_one("x", "z")]


@contextmanager
def _warm(device, source=None, feed=None, **keywords):
    with open_session(source or add_one(), device, lanes=1, **keywords) as session:
        session.warmup(feed or filled(0))
        yield session


@contextmanager
def _pipeline(device, *steps):
    """Each model among the steps becomes a warm session."""
    with ExitStack() as stack:
        stages = [stack.enter_context(_warm(device, step)) if isinstance(step, bytes) else step for step in steps]
        yield stack.enter_context(hr.Pipeline(stages))


def a_lane_serves_one_stream_after_another(device):
    with _warm(device) as session:
        results = [session.run(filled(n), to="device", stream=device.stream())["y"] for n in (1, 2)]
        expect([y.numpy() == n + 1 for n, y in enumerate(results, 1)])


def a_prepared_request_is_read_after_its_download(device, monkeypatch):
    monkeypatch.setattr("headrace.runtime.prepared.watch", SimpleNamespace(observers=()))  # or it steps aside
    with _warm(device) as session:
        expect([session.run(filled(n))["y"] == n + 1 for n in range(8)])


def a_request_follows_the_writer_of_its_input(device):
    with open_session(add_one(), device, graphs=False) as session:
        expect(session.run({"x": device.upload(ONES)})["y"] == 2)


def a_native_batch_follows_an_event_that_its_driver_cannot_name(device):
    tensor, batch = ones_after(writer := device.stream()), NativeBatch(device.stream(), SimpleNamespace(kind="other"))
    batch.wait(writer.record())
    expect(read(tensor, batch.stream) == 1)


def an_eager_request_lies_within_the_callers_stream(device):
    with open_session(add_one(), device, graphs=False) as session:
        stream = device.stream()
        expect(read(session.run({"x": ones_after(stream)}, to="device", stream=stream)["y"], stream) == 2)


def a_producer_may_overwrite_its_tensor_after_a_request(device):
    with _warm(device) as session:
        theirs = ones_after(producer := device.stream())
        y = session.run({"x": foreign(theirs, producer)}, to="device", stream=device.stream())["y"]
        overwrite(theirs, producer)
        expect(y.numpy() == 2)


def a_plain_runs_device_result_is_complete(device):
    source = model("(float[n, 4] x, float one) => (float[n, 4] y) { y = Add(x, one) }", one=ONE)
    with open_session(source, device) as session:
        expect(read(session.run({"x": ONES, "one": np.array(2, np.float32)}, to="device")["y"]) == 3)


def a_tensor_carries_its_requests_failure(device):
    with _warm(device, LOOKUP, GOOD) as session:
        expect(raises(hr.EngineError, session.run(BAD, to="device", stream=device.stream())["x"].numpy))


def a_build_times_the_launch_and_the_replay_apart(device, monkeypatch):
    """The clock ticks once for each run on the device, and a launch blocks behind another, as in a full queue."""
    runs, launch = [], Launch._launch

    def behind_a_full_queue(lane, stream):
        device.driver.execute(lambda: None, stream.handle)
        launch(lane, stream)
        device.driver.enqueue(lambda: runs.append(lane), stream.handle)

    monkeypatch.setattr(Launch, "_launch", behind_a_full_queue)
    monkeypatch.setattr(capture, "perf_counter", lambda: len(runs))
    with _warm(device) as session:
        (bucket,) = session.router.table.built
        expect(bucket.compiled.launch_seconds == 0 < bucket.compiled.device_seconds)


def every_branch_ends_before_the_results_are_read(device):
    with _pipeline(device, *_FORK) as pipeline:
        expect([array == 2 for array in pipeline.run(filled(1)).values()])


def every_branch_follows_the_callers_stream(device):
    with _pipeline(device, *_FORK) as pipeline:
        stream = device.stream()
        expect([array == 2 for array in pipeline.run({"x": ones_after(stream)}, stream=stream).values()])


def a_function_gets_a_finished_stages_values(device):
    with _pipeline(device, add_one(), lambda y: {"z": y + 1}) as pipeline:
        expect(pipeline.run(filled(1))["z"] == 3)


def a_function_follows_the_callers_stream(device):
    with _pipeline(device, lambda w: {"x": w + 1}, add_one()) as pipeline:
        stream = device.stream()
        expect(pipeline.run({"w": ones_after(stream)}, stream=stream)["y"] == 3)


def the_callers_stream_follows_a_tensor_that_passes_through(device):
    with _pipeline(device, lambda w: {"v": w}, add_one()) as pipeline:
        feed, stream = {"w": ONES, "x": ones_after(writer := device.stream())}, device.stream()
        feed["x"].ready = writer.record()
        expect(read(pipeline.run(feed, ["x"], to="device", stream=stream)["x"], stream) == 1)


def a_first_stages_failure_reaches_the_caller(device):
    with _warm(device, LOOKUP, GOOD) as lookup, _pipeline(device, lookup, *_FORK) as pipeline:
        expect(raises(hr.EngineError, lambda: pipeline.run(BAD)))


def a_closed_pipelines_requests_are_done(device):
    with _warm(device) as session:
        with hr.Pipeline([session]) as pipeline:
            y = pipeline.submit(filled(1), to="device", stream=device.stream()).result()["y"]
        expect(read(y) == 2)


def a_guard_is_read_after_the_callers_stream_has_written_it(device):
    text = "(float[8] x, float[1] k) => (float[n] y) { start = Cast<to = 7>(k)  y = Slice(x, start, end) }"
    with open_session(model(text, end=np.array([8])), device) as session:
        stream, values = device.stream(), np.arange(8, dtype=np.float32)
        session.warmup({"x": values, "k": np.zeros(1, np.float32)})
        k = device.upload(np.zeros(1, np.float32))
        k.numpy()
        device.driver.copy(k.address, (ones := ones_after(stream)).address, 4, stream.handle)
        expect(session.run({"x": values, "k": k}, stream=stream)["y"].size == 7)
        del ones
