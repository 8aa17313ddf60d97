"""Runs a model both lowered and on plain ONNX Runtime's CPU kernels, and compares."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

torch = pytest.importorskip("torch")

from headrace.backends.lowered.graph import Lowered, Style, Weights  # noqa: E402
from headrace.models.torch.tensors import from_array, to_array  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
USUAL = Style()
OTHER = Style(False, True, True)
"""Every choice the other way."""
_TOLERANCE_BY_ITEMSIZE = {2: 1e-2, 4: 2e-5, 8: 1e-7}
_TF32 = 5e-3
_PRODUCTS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN", "RoiAlign")


def lower(model, where="cpu", style=USUAL):
    model = model if isinstance(model, ir.Model) else ir.from_proto(model)
    return Lowered(model, Weights(torch.device(where), lambda weight: None), style)


def optimised(proto, folder):
    """With the engine's fused operators."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "model.onnx")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return ir.load(options.optimized_model_filepath)


def placed(lowered, feed, where):
    return {name: x if name in lowered.host_inputs else from_array(x, torch.device(where)) for name, x in feed.items()}


def results(lowered, feed, where="cpu"):
    return [to_array(result) for result in lowered(placed(lowered, feed, where))]


def traced_results(lowered, feed, where="cpu"):
    """After a run with the same feed. A graph that is compiled for the CPU has one more."""
    traced = lowered.trace(placed(lowered, feed, where))
    assert not any(node.target._schema.is_mutable for node in traced.graph.nodes if hasattr(node.target, "_schema"))
    inputs = [from_array(x, torch.device(where)) for x in feed.values()]
    return [to_array(result) for result in traced(*inputs, *(each.clone() for each in lowered.constants))]


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts PyTorch's operators by name, and the calls among them that are given a tensor of the host."""

    def __init__(self):
        super().__init__()
        self.counts, self.uploads = Counter(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.counts[function._schema.name.removeprefix("aten::")] += 1
        leaves = torch.utils._pytree.tree_leaves(arguments)
        self.uploads += any(isinstance(each, torch.Tensor) and each.is_cpu for each in leaves)
        if function is torch.ops.aten._convolution.default and arguments[0].is_meta:  # PyTorch 2.11 lacks it there
            return torch.ops.aten.convolution(*arguments[:9])
        return function(*arguments, **keywords or {})


def assert_capturable(model, feed, expected, style=USUAL):
    """On the meta device, which takes a GPU's paths and holds no values, so that reading one would raise."""
    lowered = lower(model, "meta", style)
    with Calls():
        lowered(inputs := placed(lowered, feed, "meta"))
    first = lowered.constants
    with Calls() as calls:
        actual = lowered(inputs)
    assert [x.shape for x in actual] == [x.shape for x in expected]
    assert (calls.uploads, lowered.obstacle) == (0, None)
    assert list(map(id, lowered.constants)) == list(map(id, first))


def tolerance_for(proto, where):
    """A GPU makes products in TF32."""
    has_products = any(word in node.op_type for node in proto.graph.node for word in _PRODUCTS)
    return _TF32 if where != "cpu" and has_products else 0


def assert_close(actual, expected, tolerance=0):
    assert len(actual) == len(expected)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"output {index}"
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, err_msg=f"output {index}")
            continue
        limit = max(tolerance, _TOLERANCE_BY_ITEMSIZE[wanted.itemsize])
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        scale = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=1)
        np.testing.assert_allclose(got, wanted, limit, limit * scale, err_msg=f"output {index}")


def assert_as_engine(proto, feed, expected, where):
    """In both styles."""
    for style in (USUAL, OTHER):
        assert_close(results(lower(proto, where, style), feed, where), expected, tolerance_for(proto, where))


def one_node(op, inputs, outputs=1, opset=21, fed=(0,), **attributes):
    """A model and its feed. The inputs are arrays or None, and those that are not `fed` are weights."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: x for name, x in given.items() if int(name[1:]) in fed}
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], domain=domain, **attributes)
    graph = helper.make_graph(
        [node],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed
