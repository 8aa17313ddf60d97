"""One ONNX Runtime session on one of our streams."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import onnxruntime as ort

from headrace.backends.ort import anchor, releases
from headrace.backends.ort.settings import CPU
from headrace.device.graph import DriverGraph, Graph
from headrace.device.host import host_array
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import EngineError, HeadraceError, OutOfMemoryError
from headrace.models.onnx.load import DTYPES, ELEMENT_TYPES
from headrace.models.onnx.screen import COPIES
from headrace.shapes.specs import Array

_RUNS_BETWEEN_WAITS = 64
"""Only a run that waits frees the pinned tables that earlier runs uploaded."""
_OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "is smaller than requested bytes", "_ALLOC_FAILED")
_NO_CODE_FOR_GPU = ". This GPU is too old or too new for this build of ONNX Runtime; `headrace doctor` names both"


def translate(error: Exception) -> HeadraceError:
    if isinstance(error, HeadraceError):
        return error
    kind = OutOfMemoryError if any(words in str(error) for words in _OUT_OF_MEMORY) else EngineError
    hint = _NO_CODE_FOR_GPU if "no kernel image is available" in str(error) else ""
    translated = kind(f"ONNX Runtime failed: {error}{hint}")
    translated.__cause__ = error
    return translated


@contextmanager
def our_errors() -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class."""
    try:
        yield
    except Exception as error:
        raise translate(error)  # noqa: B904


def run_on_host(
    session: Any, feed: Mapping[str, Any], outputs: Sequence[str], bfloat16: set[str], names: Mapping[str, str]
) -> list[Any]:
    """`bfloat16` has the inputs and outputs of that type, which `run` does not know. `names` has renamed outputs."""
    asked = [names.get(name, name) for name in outputs] if names else outputs
    try:
        if not bfloat16:
            results: list[Any] = session.run(asked, feed)
            # 1.22 answers an output that is also an input with the caller's own memory.
            return results if feed.keys().isdisjoint(outputs) else deepcopy(results)
        if bfloat16.isdisjoint(outputs):
            return list(session.run(asked, {n: _ort_value(v) if n in bfloat16 else v for n, v in feed.items()}))
        wrapped = {name: v if isinstance(v, ort.OrtValue) else _ort_value(v) for name, v in feed.items()}
        values = session.run_with_ort_values(asked, wrapped)
        return [host_array(v.data_ptr(), tuple(v.shape()), DTYPES[v.element_type()]).copy() for v in values]
    except Exception as error:
        raise translate(error)  # noqa: B904


def _ort_value(array: Array) -> Any:
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ELEMENT_TYPES[array.dtype])


class OrtInstance:
    """One session, with its inputs and outputs bound by address."""

    def __init__(self, session: Any, stream: Stream, names: Mapping[str, str]) -> None:
        """`names` has what the session calls an output, where that differs."""
        self.session, self.stream, self.names = session, stream, names
        self.host_inputs = frozenset[str]()
        self.obstacle: str | None = None
        driver = stream.device.driver
        self._where = ("cpu", 0) if driver.is_host else (driver.kind, driver.index)
        self._runs = 0
        self._no_wait = ort.RunOptions()
        self._no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._no_wait.add_run_config_entry("gpu_graph_id", "-1")  # or its wrapper raises and catches on every run

    def __del__(self) -> None:
        """After a fatal device error the session's destructor would abort the process, so it is left to the system."""
        try:
            self.stream.device.usable().driver.memory()
        except HeadraceError:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.session))

    def find_host_values(self, used: Set[str]) -> None:
        """Ask where the engine wants its outputs, and those inputs that some node uses."""
        if not self.stream.device.driver.is_host:
            session = self.session
            if hasattr(session, "get_input_memory_infos"):
                inputs = _on_host(session.get_inputs(), session.get_input_memory_infos())
                outputs = _on_host(session.get_outputs(), session.get_output_memory_infos()) - {anchor.NAME}
            else:  # the copy of an output from the host then makes the capture fail
                inputs, outputs = releases.host_inputs(session, used, *self._where), set()
            self.host_inputs = frozenset(inputs & used)
            if names := self.host_inputs | outputs:
                self.obstacle = f"the engine handles {min(names)!r} on the CPU"

    def cpu_operator(self) -> str | None:
        """Names one that the GPU lacks. The session must have recorded where it put each."""
        if not hasattr(self.session, "get_provider_graph_assignment_info"):  # a failed capture then shows it
            return None
        parts = [part for part in self.session.get_provider_graph_assignment_info() if part.ep_name == CPU]
        nodes = [node for part in parts for node in part.get_nodes() if node.op_type not in COPIES]
        return f"the engine runs {nodes[0].op_type} on the CPU" if nodes else None

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        device = self.stream.device
        self._runs += 1
        # A model with steps on the host must wait: its next run would reuse host buffers that are still queued.
        options = None if self.obstacle or self._runs % _RUNS_BETWEEN_WAITS == 0 else self._no_wait

        def run() -> Any:
            binding = self._bind_inputs(inputs)
            for name in outputs:
                binding.bind_output(self.names.get(name, name), *self._where)
            self.session.run_with_iobinding(binding, options)
            return binding.get_outputs()

        with our_errors():
            values = device.driver.execute(run, self.stream.handle)
            return [
                Tensor(device, device.borrow(v.data_ptr(), (v, self)), tuple(v.shape()), DTYPES[v.element_type()])
                for v in values
            ]

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        with our_errors():
            binding = self._bind_inputs(inputs)
            for name, tensor in outputs.items():
                name = self.names.get(name, name)
                binding.bind_output(name, *self._where, ELEMENT_TYPES[tensor.dtype], tensor.shape, tensor.address)

        def run() -> None:
            with our_errors():
                self.session.run_with_iobinding(binding, self._no_wait)

        return lambda: self.stream.device.driver.enqueue(run, self.stream.handle)

    def capture(self, run: Callable[[], None]) -> Graph:
        return DriverGraph(run, self.stream)

    def graph_bytes(self) -> None:
        """The engine's Python interface does not tell what it holds."""

    def _bind_inputs(self, inputs: Mapping[str, Tensor | Array]) -> Any:
        binding = self.session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                binding.bind_ortvalue_input(name, _ort_value(value))
            else:
                binding.bind_input(name, *self._where, ELEMENT_TYPES[value.dtype], value.shape, value.address)
        return binding


def _on_host(values: Sequence[Any], memories: Sequence[Any]) -> set[str]:
    pairs = zip(values, memories, strict=True)
    return {value.name for value, memory in pairs if memory is None or memory.name != "Cuda"}
