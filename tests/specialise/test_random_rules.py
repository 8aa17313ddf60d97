"""Every operator that has a rule, between seeded random steps that change what its padding holds and where it lies."""

import random

import onnx
import pytest

from headrace.models.onnx.specialise import Unsupported
from headrace.models.onnx.specialise.rules import RULES
from tests.specialise.oracle import floats, ints, make_feed, named_shapes, open_session, parse, run, sweep, weights
from tests.specialise.rule_cases import IMAGE, MS, QUANTIZED, SEQUENCE, case
from tests.specialise.test_rules import CASES, SAMPLE, prepared

UNARY = """Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Dropout Elu Erf Gelu HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Log Mish Reciprocal Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Swish Tan Tanh
    ThresholdedRelu com.microsoft.Gelu"""
BINARY = "CastLike Equal GreaterOrEqual Less LessOrEqual Max Mean Pow PRelu Sum"
BYTES = "k = Constant<value = uint8[4,2] {1,200,30,4,250,6,7,99}>();"
FEATURES = "float[B,2] x"
MORE = {
    **{op: case(f"f = Softmax<axis=2>(x); y = {op}(f)", SEQUENCE, opset=24) for op in UNARY.split()},
    **{op: case(f"f = Exp(x); y = {op}(f, u)", "float[B,T] x, float[T] u") for op in BINARY.split()},
    **{op: case(f"f = Not(u); y = {op}(x, f)", "bool[B,T] x, bool[T] u") for op in ["And", "Or", "Xor"]},
    **{
        op: case(f"f = BitwiseNot(x); y = {op}(f, u)", "uint32[B,T] x, uint32[T] u")
        for op in ["BitwiseAnd", "BitwiseOr", "BitwiseXor", 'BitShift<direction="RIGHT">']
    },
    **{
        op: case(f"{QUANTIZED} a = {MS}{op}(q, s, z, {rest}); y = {MS}DequantizeLinear(a, s, z)", inputs)
        for op, rest, inputs in [
            ("QLinearSigmoid", "s, z", IMAGE),
            ("QLinearLeakyRelu", "s, z", IMAGE),
            ("QLinearMul", "q, s, z, s, z", IMAGE),
            ("QLinearSoftmax<axis=-1, opset=13>", "s, z", SEQUENCE),
            ("QLinearGlobalAveragePool<channels_last=0>", "s, z", "float[B,2,2,2] x"),
        ]
    },
    "Acosh": case("f = Cosh(x); g = Add(f, f); y = Acosh(g)"),
    "Clip": case("low = Constant<value_float=0.5>(); y = Clip(x, low)"),
    "CumProd": case("y = CumProd<reverse=1>(x, s1)", opset=26),
    "Det": case("y = Det(x)", "float[B,2,2] x"),
    "Col2Im": case(f"{ints('image', 2, 3)} {ints('block', 2, 2)} y = Col2Im(x, image, block)", "float[B,4,2] x"),
    "DeformConv": case(
        f"{weights('k', 1, 1, 1, 1)} y = DeformConv(x, k, u)", "float[B,1,2,2] x, float[B,2,2,2] u", opset=22
    ),
    "Upsample": case(f"{floats('f', 1, 1, 2, 2)} y = Upsample(x, f)", IMAGE, opset=9),
    "SequenceLength": case("q = SequenceConstruct(x, x); l = SequenceLength(q); m = Sub(l, s1); y = SequenceAt(q, m)"),
    "LinearClassifier": case(
        "y, p = ai.onnx.ml.LinearClassifier<coefficients=[1.0,2.0,3.0,-4.0], intercepts=[0.1,0.2],"
        "classlabels_ints=[4,5]>(x)",
        FEATURES,
        "y p",
    ),
    "QLinearWhere": case(
        f"{QUANTIZED} r = {MS}QuantizeLinear(u, s, z); c = Less(x, u); y = {MS}QLinearWhere(c, q, s, z, r, s, z, s, z)",
        "float[B,T] x, float[B,T] u",
    ),
    "QGemm": case(f"{QUANTIZED} {BYTES} y = {MS}QGemm(q, s, z, k, s, z)", "float[B,4] x"),
    "MatMulIntegerToFloat": case(f"{QUANTIZED} {BYTES} y = {MS}MatMulIntegerToFloat(q, k, s, s, z, z)", SEQUENCE),
    "GatherBlockQuantized": case(
        f"k = Constant<value = uint8[3,16] {{{','.join(map(str, range(48)))}}}>(); {weights('f', 3, 1)}"
        f"y = {MS}GatherBlockQuantized<bits=8, block_size=16>(k, x, f)",
        "int64[B,T] x",
    ),
}
ALL = CASES | MORE
NO_SHAPES = {
    "LinearRegressor": case("y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0], intercepts=[0.1]>(x)", FEATURES),
    "Normalizer": case('y = ai.onnx.ml.Normalizer<norm="L2">(x)', FEATURES),
    "Scaler": case("y = ai.onnx.ml.Scaler<offset=[1.0,2.0], scale=[3.0,4.0]>(x)", FEATURES),
}
"""ONNX infers no shapes for these, which their rule needs."""
WITH_A_CACHE = {"com.microsoft.GroupQueryAttention"}
"""Their lengths must agree with their inputs, so test_cached.py has them."""
NOT_ON_THE_CPU = {"com.microsoft.BiasAdd", "com.microsoft.BiasSoftmax"}

POINTWISE = ["{y} = Relu({x})", "{y} = Cos({x})", "{y} = Neg({x})"]
KEEP_THE_SHAPE = [
    *POINTWISE,
    "{y} = Softmax<axis={axis}>({x})",
    "{y}a = Constant<value_int={axis}>(); {y} = CumSum<reverse=1>({x}, {y}a)",
    "{y}m = ReduceMean({x}); {y} = Add({x}, {y}m)",
    "{y}s = Shape({x}); {y}f = Flatten<axis={axis}>({x}); {y}p = Softmax({y}f); {y} = Reshape({y}p, {y}s)",
]
LAST = ["{y} = ReduceSum({x})", "{y} = Flatten<axis=0>({x})", "{y} = Concat<axis={axis}>({x}, {x})"]


def surrounded(model, rng):
    """A copy with random steps after each float input and output."""
    opset, graph = model.opset_import[0].version, (model := onnx.ModelProto.FromString(model.SerializeToString())).graph
    feed = make_feed(model, named_shapes(model, SAMPLE))
    results = run(open_session(model), feed)

    def steps(name, array, ends):
        """Their nodes, and the name of their result. Older opsets spell all but the pointwise ones otherwise."""
        is_plain = array.dtype == "float32" and array.ndim and array.size
        choices = [POINTWISE] if opset < 13 else [*[KEEP_THE_SHAPE] * rng.randint(1, 2), *ends]
        body = ""
        for each in choices if is_plain else ():
            body += rng.choice(each).format(x=name, y=(name := f"{name}_"), axis=rng.randrange(array.ndim)) + ";"
        return list(parse(body).graph.node), name

    before, after, renamed = [], [], {}
    for name, array in feed.items():
        nodes, renamed[name] = steps(name, array, [])
        before += nodes
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for output in graph.output:
        nodes, output.name = steps(output.name, results[output.name], [LAST])
        after += nodes
    graph.CopyFrom(onnx.helper.make_graph([*before, *graph.node, *after], "g", graph.input, graph.output))
    return model


@pytest.mark.parametrize("name", ALL)
def test_a_rule_holds_between_random_steps(name):
    for seed in range(3):
        model = surrounded(ALL[name], random.Random(f"{name} {seed}"))
        served, _ = sweep(model, *prepared(model), [0, 1 + seed % 2])
        assert len(served) > 2, seed


@pytest.mark.parametrize("name", NO_SHAPES)
def test_an_operator_whose_shapes_are_not_known_is_named(name):
    with pytest.raises(Unsupported, match=f"{name} 'y' has outputs whose shapes are not known"):
        prepared(NO_SHAPES[name])


def test_every_rule_is_tried():
    nodes = [node for model in (ALL | NO_SHAPES).values() for node in model.graph.node]
    tried = {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes}
    assert RULES.keys() - tried == WITH_A_CACHE | NOT_ON_THE_CPU
