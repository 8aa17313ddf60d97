"""ONNX Runtime used directly."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from benchmarks.agreement import Runner
from benchmarks.workloads import Feed
from headrace.models.onnx.suit import suit


def open_session(model: bytes | Path, device: str, **cuda_options: str) -> ort.InferenceSession:
    provider, options = ("CPUExecutionProvider", {}) if device == "cpu" else ("CUDAExecutionProvider", cuda_options)
    ort.set_default_logger_severity(3)  # its warnings would be timed: some come from each convolution on each new shape
    session = ort.InferenceSession(model, providers=[(provider, options)], enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime could not load {provider}")
    return session


def capturable(model: bytes | Path) -> bytes | Path:
    """The engine refuses to capture a Concat of over 32 inputs, so its best user would make a tree of one too."""
    if isinstance(model, Path):
        return model
    suit(graph := ir.from_proto(onnx.load_from_string(model)))
    return ir.to_proto(graph).SerializeToString()


def ort_run(model: bytes | Path, device: str, **cuda_options: str) -> Runner:
    """`InferenceSession.run`, which is also the reference for every result."""
    session = open_session(model, device, **cuda_options)
    return partial(session.run, [output.name for output in session.get_outputs()])


def ort_named(model: bytes | Path, device: str, **cuda_options: str) -> Runner:
    """The same with outputs by name, for traffic that passes some of them back."""
    session = open_session(model, device, **cuda_options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def ort_graph(model: bytes | Path, example: Feed, results: Sequence[np.ndarray]) -> Runner:
    """IOBinding over fixed device buffers, with `enable_cuda_graph`. `results` gives the output shapes."""
    session = open_session(capturable(model), "cuda:0", enable_cuda_graph="1")
    binding = session.io_binding()
    inputs = {name: ort.OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in example.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    outputs = [ort.OrtValue.ortvalue_from_numpy(np.zeros_like(array), "cuda") for array in results]
    for output, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(output.name, value)

    def run(feed: Feed) -> list[np.ndarray]:
        for name, array in feed.items():
            inputs[name].update_inplace(array)
        session.run_with_iobinding(binding)
        return [value.numpy() for value in outputs]

    for _ in range(3):
        run(example)
    return run
