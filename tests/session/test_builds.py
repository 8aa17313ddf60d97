"""A build beside an eviction, a replay, Ctrl-C or an error of its own."""

import time

import pytest

import headrace as hr
from headrace.buckets import builder as building
from headrace.buckets import scheduler, studies
from headrace.buckets.build import Build
from headrace.buckets.builder import builder
from tests.models import GEMM, assert_same, floats, open_session, repeat, x


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(("step", "offer"), [(0.001, 0.03), (0.4, 0.4), (9, 1)])
def test_a_capture_waits_longer_for_a_caller_where_steps_are_slow(monkeypatch, step, offer):
    own, offers = building.Builder(), []
    monkeypatch.setattr(own._changed, "wait_for", lambda _, seconds: offers.append(seconds))
    with monkeypatch.context() as patch:
        patch.setattr(building, "perf_counter", iter([0, step]).__next__)
        own._step(building.Job("first", iter([building.CAPTURE])), captures=False)
    own._jobs += [other := building.Job("second", iter([]))] * 2
    assert [own._next(), own._next()] == [(other, False)] * 2 and offers == [offer, 0.03]


def test_a_bucket_that_is_evicted_while_it_gains_a_lane_leaves_no_program_behind(cpu):
    with open_session(GEMM, cpu, buckets=None) as session:
        session.warmup(x(2, 4))
        router = session.router
        (bucket,) = router.table.built

        def evict():
            router.scheduler._eviction.evict([bucket])

        router.scheduler.promote(bucket, [floats(2, 4)])
        wait_for(lambda: builder.offer)
        router.scheduler.add_job(router.scheduler._evict(evict))  # as keep_within_limit does
        wait_for(lambda: not router.table.built)
        session.warmup()
        programs = bucket.programs
    assert [program for program in programs if program.instance is not None] == []


@pytest.mark.parametrize(("module", "rows"), [(studies, [3, 5]), (scheduler, [5, 5])], ids=["study", "build"])
def test_ctrl_c_while_a_sample_is_copied_does_not_stop_later_builds(cpu, monkeypatch, module, rows):
    def interrupted(values):
        raise KeyboardInterrupt

    with open_session(GEMM, cpu) as session:
        session.run(x(rows[0], 4))
        with monkeypatch.context() as patch:
            patch.setattr(module, "snapshot", interrupted)
            with pytest.raises(KeyboardInterrupt):
                session.run(x(rows[1], 4))
        repeat(session, GEMM, [x(5, 4)], 12)
        assert session.stats()["replays"]


def test_a_build_that_fails_with_a_foreign_error_is_tried_ever_more_rarely(cpu, monkeypatch):
    tries = []

    def compiled(*arguments):
        tries.append(None)
        raise MemoryError

    monkeypatch.setattr(Build, "compiled", compiled)
    with open_session(GEMM, cpu) as session:
        repeat(session, GEMM, [x(2, 4)], 40)
    assert 0 < len(tries) <= 6


@pytest.mark.gpu
def test_a_build_does_not_share_a_cublas_workspace_with_the_graphs_that_are_replaying():
    torch = pytest.importorskip("torch")
    layers = [layer for _ in range(20) for layer in (torch.nn.Linear(8192, 64), torch.nn.Linear(64, 8192, bias=False))]
    for layer in layers:  # long and thin, for kernels that need a workspace
        torch.nn.init.orthogonal_(layer.weight, (8192 / 64) ** 0.25 / 3)
    module, feed = torch.nn.Sequential(*layers).eval().cuda(), x(64, 8192)
    with hr.Session(module, "cuda:0", example=feed, buckets=None, lanes=1) as session:
        session.warmup(feed)
        expected = session.run(feed)
        for rows in range(48, 64):
            session.router.scheduler.promote(
                session.router.plan_for([sample := floats(rows, 8192, seed=rows)]).bucket, [sample]
            )
            while session.stats()["building"]:
                assert_same(session.run(feed), expected, 0)
        assert session.stats()["builds"] == 17
