"""Scenarios for the waits that engines and CUDA need. Small fakes give the CPU driver a GPU's behaviour."""

import ctypes
import weakref
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import headrace as hr
from headrace.backends import open_backend
from headrace.backends.migraphx import instance as migraphx
from headrace.backends.ort.backend import OrtBackend
from headrace.drivers.cuda import CudaDriver
from headrace.shapes.layout import Layout
from tests.models import GEMM, model
from tests.mutation.trial import expect
from tests.mutation.unseen import ONES, ones_after, read


def shared_weights_arrive_before_an_instance_runs(device, monkeypatch):
    monkeypatch.setattr(hr.Tensor, "_wait", lambda tensor: None)  # a GPU's export to DLPack does not block
    ones, stream = np.ones(1024, np.float32), device.stream()
    source = model("(float[1024] x) => (float[1024] y) { y = Add(x, w) }", w=ones)
    with closing(open_backend("auto", source, device, device.own, {}, instances=True)) as engine:
        (y,) = engine.instance(stream).run({"x": device.upload(ones, stream)}, ["y"])
        expect(read(y, stream) == 2)


def a_dying_sessions_callback_comes_before_its_arena_is_freed(device):
    def create(source, options, stream):
        return ort.InferenceSession(source, options, ["CPUExecutionProvider"])

    device.driver.is_host = False
    engine, source = SimpleNamespace(_settings=SimpleNamespace(create=create)), onnx.load_from_string(GEMM)
    stream, arena = device.stream(), device.driver.allocate_pinned(4)
    session = OrtBackend._create_anchored(engine, source, ort.SessionOptions(), stream)
    device.driver.fill(arena, b"\0", 4, stream.handle)
    del session
    device.driver.free_pinned(arena)


class _Program:
    """Its one output is its weights, which are freed with it."""

    names, layout = ("y",), Layout([ONES.shape], [ONES.dtype])

    def __init__(self, driver):
        self.weights = driver.allocate(ONES.nbytes)
        ctypes.memmove(self.weights, ONES.ctypes.data, ONES.nbytes)
        weakref.finalize(self, driver.free, self.weights)


def _run_programs(device, monkeypatch, count):
    def bind(program, inputs, outputs, stream, pool):
        arguments = outputs[0].address, program.weights, ONES.nbytes, stream.handle
        return SimpleNamespace(run=lambda: device.driver.copy(*arguments))

    monkeypatch.setattr(migraphx, "Binding", bind)
    device.driver.execute = lambda work, stream: work()  # as on a GPU
    instance = migraphx.MigraphxInstance(lambda shapes: _Program(device.driver), device.stream(), device.own.device)
    results = [instance.run({"x": device.empty(size)}, ["y"])[0] for size in range(count)]
    instance.close()
    expect([read(y, instance.stream) == 1 for y in results])


def a_program_is_evicted_after_its_run(device, monkeypatch):
    _run_programs(device, monkeypatch, migraphx.MOST_PROGRAMS + 1)


def a_program_is_closed_after_its_run(device, monkeypatch):
    _run_programs(device, monkeypatch, 1)


def a_modules_weights_arrive_before_it_runs(device, monkeypatch):
    torch = pytest.importorskip("torch")
    module, current = torch.nn.Linear(4, 1, bias=False).eval(), device.stream()
    device.driver.enqueue(lambda: module.weight.data.fill_(1), current.handle)
    monkeypatch.setattr("headrace.backends.torch.backend.CPU", None)  # so it takes the device for a GPU
    monkeypatch.setattr(torch.cuda, "current_stream", lambda where: current)
    with hr.Session(module, device, example={"input": ONES}, graphs=False) as session:
        expect([array == 4 for array in session.run({"input": ONES}).values()])


def a_cuda_graphs_table_is_copied_before_its_engine_frees_it(device):
    """The graph has one node, which uploads the table."""
    driver, stream = device.driver, device.stream()
    table, target = driver.allocate_pinned(4), driver.allocate(4)
    ends = {"srcPtr": SimpleNamespace(ptr=table), "dstPtr": SimpleNamespace(ptr=target)}
    calls = {
        "GraphGetNodes": lambda *_: (["node"], 1),
        "GraphNodeGetType": lambda _: "copy",
        "GraphMemcpyNodeGetParams": lambda _: SimpleNamespace(
            extent=SimpleNamespace(width=4, height=1, depth=1), **ends
        ),
        "PointerGetAttributes": lambda address: SimpleNamespace(type="host" if address == table else "device"),
        "GraphMemcpyNodeSetParams1D": lambda *_: None,
        "StreamSynchronize": lambda _: stream.synchronize(),
    }
    api = SimpleNamespace(
        GraphNodeType=SimpleNamespace(cudaGraphNodeTypeHost="callback", cudaGraphNodeTypeMemcpy="copy"),
        MemoryType=SimpleNamespace(cudaMemoryTypeHost="host", cudaMemoryTypeDevice="device"),
        MemcpyKind=SimpleNamespace(cudaMemcpyDeviceToDevice=None),
    )
    cuda = SimpleNamespace(_api=api, _call=lambda name, *a: calls[name](*a), allocate=driver.allocate, copy=driver.copy)
    cuda._pinned = {}
    CudaDriver._adopt_tables(cuda, "graph", [], stream.handle)
    driver.free_pinned(table)


def a_program_asks_cuda_to_wait_for_every_stream(device):
    tensor = ones_after(stream := device.stream())
    CudaDriver.wait_for_device(SimpleNamespace(_call=lambda name: stream.synchronize()))
    expect(read(tensor) == 1)
