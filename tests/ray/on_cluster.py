"""The tests that need a cluster. test_cluster.py runs them, inside sealed.py's namespaces."""

import json
import os
import shutil
import signal
import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import onnx
import pyarrow
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

import headrace as hr
from headrace.ray import Predictor, deployment, ship
from tests.manual import EXAMPLES, make_bundle
from tests.models import GEMM, assert_same, floats, plain
from tests.ray import sealed

ROWS = 96
X = floats(ROWS, 4)
EXPECTED = plain(GEMM)({"x": X})["y"]
AWAY = {"resources": {"away": 1}}
"""On the node that the driver is not on."""
ONE_THREAD = {"options": {"intra_op_num_threads": 1}}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert os.getpid() == 1 and socket.if_nameindex() == [(1, "lo")], "run these with `python -m tests.ray.sealed`"
    with socket.socket() as control:  # loopback is still down, so this shows that attempts are counted
        control.connect_ex(("127.0.0.1", 1))
    assert sealed.unroutable() == 1
    sealed.raise_loopback()
    nodes = Cluster(shutdown_at_exit=False)
    local = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
    nodes.add_node(num_cpus=0, resources={"TPU": 0}, no_monitor=True, **local)
    nodes.add_node(num_cpus=2, num_gpus=1, resources={"TPU": 0, "away": 8}, **local)
    ray.init(nodes.address)
    yield
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture(scope="module")
def serving(cluster):
    """For the last tests, since Serve's controller polls from its start on."""
    before = sealed.unroutable()
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1"})
    assert sealed.unroutable() == before


@pytest.fixture(autouse=True)
def reaches_for_no_other_host():
    before = sealed.unroutable()
    yield
    assert sealed.unroutable() == before


@pytest.fixture
def shipped(request, tmp_path):
    """A model with external weights, or its bundle. None of the driver's files is left."""
    (folder := tmp_path / "driver").mkdir()
    onnx.save(onnx.load_from_string(GEMM), folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert len(list(folder.iterdir())) == 2
    make_bundle(folder / "m.onnx", folder / "m.headrace")
    shipment = ship(folder / getattr(request, "param", "m.onnx"))
    shutil.rmtree(folder)
    return shipment


def test_two_nodes_started_on_loopback_and_tried_no_other_address():
    assert [(node["Alive"], node["NodeManagerAddress"]) for node in ray.nodes()] == [(True, "127.0.0.1")] * 2
    assert sealed.unroutable() == 1


def test_killing_a_worker_in_a_job_loses_and_repeats_no_row(shipped, tmp_path):
    victim = tmp_path / "victim"

    class Stalling(Predictor):
        """Its first life stops within the third of four blocks, having answered some of that block's batches."""

        def __call__(self, batch):
            results = super().__call__(batch)
            if 60 in batch["id"] and not victim.is_symlink():
                victim.symlink_to(str(os.getpid()))
                time.sleep(600)
            return results | {"process": np.full(len(batch["id"]), os.getpid())}

    blocks = [pyarrow.table({"id": ids, "x": list(X[ids])}) for ids in np.split(np.arange(ROWS), 4)]
    dataset = ray.data.from_arrow(blocks).map_batches(
        Stalling,
        fn_constructor_args=[shipped],
        fn_constructor_kwargs=ONE_THREAD,
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=1),
        **AWAY,
    )

    def kill():
        while not victim.is_symlink():
            time.sleep(0.05)
        os.kill(int(os.readlink(victim)), signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(ROWS))
    assert rows[0]["process"] == int(os.readlink(victim)) != rows[60]["process"]
    assert_same({"y": np.stack([row["y"] for row in rows])}, {"y": EXPECTED})


def test_a_path_serves_workers_that_have_the_file(tmp_path):
    (tmp_path / "model.onnx").write_bytes(GEMM)
    dataset = ray.data.from_items([{"x": row} for row in X], override_num_blocks=1)
    results = dataset.map_batches(Predictor, fn_constructor_args=[str(tmp_path / "model.onnx")]).take_batch(ROWS)
    assert_same(results, {"y": EXPECTED})


def test_a_path_that_only_the_driver_has_stops_the_job_and_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(GEMM)
    with pytest.raises(ray.exceptions.RayError, match=r"headrace\.ray\.ship\('model\.onnx'\)"):
        ray.data.from_items([{"x": X[0]}]).map_batches(Predictor, fn_constructor_args=["model.onnx"]).take_all()


def test_a_worker_takes_the_gpu_that_it_was_given_or_fails(shipped):
    @ray.remote(num_gpus=1)
    def predict():
        predictor = Predictor(shipped, cold="device")
        return predictor.session.device.name, predictor({"x": X})

    if (best := hr.devices()[0]) == "cpu":  # the node only claims to have one
        with pytest.raises(hr.DeviceError, match="Ray gave this worker GPU '0', which cannot be used"):
            ray.get(predict.remote())
    else:
        device, results = ray.get(predict.remote())
        assert device == best
        assert_same(results, {"y": EXPECTED}, tolerance=1e-2)


def post(body):
    with closing(HTTPConnection("127.0.0.1", 8000)) as connection:
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize("shipped", ["m.headrace"], indirect=True)
def test_a_deployment_answers_each_caller_by_handle_and_over_http(shipped, serving):
    handle = serve.run(
        deployment(ray_actor_options=AWAY, graceful_shutdown_wait_loop_s=0.1).bind(shipped, merge=True, **ONE_THREAD)
    )
    answers = [handle.run.remote({"x": row[None]}) for row in X]
    bad = handle.run.remote({"x": X[:, :3]})
    assert_same({"y": np.concatenate([answer.result()["y"] for answer in answers])}, {"y": EXPECTED})
    with pytest.raises(hr.InputError, match="'x' has shape"):
        bad.result()
    status, results = post(json.dumps({"x": X.tolist()}))
    assert status == 200
    assert_same({"y": np.float32(results["y"])}, {"y": EXPECTED})
    for body, words in [('{"z": [1]}', "no input 'z'"), ("[1]", "a feed is a dict"), ("{", "line 1")]:
        status, results = post(body)
        assert status == 400 and words in results["error"]


@pytest.mark.parametrize("example", [example for example in EXAMPLES if example.needs_cluster], ids=str)
def test_an_example_of_the_manual_runs(example, serving, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers stay where they are, and so lack its files
    names = example.run("cpu", dataset=ray.data.from_items([{"x": X[0]}]))
    assert "y" in (names["rows"][0] if "rows" in names else names["outputs"])
