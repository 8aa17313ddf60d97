"""The process that compiles one program and runs it once. MIGraphX can take minutes over that, or abort.

It imports little, since it starts for each compile.
"""

import ctypes
import json
import os
from bisect import bisect_left
from collections.abc import Mapping
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from headrace.backends.migraphx.library import Library, Owned
from headrace.errors import EngineError

_HOST_TO_DEVICE = 1


def main(path: str) -> None:
    """The file holds the job, and then the answer. That is empty if the program was saved."""
    job, answer = json.loads(Path(path).read_text()), dict[str, Any]()
    try:
        work = _Work(job)
        graph = Path(job["graph"]).read_bytes()
        try:
            program = work.parse(graph)
        except EngineError:
            answer["error"] = _complaint()
            answer["node"] = work.first_bad_node(graph)
        else:
            work.compile(program)
            if job["trial"] is not None:
                work.try_out(program, Path(job["trial"]).read_bytes())
    except EngineError as error:
        answer["error"] = f"{str(error).partition(';')[0]}: {_complaint()}"
    Path(path).write_text(json.dumps(answer))
    os._exit(0)  # A crash in a library's exit handler must not count.


def _complaint() -> str:
    """The C API gives only a status, and writes the reason to standard error, which is a file here."""
    return Path("/proc/self/fd/2").read_text(errors="replace").strip().rpartition("\n")[2][-300:]


class _Work:
    """The steps of one job."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self._job = job
        # It comes first, so that MIGraphX uses the same runtime as in the parent.
        self._runtime = ctypes.CDLL(job["runtime"]) if job["runtime"] else None
        self._library = Library(Path(job["library"]))
        self._hip("hipSetDevice", job["device"])

    def _hip(self, name: str, *arguments: Any) -> None:
        if self._runtime is not None and (status := self._runtime[name](*arguments)):
            raise EngineError(f"{name} failed with status {status}")

    def parse(self, graph: bytes) -> Owned:
        library = self._library
        options = library.create("onnx_options")
        for name, shape in self._job["shapes"]:
            sizes = (c_size_t * len(shape))(*shape)
            if shape:
                library.call("onnx_options_set_input_parameter_shape", options, name.encode(), sizes, len(shape))
        if (folder := self._job["weights_folder"]) is not None:
            library.call("onnx_options_set_external_data_path", options, os.fsencode(folder))
        return library.own("program", "parse_onnx_buffer", graph, len(graph), options)

    def first_bad_node(self, graph: bytes) -> int:
        """The end of the shortest start of the graph that fails too."""
        import onnx

        def fails(count: int) -> bool:
            start = onnx.load_model_from_string(graph)
            del start.graph.node[count:], start.graph.output[:]
            start.graph.output.add(name=next(filter(None, start.graph.node[-1].output)))
            try:
                self.parse(start.SerializeToString())
            except EngineError:
                return True
            return False

        return bisect_left(range(1, len(onnx.load_model_from_string(graph).graph.node) + 1), True, key=fails)

    def compile(self, program: Owned) -> None:
        library, job = self._library, self._job
        if job["precision"] is not None:
            library.call(f"quantize_{job['precision']}", program)
        options = library.create("compile_options")
        library.call("compile_options_set_offload_copy", options, False)
        library.call("compile_options_set_fast_math", options, False)  # it would also narrow 64-bit types
        library.call("compile_options_set_exhaustive_tune_flag", options, job["exhaustive_tune"])
        library.call("program_compile", program, library.create("target", job["target"].encode()), options)
        library.call("save", program, os.fsencode(job["saved"]), library.create("file_options"))

    def try_out(self, program: Owned, inputs: bytes) -> None:
        """Only to see that it does not crash. The parent checks the results."""
        library, buffers, stream = self._library, [], c_void_p(1)
        shapes = library.own("program_parameter_shapes", "program_get_parameter_shapes", program)
        parameters = library.create("program_parameters")
        for name, shape in library.parameters(shapes).items():
            start, end = self._job["spans"].get(name.decode(), (0, 0))
            size = library.get("shape_bytes", shape)
            on_host = ctypes.create_string_buffer(inputs[start:end][:size], size + 1)
            buffers.append((on_host, address := c_void_p(ctypes.addressof(on_host))))
            self._hip("hipMalloc", byref(address), c_size_t(size + 1))
            self._hip("hipMemcpy", address, on_host, c_size_t(size + 1), _HOST_TO_DEVICE)
            library.call("program_parameters_add", parameters, name, library.create("argument", shape, address))
        self._hip("hipStreamCreate", byref(stream))
        library.own("arguments", "program_run_async", program, parameters, stream, b"ihipStream_t")
        for _, address in buffers:
            self._hip("hipFree", address)  # which also waits for the run
