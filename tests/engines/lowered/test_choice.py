"""`engine="auto"` with PyTorch installed. The tests say what each set of kernels takes, so none depends on a clock."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

import headrace as hr
from headrace.backends.fused.kernels import Fused
from headrace.backends.lowered import choice, loading
from headrace.backends.lowered.graph import Lowered
from headrace.buckets import contest
from headrace.buckets.build import Build
from headrace.buckets.builder import builder
from headrace.session import planning
from headrace.stored.identity import machine, model_digest
from headrace.tune.space import Facts, changes
from tests.models import GEMM, assert_same, counted, floats, model, plain, x

OWN, TORCH, FUSED = "ONNX Runtime's kernels", "PyTorch's kernels", "fused kernels"
ENGINE = plain(GEMM)


@pytest.fixture
def times(monkeypatch):
    """Each request counts as a tenth of a second, and a compile gives the lowered graph as it is."""
    taken, done = {OWN: 2.0, TORCH: 1.0, FUSED: 0.5}, Future()
    done.set_result(None)
    loading.import_in_background().result()
    monkeypatch.setattr(choice, "may_gain", lambda device: True)
    monkeypatch.setattr(Build, "time", lambda _, program, compiled: taken[compiled.kernels.name])
    monkeypatch.setattr(contest, "_seconds_each", lambda bucket: 0.1)
    monkeypatch.setattr(Fused, "prepare", lambda fused: done)
    monkeypatch.setattr(Fused, "instance", lambda f, stream, _: f._fuser.lowered().instance(f._model, stream))
    return taken


def auto(device, **keywords):
    return hr.Session(GEMM, device, **{"graphs": True, "cold": "device", "buckets": None} | keywords)


def serve(session, count, rows=2):
    """Returns the kernels that the shape is on afterwards."""
    for seed in range(count):
        assert_same(session.run(feed := x(rows, 4, seed=seed)), ENGINE(feed), 1e-2)
        builder.wait_until(lambda: not session.router.scheduler.pending)
    return session.router.plan_for([feed["x"]]).compiled.kernels.name


def test_the_quicker_engine_takes_over_a_busy_bucket_and_builds_the_later_ones(device, times, caplog):
    caplog.set_level(logging.INFO, "headrace")
    with auto(device, options={"compile": False}) as session:
        session.warmup(x(2, 4))
        assert serve(session, 1) == OWN
        assert serve(session, 5) == TORCH
        session.warmup(x(5, 4))
        assert serve(session, 1, rows=5) == TORCH
        assert serve(session, 200) == TORCH
        assert f"{TORCH} took 1,000,000 µs against 2,000,000 on {OWN}" in session.explain()
        assert session.stats()["cold_runs"] == 0
    assert caplog.text.count("Built 'x' [2, 4]") == 2


def test_a_slower_engine_is_tried_once(device, times, monkeypatch):
    times[TORCH], lowerings, lower = 3.0, [], Lowered.__init__
    with auto(device, options={"compile": False}) as session:
        session.warmup(x(2, 4), x(5, 4))
        assert serve(session, 10) == OWN
        assert f"{TORCH} took 3,000,000 µs" in session.explain()
        monkeypatch.setattr(Lowered, "__init__", lambda *given: lowerings.append(lower(*given)))
        assert serve(session, 50, rows=5) == serve(session, 50) == OWN
        assert not lowerings


@pytest.mark.parametrize(("seconds", "winner"), [(0.5, FUSED), (1.5, TORCH)])
def test_a_bucket_is_fused_once_it_has_been_busy_for_a_compile_and_only_if_that_is_quicker(
    device, times, seconds, winner
):
    times[FUSED] = seconds
    with auto(device) as session:
        session.warmup(x(2, 4), x(5, 4))
        assert serve(session, 140) == TORCH
        assert serve(session, 20) == winner
        assert counted(session, lambda: serve(session, 3))["fused_replays"] == 3 * (winner == FUSED)
        assert serve(session, 2, rows=5) == TORCH


@pytest.mark.parametrize("ending", ["good = Greater(h, zero)  y = NonZero(good)", "y = RandomNormalLike(h)"])
def test_a_request_in_pieces_counts_as_fused_once(device, times, ending):
    kind = "int64" if "NonZero" in ending else "float"
    graph = f"(float[n, 4] x) => ({kind}[a, b] y, float[n, 4] h) {{ h = MatMul(x, w)  {ending} }}"
    source = model(graph, w=floats(4, 4), zero=np.float32(0))
    with hr.Session(source, device, graphs=True, cold="device", options={"compile": True}) as session:
        session.warmup(feed := x(2, 4))
        assert "Piece 1" in session.explain() and not session.stats()["fused_replays"]
        assert counted(session, lambda: session.run(feed))["fused_replays"] == 1


def test_fused_kernels_that_lost_at_a_busy_moment_are_timed_again(device, times):
    times[FUSED] = 9.0
    with auto(device) as session:
        session.warmup(x(2, 4))
        assert serve(session, 160) == TORCH
        times[FUSED] = 0.5
        assert serve(session, 600) == TORCH
        assert serve(session, 200) == FUSED


@pytest.mark.parametrize(("replans", "fails"), [(True, False), (True, True), (False, False)])
def test_a_slow_build_waits_for_the_import_that_its_cached_kernels_need(device, times, monkeypatch, replans, fails):
    imported = Future()
    monkeypatch.setattr(Fused, "has_won", True)
    monkeypatch.setattr(Fused, "prepare", lambda fused: imported)
    with auto(device) as session:
        scheduler = session.router.scheduler
        scheduler.challenges.contest._replans = replans
        for _ in range(3):
            assert_same(session.run(feed := x(2, 4)), ENGINE(feed), 1e-2)
        builder.wait_until(lambda: builder._parked or not scheduler.pending)
        assert scheduler.builds == (not replans)
        if fails:
            imported.set_exception(hr.EngineError("no PyTorch"))
        elif replans:
            imported.set_result(None)
        assert (serve(session, 1) == FUSED) == (replans and not fails)
        assert ("no PyTorch" in session.explain()) == fails


def test_a_swap_keeps_the_lanes_and_every_answer_under_load(device, times):
    failures = []

    def call(session, seed):
        try:
            for turn in range(120):
                assert_same(session.run(feed := x(2, 4, seed=seed + turn)), ENGINE(feed), 1e-2)
        except Exception as error:
            failures.append(error)

    with auto(device, lanes=2) as session:
        session.warmup(x(2, 4))
        threads = [threading.Thread(target=call, args=(session, 1000 * n)) for n in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert serve(session, 4) == FUSED
        assert not failures and session.stats()["lanes"] == 2


def test_kernels_that_give_another_answer_never_serve(device, times, monkeypatch):
    run = Lowered.__call__
    monkeypatch.setattr(Lowered, "__call__", lambda *given: [result + 1 for result in run(*given)])
    with auto(device) as session:
        session.warmup(x(2, 4))
        assert serve(session, 170) == OWN
        assert f"{TORCH} are not used" in session.explain() and "Fused kernels are not used" in session.explain()


@pytest.mark.parametrize("unless", [None, "it has not won", "a second answer is cheap", "it is far off"])
def test_only_slow_checks_of_kernels_that_have_passed_before_get_a_wider_bound(device, times, monkeypatch, unless):
    run, factor = Lowered.__call__, 1.3 if unless == "it is far off" else 1.03
    monkeypatch.setattr(Lowered, "__call__", lambda *given: [result * factor for result in run(*given)])
    monkeypatch.setattr(Fused, "has_won", unless != "it has not won")
    with auto(device, options={"compile": True}) as session:
        backend = session.router.backend
        backend.traits = replace(backend.traits, replans=unless != "a second answer is cheap")
        session.warmup(feed := x(2, 4))
        assert counted(session, lambda: session.run(feed))["fused_replays"] == (unless is None)


@pytest.mark.parametrize("keywords", [{"options": {"intra_op_num_threads": 1}}, {"engine": "onnxruntime"}])
def test_onnx_runtimes_own_options_keep_a_session_on_it(device, times, keywords):
    with auto(device, **keywords) as session:
        assert session.router.traits.rivals is None


def test_with_graphs_only_in_warmup_nothing_is_swapped_outside_it(device, times):
    with auto(device, graphs="warmup") as session:
        session.warmup(x(2, 4))
        assert serve(session, 170) == OWN


@pytest.mark.gpu
def test_explain_says_when_pytorch_would_help(monkeypatch):
    monkeypatch.setattr(loading, "version", lambda package="torch": None)
    with hr.Session(GEMM, "cuda") as session:
        assert "PyTorch's build for this GPU is not installed" in session.explain()


def test_pytorch_is_imported_off_the_request_path_and_only_for_a_busy_session():
    script = """
