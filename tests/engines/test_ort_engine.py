"""Models that plain ONNX Runtime runs although their signature is unusual."""

import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import headrace as hr
from headrace.backends.ort import anchor
from tests.models import GEMM, assert_same, counted, floats, model, open_session, plain


def test_an_output_shape_that_was_declared_wrongly_still_replays(device):
    source = model("(float[n, 4] x) => (float[1, 3] y) { y = MatMul(x, w) }", w=floats(4, 3))
    feed = {"x": floats(6, 4)}
    with open_session(source, device) as session:
        session.warmup(feed)
        assert counted(session, lambda: session.run(feed))["replays"] == 1
        assert_same(session.run(feed), plain(source, device)(feed))


def test_bfloat16_goes_in_beside_strings(device):
    source = model("(bfloat16[2] x, string[1] s) => (float[2] y, string[1] t) { y = Cast<to = 1>(x) t = Identity(s) }")
    with open_session(source, device) as session:
        results = session.run({"x": np.array([1, 2], ml_dtypes.bfloat16), "s": ["a"]})
    assert {name: array.tolist() for name, array in results.items()} == {"y": [1, 2], "t": ["a"]}


def test_bfloat16_comes_out_of_a_type_that_only_the_engines_values_hold():
    device = hr.Device("cpu")  # on a GPU this cast writes float16 bits, in ONNX Runtime 1.30 itself
    source = model("(float8e4m3fn[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }", opset=19)
    array = np.array([1, 2], ml_dtypes.float8_e4m3fn)
    with open_session(source, device) as session:
        results = session.run({"x": ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, 17)})
    np.testing.assert_array_equal(results["y"], array.astype(ml_dtypes.bfloat16), strict=True)


@pytest.mark.parametrize("ir_version", [3, 9])
def test_the_anchor_is_released_with_its_session_and_no_sooner(ir_version, tmp_path):
    proto, waits, saved = onnx.load_from_string(GEMM), [], str(tmp_path / "optimised.onnx")
    proto.ir_version = ir_version
    for source in (anchor.with_anchor(proto), saved):
        options = ort.SessionOptions()
        options.optimized_model_filepath = "" if source is saved else saved
        create = functools.partial(ort.InferenceSession, source, options, ["CPUExecutionProvider"])
        session = anchor.create_anchored(create, options, lambda: waits.append("wait"))
        assert session.run(["y"], {"x": floats(2, 4)})[0].shape == (2, 3) and not waits
        del session
        assert waits.pop() and not waits


@pytest.mark.parametrize("replaced", ["model.onnx", "weights"])
def test_the_cold_route_never_loads_files_that_were_replaced(replaced, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(GEMM), path, save_as_external_data=True, location="weights", size_threshold=0)
    with open_session(path, hr.Device("cpu")) as session, monkeypatch.context() as patch:
        engine = session.router.backend
        patch.setattr(engine._device.driver, "is_host", False)  # only a GPU's engine loads the model again
        (tmp_path / replaced).write_bytes(bytes((tmp_path / replaced).stat().st_size))
        with pytest.raises(hr.EngineError, match="has changed"):
            engine.run_on_cpu({"x": floats(2, 4)}, ["y"])


def test_an_option_named_like_the_drop_ins_is_only_an_option():
    with hr.Session(GEMM, "cpu", options={"inherited": 1}) as session:
        assert_same(session.run({"x": floats(2, 4)}), plain(GEMM)({"x": floats(2, 4)}))


def test_eager_runs_do_not_grow_pinned_memory(device, monkeypatch):
    """Neither ours nor the engine's, whose tables pile up until one of its runs waits."""
    waited, run = [], ort.InferenceSession.run_with_iobinding

    def noting(session, binding, options=None):
        waited.append(options is None)
        return run(session, binding, options)

    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", noting)
    feeds = [{"x": floats(rows, 4)} for rows in range(1, 101)]
    with open_session(GEMM, device, graphs=False, buckets={"n": "auto"}) as session:
        session.run(feeds[0])
        waited.clear()
        growth = counted(session, lambda: [session.run(feed) for feed in feeds * 3])
    assert (growth["eager_runs"], growth["pinned_bytes"], growth["allocations"]) == (300, 0, 0)
    assert len(waited) == 300 and sum(waited) == 4


@pytest.mark.parametrize("size", [4, 4096])
def test_a_weight_of_one_branch_may_have_the_name_of_a_value_of_the_other(device, size):
    text = f"""(float[{size}] x, bool flag) => (float[{size}] y) {{ y = If(flag) <
        then_branch = one () => (float[{size}] a) {{ same = Neg(x) a = Mul(same, x) }},
        else_branch = two () => (float[{size}] b) {{ b = Add(x, same) }}> }}"""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {text}')
    proto.graph.node[0].attribute[1].g.initializer.append(onnx.numpy_helper.from_array(floats(size), "same"))
    source = proto.SerializeToString()
    with open_session(source, device) as session:
        session.router.backend.instance(device.stream())  # On a GPU, the first session is made like this one.
        for flag in (True, False):
            session.warmup(feed := {"x": floats(size), "flag": np.array(flag)})
            assert counted(session, functools.partial(session.run, feed))["replays"] == 1
            assert_same(session.run(feed), plain(source, device)(feed))
