"""With real workers."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import headrace as hr
from headrace.cli import main
from headrace.tune import search, tuner, worker
from headrace.tune.score import Score
from headrace.tune.space import Change
from tests.models import GEMM, assert_same, filled, floats, model, plain

FEED = {"x": floats(8, 4)}


class Trap(int):
    """A keyword's value that calls something in the worker that receives it."""

    def __new__(cls, *call):
        trap = super().__new__(cls, 1)
        trap.call = call
        return trap

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_a_crash_or_a_hang_drops_only_its_candidate_and_the_plan_serves(monkeypatch, tmp_path, capfd):
    tried = [
        Change("crash", {"lanes": Trap(signal.raise_signal, signal.SIGKILL)}),
        Change("refused", {"lanes": 99}),
        Change("graphs", {"graphs": True}),
        Change("hang", {"staging_threads": Trap(time.sleep, 60)}),
    ]
    attempt, processes = worker.Worker.attempt, set()

    def impatient(self, keywords, tolerance, seconds, timeout):
        processes.add(self._child.process.pid)
        return attempt(self, keywords, tolerance, seconds, 0.1 if "staging_threads" in keywords else timeout)

    monkeypatch.setattr(worker.Worker, "attempt", impatient)
    monkeypatch.setattr(Score, "beats", lambda *_: False)  # whatever the clock says
    monkeypatch.setattr(tuner, "changes", lambda *_: tried)
    monkeypatch.setattr(search, "_LONGEST_TIMING", 0.02)
    given = {"options": {"intra_op_num_threads": 1, "logid": "mine"}, "cache_dir": tmp_path}
    plan = hr.tune(GEMM, [FEED, FEED], seconds=200, device="cpu", **given)
    rows = {row["name"]: row for row in plan.candidates}
    assert rows["crash"]["verdict"] == "dropped: it crashed (Killed)"
    assert rows["hang"]["verdict"] == "dropped: it did not finish in the 0.1 s that it could have"
    assert len(processes) == 2 and not any(Path(f"/proc/{pid}").exists() for pid in processes)
    assert rows["refused"]["verdict"].startswith("dropped: it failed: lanes=99")
    assert rows["graphs"]["microseconds"] > 0 and rows["graphs"]["free_bytes"] == rows["default"]["free_bytes"]
    assert (plan.keywords["options"], plan.shapes) == ({"intra_op_num_threads": 1}, [{"x": (8, 4)}])
    assert capfd.readouterr() == ("", "")
    assert len(list((tmp_path / "plans").iterdir())) == 1
    with hr.Session(GEMM, "cpu", plan=plan, cache_dir=False) as session:
        assert_same(session.run(FEED), plain(GEMM)(FEED))


HANGS = """
import sys, pathlib
from headrace.tune.worker import Worker

class Job:
    def __reduce__(self):  # it starts a compiler of sorts, and then never lets go of the GIL
        return exec, ((
            "import ctypes, subprocess; held = open(fifo, 'w');"
            "subprocess.Popen('echo hung; sleep 20', shell=True, stdout=held); ctypes.PyDLL(None).sleep(20)"
        ), {"fifo": sys.argv[1] + "/fifo"})

Worker(Job(), pathlib.Path(sys.argv[1]), 60)
"""


def test_a_hung_worker_and_its_children_end_with_a_tuner_that_is_killed(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen([sys.executable, "-c", HANGS, tmp_path]) as process, (tmp_path / "fifo").open() as fifo:
        assert fifo.readline() == "hung\n"
        process.kill()
        assert select.select([fifo], [], [], 10)[0] and fifo.read() == ""  # it ends once nobody has it open


def test_a_script_needs_no_main_guard_and_the_name_is_the_function(tmp_path):
    noisy = model("(float[n, 4] x) => (float[n, 4] y) { y = RandomUniformLike(x) }")
    (script := tmp_path / "script.py").write_text(
        "import numpy, headrace.tune.timing, headrace as hr\n"
        f"plan = hr.tune({noisy!r}, {{'x': numpy.ones((1, 4), 'f')}}, device='cpu', cache_dir=False)\n"
        "print(plan.keywords, *(row['verdict'] for row in plan.candidates))"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout.count("\n"), done.stderr) == (1, "")
    assert done.stdout.startswith("{} chosen: the model draws random numbers")


def test_a_pytorch_model_that_cannot_be_sent_is_tuned_here(caplog):
    torch = pytest.importorskip("torch")
    keywords = {"example": filled(0), "options": {"compile": False}, "cache_dir": False}
    plan = hr.tune(lambda x: torch.add(x, 1), filled(1), seconds=3, device="cpu", **keywords)
    assert [row["name"] for row in plan.candidates][:2] == ["default", "graphs=True"]
    assert sum(row["verdict"].endswith("tuned in the caller's process") for row in plan.candidates) == 1
    assert "cannot go to a worker" in caplog.text


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"seconds": 0}, "seconds=0"),
        ({"seconds": np.nan}, "seconds=nan"),
        ({"goal": "speed"}, "'latency' or 'throughput'"),
        ({"allow": "int8"}, "cannot allow 'int8'"),
        ({"tolerance": 2}, "tolerance=2"),
        ({"lane": 2}, "no keyword 'lane'"),
        ({"plan": "plan.json"}, "no keyword 'plan'"),
        ({"options": "fast"}, "options='fast'"),
        ({"device": ["cpu", "cpu:1"]}, "device"),
        ({"feeds": []}, "no feeds"),
        ({"feeds": FEED["x"]}, "not ndarray"),
    ],
)
def test_bad_input_is_refused_before_any_work(wrong, words):
    with pytest.raises(hr.InputError, match=words):
        hr.tune(GEMM, **{"feeds": FEED} | wrong)


