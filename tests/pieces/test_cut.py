"""Where a model is cut, and where it is not."""

import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from benchmarks.workloads import minilm, silero
from headrace.buckets.verify import Reference
from headrace.models.onnx import screen
from headrace.models.onnx.cut import Piece, cut, needs_cut
from headrace.models.onnx.specialise import specialise
from tests.models import assert_same, open_session, plain
from tests.pieces import cases
from tests.pieces.cases import made, rows
from tests.specialise import oracle
from tests.watched import cpu_devices, open_device


def outline(block):
    return [step.kind.name if isinstance(step, Piece) else list(map(outline, step.blocks)) for step in block.steps]


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (cases.DETECTOR, ["CAPTURED", "EAGER"]),
        (cases.SPEECH, ["CAPTURED", "HOST", "CAPTURED"]),
        (cases.BRANCH, ["CAPTURED", [["CAPTURED"], ["CAPTURED"]], "CAPTURED"]),
        (cases.COUNTED_LOOP, ["CAPTURED", [["CAPTURED"]]]),
        (cases.TWO_STAGES, ["CAPTURED", "EAGER", "CAPTURED", "EAGER"]),
        (cases.NESTED, [[["CAPTURED", [["CAPTURED"], []]]]]),
    ],
    ids=["detector", "speech", "branch", "loop", "two stages", "nested"],
)
def test_the_pieces_of_a_model(source, steps):
    assert outline(cut(source).main) == steps


def test_sizes_that_are_needed_at_one_point_come_down_together():
    found = cut(
        made(
            """(float[n, 8] x) => (float[a, b] y) {
                h = MatMul(x, w)  high = ReduceMax<keepdims = 0>(h)  a = Cast<to = 7>(high)  down = Range(i0, a, i1)
                low = ReduceL2<keepdims = 0>(h)  b = Cast<to = 7>(low)  across = Range(i0, b, i1)
                column = Unsqueeze(down, second)  grid = Add(column, across)  y = Cast<to = 1>(grid)
            }"""
        )
    )
    first, second = found.main.steps
    assert set(first.outputs) == set(second.sizes) == {"a", "b"} and not second.inputs


@pytest.mark.parametrize("path", [silero, minilm], ids=["an If on a guard", "no obstacle"])
def test_a_model_that_needs_no_cut_is_not_read_again(cpu, monkeypatch, path):
    assert not needs_cut(ir.load(path()))
    monkeypatch.setattr("headrace.models.onnx.cut.cut", None)
    with open_session(path(), cpu) as session:
        assert "cut" not in session.explain() and not session.router.reads_between_pieces


def test_a_cut_that_would_leave_nothing_to_capture_is_not_made(cpu):
    with open_session(made("(float[n] x) => (int64[1, k] y) { r = Relu(x)  y = NonZero(r) }"), cpu) as session:
        assert "not cut into pieces" in session.explain()


def test_an_operator_that_the_gpu_lacks_gets_a_piece_of_its_own():
    text = "(float[n, 8] x) => (float[n, 8] y) {{ h = MatMul(x, w)  {}  y = MatMul(up, v) }}"
    as_run = made(text.format("down = MemcpyToHost(h)  s = Sin(down)  a = Atan(s)  up = MemcpyFromHost(a)"))
    on_cpu = screen.made_on_the_cpu(ir.from_proto(onnx.load_from_string(as_run)))
    source = made(text.format("s = Sin(h)  a = Atan(s)  up = Identity(a)"))
    assert on_cpu == {"s", "a"} and cut(source) is None
    assert outline(cut(source, on_cpu).main) == ["CAPTURED", "EAGER", "CAPTURED"]


@pytest.mark.gpu
def test_the_pieces_around_such_an_operator_replay():
    source = made(
        "(float[8, 8] x) => (float[8, 8] y) { h = MatMul(x, w)  d = Det(h)  s = Mul(x, d)  y = MatMul(s, v) }"
    )
    with open_session(source, open_device("cuda")) as session:
        session.warmup(rows(8))
        assert_same(session.run(rows(8, 1)), plain(source)(rows(8, 1)), 1e-3)
        assert session.stats()["replays"] == 1 and "on the CPU" in session.explain()


