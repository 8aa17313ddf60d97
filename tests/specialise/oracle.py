"""Small models from text, and the comparison of a specialised model with ONNX Runtime on the original."""

import itertools
import json
import math

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from headrace.models.onnx.specialise import SIZES, Specialised, specialise

REFUSALS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.RuntimeException,
    ort_errors.NotImplemented,
)


def parse(body, inputs="float[B,4] x", outputs="y", opset=18, functions=""):
    """Statements are separated by semicolons. Outputs have no declared type, so only the operators can tell."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => () {{ {body.replace(';', ' ')} }} {functions}")
    declared = {value.name: value for value in model.graph.input}
    model.graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs.split())
    return model


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{','.join(map(str, values))}}}>();"


def floats(name, *values):
    return f"{name} = Constant<value = float[{len(values)}] {{{','.join(map(str, values))}}}>();"


def weights(name, *shape):
    values = np.random.default_rng(len(name) + sum(shape)).normal(size=math.prod(shape)).round(2)
    return f"{name} = Constant<value = float{list(shape) or ''} {{{','.join(map(str, values))}}}>();"


def size(name, tensor, axis):
    return f"{name} = Shape<start = {axis}, end = {axis + 1}>({tensor});"


def open_session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    return ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(session, feed):
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def shapes_of(feed):
    return {name: array.shape for name, array in feed.items()}


def named_shapes(model, sizes):
    """The inputs' shapes, given a size for each named dimension."""
    return {
        value.name: tuple(sizes.get(dim.dim_param, dim.dim_value) for dim in value.type.tensor_type.shape.dim)
        for value in model.graph.input
    }


def named_members(model, names):
    inputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    return [(name, axis) for name, dims in inputs.items() for axis, dim in enumerate(dims) if dim.dim_param in names]


def make_feed(model, shapes):
    """Integers are 1 or 2, which serve as indices, lengths and divisors."""
    rng, feed = np.random.default_rng(1), {}
    for value in model.graph.input:
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), shapes[value.name]
        values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(1, 3, shape) - (dtype.kind == "b")
        feed[value.name] = np.asarray(values).astype(dtype)
    return feed


def poisoned(array, shape, flavour=0):
    """Padding of NaN and of integers far out of range, or else of large numbers and zeros, which NaN can hide."""
    if array.shape == shape:
        return array
    if array.dtype.kind == "f":
        junk = [np.nan, 1e4, -1e4][flavour]
    else:
        junk = flavour != 1 if array.dtype.kind == "b" else [np.iinfo(array.dtype).max, 0, 1][flavour]
    result = np.full(shape, junk, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


class Bucket:
    """A specialised model in ONNX Runtime, as a session would use it after a restart."""

    def __init__(self, model, shapes, padded, guards=None, sample=None):
        source = model if isinstance(model, ir.Model) else ir.from_proto(model)
        made = specialise(source, shapes, padded, guards or {}, sample)
        self.specialised = Specialised.from_json(made.model, json.loads(json.dumps(made.to_json(), allow_nan=False)))
        self.shapes, self.session = shapes, open_session(made.model)

    def run(self, feed, flavour=0):
        """None if the request does not fit."""
        if (fit := self.specialised.fit(shapes_of(feed))) is None:
            return None
        padded = {name: poisoned(array, self.shapes[name], flavour) for name, array in feed.items()}
        results = run(self.session, padded | ({} if fit.sizes is None else {SIZES: fit.sizes}))
        for name, shape in fit.output_shapes.items():
            if shape is not None:
                assert results[name].shape == self.specialised.output_shapes[name]
                results[name] = results[name][(*map(slice, shape), ...)]
        return results


def assert_same(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1).astype(float)
            limit = max(tolerance, 4 * float(np.finfo(wanted.dtype).eps))
            np.testing.assert_allclose(actual[name], wanted, limit, limit * scale, strict=True, err_msg=name)
        else:
            np.testing.assert_equal(actual[name], wanted, err_msg=name)


def sweep(model, bucket, original, ranges, flavours=(0, 1, 2)):
    """Compare at every size. Returns those served, which the original must accept, and the rest."""
    served, declined = [], []
    for combination in itertools.product(*ranges.values()):
        feed = make_feed(model, named_shapes(model, dict(zip(ranges, combination, strict=True))))
        if bucket.specialised.fit(shapes_of(feed)) is None:
            declined.append(combination)
            continue
        expected = run(original, feed)
        for flavour in flavours:
            assert_same(bucket.run(feed, flavour), expected)
        served.append(combination)
    return served, declined
