"""One candidate's trial, in this process."""

from contextlib import closing

import numpy as np
import pytest

import headrace as hr
from headrace.backends.ort.instance import OrtInstance
from headrace.tune.bench import Bench, Job
from tests.models import GEMM, floats, model
from tests.watched import cpu_devices

ONE_THREAD = {"options": {"intra_op_num_threads": 1}}
STAGED = {"graphs": True, **ONE_THREAD}
FEEDS = [{"x": floats(rows, 4)} for rows in (3, 4)]


def bench(device, source=GEMM, feeds=FEEDS, goal="latency", given=ONE_THREAD):
    return closing(Bench(Job(source, device, feeds, goal, given)))


@pytest.mark.parametrize("goal", ["latency", "throughput"])
def test_each_candidate_leaves_the_free_memory_as_it_was(goal):
    with hr.check(), bench(cpu_devices()[0], feeds=FEEDS[:1], goal=goal) as trial:
        trial._pass = trial._pass[:2]
        outcomes = [trial.attempt(keywords, None, 0) for keywords in (ONE_THREAD, STAGED, STAGED | {"lanes": 2})]
    assert [outcome.fault for outcome in outcomes] == [None] * 3
    assert len({outcome.free_bytes for outcome in outcomes}) == 1
    assert outcomes[0].score.nbytes < outcomes[1].score.nbytes


def test_a_sound_candidate_passes_on_each_device(device):
    with bench(device) as trial:
        assert trial.attempt(STAGED | {"staging": "mapped", "buckets": {"n": [8]}}, None, 0).fault is None


@pytest.mark.parametrize("where", [-1, 3 * 3 * 4])
def test_one_byte_outside_an_output_is_found(monkeypatch, where):
    bind = OrtInstance.bind

    def overrunning(instance, inputs, outputs):
        run, stream, y = bind(instance, inputs, outputs), instance.stream, outputs["y"]
        if y.address == y.memory.address:  # the lane's own buffer, which has no room before it
            return run
        return lambda: (run(), stream.device.driver.fill(y.address + where, b"\0", 1, stream.handle))

    monkeypatch.setattr(OrtInstance, "bind", overrunning)
    with bench(cpu_devices()[0], feeds=FEEDS[:1]) as trial:
        outcome = trial.attempt(STAGED, None, 0)
    assert (outcome.fault, outcome.is_unsafe) == ("it wrote into the guard bytes round output 'y'", True)


def test_a_candidate_that_disagrees_is_dropped_unless_the_tolerance_allows_it():
    with bench(cpu_devices()[0]) as trial:
        assert "disagrees with the engine on 'y'" in trial.attempt({"options": {"fp16": True}}, 1e-6, 0).fault
        assert trial.attempt({"options": {"fp16": True}}, 0.01, 0).fault is None


def test_a_candidate_that_fails_or_has_no_memory_is_dropped_and_gives_all_back():
    (device,) = cpu_devices()
    with bench(device) as trial:
        level = trial.attempt(ONE_THREAD, None, 0).free_bytes
        for error, words in [(hr.OutOfMemoryError, "ran out of memory"), (hr.DeviceError, "failed")]:
            with device.driver.failing(1, error, only="create_"):
                device.spare_streams.clear()
                outcome = trial.attempt(STAGED, None, 0)
            assert (outcome.score, outcome.free_bytes) == (None, level) and words in outcome.fault
        device.driver.before_call = lambda name: name == "capture" and _raise(hr.CaptureError("refused"))
        assert trial.attempt(STAGED, None, 0).fault == "its build failed: refused"


def _raise(error):
    raise error


def test_strings_sequences_and_maps_are_compared():
    source = model(
        "(string[n] s, float[n, 2] x) => (string[n] t, seq(float[1, 2]) rows, seq(map(int64, float)) scores) "
        "{ t = Identity(s) rows = SplitToSequence(x) scores = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) }"
    )
    with bench(cpu_devices()[0], source, [{"s": np.array(["a", "b"], object), "x": floats(2, 2)}]) as trial:
        assert trial.attempt(ONE_THREAD, None, 0).fault is None
        for name, wrong in {
            "t": np.array(["a", "c"]),
            "rows": [floats(1, 2)],
            "scores": [{0: 1.0, 1: 9.0}] * 2,
        }.items():
            right, trial._expected[0][name] = trial._expected[0][name], wrong
            assert f"on {name!r}" in trial.attempt(ONE_THREAD, None, 0).fault
            trial._expected[0][name] = right
