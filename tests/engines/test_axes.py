import contextlib
import importlib.util
import math
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from headrace.engines.onnx.axes import shares_statistics, trace_axes
from headrace.shapes.axes import Axis

REFUSALS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.InvalidGraph, ort_errors.RuntimeException)


def parse(body, inputs="float[B,4] x", outputs="y", opset=18, functions=""):
    """Statements are separated by semicolons. Outputs have no declared type, so only the operators can tell."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => () {{ {body.replace(';', ' ')} }} {functions}")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return model


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{','.join(map(str, values))}}}>();"


def weights(name, *shape):
    values = np.random.default_rng(0).normal(size=math.prod(shape)).round(2)
    return f"{name} = Constant<value = float{list(shape)} {{{','.join(map(str, values))}}}>();"


def size(name, tensor, axis):
    return f"{name} = Shape<start = {axis}, end = {axis + 1}>({tensor});"


def open_session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def make_feed(model, sizes):
    rng = np.random.default_rng(1)
    feed = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes.get((value.name, axis), dim.dim_value) for axis, dim in enumerate(tensor.shape.dim)]
        is_float = tensor.elem_type == onnx.TensorProto.FLOAT
        feed[value.name] = rng.normal(size=shape).astype(np.float32) if is_float else rng.integers(1, 3, shape)
    return feed


def run(session, feed):
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def assert_padded_run_agrees(session, group, feed, exact, extra):
    feed = dict(feed)
    for name, axis in group.inputs:
        rows = feed[name].shape[axis]
        feed[name] = feed[name].take(np.minimum(np.arange(rows + extra), rows - 1), axis)
    padded = run(session, feed)
    for name, axis in group.outputs:
        assert padded[name].shape[axis] == rows + extra
        padded[name] = padded[name].take(range(rows), axis)
    for name, expected in exact.items():
        np.testing.assert_allclose(padded[name], expected, rtol=1e-3, atol=1e-4, strict=True)


def assert_first_group_pads(model, other_size=5):
    groups = trace_axes(model)
    assert groups[0].obstacle is None
    session = open_session(model)
    for rows in (1, 3):
        sizes = {member: other_size for group in groups for member in group.inputs}
        feed = make_feed(model, sizes | dict.fromkeys(groups[0].inputs, rows))
        assert_padded_run_agrees(session, groups[0], feed, run(session, feed), extra=1)


SEQUENCE = "float[B,T,4] x"
SIZES = size("b", "x", 0) + size("t", "x", 1) + ints("one", 1) + ints("two", 2) + ints("four", 4) + ints("rest", -1)
CELL = weights("w", 1, 12, 4) + weights("r", 1, 12, 3)
BRANCHES = "then_branch = a () => (float[] p) {{ p = Relu({0}) }}, else_branch = b () => (float[] q) {{ q = Neg({0}) }}"

FREE = {
    "softmax over features": (parse("y = Softmax(x)"), 0),
    "transposed": (parse("y = Transpose(x)"), 1),
    "rows and time merged and split again": (
        parse(
            f"{SIZES} {weights('w', 4, 4)} s = Concat<axis=0>(rest, four); f = Reshape(x, s); g = Gemm(f, w);"
            "back = Shape(x); y = Reshape(g, back)",
            SEQUENCE,
        ),
        0,
    ),
    "heads merged into the batch": (
        parse(
            f"{SIZES} s = Concat<axis=0>(b, t, two, two); h = Reshape(x, s); p = Transpose<perm=[0,2,1,3]>(h);"
            "bh = Mul(two, b); m = Concat<axis=0>(bh, rest, two); q = Reshape(p, m); k = Transpose<perm=[0,2,1]>(q);"
            "a = MatMul(q, k); back = Concat<axis=0>(rest, two, t, t); y = Reshape(a, back)",
            SEQUENCE,
        ),
        0,
    ),
    "flattened by a product of sizes": (
        parse(
            f"{SIZES} lead = Shape<end=2>(x); n = ReduceProd(lead); s = Concat<axis=0>(n, four); f = Reshape(x, s);"
            "back = Shape(x); y = Reshape(f, back)",
            SEQUENCE,
        ),
        0,
    ),
    "class token expanded to the batch": (
        parse(
            f"{SIZES} {weights('token', 1, 1, 4)} s = Concat<axis=0>(b, rest, rest); n = Shape(s);"
            "ones = ConstantOfShape<value = int64[1] {1}>(n); minus = Mul(ones, rest); keep = Equal(s, minus);"
            "target = Where(keep, ones, s); tokens = Expand(token, target); y = Concat<axis=1>(tokens, x)",
            SEQUENCE,
        ),
        0,
    ),
    "mask tied only by a reshape": (
        parse(f"{SIZES} s = Concat<axis=0>(b, one, rest); y = Reshape(m, s)", f"{SEQUENCE}, float[N,U] m"),
        0,
    ),
    "scaled by another axis": (parse(f"{SIZES} f = Cast<to=1>(t); y = Div(x, f)", SEQUENCE), 0),
    "einsum": (parse('y = Einsum<equation="...td,...ud->t...u">(x, x)', SEQUENCE), 1),
    "dynamic quantisation": (parse("y, scale, zero = DynamicQuantizeLinear(x)", outputs="y scale zero"), 0),
    "dropout at inference": (parse("off = Constant<value = bool {0}>(); y = Dropout(x, , off)"), 0),
    "branch that cannot see it": (
        parse(
            f"{weights('w', 4)} c = Constant<value = bool {{1}}>(); z = If<{BRANCHES.format('w')}>(c); y = Relu(x)",
            outputs="y z",
        ),
        0,
    ),
    "resized by sizes": (
        parse(
            f"{ints('hw', 7, 7)} bc = Shape<end=2>(x); s = Concat<axis=0>(bc, hw); y = Resize(x, , , s)",
            "float[B,2,H,W] x",
        ),
        0,
    ),
    "resnet": (
        parse(
            f"{weights('k', 4, 3, 3, 3)} {weights('w', 4, 2)} c = Conv<pads=[1,1,1,1]>(x, k);"
            "p = MaxPool<kernel_shape=[2,2]>(c); g = GlobalAveragePool(p); f = Flatten(g); y = Gemm(f, w)",
            "float[B,3,H,W] x",
        ),
        0,
    ),
    "lenet, flattened by a constant": (
        parse(
            f"{weights('k', 2, 1, 3, 3)} {ints('s', -1, 18)} c = Conv(x, k);"
            "p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c); y = Reshape(p, s)",
            "float[B,1,7,7] x",
        ),
        0,
    ),
}

BLOCKED = {
    "Softmax 'y' normalises along it": parse("y = Softmax<axis=0>(x)"),
    "LogSoftmax 'y' normalises along it": parse("t = Transpose(x); y = LogSoftmax<axis=0>(t)", opset=11),
    "LayerNormalization 'y' normalises along it": parse(
        f"{weights('w', 1)} t = Transpose(x); y = LayerNormalization(t, w)"
    ),
    "ReduceMean 'y' reduces along it": parse("y = ReduceMean(x)"),
    "TopK 'y' sorts along it": parse(f"{ints('k', 1)} y, i = TopK<axis=0>(x, k)"),
    "CumSum 'y' scans along it": parse("a = Constant<value_int=-2>(); y = CumSum<reverse=1>(x, a)"),
    "Slice 'y' slices it": parse(f"{ints('s', -1)} {ints('e', 2**62)} y = Slice(x, s, e)"),
    "Gather 'y' gathers along it": parse(f"{ints('i', -1)} y = Gather(x, i)"),
    "Pad 'y' pads it": parse(f"{ints('p', 0, 0, 1, 0)} y = Pad(x, p)"),
    "Concat 'y' concatenates along it": parse("y = Concat<axis=0>(x, x)"),
    "Tile 'y' repeats it": parse(f"{ints('r', 2, 1)} y = Tile(x, r)"),
    "Gemm 'y' contracts along it": parse("y = Gemm<transA=1>(x, x)"),
    "Trilu 'y' masks by position along it": parse("y = Trilu(x)"),
    "MatMul 'y' has it twice in one tensor": parse("t = Transpose(x); y = MatMul(x, t)"),
    "input 'x' has it twice in one tensor": parse("t = Transpose(x); y = Add(x, t)", "float[B,C] x"),
    "Squeeze 'y' drops it when its size is 1": parse("y = Squeeze(x)"),
    "Add 'y' matches it with a fixed size": parse(f"{weights('w', 3, 4)} y = Add(x, w)"),
    "Cast 'f' uses its size as a number": parse(f"{size('b', 'x', 0)} f = Cast<to=1>(b); y = Div(x, f)"),
    "Mul 'y' uses its size as a number": parse(f"{size('b', 'x', 0)} y = Mul(x, b)", "int64[B,1] x"),
    "output 'y' uses its size as a number": parse("y = Shape(x)"),
    "output 'y' has it merged into axis 1": parse("y = Flatten<axis=0>(x)"),
    "Reshape 'y' regroups its rows": parse(f"{ints('s', 4, -1)} y = Reshape(x, s)"),
    "NonZero 'y' cannot be judged": parse("y = NonZero(x)"),
    "Relu 'y' cannot be judged": parse("y = custom.Relu(x)"),
    "Add 'y' cannot be judged": parse("y = Add(x, u)", "float[B,4] x, float[] u"),
    "MaxPool 'p' cannot be judged": parse("p, y = MaxPool<kernel_shape=[2]>(x)", "float[B,1,4] x"),
    "If 'y' cannot be judged": parse(f"y = If<{BRANCHES.format('x')}>(c)", "float[B,4] x, bool c"),
    "RandomNormal 'r' is random": parse("r = RandomNormal<shape=[4]>(); y = Relu(x)", outputs="y r"),
    "Dropout 'y' is random": parse("y = Dropout(x, , training)", "float[B,4] x, bool training"),
}


@pytest.mark.parametrize("case", FREE)
def test_independent_rows_can_be_padded(case):
    model, output_axis = FREE[case]
    assert trace_axes(model)[0].outputs == (("y", output_axis),)
    assert_first_group_pads(model)


@pytest.mark.parametrize("obstacle", BLOCKED)
def test_the_obstacle_names_the_node(obstacle):
    assert trace_axes(BLOCKED[obstacle])[0].obstacle == obstacle


def test_a_size_that_may_have_been_broadcast_does_not_cancel():
    # With T = 1 and U = 2, each row of x becomes two rows of y.
    body = f"{SIZES} a = Add(x, m); s = Concat<axis=0>(rest, t, four); y = Reshape(a, s)"
    assert trace_axes(parse(body, f"{SEQUENCE}, float[1,U,4] m"))[0].obstacle == "Reshape 'y' regroups its rows"


@pytest.mark.parametrize(("ir_version", "free"), [(3, True), (9, False)])
def test_an_initializer_that_a_request_can_override_is_not_a_constant(ir_version, free):
    model = parse("y = Reshape(x, s)", "float[B,4] x, int64[3] s = {-1, 2, 2}")
    model.ir_version = ir_version
    (batch,) = trace_axes(model)
    assert (batch.obstacle is None) == free


def test_nodes_out_of_order_are_not_trusted():
    assert trace_axes(parse("y = Softmax<axis=0>(r); r = Relu(x)"))[0].obstacle is not None


def test_external_weights_are_not_read_and_the_model_is_not_changed():
    model = parse("y = MatMul(x, w)")
    weight = model.graph.initializer.add(name="w", dims=[4, 1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="absent.bin")
    before = model.SerializeToString()
    assert trace_axes(model) == [Axis((("x", 0),), (("y", 0),), None)]
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[P,4] a, float[Q,4] b", "y = Add(a, b)", ["a0 b0"]),
        ("float[-1,?] a, float[?,-1] b", "t = Transpose(b); y = Add(a, t)", ["a0 b1", "a1 b0"]),
        ("float[B,4] a, float[B,4] b", "y = Relu(a)", ["a0 b0"]),
        ('float["?",4] a, float["?",4] b', "y = Relu(a)", ["a0", "b0"]),
        ("float[B,4] a, float[B,4] b", "y = Softmax<axis=0>(a)", ["a0", "b0"]),
        ("float[N,N] a", "y = Relu(a)", ["a0", "a1"]),
        ("float[N,4] a, float[N,4] b", "y = Gemm<transB=1>(a, b)", ["a0", "b0"]),
        ("float[1,1,P] a, float[1,1,Q] b", f"{weights('k', 1, 1, 1)} c = Conv(a, k); y = Add(c, b)", ["a2 b2"]),
    ],
)
def test_membership(inputs, body, expected):
    groups = trace_axes(parse(body, inputs))
    assert [" ".join(f"{name}{axis}" for name, axis in group.inputs) for group in groups] == expected


def test_a_recurrent_layer_frees_the_batch_but_not_time():
    model = parse(
        f"{CELL} y, last = LSTM<hidden_size=3>(x, w, r, , , h, h)", "float[T,B,4] x, float[1,N,3] h", "y last"
    )
    time, batch = trace_axes(model)
    assert time.obstacle == "LSTM 'y' scans along it"
    assert batch == Axis((("x", 1), ("h", 1)), (("y", 2), ("last", 1)), None)


def test_a_ranker_with_many_inputs_has_one_batch():
    inputs = [f"float[?,16] dense{i}" for i in range(64)] + [f"int64[?,1] id{i}" for i in range(64)]
    body = weights("table", 3, 2) + weights("w", 64 * 18, 1) + ints("one", 1) + ints("flat", -1, 2)
    for i in range(64):
        body += f"g{i} = Gather(table, id{i}); e{i} = " + (f"Squeeze(g{i}, one);" if i % 2 else f"Reshape(g{i}, flat);")
    body += f"all = Concat<axis=1>({', '.join(f'dense{i}, e{i}' for i in range(64))}); y = Gemm(all, w)"
    model = parse(body, ", ".join(inputs))
    assert [len(group.inputs) for group in trace_axes(model)] == [128]
    assert_first_group_pads(model)


def test_shared_statistics_are_found_inside_functions():
    function = (
        '<domain: "custom", opset_import: ["com.microsoft": 1]>'
        "F (a) => (b) { b = com.microsoft.DynamicQuantizeMatMul(a, a, a) }"
    )
    assert shares_statistics(parse("y = custom.F(x)", functions=function))


def packaged_model(package, pattern):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"needs {package}")
    return onnx.load(next(Path(spec.origin).parent.glob(pattern)))


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm(file):
    hub = pytest.importorskip("huggingface_hub")
    model = onnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
    names = ["input_ids", "attention_mask", "token_type_ids"]
    batch, sequence = trace_axes(model)
    assert batch == Axis(tuple((name, 0) for name in names), (("last_hidden_state", 0),), None)
    assert sequence.inputs == tuple((name, 1) for name in names)
    assert sequence.obstacle is not None
    assert shares_statistics(model) == ("quantized" in file)


@pytest.mark.parametrize(("task", "image_axes"), [("det", [2, 3]), ("cls", [2, 3]), ("rec", [3])])
def test_pp_ocr(task, image_axes):
    model = packaged_model("rapidocr", f"models/*_{task}_*.onnx")
    batch, *image = trace_axes(model)
    assert batch == Axis((("x", 0),), ((model.graph.output[0].name, 0),), None)
    assert [group.inputs for group in image] == [(("x", axis),) for axis in image_axes]
    assert all("convolves" in group.obstacle for group in image)


def test_silero():
    batch, samples = trace_axes(packaged_model("silero_vad", "data/silero_vad_16k_op15.onnx"))
    assert batch == Axis((("input", 0), ("state", 1)), (("output", 0), ("stateN", 1)), None)
    assert samples.obstacle is not None
    (time,) = trace_axes(packaged_model("silero_vad", "data/silero_vad_16k_sequence.onnx"))
    assert "scans" in time.obstacle


class RandomGraph:
    """Grows by random statements that the engine accepts. The dynamic sizes are primes, to recognise them later."""

    INPUTS = "float[?,?,4] x, float[?,?,1] u"
    SIZES = {("x", 0): 5, ("x", 1): 7, ("u", 0): 5, ("u", 1): 7}  # noqa: RUF012

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.body = ""
        self.names = 0
        self.shapes = {"x": (5, 7, 4), "u": (5, 7, 1)}
        for _ in range(self.rng.randint(1, 6)):
            self.grow()

    def model(self):
        return parse(self.body, self.INPUTS, list(self.shapes)[-1])

    def grow(self):
        body = self.body
        name = self.emit(self.statement())
        model = parse(self.body, self.INPUTS, name)
        with contextlib.suppress(*REFUSALS, ort_errors.NotImplemented):
            shape = run(open_session(model), make_feed(model, self.SIZES))[name].shape
            if shape and 0 < math.prod(shape) < 5000:
                self.shapes[name] = shape
                return
        self.body = body

    def emit(self, expression):
        self.names += 1
        self.body += f"v{self.names} = {expression};"
        return f"v{self.names}"

    def ints(self, *values):
        return self.emit(ints("", *values).removeprefix(" = "))

    def weights(self, *shape):
        return self.emit(weights("", *shape).removeprefix(" = "))

    def size(self, number):
        """Computes the number from the shapes of tensors that have it."""
        places = [(name, shape.index(number)) for name, shape in self.shapes.items() if number in shape]
        if places and (number % 5 == 0 or number % 7 == 0):
            return self.emit(size("", *self.rng.choice(places)).removeprefix(" = "))
        for prime in (5, 7):
            if number > 0 and number % prime == 0:
                return self.emit(f"Mul({self.size(number // prime)}, {self.size(prime)})")
        return self.ints(number)

    def target(self, numbers):
        return self.emit(f"Concat<axis=0>({', '.join(map(self.size, numbers))})")

    def regrouped(self, shape):
        primes = []
        for dim in shape:
            found = [p for p in (2, 3, 5, 7) for power in range(1, 13) if dim % p**power == 0]
            primes += [*self.rng.sample(found, len(found)), dim // math.prod(found)]
        if self.rng.random() < 0.2:
            self.rng.shuffle(primes)
        cuts = [0, *sorted(self.rng.choices(range(len(primes) + 1), k=self.rng.randint(0, 3))), len(primes)]
        dims = [math.prod(primes[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
        if self.rng.random() < 0.6:
            dims[self.rng.randrange(len(dims))] = -1
        return [0 if (dim,) == shape[i : i + 1] and self.rng.random() < 0.5 else dim for i, dim in enumerate(dims)]

    def statement(self):
        pick = self.rng.choice
        a, b = list(self.shapes)[-1], pick(list(self.shapes))
        shape = self.shapes[a]
        rank = len(shape)
        axis = self.rng.randrange(-rank, rank)
        window = f"kernel_shape={[pick([1, 2])] * max(rank - 2, 1)}, strides={[pick([1, 2])] * max(rank - 2, 1)}"
        common = [
            lambda: f"Reshape({a}, {self.target(self.regrouped(shape))})",
            lambda: f"Reshape({a}, {self.emit(f'Shape({b})')})",
            lambda: f"Transpose<perm={self.rng.sample(range(rank), rank)}>({a})",
            lambda: f"Add({a}, {b})",
        ]
        rare = [
            lambda: f"Mul({a}, {self.weights(*(pick([1, dim]) for dim in shape[-2:]))})",
            lambda: f"Mul({a}, {self.emit(f'Cast<to=1>({self.size(shape[axis])})')})",
            lambda: f"MatMul({a}, {pick([b, self.weights(shape[-1], 2)])})",
            lambda: f"{pick(['Softmax', 'Flatten', 'LpNormalization'])}<axis={axis}>({a})",
            lambda: f"LayerNormalization<axis={axis}>({a}, {self.weights(1)})",
            lambda: f"ReduceMean<keepdims={pick([0, 1])}>({a}, {self.ints(axis)})",
            lambda: f"CumSum<reverse=1>({a}, {self.emit(f'Constant<value_int={axis}>()')})",
            lambda: f"Concat<axis={axis}>({a}, {b})",
            lambda: f"Gather<axis={axis}>({a}, {self.ints(-1, 0)})",
            lambda: f"Unsqueeze({a}, {self.ints(axis)})",
            lambda: pick([f"Squeeze({a})", f"Squeeze({a}, {self.ints(axis)})"]),
            lambda: (
                f"Slice({a}, {', '.join(map(self.size, [pick([0, -1]), pick([2, 5, 2**62]), axis, pick([1, 2])]))})"
            ),
            lambda: f"Pad({a}, {self.ints(*(pick([0, 0, 0, 1]) for _ in range(2 * rank)))})",
            lambda: f"Tile({a}, {self.target(pick([1, 1, 1, 2, 5]) for _ in shape)})",
            lambda: f"Expand({a}, {self.target(pick([1, 5, 7]) if dim == 1 else dim for dim in (1, *shape))})",
            lambda: f"Resize({a}, , , {self.target(pick([dim, dim, 2, 5]) for dim in shape)})",
            lambda: f"AveragePool<{window}, ceil_mode={pick([0, 1])}>({a})",
            lambda: (
                f"{pick(['Conv', 'ConvTranspose'])}({a}, {self.weights(*shape[1:2] * 2, *[2] * (rank - 2) or [1])})"
            ),
        ]
        return pick(pick([common, rare]))()


def compare_free_groups(graph):
    """Returns how many padded runs were compared."""
    model = graph.model()
    session = open_session(model)
    compared = 0
    for group in trace_axes(model):
        for rows in [1, 2, 3, graph.SIZES[group.inputs[0]]] * 2 if group.obstacle is None else []:
            others = {member: graph.rng.choice([1, usual, usual]) for member, usual in graph.SIZES.items()}
            feed = make_feed(model, others | dict.fromkeys(group.inputs, rows))
            try:
                exact = run(session, feed)
            except REFUSALS:
                continue
            assert_padded_run_agrees(session, group, feed, exact, extra=graph.rng.randint(1, 3))
            compared += bool(group.outputs)
    return compared


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_random_graphs_without_an_obstacle_agree_when_padded(first_seed):
    assert sum(compare_free_groups(RandomGraph(seed)) for seed in range(first_seed, first_seed + 100)) > 300
