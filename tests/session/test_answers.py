"""Ordinary models and inputs that could get a wrong answer with no error."""

import dataclasses
import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import headrace as hr
from headrace.backends.ort.backend import OrtBackend
from headrace.backends.ort.instance import OrtInstance
from headrace.buckets import capture
from headrace.models.onnx.suit import suit
from tests.models import GEMM, assert_same, counted, floats, model, open_session, plain
from tests.watched import open_device

ONE, TWO = np.int64([1]), np.int64([2])


def assert_answers(session, source, feeds, device=None):
    expected = plain(source, device)
    for feed in feeds:
        assert_same(session.run(feed), expected(feed))


@pytest.mark.parametrize("staging", ["copied", "mapped"])
@pytest.mark.parametrize(("kind", "first"), [("bool", True), ("int64", -1), ("float", np.nan)])
def test_an_output_that_is_an_input_follows_it(device, kind, first, staging):
    source = model(f"(float[4] x, {kind}[4] m) => (float[4] y, {kind}[4] m, float[4] w) {{ y = Relu(x) }}", w=floats(4))
    dtype = {"float": np.float32}.get(kind, kind)
    with open_session(source, device, staging=staging) as session:
        session.warmup({"x": floats(4), "m": np.full(4, first, dtype)})
        assert_answers(session, source, [{"x": floats(4), "m": np.full(4, value, dtype)} for value in (0, 1)])
        assert session.stats()["replays"] == 2


def test_a_graph_that_leaves_an_output_unwritten_does_not_serve(monkeypatch):
    monkeypatch.setattr("headrace.backends.ort.backend.suit", lambda model: {})
    source = model("(float[4] x, bool[4] m) => (float[4] y, bool[4] m) { y = Relu(x) }")
    with open_session(source, open_device("late")) as session:
        session.warmup({"x": floats(4), "m": np.ones(4, bool)})
        assert_answers(session, source, [{"x": floats(4), "m": np.zeros(4, bool)}])
        assert "another result for 'm'" in session.explain()


def test_a_first_request_that_ends_in_padding_proves_no_mask(device, tmp_path):
    source = model(
        """(int64[b, s] ids, int64[b, s] mask) => (float[b, 4] y) {
            e = Gather(table, ids)  t = Transpose<perm = [0, 2, 1]>(e)  c = Conv<pads = [1, 1]>(t, w)
            f = Cast<to = 1>(mask)  m = Unsqueeze(f, one)  h = Mul(c, m)  y = ReduceSum<keepdims = 0>(h, two)
        }""",
        table=floats(50, 4),
        w=floats(4, 4, 3),
        one=ONE,
        two=TWO,
    )

    def feed(ids):
        return {"ids": np.int64([ids]), "mask": np.int64([np.array(ids) > 0])}

    for _ in ("first start", "from the cache"):
        with open_session(source, device, buckets={"s": [16, 32]}, cache_dir=tmp_path) as session:
            session.warmup(feed([5, 6, 7] + [0] * 9))
            assert_answers(session, source, [feed([5, 6, 7, 8, 9])], device)


@pytest.mark.parametrize(
    ("kind", "last"),
    [("float", "Where(m, l, low)"), ("bool", "Greater(l, zero)"), ("float", "Sign(l)")],
    ids=["sentinel", "label", "saturated"],
)
def test_no_kind_of_output_makes_a_wrong_padding_agree(device, kind, last):
    source = model(
        f"""(float[b, s, 1] x, int64[b, s] mask) => ({kind}[b, s] y) {{
            mean = ReduceMean(x, one)  c = Sub(x, mean)  l = MatMul(c, w)  m = Cast<to = 9>(mask)  y = {last}
        }}""",
        one=ONE,
        w=np.float32([1]),
        low=np.float32(-1e9),
        zero=np.float32(0),
    )

    def feed(x, lengths):
        x = np.float32([x] * len(lengths))[..., None]
        return {"x": x, "mask": np.int64(np.arange(x.shape[1]) < np.array(lengths)[:, None])}

    with open_session(source, device, buckets={"s": [16]}) as session:
        session.warmup(feed([1000, -1000] * 6 + [5000, -5000], [14, 3]))
        assert_answers(session, source, [feed([1, 2, 4, 5, 7], [5, 5])], device)


