"""What goes into a request and what comes out."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import headrace as hr
from benchmarks import workloads
from tests.models import GEMM, add_one, assert_same, counted, floats, model, open_session, plain
from tests.watched import open_device

TYPES = "float double float16 bfloat16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
PAIR = model("(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add(a, b) }")


@pytest.fixture(params=["direct", "cold", "warm"])
def opened(request, device):
    """Opens a session whose next request takes each route."""

    def open_on_route(source, feed):
        session = open_session(source, device, graphs="auto" if request.param == "direct" else True)
        if request.param == "warm":
            session.warmup(feed)
        return session

    return open_on_route


def test_each_request_gets_its_own_answer(opened):
    session = opened(add_one(), {"x": floats(1, 4)})
    results = [session.run({"x": np.full((1, 4), value, np.float32)})["y"] for value in range(1, 6)]
    assert [result[0, 0] for result in results] == [2, 3, 4, 5, 6]


def test_a_warm_request_is_one_upload_one_launch_one_download_one_wait_and_no_allocation(device):
    ranker = workloads.ranker()
    session, feed = open_session(ranker.model, device), ranker.feed(8)
    session.warmup(ranker.feed(8, seed=1))
    with device.driver.counting() as calls:
        counts = counted(session, lambda: assert_same(session.run(feed), plain(ranker.model)(feed)))
    assert [calls[name] for name in ("upload", "launch", "download", "synchronize")] == [1, 1, 1, 1]
    assert not [name for name in calls if name.startswith(("allocate", "device_copy"))]
    assert [counts[name] for name in ("uploads", "replays", "downloads", "host_waits", "allocations")] == [1] * 4 + [0]


@pytest.mark.parametrize("rows", [2, 10_000])
def test_a_result_and_its_view_outlive_later_requests(device, rows):
    session, x = open_session(add_one(), device), floats(rows, 4)
    session.warmup({"x": x})
    result, view = session.run({"x": x})["y"], session.run({"x": x})["y"][1:]
    for _ in range(1000):
        session.run({"x": -x})
    session.close()
    assert np.array_equal(result, x + 1) and np.array_equal(view, x[1:] + 1)


@pytest.mark.parametrize(("rows", "count"), [(1, 10_000), (10_000, 300)])
def test_keeping_every_result_leaves_pinned_memory_under_its_cap(device, rows, count):
    session = open_session(add_one(), device, memory_limit="16MiB")
    session.warmup({"x": floats(rows, 4)})
    kept = [session.run({"x": np.full((rows, 4), value, np.float32)})["y"] for value in range(count)]
    assert all((result == value + 1).all() for value, result in enumerate(kept))
    assert sum(device.driver.pinned.values()) <= 4 << 20


def unaligned(array):
    result = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    result[...] = array
    return result


def test_any_layout_gives_its_logical_values(opened):
    x = floats(3, 4)
    session = opened(add_one(), {"x": x})
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(3, 4)
    layouts = [x.T.copy().T, x[::-1, ::-1], np.broadcast_to(x[0], (3, 4)), frozen, unaligned(x), x.astype(">f4")]
    for value in [*layouts, x.tolist(), x[:0], [[1, 2, 3, 4]]]:
        assert_same(session.run({"x": value}), {"y": np.array(value, np.float32, order="C") + 1}, 0)


def test_a_cpu_torch_tensor_gives_its_values(opened):
    torch = pytest.importorskip("torch")
    x = floats(4, 3)
    session = opened(add_one(), {"x": x.T})
    assert_same(session.run({"x": torch.from_numpy(x).requires_grad_().T}), {"y": x.T + 1}, 0)


def test_scalars(opened):
    session = opened(model("(float x) => (float y) { y = Neg(x) }"), {"x": np.float32(1)})
    for value in (np.float32(2), np.array(2, np.float32), 2.0, 2):
        assert_same(session.run({"x": value}), {"y": np.array(-2, np.float32)}, 0)


@pytest.mark.parametrize("name", TYPES.split())
def test_every_type(opened, name):
    dtype = {"float": np.float32, "bfloat16": ml_dtypes.bfloat16}.get(name, name)
    first, second = (np.arange(6).reshape(2, 3).astype(dtype)[::step] for step in (1, -1))
    session = opened(model(f"({name}[2, 3] x) => ({name}[3, 2] y) {{ y = Transpose(x) }}"), {"x": first})
    result = session.run({"x": second})["y"]
    assert result.dtype == dtype and result.tobytes() == second.T.tobytes()


def test_strings_sequences_and_maps(opened):
    source = model(
        """(string[n] text, float[1, 2] x) => (string[n] same, seq(float[1, 2]) many, seq(map(int64, float)) scores) {
            same = Identity(text)
            many = SequenceConstruct(x, x)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(x)
        }"""
    )
    feed = {"text": ["é", "<b>"], "x": np.float32([[1, 2]])}
    session = opened(source, feed)
    for result in (session.run(feed), session.submit(feed).result()):
        assert result["same"].tolist() == ["é", "<b>"] and result["scores"] == [{7: 1, 9: 2}]
        assert np.array_equal(result["many"], [[[1, 2]]] * 2)
    assert "engine's own call" in session.explain()


def test_two_thousand_tiny_inputs_make_one_upload(device):
    kinds = [(("uint8", "float16", "int64", "float")[index % 4], 1 + index % 7) for index in range(2000)]
    inputs = ", ".join(f"{kind}[{size}] x{index}" for index, (kind, size) in enumerate(kinds))
    casts = "\n".join(f"c{index} = Cast<to = 1>(x{index})" for index in range(2000))
    joined = ", ".join(f"c{index}" for index in range(2000))
    session = open_session(model(f"({inputs}) => (float[m] y) {{ {casts} y = Concat<axis = 0>({joined}) }}"), device)
    feed = {spec.name: np.full(spec.dims, index % 100, spec.dtype) for index, spec in enumerate(session.inputs)}
    session.warmup(feed)
    with device.driver.counting() as calls:
        assert_same(session.run(feed), {"y": np.concatenate(list(feed.values())).astype(np.float32)}, 0)
    assert calls["upload"] == 1


@pytest.mark.parametrize("to", ["host", "device"])
def test_outputs_that_are_inputs_or_constants(opened, to):
    source = model(
        "(float[n] x, float[2] unused) => (float[n] x, float[3] c, float[n] y) { y = Neg(x) }", c=np.float32([1, 2, 3])
    )
    session = opened(source, {"x": floats(5), "unused": floats(2)})
    for seed in (1, 2):
        x = floats(5, seed=seed)
        results = session.run({"x": x, "unused": floats(2)}, to=to)
        expected = {"x": x.copy(), "c": np.float32([1, 2, 3]), "y": -x}
        x[:] = 0
        assert_same(results, expected, 0)
        hr.copy(results["c"], floats(3)).synchronize()  # the caller's to overwrite


def test_a_feed_may_override_an_initializer(opened):
    x = floats(3)
    session = opened(model("(float[3] x, float[3] b) => (float[3] y) { y = Add(x, b) }", b=np.ones(3, "f")), {"x": x})
    for feed, expected in [({"x": x}, x + 1), ({"x": x, "b": x}, x + x), ({"x": x}, x + 1)]:
        assert_same(session.run(feed), {"y": expected}, 0)


def test_chosen_outputs_come_in_the_order_asked(opened):
    x = floats(3)
    session = opened(model("(float[3] x) => (float[3] a, float[3] b) { a = Neg(x) b = Abs(x) }"), {"x": x})
    assert_same(session.run({"x": x}, ["b", "a"]), {"b": abs(x), "a": -x}, 0)
    assert_same(session.run({"x": x}, "b"), {"b": abs(x)}, 0)
    with pytest.raises(hr.InputError, match=r"no output 'c'.*'a', 'b'"):
        session.run({"x": x}, ["c"])


def save_with_external_data(folder):
    source = model("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    onnx.save(onnx.load_from_string(source), folder / "a b é.onnx", save_as_external_data=True, location="weights.bin")
    return source, folder / "a b é.onnx"


def test_external_data(opened, tmp_path):
    (source, path), feed = save_with_external_data(tmp_path), {"x": floats(2, 64)}
    assert_same(opened(path, feed).run(feed), plain(source)(feed))


def test_bad_feeds_name_the_input_and_leave_the_session_working(opened):
    x = floats(2, 4)
    session = opened(PAIR, {"a": x, "b": x})
    for feed, message in [
        ({"a": x}, "lacks 'b'"),
        ({"a": x, "b": x, "c": x}, "no input 'c'; the inputs are 'a', 'b'"),
        ({"a": x, "b": x.astype(np.float64)}, r"'b'.*float64.*wants float32"),
        ({"a": x, "b": x[0]}, r"'b' has shape \[4\].*\[n, 4\]"),
        ({"a": x, "b": floats(2, 5)}, r"'b' has shape \[2, 5\].*\[n, 4\]"),
        ({"a": x, "b": floats(3, 4)}, "'b' has size 3 on axis 0, but 'a' has 2"),
        ({"a": x, "b": [[1, 2], [3]]}, "'b'"),
        ({"a": x, "b": None}, "'b'"),
        ({"a": x, "b": np.broadcast_to(x[0], (10**9, 4))}, "'b'.*limit allows 2,048.0 MiB"),
        ([x, x], "a feed is a dict"),
    ]:
        with pytest.raises(hr.InputError, match=message):
            session.run(feed)
        assert_same(session.run({"a": x, "b": x}), {"y": x + x}, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (GEMM[: len(GEMM) // 2], "truncated"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (model("(float x) => (float y) { y = NoSuchOperator(x) }"), "NoSuchOperator"),
        (None, "No such file"),
    ],
    ids=["empty", "cut", "page", "pointer", "operator", "missing"],
)
def test_a_bad_model_file_is_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(hr.ModelError, match=rf"m\.onnx.*{cause}"):
        hr.Session(tmp_path / "m.onnx", "cpu")


def test_missing_external_data_is_named(tmp_path):
    _, path = save_with_external_data(tmp_path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(hr.ModelError, match=r"a b é\.onnx.*'weights\.bin', which is missing"):
        hr.Session(path, "cpu")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"buckets": {"batch": [4]}}, "'batch'.*valid names are 'n', 'x:0'"),
        ({"buckets": {"x:1": [4]}}, "no dynamic axis"),
        ({"buckets": {"n": []}}, "whole numbers from 1"),
        ({"buckets": {"n": [-4]}}, "whole numbers from 1"),
        ({"buckets": {"n": [2.5]}}, "whole numbers from 1"),
        ({"buckets": [1, 2]}, "a dict of sizes"),
        ({"memory_limit": 1000}, "needs more than 1.0 MiB"),
        ({"memory_limit": "plenty"}, "a size such as"),
        ({"pad": {"z": 0}}, "the inputs are 'x'"),
        ({"pad": {"x": "zero"}}, "'edge' or a number"),
        ({"lanes": 0}, "from 1 to 32"),
        ({"graphs": "yes"}, "'warmup'"),
        ({"cold": "cpu"}, "'device'"),
        ({"engine": "other"}, "onnxruntime"),
    ],
)
def test_bad_keywords_say_what_is_valid(keywords, message):
    with pytest.raises(hr.InputError, match=message):
        hr.Session(GEMM, open_device("late"), **keywords)