@pytest.mark.parametrize(("flipped", "replays"), [(2, 1), (20, 0)])
def test_a_pieces_check_lets_only_a_few_labels_flip(cpu, monkeypatch, flipped, replays):
    source = made(
        """(float[n, 8] x) => (int64[k] y) {
            h = MatMul(x, w)  best = ReduceMax<keepdims = 0>(h, second)  label = ArgMax<axis = 1, keepdims = 0>(h)
            good = Greater(best, one)  y = Compress(label, good)
        }"""
    )
    run = Reference._run

    def with_other_ties(*arguments):
        results = run(*arguments)
        results["label"][:flipped] += 1
        return results

    monkeypatch.setattr(Reference, "_run", with_other_ties)
    with open_session(source, cpu) as session:
        session.warmup(rows(400))
        assert_same(session.run(rows(400)), plain(source)(rows(400)))
        assert session.stats()["replays"] == replays


def test_two_branches_may_use_the_same_names(cpu):
    source = made(
        """(float[n, 8] x) => (float[n, 8] y, float k) {
            h = MatMul(x, w)  total = ReduceSum<keepdims = 0>(x)  c = Greater(total, zero)
            y, k = If<
                then_branch = a () => (float[n, 8] p, float r) { p = MatMul(h, w)  r = Constant<value_float = 1.0>() },
                else_branch = b () => (float[n, 8] p, float r) { p = MatMul(h, v)  r = Constant<value_float = 2.0>() }
            >(c)
        }"""
    )
    with open_session(source, cpu) as session:
        session.warmup(*(feeds := [rows(3), rows(3, scale=-1)]))
        for feed in feeds:
            assert_same(session.run(feed), plain(source)(feed))
        assert session.stats()["replays"] == 2


def test_weights_in_a_file_beside_the_model_reach_the_pieces(cpu, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(cases.TWO_STAGES), path, save_as_external_data=True, size_threshold=100)
    with open_session(path, cpu) as session:
        session.warmup(rows(12))
        assert_same(session.run(rows(12)), plain(cases.TWO_STAGES)(rows(12)))
        for file in tmp_path.iterdir():
            file.unlink()
        assert_same(session.run(rows(12)), plain(cases.TWO_STAGES)(rows(12)))
        assert len(session.router.backend.run(rows(12), ["y"])) == 1 and session.stats()["replays"] == 2


SELECT = "inside = Greater(x, zero)  places = NonZero(inside)  at = Transpose(places)  picked = GatherND(x, at)"


def selecting(body, scatter="ScatterND"):
    text = f"(float[n, 8] x) => (float[n, 8] y) {{ {SELECT}  {body}  y = {scatter}(x, at, new) }}"
    return onnx.load_from_string(made(text))


@pytest.mark.parametrize(
    "body",
    [
        "new = Log(picked)",
        "root = Sqrt(picked)  i = Cast<to = 7>(root)  row = Gather(w, i)  new = ReduceMax<keepdims = 0>(row, second)",
        "up = Ceil(picked)  i = Cast<to = 7>(up)  quotient = Div(i1, i)  new = Cast<to = 1>(quotient)",
    ],
    ids=["elementwise", "an index", "a divisor"],
)
def test_selected_rows_need_no_size_whichever_are_selected(body):
    model = selecting(body)
    bucket, original = oracle.Bucket(model, {"x": (4, 8)}, [("x", 0)]), oracle.open_session(model)
    assert not {"NonZero", "GatherND"} & {node.op_type for node in bucket.specialised.model.graph}
    for count in (1, 3, 4):
        x = rows(count, count)["x"]
        for feed in ({"x": x}, {"x": abs(x)}, {"x": -abs(x)}, {"x": x * 0}):
            oracle.assert_same(bucket.run(feed), oracle.run(original, feed))


