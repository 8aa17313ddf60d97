"""PyTorch's device-wide waits, on other threads, during captures."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import ModuleType

import onnxruntime as ort
import pytest

import headrace as hr
from headrace.device.stream import no_capture
from tests.models import GEMM, floats
from tests.watched import open_device


@pytest.mark.parametrize("imported_first", [True, False])
def test_a_wait_comes_after_the_capture_until_uninstall(imported_first, monkeypatch):
    def stand_in():
        return "during a capture" if capturing.is_set() else "waited"

    def wait_from_another_thread(name):
        if name == "capture":
            capturing.set()
            waits.append(thread.submit(native._cuda_synchronize))
            wait(waits, 0.1)
            capturing.clear()

    native, capturing, waits = ModuleType("native"), threading.Event(), []
    native._cuda_synchronize = stand_in
    device = open_device("threads")
    device.driver.before_call = wait_from_another_thread
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setitem(sys.modules, "torch._C", native if imported_first else None)
        hr.install(device, graphs=True)
        hr.install(device, graphs=True)
        patch.setitem(sys.modules, "torch._C", native)
        ort.InferenceSession(GEMM).warmup({"x": floats(2, 4)})
    assert [each.result() for each in waits] == ["waited"]
    hr.uninstall()
    assert native._cuda_synchronize is stand_in


def test_a_model_that_waits_does_not_queue_behind_a_capture_that_may_need_its_locks(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: None, raising=False)
    hr.install()
    feed = {"x": floats(2, 4)}
    session = hr.Session(lambda x: torch._C._cuda_synchronize() or x, "cpu", example=feed)
    with session, ThreadPoolExecutor(1) as thread, no_capture:
        assert (thread.submit(session.run, feed).result(30)["output"] == feed["x"]).all()
    hr.uninstall()


@pytest.mark.gpu
def test_another_thread_synchronizes_through_real_captures():
    torch = pytest.importorskip("torch")
    synchronize, stop = torch.cuda.synchronize, threading.Event()

    def keep_waiting():
        while not stop.wait(0.0002):
            synchronize()

    synchronize()
    hr.install("cuda:0", buckets=None)
    feeds = [{"x": floats(rows, 4)} for rows in range(1, 9)]
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(keep_waiting)
        try:
            (session := ort.InferenceSession(GEMM)).warmup(*feeds)
            with hr.Session(torch.relu, "cuda:0", example=feeds[0]) as own:
                own.warmup(*feeds)
                assert own.stats()["buckets"] == session.stats()["buckets"] == len(feeds)
        finally:
            stop.set()
        waiting.result()
