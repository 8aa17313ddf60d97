"""What a session does, on PyTorch."""

import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import headrace as hr
from tests.engines.torch.modules import Wrapped, check, dense, eager, rows
from tests.models import add_one, assert_same, counted, floats, open_session
from tests.watched import delay


def test_a_shape_starts_cold_and_is_promoted(open_model, where):
    session = open_model(model := dense(where), rows(2))
    assert check(session, model, [rows(5, seed) for seed in range(2)], where)["cold_runs"] == 2
    session.warmup()
    assert check(session, model, [rows(5, seed) for seed in range(3)], where)["replays"] == 3
    assert "'x' [5, 4]: 5 requests; replay, on 1 lane" in session.explain()
    assert "only axes that `buckets` names are padded" in session.explain()


def test_a_warm_request_is_one_upload_launch_download_and_wait(open_model, device):
    def model(**inputs):
        return {"sum": sum(inputs.values()), "first": inputs["x0"] * 2}

    feed = {f"x{index}": floats(3, 5, seed=index) for index in range(20)}
    session = open_model(model, feed)
    session.warmup(feed)
    with device.driver.counting() as calls:
        grown = counted(session, lambda: session.run(feed))
    assert [grown[name] for name in ("replays", "uploads", "downloads", "host_waits", "allocations")] == [1, 1, 1, 1, 0]
    assert (calls["upload"], calls["launch"], calls["download"]) == (1, 1, 1)


@pytest.mark.filterwarnings("error:The CUDA Graph is empty")
def test_graphs_stay_right_whatever_is_built_after_them(open_model, where):
    session = open_model(model := dense(where), rows(2))
    sizes = [8, 1, 300, 0, 64]
    session.warmup(*map(rows, sizes))
    assert check(session, model, [rows(size, 1) for size in sizes], where)["replays"] == len(sizes)


@pytest.mark.parametrize("keywords", [{"lanes": 3}, {"graphs": False, "lanes": 3}])
def test_futures_and_threads(open_model, where, keywords):
    session = open_model(model := dense(where), rows(2), **keywords)
    session.warmup(rows(2))
    assert session.stats()["lanes"] == (3 if "graphs" not in keywords else 1)
    feeds = [rows(2 + seed % 3, seed) for seed in range(24)]
    futures = [session.submit(feed) for feed in feeds]
    with ThreadPoolExecutor(4) as threads:
        ways = [future.result() for future in futures], list(session.map(feeds)), list(threads.map(session.run, feeds))
    session.warmup()
    for feed, *results in zip(feeds, *ways, strict=True):
        for result in results:
            assert_same(result, eager(model, feed, where))


@pytest.mark.parametrize("graphs", [True, False])
def test_the_callers_stream_orders_device_tensors_without_a_wait(open_model, device, where, graphs):
    session, stream = open_model(model := dense(where), rows(2), graphs=graphs), device.stream()
    session.warmup(rows(2))
    results = []
    for seed in range(3):
        delay(stream, 0.01)
        feed = {"x": device.upload(rows(2, seed)["x"], stream)}
        grown = counted(session, lambda: results.append(session.run(feed, to="device", stream=stream)))  # noqa: B023
        assert (grown["host_waits"], grown["replays"]) == (0, graphs)
    for seed, result in enumerate(results):
        assert_same(result, eager(model, rows(2, seed), where))


def test_a_pipeline_mixes_engines(open_model, device, where):
    middle = open_model(model := dense(where), {"y": floats(2, 4)})
    last = open_model(lambda output: {"z": output * 2}, {"output": floats(2, 3)})
    with open_session(add_one(), device) as first, hr.Pipeline([first, middle, last]) as pipeline:
        cold = pipeline.run(rows(2))
        pipeline.warmup(rows(2))
        grown = counted(pipeline, lambda: assert_same(pipeline.run(rows(2)), cold))
    assert (grown["replays"], grown["uploads"], grown["downloads"], grown["host_waits"]) == (3, 1, 1, 1)
    assert_same(cold, {"z": eager(model, {"x": rows(2)["x"] + 1}, where)["output"] * 2})


@pytest.mark.parametrize("graphs", [True, False, "auto"])
def test_outputs_that_are_views_and_inputs_that_are_changed(open_model, where, graphs):
    def body(self, x):
        y = x.add_(1) * 2
        return {"input": x, "weight": self.weight, "y": y, "again": y, "turned": y.t(), "spread": y[:1].expand(3, 4)}

    model = Wrapped(body, weight=torch.ones(3, device=where))
    session = open_model(model, rows(2), graphs=graphs)
    session.warmup(rows(2))
    for seed in range(2):
        result = session.run(feed := rows(2, seed))
        assert_same(feed, rows(2, seed))
        expected = eager(model, feed, where)
        for name, array in result.items():
            assert_same({name: array}, {name: expected[name]})
            array[...] = np.nan
    assert model.weight.tolist() == [1, 1, 1]
    assert session.stats()["replays"] == (2 if graphs is True or (graphs and where != "cpu") else 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64, np.bool_, np.uint8, np.int64])
