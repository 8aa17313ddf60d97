"""An ONNX model as MIGraphX's parser needs it, and what that parser cannot be trusted with."""

import hashlib
import os
from bisect import bisect_left
from ctypes import c_size_t
from functools import cached_property
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir

from headrace.backends.migraphx.library import Library, Owned
from headrace.errors import EngineError, ModelError
from headrace.fingerprints import file_digest
from headrace.models.onnx import screen
from headrace.models.onnx.load import Source, plain_reason, signature, tensors
from headrace.shapes.specs import Shape, format_names

Shapes = tuple[tuple[str, Shape], ...]
"""The inputs that a request gives, sorted. Each such set needs a program of its own."""

_FIX = "export the model without it, or pass device='cpu' to run it on ONNX Runtime"
_PADDED_OUTPUT = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_MOST_REFUSALS = 64


class Model:
    """A graph that MIGraphX will take, or an error that says why it will not."""

    def __init__(self, library: Library, source: Source, proto: onnx.ModelProto) -> None:
        self._library, self._source = library, source
        self.proto = proto = _prepared(proto)
        self.graph = ir.from_proto(proto)
        self.inputs, self.outputs = signature(proto.graph)
        self._refusals: dict[Shapes, str] = {}
        if (problem := self._problem()) is not None:
            raise ModelError(f"{library.name} cannot run {source.label}: {problem}")

    def rewritten(self, graph: ir.Model) -> "Model":
        return Model(self._library, self._source, ir.to_proto(graph))

    def _problem(self) -> str | None:
        if (known := self._library.operators()) is not None:  # noqa: SIM102
            if lacking := sorted({node.op_type for node in screen.nodes(self.graph)} - known):
                return f"it lacks the operator {format_names(lacking)}; try a newer MIGraphX, {_FIX}"
        # It takes these without complaint, and gives other results than ONNX defines.
        for node, varying in screen.on_data(self.graph.graph):
            if screen.draws_numbers(node):
                return f"{screen.label(node)} would not draw new numbers on each run; {_FIX}"
            if node.op_type == "Loop":
                return f"{screen.label(node)} would be cut or padded to a fixed number of turns; {_FIX}"
            if varying and node.op_type in _PADDED_OUTPUT:
                return f"the output of {screen.label(node)} would be padded to a fixed size; {_FIX}"
        reason = plain_reason((*self.inputs, *self.outputs))
        return reason and f"{reason}; {_FIX}"

    @cached_property
    def digest(self) -> str:
        """Of the graph and all its weights."""
        digest = hashlib.sha256(self.proto.SerializeToString(deterministic=True))
        try:
            for path in sorted(self._source.weight_files):
                digest.update(file_digest(Path(path)).encode())
        finally:
            self._source.require_unchanged(weights_only=True)
        return digest.hexdigest()

    def parse(self, shapes: Shapes) -> Owned:
        if (refusal := self._refusals.get(shapes)) is not None:
            raise EngineError(refusal)
        proto = self.proto
        if overridden := {spec.name for spec in self.inputs if not spec.required}.intersection(dict(shapes)):
            # The parser makes a constant of an input that has a default, and a run would ignore the request's value.
            proto = _copy(proto)
            for tensor in [tensor for tensor in proto.graph.initializer if tensor.name in overridden]:
                proto.graph.initializer.remove(tensor)
        try:
            return self._parse(proto, shapes)
        except EngineError as error:
            if len(self._refusals) >= _MOST_REFUSALS:
                self._refusals.clear()
            self._refusals[shapes] = refusal = self._blame(proto, shapes)
            raise EngineError(refusal) from error
        finally:
            self._source.require_unchanged(weights_only=True)

    def _parse(self, proto: onnx.ModelProto, shapes: Shapes) -> Owned:
        library, content = self._library, proto.SerializeToString()
        options = library.create("onnx_options")
        for name, shape in shapes:
            sizes = (c_size_t * len(shape))(*shape)
            if shape:
                library.call("onnx_options_set_input_parameter_shape", options, name.encode(), sizes, len(shape))
        if self._source.weight_files:
            folder = os.path.dirname(os.fsencode(self._source.content))
            library.call("onnx_options_set_external_data_path", options, folder)
        return library.own("program", "parse_onnx_buffer", content, len(content), options)

    def _blame(self, proto: onnx.ModelProto, shapes: Shapes) -> str:
        """The C API gives only a status, so the node is found as the end of the shortest start that fails too."""

        def fails(count: int) -> bool:
            start = _copy(proto)
            del start.graph.node[count:], start.graph.output[:]
            start.graph.output.add(name=next(filter(None, start.graph.node[-1].output)))
            try:
                self._parse(start, shapes)
            except EngineError:
                return True
            return False

        nodes = proto.graph.node
        index = bisect_left(range(1, len(nodes) + 1), True, key=fails)
        what = f"the operator {screen.label(ir.from_proto(nodes[index]))} of " if index < len(nodes) else ""
        return (
            f"{self._library.name} cannot parse {what}{self._source.label} at these shapes, and wrote why to standard "
            f"error; check the shapes, try a newer MIGraphX, {_FIX}"
        )


def _copy(proto: onnx.ModelProto) -> onnx.ModelProto:
    copied = onnx.ModelProto()
    copied.CopyFrom(proto)
    return copied


def _prepared(proto: onnx.ModelProto) -> onnx.ModelProto:
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    if any(spec.dtype is None or spec.dims is None for spec in signature(proto.graph)[1]):
        proto = onnx.shape_inference.infer_shapes(proto)
    for tensor in tensors(proto):
        # The parser reads these entries by their position, not by their key.
        if entries := {entry.key: entry.value for entry in tensor.external_data}:
            del tensor.external_data[:]
            for key, value in ({"location": "", "offset": "0"} | entries).items():
                if key in ("location", "offset", "length"):
                    tensor.external_data.add(key=key, value=value)
    return proto
