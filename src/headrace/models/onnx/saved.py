"""Specialised graphs that outlive a process. Each refers to the weights of the graph that it was made from."""

import base64
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from headrace.fingerprints import file_digest, key_of
from headrace.models.onnx import screen
from headrace.models.onnx.load import graphs, tensors
from headrace.models.onnx.specialise import LARGEST_READ, Specialised
from headrace.shapes.specs import Array, Shape

_KIND = "programs"
_SOURCES = [Path(__file__), *sorted(Path(__file__).with_name("specialise").rglob("*.py"))]
PASSES = key_of(onnx.__version__, ir.__version__, [file_digest(path) for path in _SOURCES])
"""The version of the passes. It follows their source, so that nobody has to remember to raise it."""


class Store(Protocol):
    """Keeps JSON. `get` gives an entry as it was put, or None."""

    def names(self, kind: str) -> list[str]: ...
    def get(self, kind: str, name: str) -> Any: ...
    def put(self, kind: str, name: str, body: Any) -> None: ...


class SavedGraphs:
    """The rewritings of one graph. They are looked for in every store, and written to the first."""

    def __init__(self, source: ir.Model, stores: Sequence[Store]) -> None:
        self._stores, self._weights = stores, [tensor for tensor, _ in tensors_in(source)]
        self._numbers = {_identity(tensor): number for number, tensor in enumerate(self._weights)}
        proto = self._without_weights(source)
        proto.opset_import.sort(key=lambda opset: opset.domain)  # ONNX Runtime lists these three in any order
        for graph in graphs(proto.graph):
            graph.initializer.sort(key=lambda tensor: tensor.name)
            graph.value_info.sort(key=lambda value: value.name)
        digest = hashlib.sha256(proto.SerializeToString(deterministic=True))
        for weight in self._weights:
            if weight.size <= LARGEST_READ and weight.dtype != ir.DataType.STRING:
                digest.update(weight.numpy().tobytes())
        self._digest = digest.hexdigest()

    def name(
        self, shapes: Mapping[str, Shape], padded: Collection[tuple[str, int]], guards: Mapping[str, Array]
    ) -> str:
        values = {name: value.tobytes().hex() for name, value in guards.items()}
        return key_of(PASSES, self._digest, dict(shapes), sorted(padded), values)

    def load(self, name: str, sample: Mapping[str, Shape]) -> Specialised | None:
        """None unless it fits the sample: where sizes decide a branch, it may have been made for the other one."""
        for store in self._stores:
            if (body := store.get(_KIND, name)) is not None:
                with suppress(Exception):  # protobuf's and onnx-ir's errors share no base class
                    if (specialised := self._decode(body)).fit(sample) is not None:
                        return specialised
        return None

    def save(self, name: str, specialised: Specialised) -> None:
        graph = base64.b64encode(self._without_weights(specialised.model).SerializeToString()).decode()
        self._stores[0].put(_KIND, name, {"sizes": specialised.to_json(), "graph": graph})

    def _without_weights(self, model: ir.Model) -> onnx.ModelProto:
        """In place of each is an empty tensor, whose doc string is the weight's number."""
        model = model.clone()
        for tensor, replace in tensors_in(model):
            if (number := self._numbers.get(_identity(tensor))) is not None:
                empty = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=tensor.dtype, doc_string=str(number))
                replace(ir.serde.TensorProtoTensor(empty))
        return ir.to_proto(model)

    def _decode(self, body: Any) -> Specialised:
        proto = onnx.load_model_from_string(base64.b64decode(body["graph"]))
        if any(tensor.external_data or tensor.data_location for tensor in tensors(proto)):
            raise ValueError("it names a file")
        model = ir.from_proto(proto)
        for tensor, replace in tensors_in(model):
            if tensor.doc_string:
                replace(self._weights[int(tensor.doc_string)])
        if screen.capture_obstacle(model) is not None:
            raise ValueError("no build would check it, so none such is saved")
        return Specialised.from_json(model, body["sizes"])


def _identity(tensor: ir.TensorProtocol) -> object:
    return (tensor.path, tensor.offset, tensor.length) if isinstance(tensor, ir.ExternalTensor) else id(tensor)


def tensors_in(model: ir.Model) -> Iterator[tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], object]]]:
    """Initializers and attributes in a fixed order, each with a call that puts another tensor in its place."""
    for graph in model.graphs():
        for _, value in sorted(graph.initializers.items()):
            if value.const_value is not None:
                yield value.const_value, partial(setattr, value, "const_value")
    for node in screen.nodes(model):
        for name, attribute in sorted(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield attribute.value, partial(_set_attribute, node, name)


def _set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
    node.attributes[name] = ir.AttrTensor(name, tensor)
