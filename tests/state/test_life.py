"""The order of steps, failures, memory, and what a state's methods do."""

import gc
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import numpy as np
import pytest

import headrace as hr
from tests.models import assert_same, counted, floats, model, open_session
from tests.state.sequences import LOG, RECURRENT, ByHand, Checked, decoder, greedy, ids, noise, together
from tests.watched import cpu_devices, open_device


def warm_log(session):
    state, engine = session.state(), ByHand(LOG)
    for number in range(6):
        assert_same(session.run(ids(number), state=state), engine(ids(number)))
        session.warmup()
    return state, engine


@pytest.mark.parametrize("merge", [False, True])
def test_submitted_steps_run_in_order_on_the_values_that_they_were_given(opened, merge):
    session = opened(RECURRENT, merge=merge)
    states, engines, steps = [session.state() for _ in range(3)], [ByHand(RECURRENT) for _ in range(3)], []
    for seed, which in enumerate(np.random.default_rng(0).integers(3, size=90)):
        feed = {"x": floats(1, 4, seed=seed)}
        steps.append((session.submit(feed, state=states[which]), engines[which](feed)))
        feed["x"][...] = np.nan
    assert_same(states[0].read(), engines[0].state, 1e-4)
    assert not wait([future for future, _ in steps], 60).not_done
    for future, expected in steps:
        assert_same(future.result(), expected, 1e-4)
    assert session.stats()["requests"] == 90


@pytest.mark.parametrize("merge", [False, True])
def test_threads_with_states_of_their_own_and_one_that_they_share(opened, merge):
    session = opened(LOG, merge=merge)
    shared = session.state()

    def client(number):
        own = Checked(session, LOG, (ids((number + step) % 10) for step in range(12)))
        for _ in range(12):
            own.run()
            session.run(ids(number), state=shared)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client, range(4)))
    assert np.unique(shared.read()["past_log"][0], axis=0, return_counts=True)[1].tolist() == [12] * 4


def test_map_steps_through_one_state(opened):
    session, engine, feeds = opened(LOG), ByHand(LOG), [ids(number % 10) for number in range(50)]
    for feed, results in zip(feeds, session.map(feeds, state=session.state()), strict=True):
        assert_same(results, engine(feed))


def test_a_feed_replaces_a_carried_input_and_reset_empties_it(opened):
    session = opened(LOG)
    state, engine = warm_log(session)
    saved, fork = state.read(), session.state()
    assert_same(session.run(ids(1) | saved, state=fork), expected := engine(ids(1)))
    session.run(ids(2, 3), state=state)
    assert_same(
        session.submit(ids(1) | {"past_log": session.device.upload(saved["past_log"])}, state=state).result(), expected
    )
    for each in (state, fork):
        assert_same(each.read(), engine.state)
    state.reset()
    assert state.read()["past_log"].shape == (1, 0, 4)
    assert_same(session.run({"ids": [[1], [2]]}, state=state), ByHand(LOG, rows=2)({"ids": np.array([[1], [2]])}))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("to", ["host", "device"])
def test_a_carried_output_is_returned_when_named_and_belongs_to_the_caller(opened, to, warm):
    session = opened(LOG)
    state, engine = warm_log(session) if warm else (session.state(), ByHand(LOG))
    results, expected = session.run(ids(4), ["present_log", "y"], to=to, state=state), engine(ids(4))
    assert_same(results, {"present_log": engine.state["past_log"], **expected})
    hr.copy(results["present_log"], np.zeros_like(engine.state["past_log"]))
    state.read()["past_log"][...] = 0
    assert_same(session.run(ids(5), to=to, state=state), engine(ids(5)))


def test_steps_on_the_callers_streams_follow_each_other(opened):
    session = opened(RECURRENT)
    state, engine, streams, steps = session.state(), ByHand(RECURRENT), [session.device.stream() for _ in "ab"], []
    for seed in range(12):
        x, stream = floats(1, 4, seed=seed), streams[seed % 2]
        feed, call = {"x": session.device.upload(x, stream)}, session.run if seed % 3 else session.submit
        steps.append((call(feed, to="device", stream=stream, state=state), engine({"x": x})))
        if seed < 4:
            session.warmup()
    for results, expected in steps:
        assert_same(results.result() if isinstance(results, hr.Future) else results, expected, 1e-4)