def test_types_come_back_as_they_went(open_model, dtype):
    feed = {"x": np.array([[0, 1, 3]]).astype(dtype), "scalar": np.array(1).astype(dtype)}
    session = open_model(lambda x, scalar: (x.flip(1), scalar), feed)
    for _ in range(2):
        result = session.run(feed)
        assert [(a.dtype, a.shape) for a in result.values()] == [(dtype, (1, 3)), (dtype, ())]
        assert result["output_0"].tobytes() == feed["x"][:, ::-1].tobytes() and result["output_1"] == 1
        session.warmup(feed)
    assert session.stats()["replays"] == 1


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (torch.relu, ["output"]),
        (lambda x: [x, None, (x, x)], ["output_0", "output_2_0", "output_2_1"]),
        (lambda x: {"a": x, "b": [x]}, ["a", "b_0"]),
        (lambda x: namedtuple("Pair", "low high")(x, x), ["low", "high"]),
    ],
)
def test_output_names(model, names):
    with hr.Session(model, "cpu", example=rows(2)) as session:
        assert [spec.name for spec in session.outputs] == list(session.run(rows(3))) == names
        assert list(session.run(rows(3), names[-1:])) == names[-1:]


def test_a_single_input_is_positional_for_hooks_too(open_model, where):
    model, feed = dense(where), {"input": floats(2, 4)}
    model.register_forward_pre_hook(lambda _, inputs: tuple(x * 2 for x in inputs))
    check(open_model(model, feed), model, [feed], where)


def test_the_calling_threads_modes_change_nothing(open_model, where):
    model = dense(where)
    with torch.autocast(torch.device(where).type, torch.bfloat16), torch.inference_mode():
        session = open_model(model, rows(2))
        cold = session.run(rows(2))
        session.warmup(rows(2))
        warm = session.run(rows(2))
        assert torch.is_inference_mode_enabled()
    for result in (cold, warm):
        assert_same(result, eager(model, rows(2), where))


@pytest.mark.parametrize("graphs", [True, "auto"])
def test_a_failure_is_typed_and_reaches_the_future(open_model, where, graphs):
    session = open_model(model := dense(where), rows(2), graphs=graphs)
    future = session.submit({"x": floats(2, 5)})
    with pytest.raises(hr.EngineError, match="cannot be multiplied") as caught:
        future.result()
    assert isinstance(caught.value.__cause__, RuntimeError)
    with pytest.raises(hr.InputError, match="float64"):
        session.run({"x": np.ones((2, 4))})
    check(session, model, [rows(2)], where)


@pytest.mark.gpu
def test_a_spoiled_capture_leaves_pytorch_usable_and_is_tried_again():
    spoil = threading.Event()

    def wait_for_the_device():
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()

    def model(x):
        if spoil.is_set() and torch._C._cuda_isCurrentStreamCapturing():
            spoil.clear()
            with ThreadPoolExecutor(1) as other:
                other.submit(wait_for_the_device).result()
        return x + 1

    with hr.Session(model, "cuda:0", example=rows(2)) as session:
        spoil.set()
        session.warmup(rows(2))
        assert not spoil.is_set()
        assert check(session, model, [rows(2, 1)], "cuda:0")["replays"] == 1
    assert torch.rand(8, device="cuda").unique().numel() == 8


@pytest.mark.gpu
def test_a_wait_inside_an_operator_fails_the_capture_and_nothing_else():
    def model(x):
        torch.cuda.current_stream().synchronize()
        return x + 1

    with hr.Session(model, "cuda:0", example=rows(2)) as session:
        session.warmup(rows(2))
        assert check(session, model, [rows(2, 1)], "cuda:0")["eager_runs"] == 1
        assert "PyTorch could not capture it" in session.explain()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(1 << 24, device="cuda").mean().item() == pytest.approx(0.5, abs=0.01)
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()  # which frees nothing while the allocator believes in a capture
    assert torch.cuda.memory_reserved() < held


@pytest.mark.gpu
def test_a_graph_outlives_the_freeing_of_cublas_workspaces():
    model = torch.nn.Linear(8192, 64).eval().cuda()  # long and thin, for a kernel that needs a workspace
    feeds = [{"x": floats(64, 8192, seed=seed)} for seed in range(2)]
    with hr.Session(model, "cuda:0", example=feeds[0]) as session:
        session.warmup(feeds[0])
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        bystander = torch.zeros(32 << 20, device="cuda")
        torch.cuda.synchronize()
        assert check(session, model, feeds, "cuda:0", 1e-2)["replays"] == 2
    assert not bystander.any()
