"""Inductor's worker, and the code that it leaves in the cache."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from headrace.backends.fused import jobs
from headrace.buckets.build import Build
from tests.models import GEMM, assert_same, counted, floats, model, plain, x

MIXED = model(
    """(float[n, 4, h, 8] x, int64[n] i) => (float[n, 5] y, float[n, 5] row, float[n, 4, h, 8] x) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k, kb)  r = Relu(c)  g = GlobalAveragePool(r)  f = Flatten(g)
        z = Gemm(f, w, b)  y = Softmax(z)  row = Gather(w, i)
    }""",
    k=floats(64, 4, 3, 3) / 6,
    kb=floats(64),
    w=floats(64, 5),
    b=floats(5),
)


def feed(rows, height):
    return x(rows, 4, height, 8, seed=height) | {"i": np.arange(rows) - 1}


def at_once(source, device, **keywords):
    return hr.Session(source, device, engine="torch", options={"compile": True}, **keywords)


@pytest.fixture
def fused_is_quicker(monkeypatch):
    monkeypatch.setattr(Build, "time", lambda _, program, compiled: 1.0 if compiled.is_fused else 2.0)


@pytest.fixture
def worker(monkeypatch, tmp_path):
    """Puts other code in the worker's place."""

    def install(body):
        (tmp_path / "other_worker.py").write_text(f"import os, time\ndef main(folder):\n    {body}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(jobs, "_WORKER", "other_worker")

    return install


def test_compiled_code_serves_a_masked_bucket_and_is_cached(device, tmp_path, fused_is_quicker, worker, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in the Python of conda-forge
    (path := tmp_path / "model.onnx").write_bytes(MIXED)
    engine, feeds = plain(MIXED), [feed(3, 8), feed(2, 5), feed(3, 1)]
    for start in ("compiling", "from the cache"):
        with at_once(path, device, cache_dir=tmp_path / "cache") as session:
            session.warmup(feed(2, 5), feed(3, 7))
            counts = counted(session, lambda s=session: [assert_same(s.run(f), engine(f), 1e-2) for f in feeds])
            assert counts["fused_replays"] == len(feeds), (start, session.explain())
            assert ("against" in session.explain()) == (start == "compiling")  # a winner is not built twice again
            bad = feed(3, 8) | {"i": np.array([0, 64, 1])}
            if device.driver.is_host:
                with pytest.raises(hr.EngineError, match="out of range"):
                    session.run(bad)
            else:
                assert not session.run(bad)["row"][1].any()
        worker("os._exit(1)")
    entries = list((tmp_path / "cache/fused").iterdir())
    assert entries and all(json.loads(entry.read_text())["body"]["kernels"] for entry in entries)


@pytest.mark.parametrize(
    ("body", "words"),
    [("os.abort()", "it crashed (Aborted)"), ("time.sleep(600)", "did not finish"), ("pass", "No such file")],
)
def test_a_worker_that_crashes_or_hangs_costs_only_speed(cpu, worker, monkeypatch, caplog, body, words):
    worker(body)
    monkeypatch.setattr(jobs, "LONGEST_SECONDS", 1 if "sleep" in body else 60)
    with at_once(GEMM, cpu) as session:
        session.warmup(x(2, 4))
        assert counted(session, lambda: assert_same(session.run(x(2, 4)), plain(GEMM)(x(2, 4))))["replays"] == 1
        assert words in session.explain() and words in caplog.text


def test_a_missing_compiler_costs_only_speed(cpu, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    source = model("(float[4] x) => (float[4] y) { y = Sin(x) }")
    with at_once(source, cpu) as session:
        session.warmup(x(4))
        assert counted(session, lambda: assert_same(session.run(x(4)), plain(source)(x(4))))["replays"] == 1
        assert "the compiler failed" in session.explain() and "ompiler" in session.explain().partition("failed")[2]


def test_closing_ends_the_worker_and_removes_its_files(cpu, worker, tmp_path):
    note = tmp_path / "note"
    worker(f"os.symlink(f'{{os.getpid()}} {{folder}}', {str(note)!r}); time.sleep(600)")
    with at_once(GEMM, cpu) as session:
        while not note.is_symlink():
            assert_same(session.run(x(2, 4)), plain(GEMM)(x(2, 4)))
    process, folder = os.readlink(note).split()
    while Path(folder).exists():
        time.sleep(0.02)
    assert not Path("/proc", process).exists()


def test_compile_false_never_starts_a_worker(cpu):
    with hr.Session(GEMM, cpu, engine="torch", options={"compile": False}) as session:
        assert session.router.traits.rivals.fuser is None


def test_a_fork_during_compiles_can_compile():
    script = """
import os
from headrace.backends.fused import jobs
while jobs._turns.acquire(blocking=False):
    pass
if not os.fork():
    os._exit(not jobs._turns.acquire(blocking=False))
assert not os.wait()[1]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
