import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import headrace as hr
from headrace.backends.ort import probe
from headrace.cli import doctor, driver_checks
from headrace.drivers import VENDORS
from tests.engines.migraphx.library import LATEST, Fake
from tests.models import model
from tests.watched import cpu_devices


def test_a_sound_installation(headrace, device_name):
    checks = headrace.json("doctor", "--device", device_name)["checks"]
    assert checks["self-test"]["facts"] == {"device": device_name}
    assert checks["many inputs"]["status"] == "ok"
    on_gpu = ["upload", "download", "pinned upload", "pinned download"]
    ways = list(checks["bandwidth"]["facts"]["gb_per_second"])
    assert ways == (["copy within CPU memory"] if device_name == "cpu" else on_gpu)


def test_both_engine_packages_at_once(headrace, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        Path(f"{name}-1.30.dist-info").mkdir()
        Path(f"{name}-1.30.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.30\n")
    monkeypatch.syspath_prepend(Path.cwd())
    code, out, _ = headrace("doctor", "--device", "cpu")
    assert code == 1
    assert "onnxruntime and onnxruntime-gpu are installed at once" in out
    assert "Fix: pip uninstall -y onnxruntime onnxruntime-gpu, then" in out


@pytest.mark.parametrize("error", ["ModuleNotFoundError('gone')", "OSError('libcudart.so.13: cannot open')"])
def test_it_runs_when_nothing_can_be_imported(error):
    for package in ("onnxruntime", "cuda"):
        Path(f"{package}.py").write_text(f"raise {error}")  # `python -m` looks here first
    done = subprocess.run([sys.executable, "-m", "headrace", "doctor", "--json"], capture_output=True, text=True)
    checks = json.loads(done.stdout)["checks"]
    assert (done.returncode, checks["onnxruntime"]["status"], checks["bandwidth"]["status"]) == (1, "problem", "ok")
    assert "extra" in checks["onnxruntime"]["fix"]
    assert "`cuda` extra" in checks["devices"]["fix"]
    assert "Traceback" not in done.stderr


@pytest.fixture
def no_gpus(monkeypatch):
    def no_gpu():
        raise hr.DeviceError("no usable GPU")

    for vendor in VENDORS.values():
        monkeypatch.setattr(vendor, "count_devices", no_gpu)
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", Path("nvidiactl"))
    monkeypatch.setattr(doctor, "AMD_DRIVER", Path("kfd"))


def test_a_missing_gpu_is_a_problem_only_where_one_is_expected(headrace, no_gpus):
    assert headrace.json("doctor")["checks"]["devices"]["status"] == "note"
    code, out, _ = headrace("doctor", "--device", "cuda")
    assert code == 1
    assert "on cpu: copy within CPU memory" in out
    Path("nvidiactl").touch()
    assert headrace("doctor")[0] == 1


@pytest.mark.parametrize(("has_extra", "device"), [(False, "auto"), (True, "auto"), (False, "hip")])
def test_amds_driver_alone_is_no_problem(headrace, no_gpus, monkeypatch, has_extra, device):
    Path("kfd").touch()
    packages = [SimpleNamespace(name="rocm_bindings_hip", version="10")] * has_extra
    monkeypatch.setattr(doctor.metadata, "distributions", lambda: packages)
    code, out, _ = headrace("doctor", "--device", device, "--json")
    assert code == (has_extra or device == "hip")
    assert "`rocm` extra" in json.loads(out)["checks"]["devices"]["fix"]


@pytest.mark.hip
@pytest.mark.standin
def test_an_amd_gpu_is_found_and_its_driver_tested_without_an_engine(headrace, monkeypatch):
    def no_library():
        raise hr.DeviceError("MIGraphX is not installed")

    monkeypatch.setattr("headrace.backends.migraphx.library.describe", no_library)
    monkeypatch.setattr(probe, "version", lambda: "1.32.0")  # a newer one would add a note
    code, out, _ = headrace("doctor", "--json")
    checks = json.loads(out)["checks"]
    assert (code, [name for name, check in checks.items() if check["status"] != "ok"]) == (1, ["migraphx"])
    assert {"copies", "ordering", "graphs"} <= set(checks) and "self-test" not in checks
    assert list(checks["devices"]["facts"]) == ["hip:0", "hip:1"]
    assert checks["hip"]["facts"]["version"].startswith("6.3.") and checks["peers"]["detail"] == "to hip:1: direct"


@pytest.mark.hip
@pytest.mark.standin
@pytest.mark.parametrize(("version", "status"), [(LATEST, "ok"), (2012000, "note")], ids=["replays", "too old to"])
def test_the_model_self_test_on_an_amd_gpu(headrace, monkeypatch, version, status):
    fake = Fake(version)
    monkeypatch.setenv("MIGRAPHX_PATH", str(fake.prefix))
    no_conv = model("(float[n, 8, 16, 16] x) => (float[n, 8, 16, 16] y) { y = Mul(x, x) }")  # the test library has none
    monkeypatch.setattr(probe, "small_model", lambda: no_conv)
    checks = headrace.json("doctor", "--device", "hip:1")["checks"]
    assert str(fake.prefix) in checks["migraphx"]["detail"]
    assert checks["self-test"]["status"] == status and "the right results" in checks["self-test"]["detail"]


@pytest.mark.parametrize(
    ("check", "broken"),
    [
        ("copies", "fill"),
        ("copies", "copy_rows"),
        ("ordering", "wait_event"),
        ("ordering", "record_all"),
        ("graphs", "launch"),
    ],
)
def test_a_driver_check_notices_a_call_that_does_nothing(check, broken):
    (device,), run = cpu_devices(), getattr(driver_checks, check)
    run(device)
    setattr(device.driver.inner, broken, lambda *_: None)
    with pytest.raises(hr.DeviceError, match="bytes wrong"):
        run(device)


def test_an_old_engine(headrace, monkeypatch):
    monkeypatch.setattr(probe, "version", lambda: "1.9.0")
    code, out, _ = headrace("doctor", "--device", "cpu")
    assert code == 1
    assert "1.9.0 is older than 1.22" in out


@pytest.mark.parametrize(("version", "status"), [("1.32.7", "ok"), ("1.33.0", "note"), ("2.0.0", "note")])
def test_an_engine_newer_than_any_run_on_a_gpu(headrace, monkeypatch, version, status):
    monkeypatch.setattr(probe, "version", lambda: version)
    checks = headrace.json("doctor", "--device", "cpu")["checks"]
    assert (checks["onnxruntime"]["status"], checks["self-test"]["status"]) == (status, "ok")
    assert ("is newer than 1.32" in checks["onnxruntime"]["detail"]) == (status == "note")


def test_a_many_input_model_that_does_not_replay_is_a_problem(headrace, monkeypatch):
    def no_graph_for_many_inputs(source, *arguments, **keywords):
        if source == probe.many_input_model():
            keywords["graphs"] = False
        return hr.Session(source, *arguments, **keywords)

    monkeypatch.setattr(doctor, "Session", no_graph_for_many_inputs)
    code, out, _ = headrace("doctor", "--device", "cpu", "--json")
    checks = json.loads(out)["checks"]
    assert (code, checks["self-test"]["status"], checks["many inputs"]["status"]) == (1, "ok", "problem")
    assert "a model with 40 inputs was not replayed" in checks["many inputs"]["detail"]
