"""Sessions of models that run in pieces, against plain ONNX Runtime."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import headrace as hr
from headrace.buckets.builder import builder
from headrace.runtime.fallback import Fallback
from headrace.serving.pieces import payoff
from headrace.serving.pieces.members import Members
from tests.models import add_one, assert_same, counted, floats, open_session, plain
from tests.pieces import cases
from tests.pieces.cases import CASES, DETECTOR, SPEECH, made, picture, rows, sentence, turns
from tests.watched import cpu_devices, stalled

TOLERANCE = 1e-4
every_case = pytest.mark.parametrize("name", CASES)


def warm(source, device, feeds, **keywords):
    session = open_session(source, device, **keywords)
    session.warmup(*feeds)
    return session


@every_case
def test_a_warm_request_replays_and_gives_the_engines_answer(device, name):
    (source, feeds), stream = CASES[name], device.stream()
    expected = [plain(source, device)(feed) for feed in feeds]
    with hr.check(), warm(source, device, feeds) as session:
        ways = [
            session.run,
            lambda feed: session.submit(feed).result(),
            lambda feed: session.run({key: device.upload(value) for key, value in feed.items()}, to="device"),
            lambda feed: session.run(feed, to="device", stream=stream),
            lambda feed: session.submit(feed, to="device", stream=stream).result(),
        ]
        for way in ways:
            for results, wanted in zip([way(feed) for feed in feeds], expected, strict=True):
                assert_same(results, wanted, TOLERANCE)
        stats = session.stats()
    assert stats["replays"] == stats["requests"] == len(ways) * len(feeds)
    assert session.stats()["device_bytes"] <= stats["device_bytes"] // 2


@every_case
def test_requests_are_right_while_their_pieces_are_built(device, name):
    source, feeds = CASES[name]
    expected = [plain(source, device)(feed) for feed in feeds]
    with open_session(source, device) as session, ThreadPoolExecutor(3) as threads:
        for _ in range(12):  # studies come before builds, and each may take a round
            for each in (session.map(feeds * 2), threads.map(session.run, feeds * 2)):
                for results, wanted in zip(each, expected * 2, strict=True):
                    assert_same(results, wanted, TOLERANCE)
            if session.stats()["replays"] >= len(feeds):
                break
            session.warmup()
        assert session.stats()["replays"] > 0


@pytest.mark.parametrize(
    ("source", "feed", "waits"),
    [
        (DETECTOR, picture(), 1),
        (SPEECH, sentence(), 2),
        (cases.BRANCH, rows(3), 2),
        (cases.SELECTION, rows(3), 1),
        (cases.COUNTED_LOOP, turns(6), 2),
    ],
    ids=["detector", "speech", "branch", "selection", "counted loop"],
)
def test_the_host_waits_only_where_it_must_read(device, source, feed, waits):
    with warm(source, device, [feed]) as session, device.driver.counting() as calls:
        grown = counted(session, lambda: session.run(feed))
    assert (grown["host_waits"], grown["downloads"], grown["replays"], calls["allocate"]) == (waits, waits, 1, 0)


def test_only_the_durations_come_down_between_the_pieces_of_speech():
    (device,), feed = cpu_devices(), sentence(40)
    with warm(SPEECH, device, [feed]) as session, device.driver.counting() as calls:
        wave = session.run(feed)["wave"]
    assert calls["download_bytes"] == wave.nbytes + feed["durations"].nbytes


def test_one_bucket_serves_many_predicted_lengths(device):
    with warm(SPEECH, device, [sentence(6, each=4)]) as session:
        for each in (4, 3, 2, 1):
            assert_same(session.run(feed := sentence(6, each=each)), plain(SPEECH, device)(feed), TOLERANCE)
        assert session.stats()["replays"] == 4 and session.stats()["padded"] == 3


@pytest.mark.parametrize(
    ("source", "usual", "odd", "length"),
    [
        (DETECTOR, picture(), picture(score=-1), 0),
        (DETECTOR, picture(), picture(score=1), 12),
        (SPEECH, sentence(), sentence(each=0), 0),
        (SPEECH, sentence(), sentence(each=-2), 0),
        (cases.TWO_STAGES, rows(12), rows(12, scale=0), 0),
        (cases.COUNTED_LOOP, turns(2), turns(0), 3),
        (cases.WHILE_LOOP, rows(2), rows(2, scale=0), 2),
    ],
    ids=["no boxes", "every box", "no frames", "negative frames", "no rows", "no turns", "never starts"],
)
def test_an_empty_or_a_full_result_is_the_engines(device, source, usual, odd, length):
    engine = plain(source, None if source is SPEECH else device)  # its CUDA kernel for noise divides by the size
    with warm(source, device, [usual]) as session:
        for feed in (odd, odd, usual, odd):
            assert_same(results := session.run(feed), engine(feed), TOLERANCE)
            session.warmup()
    assert len(next(iter(results.values()))) == length


@pytest.mark.parametrize(("limit", "each"), [("64MiB", 2e5), ("64MiB", 1e9), (None, 1e12), (None, 1e18)])
def test_a_predicted_length_past_the_limit_is_refused_before_any_memory_is_taken(device, limit, each):
    with warm(SPEECH, device, [sentence()], memory_limit=limit) as session:
        held = session.stats()["device_bytes"]
        for call in (session.run, lambda feed: session.submit(feed).result()):
            with pytest.raises(hr.OutOfMemoryError, match=r"predicts a size of .* memory_limit"):
                call(sentence(each=each))
        assert session.stats()["device_bytes"] <= held + (1 << 16)
        assert_same(session.run(feed := sentence(each=200)), plain(SPEECH, device)(feed), TOLERANCE)


def test_an_odd_request_for_no_noise_does_not_reach_the_devices_own_kernel(device):
    with warm(SPEECH, device, [sentence()]) as session:
        for to in ("host", "device"):
            assert_same(results := session.run(feed := sentence(each=-2), to=to), plain(SPEECH)(feed))
            assert isinstance(results["wave"], hr.Tensor) == (to == "device")
        assert session.router._members.whole is None and session.stats()["eager_runs"] == 2


@pytest.mark.parametrize(
    "steps",
    [
        "start = ReduceMin<keepdims = 0>(times)  all = Range(start, end, i1)  steps = Sub(all, start)",
        "is_late = Equal(end, late)  count = Where(is_late, i1, seven)  steps = Range(i0, count, i1)",
    ],
    ids=["an offset", "a comparison"],
)
def test_a_huge_number_that_is_no_length_is_not_refused(device, steps):
    source = made(
        f"""(int64[n] times, float[1, 8] row) => (float[k, 8] y) {{
            end = ReduceMax<keepdims = 0>(times)  {steps}
            f = Cast<to = 1>(steps)  column = Unsqueeze(f, second)  y = MatMul(column, row)
        }}""",
        **{"late": np.int64(10**12 + 29), "seven": np.int64(7)} if "late" in steps else {},
    )
    feeds = [{"times": np.arange(30) + start, "row": floats(1, 8)} for start in (5, 10**12, 10**8, 5)]
    with warm(source, device, feeds[:1]) as session:
        for feed in feeds:
            assert_same(session.run(feed), plain(source)(feed), TOLERANCE)
        assert session.stats()["replays"] == 2, session.explain()


def test_a_loops_body_is_given_true_whatever_number_its_condition_came_from(device):
    source = made(
        """(float[n, 8] x, int64 turns) => (float[n, 8] y) {
            y = Loop<body = b (int64 i, bool go, float[n, 8] p) => (bool on, float[n, 8] q) {
                k = Cast<to = 1>(go)  m = MatMul(p, w)  q = Add(m, k)
                total = ReduceL1<keepdims = 0>(q)  on = Cast<to = 9>(total)
            }>(turns, "", x)
        }"""
    )
    with warm(source, device, [turns(3)]) as session:
        assert_same(session.run(turns(3)), plain(source)(turns(3)), TOLERANCE)
        assert session.stats()["replays"] == 1


def test_the_pieces_share_one_limit_and_hold_the_weights_once(cpu):
    w, limit = floats(512, 512), 20 << 20
    text = """(float[n, 512] x) => (float[k, 512] y) {
        h = MatMul(x, w)  s = ReduceMean<keepdims = 0>(h, second)  good = Greater(s, zero)
        chosen = Compress<axis = 0>(h, good)  y = MatMul(chosen, v)
    }"""
    source = made(text, w=w, v=w.T.copy())
    with open_session(source, cpu, memory_limit=limit) as session:
        session.run({"x": floats(4, 512)})
        assert cpu.driver.memory()[0] < 2 * w.nbytes * 1.3
        for length in (8, 30, 60, 120, 250, 400):
            session.warmup({"x": floats(length, 512, seed=length)})
            session.warmup()
            assert session.stats()["device_bytes"] + session.router.pools.pinned.limit <= limit
        assert "leaves no room" in session.explain() or "evicted" in session.explain()


def test_submit_waits_for_no_piece_and_has_read_its_inputs(cpu):
    feed = sentence()
    expected, tensor = plain(SPEECH)(feed), cpu.upload(feed["x"])
    with warm(SPEECH, cpu, [feed]) as session:
        with stalled(*session.router._idle_streams):
            future = session.submit(feed | {"x": tensor})
            feed["durations"][:] = 9
            hr.copy(tensor, np.zeros(tensor.shape, np.float32))
            assert not future.done()
        assert_same(future.result(), expected, TOLERANCE)


def test_a_piece_that_no_wanted_output_needs_is_not_run(device):
    with warm(cases.TWO_STAGES, device, [rows(12)]) as session:
        every, one = (counted(session, lambda names=names: session.run(rows(12), names)) for names in (None, ["y"]))
        assert_same(session.run(rows(12), ["y"]), {"y": plain(cases.TWO_STAGES, device)(rows(12))["y"]}, TOLERANCE)
    assert one["downloads"] < every["downloads"]


def test_results_that_pass_through_belong_to_the_caller(device):
    source = made(
        """(float[n, 8] x, bool[m] c) => (float[n, 8] y, float[n, 8] z, float[n, 8] x, float[8, 8] v) {
            y, z = If<then_branch = a () => (float[n, 8] p, float[n, 8] q) { p = MatMul(x, w)  q = Identity(p) },
                      else_branch = b () => (float[n, 8] r, float[n, 8] s) { r = Identity(x)  s = Identity(x) }>(c)
        }"""
    )
    with open_session(source, device) as session:
        for holds in (True, False, True):
            feed = rows(3) | {"c": np.array([holds])}
            assert_same(results := session.run(feed), plain(source, device)(feed), TOLERANCE)
            for index, array in enumerate([*results.values(), feed["x"]]):
                array[...] = index
            assert [array.max() for array in results.values()] == [0, 1, 2, 3]
        assert "Where its condition holds" in session.explain()


def test_a_bad_request_names_its_input_and_the_next_works(device):
    with warm(DETECTOR, device, [picture()]) as session:
        with pytest.raises(hr.InputError, match="'x' has shape"):
            session.run(picture() | {"x": floats(12, 7)})
        with pytest.raises(hr.InputError, match="'corners' has size 5"):
            session.run(picture() | {"corners": floats(5, 4)})
        assert_same(session.run(picture()), plain(DETECTOR, device)(picture()), TOLERANCE)


def test_an_optional_input_or_a_value_that_is_no_tensor_runs_the_model_whole(device):
    source = made("(float[n, 8] x, float[8, 8] w) => (int64[2, k] y) { h = MatMul(x, w)  r = Relu(h)  y = NonZero(r) }")
    with warm(source, device, [rows(3)]) as session:
        for feed in (rows(3) | {"w": cases.V}, rows(3)):
            assert_same(session.run(feed), plain(source, device)(feed))
        assert session.stats()["replays"] == 1 and "optional input 'w'" in session.explain()
    source = made(
        """(float[n, 8] x) => (float[k, 8] y) {
            h = MatMul(x, w)  s = ReduceMean<keepdims = 0>(h, second)  good = Greater(s, zero)
            chosen = Compress<axis = 0>(h, good)  text = Cast<to = 8>(chosen)  g = MatMul(chosen, v)
            shape = Shape(g)  same = Reshape(text, shape)  back = Cast<to = 1>(same)  y = Add(back, g)
        }"""
    )
    with open_session(source, device) as session:
        for seed in range(3):
            assert_same(session.run(rows(9, seed)), plain(source, device)(rows(9, seed)), TOLERANCE)
        assert "Requests run the model whole" in session.explain()


def test_named_sizes_hold_for_the_piece_that_has_the_input(device):
    with warm(SPEECH, device, [sentence(5, each=9)], buckets={"n": [16]}) as session:
        assert "'x' [16, 8]" in session.explain()
        assert_same(session.run(sentence(9)), plain(SPEECH, device)(sentence(9)), TOLERANCE)


def test_explain_shows_each_piece_and_what_ended_it(device):
    with warm(SPEECH, device, [sentence()]) as session:
        lines = [line for line in session.explain().splitlines() if line.startswith("Piece")]
        assert "draws random numbers" in session.explain()
    assert [line.split(", ")[2].split(".")[0].split(":")[0] for line in lines] == [
        "is captured",
        "runs on the host",
        "is captured",
    ]
    assert "ends because the output shape of Range" in lines[0]


def test_a_pipeline_takes_a_model_in_pieces_between_two_others(device):
    before = made("(float[n, 8] raw) => (float[n, 8] x) { x = Neg(raw) }")
    sessions = [open_session(source, device) for source in (before, DETECTOR, add_one("found", "moved"))]
    feeds = [{"raw": -feed["x"], "corners": feed["corners"]} for feed in map(picture, (12, 12, 9), range(3))]
    with hr.check(), hr.Pipeline(sessions) as pipeline:
        pipeline.warmup(*feeds)
        on_stream = [pipeline.run(feed, to="device", stream=device.stream()) for feed in feeds]
        for each in (map(pipeline.run, feeds), pipeline.map(feeds), on_stream):
            for results, feed in zip(each, feeds, strict=True):
                found = plain(DETECTOR, device)({"x": -feed["raw"], "corners": feed["corners"]})
                assert_same(results, {"scores": found["scores"], "moved": found["found"] + 1}, TOLERANCE)
    assert sessions[1].stats()["replays"] >= 9


def test_each_lane_has_every_piece(device):
    with warm(SPEECH, device, [sentence()], lanes=2) as session:
        assert session.stats()["lanes"] == 2 and session.explain().count("on 2 lanes") == 2


def test_the_timeline_shows_a_replay_for_each_piece(device, tmp_path):
    with warm(SPEECH, device, [sentence()]) as session, hr.trace(path := tmp_path / "trace.json"):
        session.run(sentence())
    events = json.loads(path.read_text())["traceEvents"]
    assert sum(event["name"] == "replay" and event.get("cat") == "device" for event in events) == 2


def test_a_restart_builds_each_pieces_buckets_ahead(cpu, tmp_path):
    for is_restart in (False, True):
        with open_session(DETECTOR, cpu, cache_dir=tmp_path) as session:
            session.warmup(*[picture()] * (not is_restart))
            session.run(picture())
            assert session.stats()["replays"] == 1


@pytest.fixture
def choice_of_ways(monkeypatch):
    """As on a GPU, where each such piece has a choice of ways, and a convolution would be slow on a new shape."""
    on_device = Members._on_device

    def with_a_choice(*arguments):
        router = on_device(*arguments)
        router.traits = router.backend.traits = replace(router.traits, replans=True)
        router.fallback = Fallback(router.backend, router.scheduler.is_idle, router.scheduler.add_job)
        return router

    monkeypatch.setattr(Members, "_on_device", with_a_choice)


def test_a_light_eager_piece_tries_other_ways_from_its_first_requests(cpu, choice_of_ways):
    with warm(DETECTOR, cpu, [picture()]) as session:
        tail = session.router._members.routers()[-1]
        tail.table.limits = tail.table.limits._replace(direct=None)  # which leaves the CPU no choice
        tail.table.forget_plans()
        for _ in range(4):
            session.run(picture())
            builder.wait_until(tail.scheduler.is_settled)
        assert tail.fallback._own.looks > 0


@pytest.mark.parametrize("name", ["detector", "speech", "two stages"])
def test_a_piece_with_no_graph_may_go_from_host_to_host(cpu, choice_of_ways, name):
    source, feeds = CASES[name]
    with open_session(source, cpu) as session:
        assert_same(session.run(feeds[0]), plain(source)(feeds[0]), TOLERANCE)
        assert (session.stats()["cold_runs"], session.stats()["cpu_runs"]) == (1, 1)
        session.warmup(*feeds)
        for feed in feeds:
            for to in ("host", "device"):
                assert_same(session.run(feed, to=to), plain(source)(feed), TOLERANCE)
        grown = counted(session, lambda: session.run(feeds[0]))
    assert (grown["replays"], grown["host_waits"]) == (1, 1 if name == "detector" else 2)


def test_a_model_that_is_quicker_whole_is_not_run_in_pieces(cpu, monkeypatch):
    """Each reading of the clock takes a second, and a run of the pieces ten more."""
    clock, engine = iter(range(10**6)), plain(SPEECH)
    for module in ("payoff", "router"):
        monkeypatch.setattr(f"headrace.serving.pieces.{module}.perf_counter", lambda: next(clock))
    with warm(SPEECH, cpu, [sentence()]) as session:
        router, run_pieces = session.router, session.router._run_pieces
        router._payoff = payoff.Payoff({"on the CPU": router.backend.run_on_cpu}, router.scheduler.add_job)
        router._run_pieces = lambda *arguments: ([next(clock) for _ in range(10)], run_pieces(*arguments))[1]
        for _ in range(20):
            assert_same(session.run(sentence()), engine(sentence()), TOLERANCE)
            builder.wait_until(router.scheduler.is_settled)
        assert session.stats()["replays"] == 1 and "19 on the CPU" in session.explain()


@pytest.mark.parametrize("name", ["speech", "counted loop"])
def test_any_driver_call_may_fail_and_the_next_request_works(name):
    (device,), (source, (feed, *_)) = cpu_devices(order="seeded"), CASES[name]
    expected = plain(source)(feed)
    with warm(source, device, [feed]) as session:
        for nth in count(1):
            with device.driver.failing(nth) as failed, suppress(hr.DeviceError):
                assert_same(session.run(feed), expected, TOLERANCE)
            assert_same(session.run(feed), expected, TOLERANCE)
            if not failed:
                break
    assert nth > 10


def test_closing_waits_for_submitted_requests_and_gives_back_all_memory(cpu):
    feeds = [sentence(5, seed) for seed in range(8)]
    with warm(SPEECH, cpu, feeds[:1]) as session:
        futures = [session.submit(feed) for feed in feeds]
    for future, feed in zip(futures, feeds, strict=True):
        assert_same(future.result(0), plain(SPEECH)(feed), TOLERANCE)
    cpu.trim()
    assert not cpu.driver.blocks
    with pytest.raises(hr.ClosedError):
        session.run(feeds[0])


def test_a_state_is_carried_through_the_pieces(device):
    engine, feed = plain(cases.BRANCH, device), rows(3)
    with warm(cases.BRANCH, device, [feed]) as session, session.state(carry={"x": "y"}) as state:
        for step in range(3):
            results = session.run({} if step else feed, ["y"], state=state)
            assert_same(results, expected := engine(feed), TOLERANCE)
            feed = {"x": expected["y"]}