def test_warming_up_advances_nothing(opened, route):
    session = opened(source := decoder("gpt2"))
    sequence = Checked(session, source, greedy("gpt2", 5))
    sequence.run()
    session.warmup(feed := sequence.next(), state=sequence.state)
    counts = counted(session, lambda: sequence.check(session.run(feed, state=sequence.state)))
    assert counts["replays"] == (route != "arrays")
    sequence.check_state()


@pytest.mark.parametrize("route", ["late", "seeded", "arrays"])
@pytest.mark.parametrize("warm", [False, True])
def test_a_step_that_fails_leaves_the_state_as_it_was(opened, warm):
    session = opened(LOG)
    state, engine = warm_log(session) if warm else (session.state(), ByHand(LOG))
    for feed, stream in [
        (ids(99), None),
        (ids(99) | {"past_log": floats(1, 3, 4)}, None),
        (ids(99), session.device.stream()),
    ]:
        with pytest.raises(hr.EngineError):
            session.run(feed, to="device", stream=stream, state=state)
    futures = [session.submit(ids(number), state=state) for number in (1, 99, 2)]
    assert isinstance(futures[1].exception(), hr.EngineError)
    assert_same(futures[0].result(), engine(ids(1)))
    assert_same(futures[2].result(), engine(ids(2)))
    assert_same(state.read(), engine.state)


@pytest.mark.parametrize("route", ["late", "arrays"])
def test_only_the_step_at_fault_in_a_shared_launch_fails(opened):
    session = opened(LOG, merge=True)
    good, bad = (Checked(session, LOG, (ids(n) for n in numbers)) for numbers in ([1, 2, 3, 4], [4, 5, 99, 6]))
    together([good, bad], 2)
    assert session.stats()["merged"] == 2
    with pytest.raises(hr.EngineError):
        together([good, bad])
    for each in (good, bad):
        each.run()
        each.check_state()


def test_a_position_past_the_models_last_is_refused(opened):
    session = opened(source := decoder("gpt2"))
    sequence = Checked(session, source, greedy("gpt2", 159))
    sequence.run(2)
    with pytest.raises(hr.InputError, match=r"'position_ids' has the value 160.* only 0 to 159"):
        sequence.run()
    sequence.check_state()


def test_a_position_that_the_model_counts_itself_is_tried_on_the_cpu_near_its_end(opened, route):
    source = model(
        """(float[n, s, 4] x, float[n, past, 4] past_0) => (float[n, s, 4] y, float[n, all, 4] present_0) {
            start = Shape<start = 1, end = 2>(past_0)  count = Shape<start = 1, end = 2>(x)  end = Add(start, count)
            first = Squeeze(start)  last = Squeeze(end)  places = Range(first, last, one)  moved = Add(places, two)
            found = Gather(table, moved)  y = Add(x, found)  present_0 = Concat<axis = 1>(past_0, y) }""",
        table=floats(12, 4),
        one=np.array(1),
        two=np.array(2),
    )
    session, tried = opened(source), []
    sequence = Checked(session, source, ({"x": floats(1, 1, 4, seed=seed)} for seed in range(99)))
    sequence.run(10)
    sequence.session.warmup()
    backend = session.router.backend
    backend.run_on_cpu = lambda *given, run=backend.run_on_cpu: (tried.append(1), run(*given))[1]
    with pytest.raises(hr.EngineError):
        sequence.run()
    assert bool(tried) == (route != "arrays")
    sequence.check_state()


