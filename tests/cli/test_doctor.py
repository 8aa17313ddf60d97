import json
import subprocess
import sys
from pathlib import Path

import pytest

import headrace as hr
from headrace.cli import doctor
from headrace.engines.ort import probe


def test_a_sound_installation(headrace, device_name):
    checks = headrace.json("doctor", "--device", device_name)["checks"]
    assert checks["self-test"]["facts"] == {"device": device_name}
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


def test_a_missing_gpu_is_a_problem_only_where_one_is_expected(headrace, monkeypatch):
    def no_gpu():
        raise hr.DeviceError("no usable NVIDIA GPU")

    monkeypatch.setattr(doctor, "count_devices", no_gpu)
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", Path("nvidiactl"))
    assert headrace.json("doctor")["checks"]["devices"]["status"] == "note"
    code, out, _ = headrace("doctor", "--device", "cuda")
    assert code == 1
    assert "on cpu: copy within CPU memory" in out
    Path("nvidiactl").touch()
    assert headrace("doctor")[0] == 1


def test_an_old_engine(headrace, monkeypatch):
    monkeypatch.setattr(probe, "version", lambda: "1.9.0")
    code, out, _ = headrace("doctor", "--device", "cpu")
    assert code == 1
    assert "1.9.0 is older than 1.30" in out
