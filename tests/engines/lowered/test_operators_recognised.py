"""Groups of nodes that become fewer kernels, and near misses that must keep their meaning."""

import numpy as np
import onnx
import pytest

from tests.engines.lowered.reference import DEVICES, Calls, assert_as_engine, assert_capturable, lower, results
from tests.models import floats, model
from tests.specialise.oracle import open_session

F = np.float32
X, SQUARE, BIAS = floats(2, 2, 5, 8), floats(8, 8, seed=3) / 3, floats(8, seed=4)
REAL = np.arange(5) < 3
WEIGHTS = {"zero": F(0), "half": F(0.5), "one": F(1), "two": F(2), "root": F(2**0.5), "tiny": F(1e-3), "far": F(-9)}
WEIGHTS |= {"hidden": F(-np.inf), "w": SQUARE, "u": SQUARE.T, "b": BIAS, "c": -BIAS, "filters": floats(8, 2, 3, 3)}
WEIGHTS |= {"spread": BIAS**2, "causal": np.tri(5, dtype=bool), "last": [-1], "second": [1], "rows": REAL[:, None]}
WEIGHTS |= {"three": F(3), "cubic": F(0.044715), "steep": F((2 / np.pi) ** 0.5)}
FEED = {"x": X, "k": floats(2, 2, 8, 5, seed=1), "v": floats(2, 2, 5, 8, seed=2), "real": REAL}
FEED["mask"] = np.finfo(F).min * F([[0, 1, 0, 0, 0], [1] * 5]).reshape(2, 1, 1, 5)
INPUTS = "float[2, 2, 5, 8] x, float[2, 2, 8, 5] k, float[2, 2, 5, 8] v, bool[5] real, float[2, 1, 1, 5] mask"

ERF = "d = Div(x, root) e = Erf(d) f = Add(e, one) "
NORM = (
    "m = ReduceMean(x, {0}) d = Sub(x, m) p = Pow(d, two) q = ReduceMean(p, {1}) e = Add(q, tiny) r = Sqrt(e) "
    "n = Div(d, r) s = Mul(n, b) y = Add(s, c)"
)
SCORES = "s = MatMul(x, k) t = Div(s, two) "
ENDING = " p = Softmax(a) y = MatMul(p, v)"
GUARDED = " p = Softmax(a) n = IsNaN(p) g = Where(n, zero, p) h = Where(real, g, zero) y = MatMul(h, v)"
FUSED = "attention"
CASES = {  # Each has its nodes, and how often it calls some operators.
    "gelu": (ERF + "g = Mul(x, f) y = Mul(g, half)", {"gelu": 1, "mul": 0}),
    "gelu with the half first": (ERF + "g = Mul(half, x) y = Mul(f, g)", {"gelu": 1, "mul": 0}),
    "gelu of another value": (ERF + "g = Mul(v, f) y = Mul(g, half)", {"gelu": 0}),
    "gelu by tanh": (
        "p = Pow(x, three) m = Mul(p, cubic) a = Add(x, m) s = Mul(a, steep) t = Tanh(s) f = Add(t, one) "
        "g = Mul(x, half) y = Mul(g, f)",
        {"gelu": 1, "mul": 0},
    ),
    "silu": ("s = Sigmoid(x) y = Mul(s, x)", {"silu": 1, "mul": 0}),
    "layer norm": (NORM.format("last", "last"), {"native_layer_norm": 1, "mul": 0, "addcmul": 0}),
    "layer norm of channels": (NORM.format("second", "second"), {"native_layer_norm": 1, "addcmul": 1}),
    "means of two axes": (NORM.format("last", "second"), {"native_layer_norm": 0}),
    "batch norm": ("n = Conv(x, filters, c) y = BatchNormalization(n, b, c, b, spread)", {"addcmul": 0}),
    "bias": ("p = MatMul(x, w) y = Add(b, p)", {"addmm": 1, "add": 0}),
    "bias of a fused operator": ("p = MatMul(x, w) y = com.microsoft.BiasGelu(p, b)", {"addmm": 1, "add": 0}),
    "product used twice": ("p = MatMul(x, w) g = com.microsoft.BiasGelu(p, b) y = Mul(g, p)", {"mm": 1, "add": 1}),
    "two products": ("p = MatMul(x, w) q = Add(p, b) r = MatMul(x, u) s = Add(r, c) y = Mul(q, s)", {"addmm": 1}),
    "attention": (SCORES + "a = Add(t, mask)" + ENDING, {FUSED: 1, "bmm": 0}),
    "scaled inputs": ("q = Mul(x, half) r = Mul(k, half) a = MatMul(q, r)" + ENDING, {FUSED: 1, "mul": 0}),
    "a finite fill": (SCORES + "a = Where(causal, t, far)" + ENDING, {FUSED: 0}),
    "scaled after its mask": ("s = MatMul(x, k) t = Add(s, mask) a = Div(t, two)" + ENDING, {FUSED: 0}),
    "softmax of queries": (SCORES + "p = Softmax<axis = 2>(t) y = MatMul(p, v)", {FUSED: 0}),
    "guarded": (SCORES + "r = Where(rows, t, hidden) a = Where(real, r, hidden)" + GUARDED, {"isnan": 0}),
    "zeroed only after the softmax": (SCORES + "a = Add(t, mask)" + GUARDED, {FUSED: 0}),
}


