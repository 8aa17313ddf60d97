"""Older releases of ONNX Runtime and older GPUs. `make test-oldest` runs the engine's tests on the oldest release."""

from types import SimpleNamespace

import onnxruntime as ort
import pytest

import headrace as hr
from headrace.backends.ort import releases, settings
from headrace.backends.ort.instance import translate
from tests.models import GEMM, model

RESHAPED = model("(float[n, 4] x, int64[2] to) => (float[a, b] y) { z = Neg(x) y = Reshape(z, to) }")


def test_a_binding_tells_which_inputs_are_read_elsewhere():
    session = ort.InferenceSession(GEMM, providers=[settings.CPU])
    assert releases.host_inputs(session, ["x"], "cuda", 0) == {"x"}
    assert releases.host_inputs(session, ["x"], "cpu", 0) == set()


@pytest.mark.gpu
def test_a_binding_finds_the_input_that_a_gpu_reads_on_the_host():
    settings.load_cuda()
    session = ort.InferenceSession(RESHAPED, providers=[settings.CUDA])
    assert releases.host_inputs(session, ["x", "to"], "cuda", 0) == {"to"}


@pytest.mark.parametrize(("major", "capability", "fits"), [(13, (7, 0), False), (13, (7, 5), True), (12, (6, 0), True)])
def test_a_gpu_too_old_for_the_engine_is_named(monkeypatch, major, capability, fits):
    made = SimpleNamespace(get_providers=lambda: [settings.CUDA])
    monkeypatch.setattr(ort.capi.onnxruntime_inference_collection, "InferenceSession", lambda *_, **__: made)
    monkeypatch.setattr(settings, "load_cuda", lambda: None)
    monkeypatch.setattr(settings, "cuda_major", lambda: major)
    monkeypatch.setattr(settings, "describe_gpu", lambda index: ("Tesla V100", capability))
    stream = SimpleNamespace(handle=7, device=SimpleNamespace(driver=SimpleNamespace(is_host=False, index=1)))
    if fits:
        assert settings.Settings({}).create(GEMM, None, stream) is made
    else:
        with pytest.raises(hr.DeviceError, match=r"cuda:1 \(Tesla V100, compute capability 7.0\) is too old.*`cuda12`"):
            settings.Settings({}).create(GEMM, None, stream)


def test_a_missing_kernel_image_is_explained():
    assert "too old or too new" in str(translate(RuntimeError("no kernel image is available for execution")))
