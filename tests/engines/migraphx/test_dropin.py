"""Clients that name one of AMD's providers."""

import onnxruntime as ort
import pytest

import headrace as hr
from headrace.backends.ort.settings import CPU, MIGRAPHX, ROCM
from tests.engines.migraphx.cases import DENSE, rows
from tests.models import assert_same, model, plain

pytestmark = [pytest.mark.hip, pytest.mark.standin]
EXPECTED = plain(DENSE)(rows(3))


@pytest.fixture(autouse=True)
def installed(fake):
    hr.install()
    yield
    hr.uninstall()


def replays(session):
    for _ in range(2):
        assert_same({"y": session.run(None, rows(3))[0]}, EXPECTED, 1e-2)
        session.warmup(rows(3))
    return session.stats()["replays"] == 1 and not session.stats()["passed_on"]


@pytest.mark.parametrize("has_provider", [False, True], ids=["the CPU build", "AMD's build"])
@pytest.mark.parametrize("provider", [MIGRAPHX, ROCM])
def test_a_client_is_served_on_the_gpu_that_it_names(fake, monkeypatch, caplog, provider, has_provider):
    if has_provider:
        monkeypatch.setattr(ort, "get_available_providers", lambda: [provider, CPU])
    session = ort.InferenceSession(DENSE, providers=[(provider, {"device_id": 1}), CPU])
    assert replays(session) and {deed["device"] for deed in fake.deeds("run")} == {1} and not caplog.text
    assert session.get_inputs()[0].shape == ["n", 4] and session._standby.session is None


def test_a_clients_options_and_binding_hold(fake):
    options = {"migraphx_fp16_enable": True, "migraphx_exhaustive_tune": "1"}
    session = ort.InferenceSession(DENSE, providers=["TensorrtExecutionProvider", (MIGRAPHX, options)])
    assert replays(session) and fake.deeds("compile")[0]["exhaustive"]
    binding = session.io_binding()
    binding.bind_cpu_input("x", rows(3)["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert 1e-5 < abs(binding.copy_outputs_to_cpu()[0] - EXPECTED["y"]).max() < 1e-2


def test_the_users_device_needs_migraphx_but_not_its_provider(monkeypatch, tmp_path):
    assert replays(hr.InferenceSession(DENSE, providers=[CPU], headrace={"device": "hip:0"}))
    monkeypatch.setenv("MIGRAPHX_PATH", str(tmp_path))
    with pytest.raises(hr.DeviceError, match="MIGraphX is not installed"):
        hr.install("hip:0")


def test_a_client_that_prefers_the_cpu_keeps_it(fake):
    with pytest.warns(UserWarning, match="Specified provider"):
        session = ort.InferenceSession(DENSE, providers=[CPU, MIGRAPHX])
    assert session.stats() == {}


def test_a_model_that_no_engine_can_run_there_is_left_to_onnx_runtime(caplog):
    source = model("(float[n, 4] x) => (float[n, 4] y) { y = Cos(x) }")
    session = ort.InferenceSession(source, providers=[MIGRAPHX, CPU])
    assert_same({"y": session.run(None, rows(2))[0]}, plain(source)(rows(2)))
    assert "lacks the operator 'Cos'" in caplog.text