def attention_feed(total):
    past = {name: floats(1, 1, 8, 16) for name in ("past_k", "past_v")}
    lengths = {"n": np.int32([total - 1]), "total": np.array(total, np.int32)}
    return {"q": floats(1, 1, 32), "k": floats(1, 1, 16), "v": floats(1, 1, 16), **past, **lengths}


SIZED_BY_VALUES = {
    "SequenceAt": (
        "(float[n, 6] x, int64 k) => (float[?, ?] y) { s = SplitToSequence<axis = 1>(x, parts) y = SequenceAt(s, k) }",
        [{"x": floats(2, 6), "k": np.array(k)} for k in (0, 2)],
    ),
    "SequenceErase": (
        """(float[n, 6] x, int64 k) => (float[?, ?] y) {
            s = SplitToSequence<axis = 1>(x, parts)  t = SequenceErase(s, k)  y = ConcatFromSequence<axis = 1>(t)
        }""",
        [{"x": floats(2, 6), "k": np.array(k)} for k in (0, 2)],
    ),
    "GroupQueryAttention": (
        """(float[1, 1, 32] q, float[1, 1, 16] k, float[1, 1, 16] v, float[1, 1, p, 16] past_k,
            float[1, 1, p, 16] past_v, int32[1] n, int32 total) => (float[1, 1, 32] y) {
            y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                q, k, v, past_k, past_v, n, total)
        }""",
        [attention_feed(4), attention_feed(9)],
    ),
    "DynamicTimeWarping": (
        "(float[n, m] x) => (int32[2, ?] y) { y = com.microsoft.DynamicTimeWarping(x) }",
        [{"x": 1 - np.eye(4, dtype=np.float32)}, {"x": np.float32([[-9] * 4] + [[9, 9, 9, -9]] * 3)}],
    ),
}


@pytest.mark.parametrize("name", SIZED_BY_VALUES)
def test_only_operators_that_are_known_to_be_safe_are_captured(name):
    graph, feeds = SIZED_BY_VALUES[name]
    source = model(graph, parts=np.int64([2, 2, 1, 1]))
    with open_session(source, open_device("late"), buckets=None) as session:
        session.warmup(feeds[0])
        assert counted(session, lambda: assert_answers(session, source, feeds[1:]))["replays"] == 0


def test_an_input_that_the_engine_reads_on_the_host_is_padded_like_the_others(device, monkeypatch):
    source = model(
        """(float[n, 4, 12] x, int32[n] lengths) => (float[1, n, 8] y) {
            c = Conv(x, k)  t = Transpose<perm = [2, 0, 1]>(c)  all, y = LSTM<hidden_size = 8>(t, w, r, "", lengths)
        }""",
        k=floats(4, 4, 3),
        w=floats(1, 32, 4),
        r=floats(1, 32, 8),
    )
    if device.driver.is_host:  # as a GPU would have it
        read = OrtBackend._read_traits
        traits = {"capture_obstacle": "it is read on the host", "replans": True}
        monkeypatch.setattr(OrtBackend, "_read_traits", lambda *given: dataclasses.replace(read(*given), **traits))
        on_host = {"host_inputs": frozenset(["lengths"]), "obstacle": traits["capture_obstacle"]}
        monkeypatch.setattr(OrtInstance, "find_host_values", lambda instance, _: vars(instance).update(on_host))
    feeds = [{"x": floats(n, 4, 12), "lengths": np.arange(1, n + 1, dtype=np.int32)} for n in (2, 5)]
    with open_session(source, device, buckets={"n": [2, 6]}) as session:
        session.warmup(*feeds)
        assert_answers(session, source, feeds, device)
        assert session.stats()["padded"] == 1


