"""One session among many threads, and beside other users of the GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models import GEMM, assert_same, floats, open_session, plain
from tests.watched import open_device


def test_threads_with_shapes_of_their_own_get_their_own_results_while_buckets_build(device):
    expected = plain(GEMM, device)
    feeds = [[{"x": floats(rows, 4, seed=100 * rows + turn)} for turn in range(12)] for rows in range(2, 34)]
    with open_session(GEMM, device, buckets={"n": [4, 16, 40]}) as session, ThreadPoolExecutor(32) as pool:
        for _ in range(3):
            for own, results in zip(feeds, list(pool.map(lambda own: list(map(session.run, own)), feeds)), strict=True):
                for feed, result in zip(own, results, strict=True):
                    assert_same(result, expected(feed))
            session.warmup()
        assert session.stats()["builds"] == 3 and session.stats()["replays"], session.explain()


def test_short_lived_threads_build_one_bucket_and_leave_nothing_behind(device):
    expected, feed, results = plain(GEMM, device), {"x": floats(2, 4)}, []
    with open_session(GEMM, device) as session:
        for turn in range(60):
            thread = threading.Thread(target=lambda: results.append(session.run(feed)))
            thread.start()
            thread.join()
            if turn < 10:
                session.warmup()
                warm = session.stats()
        assert (session.stats()["builds"], session.stats()["allocations"]) == (1, warm["allocations"])
    assert len(results) == 60
    for result in results:
        assert_same(result, expected(feed))


@pytest.mark.gpu
def test_device_wide_waits_between_requests_never_meet_a_capture():
    torch, device = pytest.importorskip("torch"), open_device("cuda")
    expected = plain(GEMM, device)
    with open_session(GEMM, device, buckets=None) as session:
        turn = 0
        while session.stats()["builds"] < 6:
            turn += 1
            feed = {"x": floats(1 + turn % 6, 4, seed=turn)}
            assert_same(session.run(feed), expected(feed))
            for _ in range(5):
                assert torch.ones(8, device="cuda").sum().item() == 8
                torch.cuda.synchronize()
        assert device.driver.calls["capture"] == 6


@pytest.mark.gpu
def test_a_capture_spoiled_by_another_thread_is_tried_again(caplog, monkeypatch):
    torch, device = pytest.importorskip("torch"), open_device("cuda")
    torch.ones(8, device="cuda").sum().item()
    capture, spoiled = device.driver.inner.capture, []

    def spoil_the_first(record, stream):
        def with_a_wait():
            with ThreadPoolExecutor(1) as other:
                spoiled.append(other.submit(torch.cuda.synchronize).exception())
            record()

        return capture(record if spoiled else with_a_wait, stream)

    monkeypatch.setattr(device.driver.inner, "capture", spoil_the_first)
    expected = plain(GEMM, device)
    with open_session(GEMM, device, buckets=None) as session:
        for turn in range(20):
            feed = {"x": floats(2, 4, seed=turn)}
            assert_same(session.run(feed), expected(feed))
            session.warmup()
        assert session.stats()["replays"] and device.driver.calls["capture"] == 2, session.explain()
    assert caplog.text.count('graphs="warmup"') == 1