def test_a_step_can_be_cancelled_only_until_it_starts(opened):
    session = opened(LOG)
    state, engine = warm_log(session)
    store, started, may_go = state._stepper.store, threading.Event(), threading.Event()
    store.start = lambda *given, start=store.start: (started.set(), may_go.wait(60), start(*given))[-1]
    first, second, third = (session.submit(ids(number), state=state) for number in (1, 2, 3))
    assert started.wait(60) and second.cancel() and not first.cancel()
    may_go.set()
    assert_same(first.result(), engine(ids(1)))
    assert_same(third.result(), engine(ids(3)))
    with pytest.raises(CancelledError):
        second.result()


@pytest.mark.parametrize("warm", [False, True])
def test_whichever_driver_call_fails_the_state_is_as_it_was(warm):
    device = open_device("late")
    with open_session(LOG, device, graphs=warm or "warmup") as session:
        state, engine = warm_log(session)
        for nth in range(1, 99):
            with device.driver.failing(nth) as failed:
                try:
                    results = session.run(ids(nth % 10), state=state)
                except hr.DeviceError:
                    results = None
            if results is not None:
                assert_same(results, engine(ids(nth % 10)))
            assert_same(session.run(ids(0), state=state), engine(ids(0)))
            if not failed:
                break
        assert 5 < nth < 98


LARGE = model(
    "(float[1] x, float[65536] state) => (float[1] y, float[65536] stateN) { stateN = Add(state, x) y = Neg(x) }"
)


@pytest.mark.parametrize("end", ["close", "drop"])
def test_past_the_memory_limit_a_new_state_is_refused_until_one_ends(opened, end):
    session, states, one = opened(LARGE, memory_limit="8MiB"), [], {"x": np.ones(1, np.float32)}
    with pytest.raises(hr.OutOfMemoryError, match=r"memory_limit of 8.0 MiB leaves no room for a state"):
        for _ in range(33):
            states.append(state := session.state())
            session.submit(one, state=state).result()
    assert len(states) >= 6 and session.stats()["device_bytes"] <= 8 << 20
    for state in states:
        session.run(one, state=state)
        assert (state.read()["state"] == 2).all()
    held, state = session.stats()["state_bytes"], None
    states[-1].close() if end == "close" else states.pop()
    assert session.stats()["state_bytes"] < held
    states.append(session.state())
    states.clear()
    assert session.stats()["state_bytes"] == session.stats()["states"] == 0


def test_a_closed_or_foreign_state_is_refused(opened):
    session, other = opened(LOG), opened(LOG)
    with session.state() as state:
        last = session.submit(ids(1), state=state)
    assert last.done() and state.carry == {"past_log": "present_log"}
    for call in (state.read, state.reset, lambda: session.run(ids(1), state=state)):
        with pytest.raises(hr.ClosedError, match=r"session.state\(\)"):
            call()
    for call in (other.run, other.submit, other.map, other.warmup):
        with pytest.raises(hr.InputError, match="a state of another session"):
            call([] if call == other.map else ids(1), state=session.state())
    with pytest.raises(hr.InputError, match="state= is a dict"):
        session.run(ids(1), state={})
    with pytest.raises(hr.InputError, match="the feed lacks 'ids'"):
        session.submit({}, state=session.state())


def test_closing_the_session_finishes_the_steps_and_frees_the_states():
    device = open_device("threads")
    with open_session(RECURRENT, device, merge=True) as session:
        states, feeds = [session.state() for _ in range(4)], noise(0)
        futures = [session.submit(next(feeds), state=state) for state in states * 5]
    assert all(future.done() and future.result()["y"].shape == (1, 4) for future in futures)
    with pytest.raises(hr.ClosedError):
        states[0].read()
    states[0].close()
    gc.collect()
    device.trim()
    assert not device.driver.blocks


def test_states_are_spread_over_devices_and_stay_there():
    with open_session(RECURRENT, devices := cpu_devices(2)) as session:
        streams = [Checked(session, RECURRENT, noise(seed)) for seed in range(4)]
        for stream in streams * 3:
            stream.run()
        assert [router.requests for router in session._routers] == [6, 6]
        with pytest.raises(hr.InputError, match=r"the state is on cpu$"):
            session.run(streams[0].next(), stream=devices[1].stream(), state=streams[0].state)
