"""What a worker does, in this process: no cluster is started."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import headrace as hr
from tests.models import GEMM, assert_same, floats, lane_streams, model, plain
from tests.watched import open_device, stalled

ray = pytest.importorskip("ray")
from headrace import ray as integration  # noqa: E402
from headrace.ray import Predictor, Replica, given_devices, ship  # noqa: E402

CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
X = floats(3, 4)


@pytest.fixture(autouse=True)
def object_store(monkeypatch):
    """The real `put` would start a cluster."""
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(ray, "get", lambda value: value)


@pytest.fixture
def give(monkeypatch):
    """Makes it seem that Ray gave this process GPUs of the vendor that `variable` is for."""

    def give(ids, variable, visible):
        context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": ids})
        manager = SimpleNamespace(get_visible_accelerator_ids_env_var=lambda: variable)
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
        monkeypatch.setattr(integration, "get_accelerator_manager_for_resource", {"GPU": manager}.get)
        monkeypatch.setattr(integration, "os", SimpleNamespace(environ={variable: visible}))
        monkeypatch.setattr(integration, "Device", str)

    return give


@pytest.mark.parametrize(
    ("ids", "variable", "visible", "devices"),
    [
        ([], CUDA, "0,1", ["cpu"]),
        (["3"], CUDA, "3", ["cuda:0"]),
        (["3"], HIP, "3", ["hip:0"]),
        (["GPU-b"], CUDA, "GPU-a,GPU-b", ["cuda:1"]),
        (["3"], CUDA, None, ["cuda:3"]),
        (["5", "2"], HIP, "2,5", ["hip:0", "hip:1"]),
    ],
)
def test_rays_ids_become_this_processs_devices(give, ids, variable, visible, devices):
    give(ids, variable, visible)
    assert given_devices() == devices


@pytest.mark.parametrize(
    ("variable", "visible", "reason"), [(CUDA, "1", f"{CUDA} is '1'"), (HIP, "", HIP), (None, None, "neither NVIDIA")]
)
def test_a_gpu_that_is_hidden_or_of_another_vendor_is_an_error(give, variable, visible, reason):
    give(["0"], variable, visible)
    with pytest.raises(hr.DeviceError, match=f"GPU '0', which cannot be used: .*{reason}"):
        given_devices()


@pytest.mark.parametrize("column", [X, np.fromiter(X, object)], ids=["tensor", "lists"])
def test_inputs_give_way_to_outputs_and_other_columns_pass(column):
    text = np.array(["a", "b", None])
    results = Predictor(GEMM)({"x": column, "text": text})
    assert results.pop("text") is text
    assert_same(results, plain(GEMM)({"x": X}))


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"z": X}, "lacks 'x'"),
        ({"x": X, "y": X}, "output 'y' would replace the column"),
        ({"x": np.fromiter([X[0], X[1, :2]], object)}, "rows of column 'x' differ"),
        ({"x": np.fromiter([X[0], None], object)}, "rows of column 'x' differ"),
        ({"x": np.float64(X)}, "cast it first"),
        ([X], "batch_format='numpy'"),
    ],
)
def test_a_bad_batch_is_named(batch, words):
    with pytest.raises(hr.InputError, match=words):
        Predictor(GEMM)(batch)


@pytest.mark.parametrize(("keep", "shape"), [(0, ""), (1, "[1, 1]")])
def test_an_output_without_rows_must_be_left_out(keep, shape):
    source = model(
        f"(float[n, 4] x) => (float[n, 4] y, float{shape} s) {{ y = Neg(x) s = ReduceSum<keepdims={keep}>(x) }}"
    )
    with pytest.raises(hr.InputError, match=r"output 's' .* outputs="):
        Predictor(source)({"x": X})
    assert_same(Predictor(source, outputs=["y"])({"x": X}), {"y": -X})


def test_bad_arguments_name_the_fix(tmp_path):
    with pytest.raises(hr.ModelError, match=r"headrace\.ray\.ship\('absent\.onnx'\)"):
        Predictor("absent.onnx")
    with pytest.raises(hr.InputError, match="num_gpus"):
        Predictor(GEMM, device="cpu")
    with pytest.raises(hr.InputError, match="takes a path"):
        ship(GEMM)
    for path in (tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(hr.ModelError, match=path.name):
            ship(path)


@pytest.mark.parametrize(("location", "words"), [("../w", "outside its folder"), ("gone", "gone")])
def test_weights_that_are_missing_or_elsewhere_are_not_shipped(tmp_path, location, words):
    proto = onnx.load_from_string(GEMM)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(hr.ModelError, match=words):
        ship(path)


def test_a_shipment_whose_owner_has_gone_says_so(tmp_path, monkeypatch):
    def lost(_):
        raise ray.exceptions.OwnerDiedError("00", None, "")

    (tmp_path / "m.onnx").write_bytes(GEMM)
    monkeypatch.setattr(ray, "get", lost)
    with pytest.raises(hr.ModelError, match="keep the program"):
        Predictor(ship(tmp_path / "m.onnx"))


def test_a_full_queue_answers_503(monkeypatch):
    async def body():
        return {"x": X.tolist()}

    monkeypatch.setattr(integration, "given_devices", lambda: [open_device("threads")])
    replica = Replica(GEMM, queue=1, graphs=True, cold="device", lanes=1)
    with replica.session as session:
        session.warmup({"x": X})
        with stalled(*lane_streams(session)):
            session.submit({"x": X})
            response = asyncio.run(replica(SimpleNamespace(json=body)))
    assert response.status_code == 503 and json.loads(response.body)["error"]
