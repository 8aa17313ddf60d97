"""Values that would end the process or the CUDA context if they reached a kernel of PyTorch."""

import numpy as np
import pytest

from headrace.errors import EngineError
from tests.engines.lowered.reference import OTHER, USUAL, assert_close, lower, one_node, results, traced_results
from tests.models import floats
from tests.specialise.oracle import REFUSALS, open_session

X = floats(3, 4)
FAR = [4, -5, 2**63 - 1, -(2**63)]
MS = "com.microsoft."


def small(n):
    return np.int32(np.clip(n, -(2**31), 2**31 - 1))


MODELS = {  # Each is fine for 1, and not for any of FAR.
    "Gather": lambda n: one_node("Gather", [X, [0, n]], fed=(1,), axis=1),
    "Gather by one index": lambda n: one_node("Gather", [X, small(n)], fed=(1,)),
    "GatherElements": lambda n: one_node("GatherElements", [X, [[n, 0]]], fed=(1,), axis=1),
    "GatherND": lambda n: one_node("GatherND", [X, [[0, n]]], fed=(1,)),
    "ScatterElements": lambda n: one_node("ScatterElements", [X, [[n]], X[:1, :1]], fed=(1,), reduction="add"),
    "ScatterND": lambda n: one_node("ScatterND", [X, [[n]], X[:1]], fed=(1,)),
    "TensorScatter": lambda n: one_node("TensorScatter", [X[None], X[None, :1], [n]], fed=(2,), opset=24),
    "ReverseSequence": lambda n: one_node("ReverseSequence", [X, [1, n, 2, 3]], fed=(1,)),
    "RotaryEmbedding": lambda n: one_node(MS + "RotaryEmbedding", [floats(1, 2, 8), [[0, n]], X, X], fed=(1,)),
    "RoiAlign": lambda n: one_node("RoiAlign", [floats(2, 1, 3, 3), X[:1], [n]], fed=(2,), sampling_ratio=1),
    "MaxUnpool": lambda n: one_node("MaxUnpool", [X[None, :1, :1], [[[n]]]], fed=(1,), kernel_shape=[2]),
    "Loss": lambda n: one_node("SoftmaxCrossEntropyLoss", [X, [0, n, 1]], fed=(1,)),
    "GRU": lambda n: one_node("GRU", [X[:, None], X[None], X[None, :, :1], None, [small(n)]], fed=(4,), hidden_size=1),
    "Embedding": lambda n: one_node(
        MS + "EmbedLayerNormalization", [[[small(n)]], None, X, X, None, X[0], X[1]], outputs=2
    ),
}


@pytest.fixture(params=["as on a GPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def unchecked(request, monkeypatch):
    """A device on which nothing is refused. PyTorch's CPU kernels raise where its CUDA kernels assert."""
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr("headrace.backends.lowered.run.Run.is_cpu", False)
    return "cpu"


@pytest.mark.parametrize("name", MODELS)
def test_the_cpu_refuses_a_bad_index_as_the_engine_does(name):
    proto, feed = MODELS[name](1)
    engine, lowered = open_session(proto), lower(proto, style=OTHER)
    assert_close(results(lowered, feed), engine.run(None, feed))
    assert not traced_results(lowered, feed)[-1]
    for _, bad in map(MODELS[name], FAR):
        with pytest.raises(REFUSALS):
            engine.run(None, bad)
        with pytest.raises(EngineError, match="out of range"):
            results(lowered, bad)
        assert traced_results(lowered, bad)[-1]


@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_goes_on_after_a_bad_index(name, unchecked):
    proto, feed = MODELS[name](1)
    lowered = lower(proto, unchecked)
    good = results(lowered, feed, unchecked)
    for _, bad in map(MODELS[name], FAR):
        assert [x.shape for x in results(lowered, bad, unchecked)] == [x.shape for x in good]
    assert_close(results(lowered, feed, unchecked), good)


@pytest.mark.parametrize("style", [USUAL, OTHER])
@pytest.mark.parametrize("fed", [(0,), (1,)])
def test_a_gpu_gathers_zeros_for_a_bad_index(unchecked, style, fed):
    table = floats(3, 50)
    proto, feed = one_node("Gather", [table, [-1, 3, 0, *FAR]], fed=fed)
    expected = np.zeros((7, 50), np.float32)
    expected[[0, 2]] = table[[2, 0]]
    assert_close(results(lower(proto, unchecked, style), feed, unchecked), [expected])


def test_a_gpu_scatters_to_the_nearest_place(unchecked):
    proto, feed = one_node("ScatterND", [np.zeros(4, np.float32), [[9], [-9]], np.float32([1, 2])], fed=(1,))
    assert results(lower(proto, unchecked), feed, unchecked)[0].tolist() == [2, 0, 0, 1]


def test_one_hot_leaves_a_bad_index_cold():
    proto, feed = one_node("OneHot", [[1, -1, *FAR], 4, np.float32([0, 1])])
    assert_close(results(lower(proto), feed), open_session(proto).run(None, feed))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("op", "answer"), [("Div", lambda least: [least, -7]), ("Mod", lambda least: [0, 0])])
def test_integer_division_never_traps(op, answer, dtype):
    least = np.iinfo(dtype).min
    proto, feed = one_node(op, [np.array([least, 7], dtype), np.array([-1, -1], dtype)], fed=(0, 1))
    lowered, by_zero = lower(proto, style=OTHER), feed | {"x1": np.array([1, 0], dtype)}
    assert results(lowered, feed)[0].tolist() == answer(least)
    with pytest.raises(EngineError, match="by zero"):
        results(lowered, by_zero)
    assert traced_results(lowered, by_zero)[-1]


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("TopK", [X, [5]]),
        ("Reshape", [X, [5, -1]]),
        ("Squeeze", [X, [0]]),
        ("Expand", [X, [2, 4]]),
        ("Slice", [X, [0], [1], [2]]),
        ("Slice", [X, [0], [1], [0], [0]]),
        ("Range", [0, 3, 0]),
        ("ConstantOfShape", [[-1]]),
    ],
)
def test_bad_sizes_raise_an_error_that_names_the_operator(op, inputs):
    proto, feed = one_node(op, inputs, outputs=1 + (op == "TopK"), fed=range(5))
    with pytest.raises(REFUSALS):
        open_session(proto).run(None, feed)
    with pytest.raises(EngineError, match=f"^{op} failed"):
        results(lower(proto), feed)