def parsed(nodes):
    return onnx.load_model_from_string(model(f"({INPUTS}) => (float[a, b, c, d] y) {{ {nodes} }}", **WEIGHTS))


def check(nodes, feed, counts, where, same_as=None):
    proto, expected = parsed(nodes), open_session(parsed(same_as or nodes)).run(None, feed)
    assert np.isfinite(expected[0]).all()
    assert_as_engine(proto, feed, expected, where)
    assert_capturable(proto, feed, expected)
    results(lowered := lower(proto, where), feed, where)
    with Calls() as calls:
        results(lowered, feed, where)
    calls.counts[FUSED] = sum(count for name, count in calls.counts.items() if "scaled_dot_product" in name)
    assert {name: calls.counts[name] for name in counts} == counts


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_groups(name, where):
    nodes, counts = CASES[name]
    check(nodes, FEED, counts, where)


MS = "com.microsoft."
INNER = MS + "BiasSoftmax<axis = 3, is_inner_broadcast = 1>"
HIDDEN = SCORES + "h = Where(real, t, hidden) "


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("nodes", "same_as", "fused"),
    [
        (HIDDEN + f"p = {INNER}(h, mask) y = MatMul(p, v)", HIDDEN + "a = Add(h, mask)" + ENDING, 1),
        (SCORES + f"y = {INNER}(t, mask)", SCORES + "a = Add(t, mask) y = Softmax(a)", 0),
        (f"y = {MS}BiasSoftmax<axis = 3, is_inner_broadcast = 0>(x, b)", "a = Add(x, b) y = Softmax(a)", 0),
        (f"y = {MS}GemmFastGelu(x, w, b)", f"p = MatMul(x, w) y = {MS}FastGelu(p, b)", 0),
        (f"y = {MS}BiasDropout(x, b, v, half)", "y = Sum(x, b, v)", 0),
        (f"y = {MS}BiasAdd(x, b, v)", "y = Sum(x, b, v)", 0),
        (
            f"y = {MS}BiasSplitGelu(x, b)",
            f"a = Add(x, b) p, q = Split<axis = 3, num_outputs = 2>(a) g = {MS}Gelu(q) y = Mul(p, g)",
            0,
        ),
    ],
)
def test_operators_that_the_engine_has_only_for_gpus(nodes, same_as, fused, where):
    check(nodes, FEED, {FUSED: fused}, where, same_as)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("nodes", "fused"),
    [
        ("m = Add(t, mask) a = Where(real, m, hidden)" + ENDING, 1),
        ("m = Add(t, mask) a = Where(real, m, hidden)" + GUARDED, 1),
        ("padding = Not(real) a = Where(padding, hidden, t)" + ENDING, 1),
        ("both = And(real, causal) a = Where(both, t, hidden)" + ENDING, 0),
    ],
)
def test_nan_in_hidden_keys_stays_hidden(nodes, fused, where):
    feed = FEED | {"k": np.where(REAL, FEED["k"], np.nan)}
    if "Add" in nodes:
        feed["mask"] = np.where(REAL, FEED["mask"], np.nan)
    check(SCORES + nodes, feed, {FUSED: fused}, where)
