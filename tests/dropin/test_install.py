"""Swapping the class for programs that do not know of Headrace."""

import abc
import subprocess
import sys
from types import ModuleType

import onnxruntime as ort
import pytest

import headrace as hr
from tests.models import GEMM, floats

ORIGINAL = ort.InferenceSession
CPU = ["CPUExecutionProvider"]
FEED = {"x": floats(2, 4)}


def client(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
    exec("from onnxruntime import InferenceSession", vars(module))
    return module


def requests(session):
    session.run(None, FEED)
    return session.stats().get("requests", 0)


def test_clients_imported_before_and_after_are_swapped_and_restored(target, monkeypatch):
    before = client("before", monkeypatch)
    hr.install()
    hr.install(**target)
    modules = [before, client("after", monkeypatch), ort]
    assert [requests(module.InferenceSession(GEMM, providers=CPU)) for module in modules] == [1, 1, 1]
    hr.uninstall()
    assert [module.InferenceSession for module in modules] == [ORIGINAL] * 3


def test_isinstance_holds_for_sessions_from_before_and_after():
    old = ort.InferenceSession(GEMM, providers=CPU)
    hr.install()
    new = ort.InferenceSession(GEMM, providers=CPU)
    assert isinstance(old, ort.InferenceSession) and isinstance(new, ORIGINAL) and isinstance(new, hr.InferenceSession)
    assert not isinstance(old, hr.InferenceSession) and not isinstance(object(), ort.InferenceSession)


def test_a_clients_subclass_is_served_until_uninstall(target):
    hr.install(**target)

    class Doubling(ort.InferenceSession, abc.ABC):
        def __init__(self):
            super().__init__(GEMM, providers=CPU)

        def run(self, names, feed):
            return 2 * super().run(names, feed)

    assert requests(Doubling()) == 1 and len(Doubling().run(None, FEED)) == 2
    assert not isinstance(ort.InferenceSession(GEMM), Doubling)
    hr.uninstall()
    assert requests(Doubling()) == 0


def test_a_subclass_from_before_may_call_its_base_by_name():
    class Older(ort.InferenceSession):
        def __init__(self):
            ort.InferenceSession.__init__(self, GEMM, providers=CPU)

        def run(self, names, feed):
            return ort.InferenceSession.run(self, names, input_feed=feed)

    hr.install()
    assert Older().run(None, FEED)[0].shape == (2, 3)


def test_device_cpu_overrides_a_hard_coded_gpu(recwarn):
    hr.install("cpu")
    session = ort.InferenceSession(GEMM, providers=["CUDAExecutionProvider"], provider_options=[{"device_id": 3}])
    assert session.get_providers() == CPU and requests(session) == 0 and not recwarn


@pytest.mark.parametrize("keywords", [{"device": "tpu"}, {"lanes": 0}, {"options": {}}])
def test_a_bad_argument_installs_nothing(keywords):
    with pytest.raises(hr.InputError):
        hr.install(**keywords)
    assert ort.InferenceSession is ORIGINAL


def test_a_missing_gpu_is_an_error():
    with pytest.raises(hr.DeviceError):
        hr.install("cuda:99")


def test_a_program_forks_and_exits_with_sessions_alive_and_nothing_is_printed():
    code = """
import os, headrace as hr
hr.install("cpu", graphs=True)
import onnxruntime as ort
from tests.models import GEMM, floats
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session, feed = ort.InferenceSession(GEMM, options), {"x": floats(2, 4)}
session.warmup(feed)
(expected,) = session.run(None, feed)
if not os.fork():
    os.close(2)  # the child is warned that it was left to ONNX Runtime
    os._exit(int((session.run(None, feed)[0] != expected).any()))
assert os.wait()[1] == 0 and session.stats()["replays"] == 1
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_run_async_works_in_a_thread_that_outlives_the_main_one():
    code = """
import queue, threading, time, headrace as hr, onnxruntime as ort
from tests.models import GEMM, floats
options, answers, feed = ort.SessionOptions(), queue.SimpleQueue(), {"x": floats(2, 4)}
options.intra_op_num_threads = 2
session = hr.InferenceSession(GEMM, options, headrace={"device": "cpu", "graphs": True})
session.run(None, feed)
def serve():
    threading.main_thread().join()
    session.run_async(None, feed, lambda results, *_: answers.put(results), None)
    print(answers.get(timeout=60)[0].shape)
    time.sleep(0.2)  # until the engine's thread has left the callback
threading.Thread(target=serve).start()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "(2, 3)\n"), result.stderr