def let_it_find(monkeypatch, keywords):
    monkeypatch.setattr(tuner, "Search", lambda *_: Mock(rows=[], **{"run.return_value": keywords}))
    monkeypatch.setattr(tuner, "changes", lambda *_: [])


def test_sizes_given_as_an_iterator_reach_the_plan(monkeypatch):
    let_it_find(monkeypatch, {})
    plan = hr.tune(GEMM, FEED, device="cpu", allow=None, buckets={"n": iter([2, 8])})
    assert plan.keywords == {"buckets": {"n": [2, 8]}}


@pytest.mark.parametrize(
    ("found", "tolerance", "followed"),
    [({}, None, [True, False]), ({"fp16": True}, None, [False, True]), ({}, 0.5, [False, False])],
    ids=["exact", "fp16", "loose"],
)
def test_the_cache_never_loosens_a_sessions_results(monkeypatch, tmp_path, found, tolerance, followed):
    let_it_find(monkeypatch, {"lanes": 2, "options": found})
    hr.tune(GEMM, FEED, allow="fp16", tolerance=tolerance, device="cpu", cache_dir=tmp_path)
    with (
        hr.Session(GEMM, "cpu", cache_dir=tmp_path) as usual,
        hr.Session(GEMM, "cpu", cache_dir=tmp_path, options={"fp16": True}) as halved,
    ):
        assert ["follows the cached plan" in session.explain() for session in (usual, halved)] == followed
        np.testing.assert_array_equal(usual.run(FEED)["y"], plain(GEMM)(FEED)["y"])


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("gemm.onnx").write_bytes(GEMM)
    return lambda line: (main(f"tune {line}".split()), *capsys.readouterr())


def test_the_command_prints_the_table_and_writes_the_plan(command):
    for rows in (2, 5):
        np.save(f"{rows}.npy", floats(rows, 4))
    flags = "--inputs 2.npy --inputs 5.npy --device cpu --seconds 0.1 --cache-dir cache -o plan.json"
    code, out, err = command(f"gemm.onnx {flags}")
    assert (code, err) == (0, "")
    plan = hr.Plan.load("plan.json")
    assert plan.shapes == [{"x": (2, 4)}, {"x": (5, 4)}]
    assert "buckets x:0=2,5" in out and "The plan keeps the defaults." in out
    assert all(row["name"] in out and row["verdict"] in out for row in plan.candidates)


def test_the_commands_json_is_the_plan(command, monkeypatch):
    plan = hr.Plan("digest", {}, "latency", {"lanes": 2})
    monkeypatch.setattr(tuner, "tune", lambda *_, **__: plan)
    assert json.loads(command("gemm.onnx --json")[1]) == json.loads(plan.encode())


def test_a_bundle_is_not_tuned(command):
    assert main(["compile", "gemm.onnx", "-o", "gemm.headrace", "--seconds", "0", "--device", "cpu"]) == 0
    assert "is a bundle" in command("gemm.headrace")[2]
    with pytest.raises(hr.InputError, match="is a bundle"):
        hr.tune("gemm.headrace", FEED)


def test_the_command_refuses_bad_input(command):
    np.save("x.npy", floats(2, 5))
    refusals = {"missing.onnx": "cannot read", "gemm.onnx -o plan.txt": ".json", "gemm.onnx --goal fast": "goal="}
    for line, words in (refusals | {"gemm.onnx --inputs x.npy --device cpu": "has shape [2, 5]"}).items():
        code, out, err = command(line)
        assert (code, out) == (2, "") and words in err
    assert "Examples:\n    headrace tune" in command("--help")[1]
