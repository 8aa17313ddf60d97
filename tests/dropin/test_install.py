"""Swapping the class for programs that do not know of Headrace."""

import abc
import subprocess
import sys
from types import ModuleType

import onnxruntime as ort
import pytest

import headrace as hr
from headrace.dropin.swap import unmatched_patterns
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


@pytest.mark.parametrize("keywords", [{"device": "tpu"}, {"lanes": 0}, {"options": {}}, {"engine": "tvm"}])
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


@pytest.fixture
def files(tmp_path):
    for name in ("ocr/v6_rec.onnx", "ocr/v6_det.onnx", "text/model.onnx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(GEMM)
    return tmp_path


def test_keywords_reach_the_models_whose_file_matches(target, files):
    models = {"*_rec*.onnx": {"lanes": 2}, "text/*.onnx": {"lanes": 4}, "model.onnx": {"lanes": 3}, "ocr": {}}
    hr.install(**target, lanes=1, models=models)
    lanes = []
    for source in (files / "ocr/v6_rec.onnx", files / "ocr/v6_det.onnx", files / "text/model.onnx", GEMM):
        (session := ort.InferenceSession(source)).warmup(FEED)
        lanes.append(session.stats()["lanes"])
    assert lanes == [2, 1, 3, 1] and unmatched_patterns() == ["ocr"]


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ({"*.onnx": {"lane": 2}}, r"models\['\*.onnx'\]: there is no keyword 'lane'"),
        ({"*.onnx": {"lanes": 0}}, "lanes=0"),
        ({"*.onnx": 2}, "use a dict of keywords"),
        (["*.onnx"], "use a dict of keywords"),
    ],
)
def test_bad_models_are_refused_at_once(models, words):
    with pytest.raises(hr.InputError, match=words):
        hr.install(models=models)
    assert ort.InferenceSession is ORIGINAL


def test_exec_reports_a_pattern_that_matched_nothing(files):
    (files / "app.py").write_text("import onnxruntime\nonnxruntime.InferenceSession('ocr/v6_rec.onnx')")
    command = ["-m", "headrace", "exec", "--summary", "--models", '{"*_rec*": {}, "*_cls*": {}}', "app.py"]
    errors = subprocess.run([sys.executable, *command], cwd=files, capture_output=True, text=True, check=True).stderr
    assert "'*_cls*' of `models` matched no" in errors and "*_rec*" not in errors


@pytest.mark.parametrize(("buckets", "padded"), [({"width": [64]}, 0), ({"width": [64], "n": [8]}, 1)])
def test_a_name_that_one_model_lacks_is_skipped_for_it(target, buckets, padded):
    hr.install(**target, buckets=buckets, pad={"image": 1})
    (session := ort.InferenceSession(GEMM)).warmup(FEED)
    session.run(None, FEED)
    assert (session.stats()["replays"], session.stats()["padded"]) == (1, padded)
    assert "`buckets` names 'width'" in session.explain() and "`pad` names 'image'" in session.explain()


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_on_another_system_the_program_is_left_as_it_is_with_one_warning(platform):
    code = f"""
import logging, os, sys, onnxruntime
sys.platform, original = {platform!r}, onnxruntime.InferenceSession
del os.register_at_fork, os.fork
sys.modules["fcntl"] = None
import headrace as hr
hr.install(), hr.install("cuda", lanes=2)
assert onnxruntime.InferenceSession is original
hr.uninstall()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (0, 1) and "needs Linux" in result.stderr