@pytest.mark.parametrize(
    ("body", "scatter"),
    [
        ("new = Softmax(picked)", "ScatterND"),
        ("new = CumSum(picked, i0)", "ScatterND"),
        ("count = Size(picked)  c = Cast<to = 1>(count)  new = Div(picked, c)", "ScatterND"),
        ("count = Size(picked)  order = Range(i0, count, i1)  new = Cast<to = 1>(order)", "ScatterND"),
        ("new = Neg(picked)", 'ScatterND<reduction = "add">'),
    ],
    ids=["mixes rows", "scans", "counts", "numbers them", "adds up"],
)
def test_rows_that_depend_on_each_other_keep_their_selection(cpu, body, scatter):
    model = selecting(body, scatter)
    assert "NonZero" in {node.op_type for node in specialise(ir.from_proto(model), {"x": (4, 8)}).model.graph}


def random_model(seed):
    """A line of steps on rows of eight, any of which may change their number or hold further steps."""
    pick, names = random.Random(seed), (f"t{number}" for number in range(10**6))

    def steps(x, count, depth):
        text = ""
        for _ in range(count):
            a, b, c, d, y = (next(names) for _ in range(5))
            kind = pick.choice(["dense", "dense", "mix", "count", "select", "repeat", *["if", "loop"] * (depth < 2)])
            if kind == "dense":
                text += f" {a} = MatMul({x}, {pick.choice('wv')})  {y} = Tanh({a})"
            elif kind == "mix":
                text += f" {a} = ReduceSum({pick.choice([x, 'x'])}, first)  {b} = Sin({a})  {y} = Add({x}, {b})"
            elif kind == "count":
                text += f" {a} = Size({pick.choice([x, 'x'])})  {b} = Cast<to = 1>({a})  {c} = Cos({b})"
                text += f" {y} = Add({x}, {c})"
            elif kind == "select":
                text += f" {a} = ReduceSum<keepdims = 0>({x}, second)  {b} = Greater({a}, zero)"
                text += f" {c} = Compress<axis = 0>({x}, {b})  {y} = Concat<axis = 0>({c}, w)"
            elif kind == "repeat":
                text += f" {a} = ReduceMax({x})  {b} = Greater({a}, half)  {c} = Where({b}, twice, once)"
                text += f" {d} = ReduceMax<keepdims = 0>({c}, first)  {y} = Tile({x}, {d})"
            elif kind == "if":
                (p, p_out), (q, q_out) = (steps(x, pick.randint(1, 2), depth + 1) for _ in range(2))
                text += f""" {a} = ReduceSum<keepdims = 0>({x})  {b} = Greater({a}, zero)
                    {y} = If<then_branch = {c} () => (float[?, 8] {p_out}) {{ {p} }},
                             else_branch = {d} () => (float[?, 8] {q_out}) {{ {q} }}>({b})"""
            else:
                body, out = steps(c, pick.randint(1, 2), depth + 1)
                text += f""" {y} = Loop<body = g (int64 {a}, bool {b}, float[?, 8] {c}) => (bool {d}, float[?, 8] {out})
                    {{ {d} = Identity({b}) {body} }}>(two, "", {x})"""
            x = y
        return text, x

    text, y = steps("x", 4, 0)
    constants = {"two": np.int64(2), "twice": np.int64([[2, 1]]), "once": np.int64([[1, 1]])}
    return made(f"(float[n, 8] x) => (float[m, 8] {y}) {{ {text} }}", **constants)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_gives_the_engines_answer(seed):
    source, (device,) = random_model(seed), cpu_devices(order="seeded", seed=seed)
    engine, feeds = plain(source), [rows(3 + number % 2, number) for number in range(4)]
    with open_session(source, device) as session:
        session.warmup(*feeds[:2])
        for feed in feeds:
            assert_same(session.run(feed), engine(feed), 1e-3)
        assert "model whole" not in session.explain() and "could not be cut" not in session.explain()
