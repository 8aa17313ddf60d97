"""Sequences give plain ONNX Runtime's tokens on every route, and cost what a step should."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from tests.models import assert_same, counted, floats, model, open_session
from tests.state.sequences import FAMILIES, RECURRENT, ByHand, Checked, decoder, greedy, noise, together
from tests.watched import open_device


def warm(sequence, steps=5):
    for _ in range(steps):
        sequence.run()
        sequence.session.warmup()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_state_gives_the_engines_tokens_as_it_outgrows_its_block_and_its_bucket(opened, route, family):
    session = opened(source := decoder(family))
    sequence = Checked(session, source, greedy(family, 20))
    warm(sequence, 72)
    sequence.check_state()
    stats = session.stats()
    least = 1 if route == "cuda" else 60  # on a GPU, a further bucket is built only once it would have saved time
    assert route == "arrays" or (stats["replays"] >= least and stats["builds"] <= 4), session.explain()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_that_is_passed_back_replays_on_one_bucket(device, family):
    with open_session(source := decoder(family), device) as session:
        ours, engine, feeds, results = ByHand(source, session.run), ByHand(source), greedy(family, 3), None
        for _ in range(30):
            results = ours(feed := feeds.send(results))
            assert_same(results, engine(feed), 1e-4)
            session.warmup()
        assert session.stats()["replays"] >= 25 and session.stats()["builds"] == 1, session.explain()


@pytest.mark.parametrize("positions", [32, 64])
def test_a_model_with_few_positions_replays_up_to_its_last(cpu, positions):
    source = model(
        """(float[n, s, 4] x, float[n, past, 4] past_0) => (float[n, s, 4] y, float[n, all, 4] present_0) {
            present_0 = Concat<axis = 1>(past_0, x)  start = Shape<start = 1, end = 2>(past_0)
            end = Shape<start = 1, end = 2>(present_0)  rows = Slice(table, start, end)  y = Add(x, rows) }""",
        table=floats(positions, 4),
    )
    with open_session(source, cpu) as session:
        sequence = Checked(session, source, ({"x": floats(1, 1 if n else 24, 4, seed=n)} for n in range(99)))
        warm(sequence, 7)
        assert counted(session, lambda: sequence.run(positions - 30))["replays"] == positions - 30, session.explain()


@pytest.mark.parametrize("family", FAMILIES)
def test_first_steps_of_different_lengths_share_a_bucket(cpu, family):
    with open_session(source := decoder(family), cpu) as session:
        for prompt in (17, 18, 19, 20):
            warm(Checked(session, source, greedy(family, prompt)), 2)
        assert counted(session, Checked(session, source, greedy(family, 21)).run)["replays"], session.explain()


@pytest.mark.parametrize("family", FAMILIES)
def test_states_of_several_rows_take_turns_on_a_lane(opened, family):
    session = opened(source := decoder(family), lanes=1)
    sequences = [Checked(session, source, greedy(family, prompt, 2), 2) for prompt in (4, 5)]
    for turn in np.random.default_rng(0).integers(2, size=24):
        warm(sequences[turn], 1)
    for sequence in sequences:
        sequence.check_state()


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_warm_step_moves_only_what_is_new(family):
    device = open_device("late")
    with open_session(source := decoder(family), device) as session:
        warm(sequence := Checked(session, source, greedy(family, 9)), 8)
        with device.driver.counting() as calls:
            counts = counted(session, sequence.run)
        grown = [array[:, :, -1] for name, array in sequence.engine.state.items() if "encoder" not in name]
        assert calls["device_copy_bytes"] == 2 * sum(entry.nbytes for entry in grown)
        assert calls["download_bytes"] == 64 * 4
        assert [counts[name] for name in ("requests", "replays", "host_waits", "allocations")] == [1, 1, 1, 0]


def test_an_open_state_does_not_hide_why_other_requests_are_not_merged(cpu):
    graph = "(float[n, 4] x, float[n, 4] h) => (float[n, 4] hn) { r = RandomNormalLike<seed = 1.0>(x)  hn = Add(r, h) }"
    with open_session(model(graph), cpu, merge=True) as session, session.state():
        assert "Requests are not merged: the model draws random numbers" in session.explain()


@pytest.mark.parametrize("family", FAMILIES)
def test_states_of_different_lengths_share_launches_as_they_join_and_leave(opened, route, family):
    session = opened(source := decoder(family), merge=True)
    sequences = [Checked(session, source, greedy(family, prompt)) for prompt in (3, 11, 30)]
    for step in range(14):
        if step == 4:
            sequences.append(Checked(session, source, greedy(family, 7)))
        if step == 9:
            (leaving := sequences.pop(1)).check_state()
            leaving.state.close()
        together(sequences)
        session.warmup()
    counts = counted(session, lambda: together(sequences))
    for sequence in sequences:
        sequence.check_state()
    if family == "t5":  # the latecomer is at another step, and no mask hides that
        assert counts["merged"] == 2 and "Their caches must be equally long" in session.explain()
        assert "not merged" not in session.explain()
    else:
        assert [counts[name] for name in ("requests", "merged", "merged_launches")] == [3, 3, 1], session.explain()
        assert counts["replays"] == (route != "arrays")


def test_many_streams_share_launches_of_a_bounded_size(opened):
    session = opened(RECURRENT, merge={"largest_batch": 16})
    streams = [Checked(session, RECURRENT, noise(seed)) for seed in range(37)]
    streams += [Checked(session, RECURRENT, noise(seed, 2), 2) for seed in (50, 51)]
    for _ in range(5):
        together(streams)
        session.warmup()
    counts = counted(session, lambda: together(streams))
    assert [counts[name] for name in ("requests", "merged", "merged_launches")] == [39, 39, 4]
    for stream in streams:
        stream.check_state()


def test_silero_merges_streams_of_one_rate(opened):
    if (package := find_spec("silero_vad")) is None:
        pytest.skip("needs the silero-vad package")
    source = Path(package.origin).with_name("data").joinpath("silero_vad.onnx").read_bytes()

    def audio(seed, rate):
        for step in range(99):
            yield {"input": floats(1, rate * 36 // 1000, seed=100 * seed + step) / 8, "sr": np.array(rate)}

    session = opened(source, merge=True)
    streams = [Checked(session, source, audio(seed, rate)) for seed, rate in enumerate([16_000, 8000] * 2)]
    for stream in streams:
        stream.engine.state["state"] = np.zeros((2, 1, 128), np.float32)
    for _ in range(4):
        together(streams)
        session.warmup()
    assert counted(session, lambda: together(streams))["merged_launches"] == 2


def test_the_race_checker_finds_nothing():
    with hr.check(), open_session(source := decoder("gpt2"), open_device("seeded"), merge=True, lanes=2) as session:
        sequences = [Checked(session, source, greedy("gpt2", prompt)) for prompt in (3, 28)]
        for _ in range(8):
            together(sequences)
            warm(sequences[0], 1)
        sequences[1].check_state()
        assert session.stats()["replays"]
