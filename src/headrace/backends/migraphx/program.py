"""A compiled program: what it takes and gives, and one run of it over our memory."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from headrace.backends.migraphx.faults import Wrong
from headrace.backends.migraphx.hardware import with_current
from headrace.backends.migraphx.library import Library, Owned
from headrace.backends.migraphx.strided import Strided
from headrace.device.pool import Pool
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.shapes.layout import Layout
from headrace.shapes.specs import Shape, Spec, format_shape

_OUTPUT = re.compile(r"main:#output_:?(\d+)")  # the tenth is main:#output_9, the next main:#output_:00010


class Parameter(NamedTuple):
    """A buffer that a program must be given, for an input or an output."""

    name: bytes
    shape: int
    """The program's own, since an argument must match it even in its strides."""
    nbytes: int


class Program:
    """A model as MIGraphX compiled it for one set of shapes."""

    def __init__(self, library: Library, handle: Owned, inputs: Mapping[str, Shape], outputs: Sequence[Spec]) -> None:
        self.library, self.handle = library, handle
        self.names = [spec.name for spec in outputs]
        self._shapes = library.own("program_parameter_shapes", "program_get_parameter_shapes", handle)
        results = library.own("shapes", "program_get_output_shapes", handle)
        if (count := library.get("shapes_size", results)) != len(outputs):
            raise Wrong(f"it gives {count} of the model's {len(outputs)} outputs")
        self.results = [self._result(library.get("shapes_get", results, i), spec) for i, spec in enumerate(outputs)]
        shapes = [_onnx_shape(result, spec) for result, spec in zip(self.results, outputs, strict=True)]
        self.layout = Layout(shapes, [spec.dtype for spec in outputs if spec.dtype is not None])
        self.inputs: dict[str, Parameter] = {}
        """Without those that the program does not read."""
        self.outputs: dict[int, Parameter] = {}
        """Without those that are a constant or an input."""
        for name, shape in library.parameters(self._shapes).items():
            self._add_parameter(name, shape, inputs)
        self.in_place = {
            index
            for index, (result, place) in enumerate(zip(self.results, self.layout.places, strict=True))
            if index in self.outputs and result.is_contiguous and self.outputs[index].nbytes == place.nbytes > 0
        }
        """The output parameters that can be the caller's tensors."""

    def _add_parameter(self, name: bytes, shape: int, inputs: Mapping[str, Shape]) -> None:
        library, text = self.library, name.decode()
        parameter = Parameter(name, shape, library.get("shape_bytes", shape))
        if text in inputs:
            wanted = self._strided(shape, 1)
            if not wanted.is_contiguous or wanted.lengths != (inputs[text] or (1,)):
                raise Wrong(f"it does not take {text!r} as a contiguous {format_shape(inputs[text])}")
            self.inputs[text] = parameter
        elif output := _OUTPUT.fullmatch(text):
            self.outputs[int(output[1])] = parameter
        else:
            raise Wrong(f"it wants a value for {text!r}, which the request does not have")

    def _strided(self, shape: int, itemsize: int) -> Strided:
        return Strided(self.library.sizes("shape_lengths", shape), self.library.sizes("shape_strides", shape), itemsize)

    def _result(self, shape: int, spec: Spec) -> Strided:
        library = self.library
        if library.get("shape_dynamic", shape):
            raise Wrong(f"the shape of {spec.name!r} depends on values")
        kind = library.type_names.get(library.get("shape_type", shape), "another type")
        if spec.dtype is None or kind != spec.dtype.name:
            raise Wrong(f"it gives {spec.name!r} as {kind}, not {spec.dtype}")
        return self._strided(shape, spec.dtype.itemsize)


def _onnx_shape(result: Strided, spec: Spec) -> Shape:
    """MIGraphX has no rank 0: a scalar has length 1, and most often stride 0."""
    if prod(result.lengths) != 1:
        return result.lengths
    return (1,) * len(spec.dims) if spec.dims is not None else () if result.strides == (0,) else result.lengths


class Binding:
    """A program with the tensors of its inputs, and of all its outputs in order."""

    def __init__(
        self, program: Program, inputs: Mapping[str, Tensor], outputs: Sequence[Tensor], stream: Stream, pool: Pool
    ) -> None:
        self._program, self._inputs, self._outputs, self._stream, self._pool = program, inputs, outputs, stream, pool
        self._driver = stream.device.driver
        self._bind()

    def _bind(self) -> None:
        program, library = self._program, self._program.library
        self._written = {
            index: self._outputs[index] if index in program.in_place else self._pool.take(each.nbytes, self._stream)
            for index, each in program.outputs.items()
        }
        self._parameters = library.create("program_parameters")
        pairs = [(each, self._inputs[name].address) for name, each in program.inputs.items()]
        for each, address in pairs + [(each, self._written[i].address) for i, each in program.outputs.items()]:
            argument = library.create("argument", each.shape, address)
            library.call("program_parameters_add", self._parameters, each.name, argument)

    def run(self) -> None:
        """For the driver to put in the stream's order."""
        with_current(self._driver, self._run)

    def _run(self) -> None:
        program, library, stream = self._program, self._program.library, self._stream.handle
        for index, parameter in program.outputs.items():  # a kernel may add to its output, or write only part of it
            self._zero(self._written[index].address, parameter.nbytes)
        results = library.own(
            "arguments", "program_run_async", program.handle, self._parameters, stream, b"ihipStream_t"
        )
        found = [
            library.get("argument_buffer", library.get("arguments_get", results, index)) or 0  # if it is empty
            for index in range(len(self._outputs))
        ]
        if any(found[index] != self._outputs[index].address for index in program.in_place):
            # A parameter's number is not always its output's, and copying could then overwrite another result.
            program.in_place = set()
            self._bind()
            self._run()
            return
        for index, (result, source, target) in enumerate(zip(program.results, found, self._outputs, strict=True)):
            if index not in program.in_place:
                self._gather(target.address, source, result)

    # A host device calls `run` when its turn has come, so what it queued would be too late.

    def _zero(self, address: int, size: int) -> None:
        if self._driver.is_host:
            ctypes.memset(address, 0, size)
        elif size:
            self._driver.fill(address, b"\0", size, self._stream.handle)

    def _gather(self, target: int, source: int, result: Strided) -> None:
        for to, to_pitch, start, pitch, width, rows in result.copies():
            if self._driver.is_host:
                for row in range(rows):
                    ctypes.memmove(target + to + row * to_pitch, source + start + row * pitch, width)
            else:
                self._driver.copy_rows(target + to, to_pitch, source + start, pitch, width, rows, self._stream.handle)
