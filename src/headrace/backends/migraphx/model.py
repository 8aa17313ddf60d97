"""An ONNX model as MIGraphX's parser needs it, and what that parser cannot be trusted with."""

import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir

from headrace.backends.migraphx.library import Library
from headrace.fingerprints import file_digest
from headrace.models.onnx import screen
from headrace.models.onnx.load import Source, plain_reason, signature, tensors
from headrace.models.onnx.suit_migraphx import suit
from headrace.shapes.specs import Shape, format_names

Shapes = tuple[tuple[str, Shape], ...]
"""The inputs that a request gives, sorted. Each such set needs a program of its own."""

_PADDED_OUTPUT = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}


def shapes_of(values: Mapping[str, Any]) -> Shapes:
    return tuple(sorted((name, value.shape) for name, value in values.items()))


class Model:
    """A graph for MIGraphX, which may refuse it."""

    def __init__(self, library: Library, source: Source, proto: onnx.ModelProto) -> None:
        self._library, self.source = library, source
        self.proto = proto = _prepared(proto)
        self.graph = ir.from_proto(proto)
        self.inputs, self.outputs = signature(proto.graph)

    def rewritten(self, graph: ir.Model) -> "Model":
        return Model(self._library, self.source, ir.to_proto(graph))

    def lack(self) -> str | None:
        """An operator or a type that MIGraphX does not have."""
        if lacking := sorted({node.op_type for node in screen.nodes(self.graph) if self._lacks(node)}):
            return f"it lacks the operator {format_names(lacking)}"
        return plain_reason((*self.inputs, *self.outputs))

    def misreading(self) -> str | None:
        found = (_misreading(node, bool(varying)) for node, varying in screen.on_data(self.graph.graph))
        return next(filter(None, found), None)

    def refusal_of(self, node: ir.Node, on_data: bool) -> str | None:
        if (misreading := _misreading(node, on_data)) is not None:
            return f"in MIGraphX, {misreading}"
        return f"MIGraphX lacks the operator {node.op_type!r}" if self._lacks(node) else None

    def _lacks(self, node: ir.Node) -> bool:
        """One that it would misread needs a cut in any version."""
        known = self._library.operators
        return known is not None and node.op_type not in known and _misreading(node, True) is None

    @cached_property
    def decides_at_run_time(self) -> bool:
        return screen.capture_obstacle(self.graph) is not None

    @property
    def quantises(self) -> bool:
        """Whether it rounds values that it has computed, which turns a last digit into a whole step."""
        nodes = (node for node, varying in screen.on_data(self.graph.graph) if varying)
        return any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in nodes)

    @cached_property
    def _suited(self) -> onnx.ModelProto:
        return suit(self.proto)

    @cached_property
    def digest(self) -> str:
        """Of the graph that is compiled, and all its weights."""
        digest = hashlib.sha256(self._suited.SerializeToString(deterministic=True))
        try:
            for path in sorted(self.source.weight_files):
                digest.update(file_digest(Path(path)).encode())
        finally:
            self.source.require_unchanged(weights_only=True)
        return digest.hexdigest()

    @property
    def weights_folder(self) -> str | None:
        return os.path.dirname(os.fsdecode(self.source.content)) if self.source.weight_files else None

    def for_parser(self, shapes: Shapes) -> onnx.ModelProto:
        """The parser makes a constant of an input that has a default, and a run would ignore the request's value."""
        if not (overridden := {spec.name for spec in self.inputs if not spec.required}.intersection(dict(shapes))):
            return self._suited
        proto = onnx.ModelProto()
        proto.CopyFrom(self._suited)
        for tensor in [tensor for tensor in proto.graph.initializer if tensor.name in overridden]:
            proto.graph.initializer.remove(tensor)
        return proto


def _misreading(node: ir.Node, on_data: bool) -> str | None:
    """MIGraphX takes these without complaint, and gives other results than ONNX defines."""
    if screen.draws_numbers(node):
        return f"{screen.label(node)} would not draw new numbers on each run"
    if node.op_type == "Loop":
        return f"{screen.label(node)} would be cut or padded to a fixed number of turns"
    if on_data and node.op_type in _PADDED_OUTPUT:
        return f"the output of {screen.label(node)} would be padded to a fixed size"
    return None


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