import sys, threading, headrace as hr
from headrace.backends.lowered import choice
from tests.models import GEMM, x
choice.may_gain = lambda device: True
threads = set()
sys.addaudithook(lambda e, a: e == "import" and a[0] == "torch._C" and threads.add(threading.current_thread().name))
with hr.Session(GEMM, "cpu", graphs=True, options={"compile": False}) as session:
    session.warmup(x(2, 4))
    session.run(x(2, 4))
    assert "torch" not in sys.modules
    while "against" not in session.explain():
        session.run(x(2, 4))
assert threads == {"headrace-import"}, threads
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)


def test_the_tuner_tries_the_other_engine_with_none_of_the_firsts_options(device, times):
    with auto(device) as session:
        facts = Facts(session.router.backend.tuning(), False, (), True, True, True, 32)
    found = {change.name: change for change in changes(facts, "latency", ["fp16"], [], {})}
    on_torch = found["engine=torch"].onto(found["fp16=True"].onto({}))
    assert on_torch == {"engine": "torch", "options": {}}
    assert found["fp16=True"].is_moot(on_torch) and not found["compile=True"].is_moot(on_torch)
    assert found["compile=True"].onto(on_torch) == {"engine": "torch", "options": {"compile": True}}
    assert "engine=torch" not in [c.name for c in changes(facts, "latency", [], [], {"options": {"use_tf32": 0}})]


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_plan_for_pytorchs_kernels_opens_with_or_without_pytorch(cpu, monkeypatch, is_installed):
    plan = hr.Plan(model_digest(GEMM), machine(cpu), "latency", {"engine": "torch", "options": {"compile": False}})
    here = {key: value for key, value in plan.machine.items() if is_installed or key != "torch"}
    monkeypatch.setattr(planning, "machine", lambda device: here)
    with hr.Session(GEMM, cpu, plan=plan) as session:
        assert_same(session.run(x(2, 4)), ENGINE(x(2, 4)))
        assert (session.router.traits.rivals is not None) == is_installed


def test_a_pytorch_that_cannot_use_the_device_leaves_every_bucket_to_onnx_runtime(device, times, monkeypatch):
    def unusable(device):
        raise hr.DeviceError("it is a build for the CPU")

    monkeypatch.setattr("headrace.backends.lowered.model.torch_device", unusable)
    with auto(device) as session:
        choices = session.router.scheduler.challenges.contest
        choices._replans, choices.engine.price = True, 9  # as with convolutions, when PyTorch builds first
        session.warmup(x(2, 4))
        assert serve(session, 1) == OWN
        assert "it is a build for the CPU" in session.explain()


def test_kernels_for_an_evicted_bucket_are_not_swapped_into_its_successor(device, times, monkeypatch):
    compiles = []
    monkeypatch.setattr(Fused, "prepare", lambda fused: compiles.append(Future()) or compiles[-1])
    with auto(device) as session:
        scheduler = session.router.scheduler
        session.warmup(x(2, 4))
        assert serve(session, 160) == TORCH and len(compiles) == 1
        scheduler._eviction.evict(list(session.router.table.built))
        session.warmup(x(2, 4))
        compiles[0].set_result(None)
        assert serve(session, 2) == TORCH
        assert scheduler.challenges.contest.engine.name == TORCH


def test_a_warm_up_ends_when_a_compile_cannot_start(device, times, monkeypatch):
    monkeypatch.setattr(Fused, "prepare", lambda fused: 1 / 0)
    with auto(device, options={"compile": True}) as session:
        session.warmup(x(2, 4))
        assert "division by zero" in session.explain()


def test_the_stages_of_a_straight_pipeline_change_kernels_too(device, times):
    first = model("(float[n, 4] a) => (float[n, 4] x) { x = Relu(a) }")
    feed = {"a": np.abs(x(2, 4)["x"])}
    with hr.Session(first, device, graphs=True) as head, auto(device) as tail, hr.Pipeline([head, tail]) as pipeline:
        head.warmup(feed)
        tail.warmup(x(2, 4))
        for _ in range(170):
            assert_same(pipeline.run(feed), ENGINE({"x": feed["a"]}), 1e-2)
            builder.wait_until(lambda: not (head.router.scheduler.pending or tail.router.scheduler.pending))
        assert head.stats()["fused_replays"] and tail.stats()["fused_replays"]


@pytest.mark.parametrize(("limit", "winner"), [(None, TORCH), (3, OWN)])
def test_merged_weights_are_counted_and_must_fit(cpu, times, limit, winner):
    """Each weight is 1 MiB, of which ONNX Runtime has two copies on the CPU. The limit is what remains, in MiB."""
    source = model(
        "(float[n, 512] x) => (float[n, 512] y) { a = MatMul(x, v)  b = MatMul(x, w)  y = Mul(a, b) }",
        v=floats(512, 512),
        w=floats(512, 512, seed=1),
    )
    keywords = {"options": {"compile": False}, "memory_limit": limit and (4 + limit) << 20}
    with hr.Session(source, cpu, graphs=True, **keywords) as session:
        session.warmup(feed := x(2, 512))
        before = session.router.budget.program_bytes
        for _ in range(6):
            session.run(feed)
            builder.wait_until(lambda: not session.router.scheduler.pending)
        assert f"using {winner}" in session.explain()
        if winner == TORCH:
            assert session.stats()["device_bytes"] >= 6 << 20
        else:
            assert "memory_limit leaves no room" in session.explain()
            assert session.router.budget.program_bytes == before
            assert not session.router.traits.added_weight_bytes()


def test_other_threads_never_see_half_of_pytorch(tmp_path):
    """SciPy and others look for `sys.modules["torch"].Tensor` to tell whether they were given a tensor."""
    (tmp_path / "torch.py").write_text("import __main__, time\n__main__.begun.set()\ntime.sleep(0.3)\nTensor = 1\n")
    script = f"""
import sys, threading
from headrace.backends.lowered import loading
sys.path.insert(0, {str(tmp_path)!r})
begun, loading._MODULE = threading.Event(), "torch"
loading.import_in_background()
begun.wait()
assert sys.modules["torch"].Tensor == 1 and not hasattr(sys.modules["torch"], "other")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