@pytest.mark.gpu
def test_a_value_that_the_engine_rejects_is_an_error_on_every_route():
    source = model("(float[4, 16] x, int32[1, 4] p) => (float[1, 4, 16] y) { y = com.microsoft.RestorePadding(x, p) }")
    good, bad = ({"x": floats(4, 16), "p": np.int32([[0, 1, 2, last]])} for last in (3, 4))
    with open_session(source, open_device("cuda")) as session:
        session.warmup(good)
        with pytest.raises(hr.EngineError, match="token_offset"):
            session.run(bad)
        assert_same(session.run(good), {"y": good["x"][None]})


def wide_concat(count):
    names = [f"x{index}" for index in range(count)]
    declared = ", ".join(f"float[n, {1 + index % 3}] {name}" for index, name in enumerate(names))
    feed = {name: floats(2, 1 + index % 3, seed=index) for index, name in enumerate(names)}
    return model(f"({declared}) => (float[n, m] y) {{ y = Concat<axis = -1>({', '.join(names)}) }}"), feed


@pytest.mark.parametrize("count", [32, 33, 65, 1057])
def test_a_wide_concat_becomes_a_tree_and_replays(device, count):
    source, feed = wide_concat(count)
    suit(rewritten := ir.from_proto(onnx.load_from_string(source)))
    assert max(len(node.inputs) for node in rewritten.graph) == 32
    with open_session(source, device) as session:
        session.warmup(feed)
        assert_answers(session, source, [feed])
        assert session.stats()["replays"] == 1


def test_a_shape_whose_capture_is_refused_runs_eagerly_and_is_not_built_again(monkeypatch, caplog):
    refusals = []

    def refuse(instance, run):
        refusals.append(run)
        raise hr.EngineError("this kernel cannot be captured")

    monkeypatch.setattr(OrtInstance, "capture", refuse)
    with open_session(GEMM, open_device("late")) as session:
        feed = {"x": floats(2, 4)}
        for _ in range(5):
            session.warmup(feed)
            counts = counted(session, lambda: assert_answers(session, GEMM, [feed] * 20))
        assert len(refusals) == 2  # of the model rewritten, and as it is
        assert (counts["eager_runs"], counts["cold_runs"]) == (20, 0)
        assert "eager, because the engine refused a capture: this kernel cannot be captured" in session.explain()
    assert "Another thread" not in caplog.text


@pytest.mark.gpu
def test_a_divisor_of_zero_is_an_error_although_the_shape_is_warm():
    source = model("(int64[2] x, int64[2] d) => (int64[2] y) { y = Mod(x, d) }")
    good, bad = ({"x": np.int64([7, 9]), "d": np.int64([divisor, 4])} for divisor in (3, 0))
    with open_session(source, open_device("cuda")) as session:
        session.warmup(good)
        assert counted(session, lambda: assert_answers(session, source, [good]))["cold_runs"] == 0
        with pytest.raises(hr.EngineError, match="zero"):
            session.run(bad)


@pytest.mark.parametrize(("varies", "error", "serves"), [(True, 1e-3, True), (False, 1e-3, False), (True, 0.1, False)])
def test_a_graph_may_round_otherwise_than_its_eager_run_only_if_its_own_runs_differ(monkeypatch, varies, error, serves):
    run_steps, turns = capture._run_steps, itertools.count(1)

    def rounding_otherwise(*given):
        factor = np.float32(1 + error * (next(turns) if varies else 1))
        return {name: array * factor for name, array in run_steps(*given).items()}

    monkeypatch.setattr(capture, "_run_steps", rounding_otherwise)
    with open_session(source := model("(float[4] x) => (float[4] y) { y = Exp(x) }"), open_device("late")) as session:
        session.warmup({"x": floats(4)})
        assert_answers(session, source, [{"x": floats(4, seed=1)}])
        assert session.stats()["replays"] == serves


@pytest.mark.parametrize("count", [0, 3])
def test_a_padded_model_with_a_constant_output_replays(device, count):
    source = model("(float[n, 4] x) => (float[n, 4] y, float[k] c) { y = Relu(x) c = Neg(w) }", w=floats(count))
    with open_session(source, device) as session:
        session.warmup({"x": floats(5, 4)}, {"x": floats(6, 4)})
        assert_answers(session, source, [{"x": floats(5, 4, seed=1)}])
        assert (session.stats()["replays"], session.stats()["padded"]) == (1, 1), session.explain()
