from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace as hr
from headrace.backends.ort.instance import OrtInstance
from headrace.device.batch import Batch
from tests.models import GEMM, add_one, assert_same, counted, filled, floats, is_right, model, open_session, plain
from tests.watched import cpu_devices, open_device


def mapped(source, device, sample, **keywords):
    session = open_session(source, device, staging="mapped", **keywords)
    session.warmup(sample)
    return session


def test_a_mapped_request_makes_no_copy_and_is_padded_and_sliced(device):
    with hr.check(), mapped(GEMM, device, {"x": floats(8, 4)}, buckets={"n": [8]}) as session:
        feeds = [{"x": np.full((8, 4), np.nan, np.float32)}, *({"x": floats(n, 4, seed=n)} for n in (3, 8, 1))]
        with device.driver.counting() as calls:
            results = [session.run(feed) for feed in feeds]
        assert (calls["copy"], calls["allocate_pinned"], calls["launch"], calls["synchronize"]) == (0, 0, 4, 4)
    for result, feed in zip(results, feeds, strict=True):
        assert result["y"].flags.owndata
        assert_same(result, plain(GEMM, device)(feed))


def test_requests_behind_an_uncollected_one_are_copied(device):
    with hr.check(), mapped(add_one(), device, filled(0), lanes=1) as session:
        feed, flights = filled(0), []
        for number in range(3):
            feed["x"][:] = number
            flights.append(session.router.start(feed, session._everything, None, False))
            flights[-1].done.synchronize()
        assert session.stats()["uploads"] == 2
        session.close()
        assert all(is_right(flight.finish(), number) for number, flight in enumerate(flights))


def test_a_dropped_request_keeps_its_inputs_until_it_has_run():
    with hr.check(), mapped(add_one(), cpu_devices()[0], filled(0), lanes=1) as session:
        session.router.start(filled(1), session._everything, None, False)
        assert counted(session, lambda: session.run(filled(2)))["uploads"] == 1
        assert counted(session, lambda: session.run(filled(3)))["uploads"] == 0


def test_tensors_streams_and_pipelines_take_the_copied_graph(device):
    with hr.check(), mapped(add_one(), device, filled(0)) as session:
        assert is_right(session.run({"x": device.upload(filled(1)["x"])}), 1)
        assert is_right(session.run(filled(2)), 2)
        tensor = session.run(filled(3), to="device", stream=device.stream())["y"]
        assert is_right(session.run(filled(4)), 4) and (tensor.numpy() == 4).all()
        with mapped(add_one("y", "z"), device, {"y": filled(0)["x"]}) as second, hr.Pipeline([session, second]) as line:
            for number in range(3):
                assert (line.run(filled(number))["z"] == number + 2).all()
                assert is_right(session.run(filled(-number)), -number)


def test_threads_and_futures_get_their_own_results():
    with hr.check(), mapped(add_one(), open_device("threads"), filled(0), lanes=2) as session:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda number: session.run(filled(number)), range(100)))
        results += [future.result() for future in [session.submit(filled(n)) for n in range(100, 130)]]
        results += session.map(map(filled, range(130, 160)))
        assert all(is_right(result, number) for number, result in enumerate(results))


def test_a_lane_whose_mapped_graph_is_refused_copies_and_says_so(caplog):
    (device,) = cpu_devices()
    with device.driver.failing(2, hr.CaptureError, only="capture"), mapped(add_one(), device, filled(0)) as session:
        counts = counted(session, lambda: session.run(filled(1)))
    assert (counts["replays"], counts["uploads"]) == (1, 1)
    assert "its requests are copied" in caplog.text
    device.trim()
    assert not device.driver.pinned


MASKED = model(
    "(float[n, 4] x, bool[n, 4] keep) => (float[n, 4] y) { k = Identity(keep) y = Where(k, x, z) }", z=np.float32(0)
)


def test_a_graph_that_froze_a_constant_input_does_not_serve(monkeypatch):
    """As NVIDIA's driver does to an input that the engine copies."""
    bind, capture, bound = OrtInstance.bind, OrtInstance.capture, []

    def freezing(instance, run):
        mask, driver, stream = bound[-1]["keep"], instance.stream.device.driver, instance.stream.handle
        if not mask.memory.pool.pinned:
            return capture(instance, run)
        frozen = bytes(mask.memory.block.view[mask.address - mask.memory.address :][:1])
        return capture(instance, lambda: (driver.fill(mask.address, frozen, mask.nbytes, stream), run()))

    monkeypatch.setattr(OrtInstance, "bind", lambda self, i, o: bound.append(i) or bind(self, i, o))
    monkeypatch.setattr(OrtInstance, "capture", freezing)
    feed = {"x": floats(2, 4), "keep": np.ones((2, 4), bool)}
    with mapped(MASKED, cpu_devices()[0], feed) as session:
        assert counted(session, lambda: session.run(feed))["uploads"] == 1


@pytest.mark.gpu
def test_an_input_that_the_engine_copies_is_not_frozen_though_the_sample_hides_it():
    source = model("(float[n, 4] x, float[n, 4] on) => (float[n, 4] y) { c = Pad(x, p) b = Greater(on, z) y = Where(b, c, z) }", p=np.zeros(4, np.int64), z=np.float32(0))  # fmt: skip  # noqa: E501
    device = open_device("cuda")
    with mapped(source, device, {"x": floats(2, 4), "on": np.zeros((2, 4), np.float32)}) as session:
        feed = {"x": floats(2, 4, seed=1), "on": np.ones((2, 4), np.float32)}
        assert_same(session.run(feed), {"y": feed["x"]})


def test_a_pytorch_model_is_mapped(device):
    torch = pytest.importorskip("torch")
    with mapped(lambda x: {"y": torch.add(x, 1)}, device, filled(0), example=filled(0), options={}) as session:
        assert is_right(session.run(filled(5)), 5)
        assert (session.stats()["replays"], session.stats()["uploads"]) == (1, 0)


def test_a_built_shape_is_gathered_on_the_threads_asked_for(monkeypatch):
    gather, threads = Batch.gather, []
    monkeypatch.setattr(Batch, "gather", lambda *arguments: threads.append(arguments[4]) or gather(*arguments))
    with open_session(add_one(), cpu_devices()[0], staging_threads=13) as session:
        session.warmup(filled(0, 20_000))
        assert is_right(session.run(filled(1, 20_000)), 1)
    assert set(threads) == {13}


@pytest.mark.parametrize(
    "wrong", [{"staging": "zero-copy"}, *({"staging_threads": n} for n in (0, 17, 1.0, True, "2"))]
)
def test_a_bad_value_is_refused(wrong):
    with pytest.raises(hr.InputError, match=f"{next(iter(wrong))}=.* is not valid"):
        hr.Session(add_one(), "cpu", **wrong)
