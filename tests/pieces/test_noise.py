"""Random operators in a graph: fresh on each replay, of the right distribution, and as before where seeded."""

import math

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from headrace.models.onnx.cut import cut
from headrace.models.onnx.cut.noise import PRIME
from headrace.models.onnx.cut.steps import SEEDS
from tests.models import assert_same, counted, floats, open_session, plain
from tests.pieces.cases import SPEECH, made, rows, sentence

COUNT = 1 << 16
NORMAL = np.vectorize(lambda value: (1 + math.erf(value / math.sqrt(2))) / 2)


@pytest.mark.parametrize(
    ("operator", "share_below"),
    [
        ("RandomNormalLike<mean = 3.0, scale = 2.0>(x)", lambda y: NORMAL((y - 3) / 2)),
        (f"RandomNormal<shape = [{COUNT // 8}, 8]>()", NORMAL),
        ("RandomUniformLike<low = -1.0, high = 3.0>(x)", lambda y: (y + 1) / 4),
        (f"RandomUniform<shape = [{COUNT // 8}, 8]>()", lambda y: y),
    ],
    ids=["NormalLike", "Normal", "UniformLike", "Uniform"],
)
def test_noise_has_its_distribution_and_no_pattern(device, operator, share_below):
    """The bounds are six standard errors or more, which chance passes once in a billion."""
    with open_session(made(f"(float[n, 8] x) => (float[n, 8] y) {{ y = {operator} }}", 13), device) as session:
        session.warmup(feed := rows(COUNT // 8))
        first, second = (share_below(session.run(feed)["y"].ravel().astype(float)) for _ in range(2))
        assert session.stats()["replays"] == session.stats()["requests"] == 2
    assert first.min() > 0 and first.max() < 1
    assert np.abs(np.sort(first) - np.arange(COUNT) / COUNT).max() < 3.5 / math.sqrt(COUNT)
    for other in (second, *(np.roll(first, shift) for shift in (1, 2, 8, 256))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 6.5 / math.sqrt(COUNT)


def test_two_operators_two_turns_and_two_sessions_draw_different_noise(device):
    source = made(
        """(float[n, 8] x, int64 turns) => (float[n, 8] y, float[t, n, 8] a, float[t, n, 8] b) {
            y, a, b = Loop<body = g (int64 i, bool go, float[n, 8] p)
                                 => (bool on, float[n, 8] q, float[n, 8] r, float[n, 8] s) {
                on = Identity(go)  r = RandomNormalLike(p)  s = RandomNormalLike(p)  q = MatMul(p, w)
            }>(turns, "", x)
        }"""
    )
    feed, draws = rows(3) | {"turns": np.array(4)}, set()
    for _ in range(2):
        with open_session(source, device) as session:
            session.warmup(feed)
            draws.update(turn.tobytes() for each in session.run(feed, ["a", "b"]).values() for turn in each)
            assert session.stats()["replays"] == 1
    assert len(draws) == 16


def test_bernoulli_follows_each_probability_in_the_inputs_type(device):
    feed = {"p": np.float16([0, 0.25, 1]).repeat(4096).reshape(3, -1)}
    with open_session(made("(float16[3, n] p) => (float16[3, n] y) { y = Bernoulli(p) }"), device) as session:
        session.warmup(feed)
        y = session.run(feed)["y"]
        assert session.stats()["replays"] == 1
    assert y.dtype == np.float16 and set(y.ravel()) == {0, 1}
    assert y.mean(1, float) == pytest.approx([0, 0.25, 1], abs=0.045) and not y[0].any() and y[2].all()


def test_a_padded_piece_is_checked_on_the_same_noise_and_replays_with_new(device):
    with open_session(SPEECH, device) as session:
        session.warmup(feed := sentence(7, loudness=1))
        assert len({session.run(feed)["wave"].tobytes() for _ in range(5)}) == session.stats()["replays"] == 5


def test_noise_alone_costs_no_wait(device):
    source = made("(float[n, 8] x) => (float[n, 8] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    with open_session(source, device) as session:
        session.warmup(rows(3))
        grown = counted(session, lambda: session.run(rows(3), to="device", stream=device.stream()))
        assert (grown["replays"], grown["host_waits"], grown["uploads"]) == (1, 0, 1)


@pytest.mark.parametrize("opset", [11, 18])
def test_noise_may_be_empty(device, opset):
    source = made("(float[n, m] x) => (float[n, m] y) { r = RandomNormalLike(x)  y = Add(x, r) }", opset)
    with open_session(source, device) as session:
        for shape in ((2, 3), (0, 3), (2, 0)):
            assert session.run({"x": floats(*shape)})["y"].shape == shape
        assert "model whole" not in session.explain()
        session.warmup({"x": floats(7, 5)})
        assert counted(session, lambda: session.run({"x": floats(7, 5)}))["replays"] == 1


@pytest.mark.parametrize("opset", [11, 18])
def test_noise_may_be_a_scalar(device, opset):
    source = made("(float x) => (float y) { r = RandomNormalLike(x)  y = Add(x, r) }", opset)
    with open_session(source, device) as session:
        assert session.run({"x": np.array(1, np.float32)})["y"].shape == () and "whole" not in session.explain()


def test_noise_is_not_its_own_mirror_image():
    """These seeds make the line zero at position 100, which chance does to one in a thousand tensors of a million."""
    (piece,) = cut(made("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }")).main.steps
    seeds = np.random.default_rng(0).integers(1, PRIME, piece.seeds)
    seeds[:, 1] = -100 * seeds[:, 0] % PRIME
    y = plain(piece.model({"x": (np.dtype(np.float32), (1,))}))({"x": floats(201), SEEDS: seeds})["y"]
    assert abs(np.corrcoef(y[:100], y[:100:-1])[0, 1]) < 0.4


def test_noise_within_a_branch_on_a_guard_is_fresh(device):
    source = made(
        """(float[n, 8] x, bool c) => (float[n, 8] y) {
            h = MatMul(x, w)
            y = If<then_branch = a () => (float[n, 8] p) { r = RandomNormalLike<dtype = 1>(h)  p = Add(h, r) },
                   else_branch = b () => (float[n, 8] q) { q = Neg(h) }>(c)
        }"""
    )
    with open_session(source, device) as session:
        session.warmup(feed := rows(3) | {"c": np.array(True)})
        assert len({session.run(feed)["y"].tobytes() for _ in range(3)}) == session.stats()["replays"] == 3


def test_a_model_with_noise_and_sparse_weights_keeps_them(cpu):
    proto = onnx.load_from_string(
        made("(float[n, 8] x) => (float[n, 8] y, float[n, 8] r) { y = MatMul(x, thin)  r = RandomNormalLike(x) }")
    )
    values, places = numpy_helper.from_array(floats(2), "thin"), numpy_helper.from_array(np.int64([0, 9]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [8, 8]))
    with open_session(source := proto.SerializeToString(), cpu) as session:
        assert_same(session.run(rows(3), ["y"]), {"y": plain(source)(rows(3))["y"]})


def test_a_seeded_operator_keeps_the_engines_sequence(device):
    source = made(
        "(float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w)  r = RandomNormalLike<seed = 7.0>(h)  y = Add(h, r) }"
    )
    engine, feed = plain(source, device), {"x": floats(3, 8)}
    with open_session(source, device) as session:
        session.warmup(feed)
        for _ in range(5):
            assert_same(session.run(feed), engine(feed))


def test_an_operator_that_has_no_arithmetic_draws_in_an_eager_piece(device):
    source = made("(float[n, 8] x) => (int32[n, 40] y) { h = MatMul(x, w)  y = Multinomial<sample_size = 40>(h) }")
    with open_session(source, device) as session:
        session.warmup(rows(3))
        assert len({session.run(rows(3))["y"].tobytes() for _ in range(5)}) == session.stats()["replays"] == 5
