"""Third-party models against plain ONNX Runtime on the same device."""

import numpy as np
import pytest

from benchmarks.workloads import encoder, minilm, packaged_model
from tests.models import assert_same, open_session, plain
from tests.watched import open_device

TOLERANCE = 1e-3
OCR = {
    "PP-OCRv6_rec_small": (48, 64),
    "PP-OCRv6_det_small": (64, 96),
    "ch_ppocr_mobile_v2.0_cls_mobile": (48, 192),
}
ORDERS = {"rising": [1, 3, 6], "falling": [6, 3, 1], "random": [3, 6, 1]}


@pytest.fixture(params=["late", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return open_device(request.param)


def sentences(batch, length=12, seed=0):
    feed = encoder().feed(batch, length, seed=seed)
    feed["attention_mask"][-1, length // 2 :] = 0
    return feed


def load(name):
    """The model's file, and a maker of feeds by batch size and seed."""
    if name not in OCR:
        return minilm(f"onnx/{name}.onnx"), lambda batch, seed: sentences(batch, seed=seed)
    return packaged_model("rapidocr", f"models/{name}.onnx"), lambda batch, seed: {
        "x": np.random.default_rng(seed).random((batch, 3, *OCR[name]), np.float32)
    }


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["model", *OCR])
def test_buckets_built_in_any_order_pad_the_batch_and_replay(device, name, order):
    if device.driver.is_host and order != "random":
        pytest.skip("only a GPU's graphs hold addresses that another build could move")
    path, draw = load(name)
    with open_session(path, device) as session:
        for batch in [*ORDERS[order], 5]:  # the first bucket is exact, since no axis has varied yet
            session.warmup(draw(batch, 0))
        feeds = [draw(batch, seed) for seed, batch in enumerate([1, 3, 5, 6, 1, 5], 1)]
        results, expected = [session.run(feed) for feed in feeds], plain(path, device)
        for result, feed in zip(results, feeds, strict=True):
            assert_same(result, expected(feed), TOLERANCE)
        assert (session.stats()["replays"], session.stats()["padded"]) == (6, 2), session.explain()


def test_the_quantized_encoder_is_padded_with_the_same_results(device):
    path, draw = load("model_quantized")
    with open_session(path, device) as session:
        session.warmup(draw(3, 0), draw(6, 0))
        assert_same(session.run(draw(5, 1)), plain(path, device)(draw(5, 1)), TOLERANCE)
        assert session.stats()["padded"] == device.driver.is_host, session.explain()  # a GPU cannot capture it


def test_a_masked_sequence_is_padded_when_it_is_named(device):
    with open_session(minilm(), device, buckets={"batch_size": [4], "sequence_length": [16, 32]}) as session:
        session.warmup(sentences(3, 12), sentences(3, 20))
        expected = plain(minilm(), device)
        for batch, length in [(1, 2), (4, 16), (2, 17), (3, 31)]:
            feed = sentences(batch, length, seed=length)
            assert_same(session.run(feed), expected(feed), TOLERANCE)
        assert (session.stats()["replays"], session.stats()["padded"]) == (4, 3), session.explain()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("PP-OCRv6_rec_small", [(48, 70), (48, 91), (48, 83), (48, 40)]),
        ("PP-OCRv6_det_small", [(64, 64), (160, 160), (96, 128), (160, 32)]),
    ],
)
def test_text_lines_and_pages_of_new_sizes_replay(device, name, sizes):
    path, _ = load(name)
    feeds = [{"x": np.random.default_rng(size).random((1, 3, *size), np.float32)} for size in sizes]
    with open_session(path, device) as session:
        session.run(feeds[0])
        session.warmup(feeds[1])
        for feed in feeds[2:]:
            assert_same(session.run(feed), plain(path)(feed), TOLERANCE)
        assert (session.stats()["replays"], session.stats()["builds"]) == (2, 1), session.explain()


@pytest.mark.parametrize("to", ["host", "device"])
def test_silero_keeps_its_state_across_batches_and_rates(device, to):
    path, rng = packaged_model("silero_vad", "data/silero_vad.onnx"), np.random.default_rng(0)
    with open_session(path, device) as session:
        expected = plain(path, device)
        for batch, rate in [(1, 16000), (2, 8000), (4, 16000), (2, 16000), (1, 8000), (4, 8000), (1, 16000)]:
            ours = theirs = np.zeros((2, batch, 128), np.float32)
            for step in range(4):
                feed = {"input": rng.random((batch, rate * 36 // 1000), np.float32) - 0.5, "sr": np.array(rate)}
                if step == 1:
                    session.warmup(feed | {"state": theirs})
                result, wanted = session.run(feed | {"state": ours}, to=to), expected(feed | {"state": theirs})
                assert_same(result, wanted, TOLERANCE)
                ours, theirs = result["stateN"], wanted["stateN"]
        assert session.stats()["replays"] >= 21 and "Each value of 'sr'" in session.explain()
