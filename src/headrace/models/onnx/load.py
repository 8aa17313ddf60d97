"""Reading an ONNX model and its signature."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from headrace.errors import EngineError, InputError, ModelError
from headrace.fingerprints import stamp
from headrace.shapes.specs import DType, Spec

DTYPES: dict[int, DType] = {
    kind: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    for name in "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
    for kind in [TensorProto.DataType.Value(name)]
}
ELEMENT_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    """A model as an engine takes it, and what to call it in an error."""

    content: str | bytes
    label: str
    weight_files: frozenset[str] = frozenset()
    stamps: tuple[tuple[str, object], ...] = ()
    """Of each of its files, when it was read."""

    def require_unchanged(self, *, weights_only: bool = False) -> None:
        if any(stamp(path) != then for path, then in self.stamps if not weights_only or path in self.weight_files):
            raise EngineError(f"{self.label} has changed since it was loaded")


def read(model: object) -> tuple[Source, onnx.ModelProto]:
    """The graph comes without its external data."""
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    if isinstance(model, bytes | bytearray | memoryview):
        data = bytes(model)
        source, folder = Source(data, "the model given as bytes"), None
    elif isinstance(model, str | os.PathLike):
        path = Path(model).absolute()  # later instances open it again, perhaps after a change of directory
        source, folder = Source(str(path), repr(os.fspath(model))), path.parent
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {source.label}: {error.strerror}") from error
    else:
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    proto, files = parse(data, source.label), set()
    for name in locations(tensors(proto)):
        if not (folder and (folder / name).exists()):
            fix = "put it beside the model" if folder else "load the model by its path"
            raise ModelError(f"{source.label} keeps weights in {name!r}, which is missing; {fix}")
        files.add(str(folder / name))
    stamps = tuple((path, stamp(path)) for path in (source.content, *files) if isinstance(path, str))
    return replace(source, weight_files=frozenset(files), stamps=stamps), proto


def parse(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{label} is empty")
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{label} is a Git LFS pointer, not a model; run `git lfs pull`")
    try:
        proto = onnx.load_model_from_string(data)
    except Exception as error:
        raise ModelError(f"{label} is truncated or is not an ONNX model") from error
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{label} is truncated or is not an ONNX model")
    return proto


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and all that its nodes contain."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def signature(graph: onnx.GraphProto) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    defaults = {tensor.name for tensor in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    return (
        tuple(_spec(v, v.name not in defaults and not v.type.HasField("optional_type")) for v in graph.input),
        tuple(_spec(value, True) for value in graph.output),
    )


def plain_reason(specs: Iterable[Spec]) -> str | None:
    return next((f"{spec.name!r} is not a tensor of ordinary numbers" for spec in specs if spec.dtype is None), None)


def _spec(value: onnx.ValueInfoProto, required: bool) -> Spec:
    tensor = value.type.tensor_type
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    is_text = tensor.elem_type == TensorProto.STRING
    return Spec(value.name, DTYPES.get(tensor.elem_type), dims if tensor.HasField("shape") else None, required, is_text)


def tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Wherever they lie, since any of them may name a file."""
    fields = [field for function in model.functions for node in function.node for field in node.attribute]
    fields += [field for function in model.functions for field in function.attribute_proto]
    pending, sparse = [model.graph], list[onnx.SparseTensorProto]()
    while pending or fields:
        if pending:
            graph = pending.pop()
            yield from graph.initializer
            sparse += graph.sparse_initializer
            fields += [field for node in graph.node for field in node.attribute]
        for field in fields:
            yield from [field.t] * field.HasField("t") + list(field.tensors)
            sparse += [field.sparse_tensor] * field.HasField("sparse_tensor") + list(field.sparse_tensors)
            pending += [field.g] * field.HasField("g") + list(field.graphs)
        fields = []
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def locations(weights: Iterable[TensorProto]) -> set[str]:
    """The external files that hold these."""
    return {entry.value for tensor in weights for entry in tensor.external_data if entry.key == "location"}


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(prod(t.dims) * DTYPES[t.data_type].itemsize for t in tensors(model) if t.data_type in DTYPES)
