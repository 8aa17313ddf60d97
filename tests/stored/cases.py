"""Models, and reading a cache folder."""

import numpy as np
import onnx

from headrace.stored.identity import machine, model_digest
from headrace.stored.plan import Plan
from tests.models import floats, model

MASKED = model(
    """(float[n, t] x, float[n, t] mask) => (float[n, 1] y) {
        kept = Mul(x, mask)  y = ReduceSum(kept, last) }""",
    last=np.array([1]),
)
LOOKUP = model("(int64[n, 3] ids) => (float[n, 3, 4] y) { y = Gather(table, ids) }", table=floats(9, 4))


def rows(count, seed=0):
    return {"x": floats(count, 4, seed=seed)}


def masked(length):
    return {"x": floats(2, length), "mask": np.ones((2, length), np.float32)}


def external(path, scale=1.0, location="weights"):
    """A model whose graph is the same at any scale."""
    graph = "(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }"
    proto = onnx.load_from_string(model(graph, w=np.eye(4, dtype=np.float32) * scale))
    (weight,) = proto.graph.initializer
    (path.parent / location).write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    path.write_bytes(proto.SerializeToString())
    return path


def plan_for(source, shapes=(), device="cpu", **keywords):
    return Plan(model_digest(source), machine(device), "latency", keywords, list(shapes))


def entries(folder, kind="*"):
    return sorted(folder.glob(f"{kind}/*"))
