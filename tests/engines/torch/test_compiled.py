"""`torch.compile` for each bucket, and packages compiled ahead of time."""

import threading
from functools import partial

import pytest
import torch

import headrace as hr
from tests.engines.torch.modules import check, dense, rows
from tests.models import floats

once_a_device = pytest.mark.parametrize("device", ["late", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture
def quick_compiler():
    """Without the probes and precompiled headers that take most of a first compile."""
    from torch._inductor import config  # takes seconds, so not while tests are collected

    settings = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    settings |= {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    with config.patch(settings):
        yield


@once_a_device
def test_each_bucket_compiles_off_the_request_path(open_model, where, monkeypatch):
    started, may_finish, threads = threading.Event(), threading.Event(), []

    def backend(graph, _):
        threads.append(threading.current_thread().name)
        started.set()
        assert may_finish.wait(30)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    session = open_model(model := dense(where), rows(2), graphs="auto", options={"compile": True}, lanes=2)
    check(session, model, [rows(1)] * 2, where)
    assert started.wait(30)
    assert check(session, model, [rows(1, 1)], where)["cold_runs"] == 1
    may_finish.set()
    feeds = [rows(size) for size in range(1, 11)]  # more than Dynamo's limit
    session.warmup(*feeds)
    assert check(session, model, feeds, where)["replays"] == 10
    assert threads == ["headrace-builder"] * 10


@once_a_device
def test_a_failed_compile_warns_and_the_bucket_is_captured_as_it_is(open_model, where, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda *_: 1 / 0))
    session = open_model(model := dense(where), rows(2), options={"compile": True})
    session.warmup(rows(2))
    assert check(session, model, [rows(2, 1)], where)["replays"] == 1
    assert "torch.compile failed" in caplog.text


@once_a_device
def test_inductor_gives_the_eager_result(open_model, where, caplog, quick_compiler):
    model = dense(where)[::2].eval()
    session = open_model(torch.compile(model), rows(2))
    session.warmup(rows(2))
    torch.nn.init.ones_(model[1].bias).sum().item()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert check(session, model, [rows(2, 1)], where)["replays"] == 1
    assert "torch.compile failed" not in caplog.text
    assert where != "cpu" or any("Compiled" in event.name for event in profile.events())


@once_a_device
def test_a_compiled_package(open_model, where, tmp_path, quick_compiler):
    model, shapes = dense(where)[::2].eval(), [{0: torch.export.Dim("batch", max=64)}]
    program = torch.export.export(model, (torch.ones(3, 4, device=where),), dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "dense.pt2"))
    session = open_model(path, rows(3), buckets={"x:0": [8]})
    assert check(session, model, [rows(5)], where)["cold_runs"] == 1
    session.warmup(rows(5))
    assert check(session, model, [rows(2), rows(7)], where)["replays"] == 2, session.explain()
    with pytest.raises(hr.EngineError):
        session.run({"x": floats(2, 3)})
    with pytest.raises(hr.InputError, match="give the 1 of"):
        open_model(path, rows(3) | {"y": floats(1)})
