"""Which values are carried, what they start as, and which lengths may differ in a launch."""

import numpy as np
import pytest

import headrace as hr
from headrace.runtime.state.pairing import find_pairs
from headrace.shapes.specs import Spec
from tests.models import assert_same, counted, floats, model, plain
from tests.state.sequences import LOG, RECURRENT, Checked, ids, together


def specs(*names):
    return [Spec(name, np.dtype(np.float32), ("n", 4)) for name in names]


@pytest.mark.parametrize(
    "pair",
    [
        "past_key_values.10.decoder.key present.10.decoder.key",
        "past_key_self_0 present_key_self_0",
        "past_0 present_0",
        "state stateN",
        "h hn",
        "c0 c_n",
        "state_in state_out",
        "in_cache3 out_cache3",
        "cached_conv1_0 new_cached_conv1_0",
        "cache_last_channel cache_last_channel_next",
        "prevHidden nextHidden",
    ],
)
def test_pairs_are_found_by_name(pair):
    name, output = pair.split()
    inputs, outputs = specs("input", "audio_in", name, "h1"), specs("output", "audio_out", "present.1.key", output)
    assert find_pairs(inputs, outputs) == {name: output}


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"stat": "stateN"}, "not an input; the inputs are 'x', 'state'"),
        ({"state": "next"}, "not an output; the outputs are 'y', 'stateN'"),
        ({"state": "y"}, r"is float32 \[2, n, 4\], and cannot carry output 'y'.* it can carry 'stateN'"),
        (["state"], "use a dict"),
        ({}, "use a dict"),
    ],
)
def test_a_bad_carry_is_told_what_is_valid(carry, message):
    with hr.Session(RECURRENT, "cpu") as session, pytest.raises(hr.InputError, match=message):
        session.state(carry)


def test_a_carry_is_needed_where_names_say_nothing(opened):
    text = "(int32[3] a, int32[3] b) => (int32[3] sum, float[3] y) { sum = Add(a, b) y = Cast<to = 1>(sum) }"
    session = opened(model(text))
    with pytest.raises(hr.InputError, match=r"pass carry=.*inputs are 'a', 'b', and the outputs are 'sum', 'y'"):
        session.state()
    with pytest.raises(hr.InputError, match="it can carry 'sum'"):
        session.state({"a": "y"})
    state = session.state({"a": "sum"})
    for step in range(1, 8):
        assert session.run({"b": [1, 2, 3]}, state=state)["y"].tolist() == [step, 2 * step, 3 * step]
        session.warmup()


WINDOW = model(
    """(float[n, s] x, float[n, cache_length] cache) => (float[n] y, float[n, kept] new_cache) {
        all = Concat<axis = 1>(cache, x)  new_cache = Slice(all, start, end, along)
        y = ReduceSum<keepdims = 0>(all, along)
    }""",
    start=np.array([-5]),
    end=np.array([1 << 40]),
    along=np.array([1]),
)


def test_a_value_that_is_replaced_may_change_its_shape(opened):
    session, engine, cache = opened(WINDOW), plain(WINDOW), np.zeros((3, 0), np.float32)
    state = session.state()
    for seed in range(14):
        expected = engine({"x": (x := floats(3, 1 + seed % 2, seed=seed)), "cache": cache})
        cache = expected.pop("new_cache")
        assert_same(session.run({"x": x}, state=state), expected)
        session.warmup()
    assert_same(state.read(), {"cache": cache})


def test_a_cache_with_no_output_is_fed_once(opened):
    source = model(
        """(float[n, 4] x, float[n, 4] past_key_values_0, float[n, 4] past_key_values_cross)
        => (float[n, 4] y, float[n, 4] present_0) {
            present_0 = Add(past_key_values_0, x)  y = Mul(present_0, past_key_values_cross) }"""
    )
    session, x, cross = opened(source), floats(2, 4), floats(2, 4, seed=1)
    state = session.state()
    for step in range(1, 7):
        feed = {"x": x} | ({"past_key_values_cross": cross} if step == 1 else {})
        assert_same(session.run(feed, state=state), {"y": step * x * cross})
        session.warmup()


def test_a_model_in_pieces_carries_a_value_whose_size_depends_on_values(opened):
    source = model(
        """(float[n] x, float[m] past_kept) => (float y, float[k] present_kept) {
            all = Concat<axis = 0>(past_kept, x)  high = Relu(all)  places = NonZero(high)
            flat = Squeeze(places, first)
            present_kept = Gather(all, flat)  y = ReduceSum<keepdims = 0>(present_kept) }""",
        first=np.array([0]),
    )
    session, kept = opened(source, merge=True), np.zeros(0, np.float32)
    state = session.state()
    for seed in range(10):
        feed = {"x": (x := floats(4, seed=seed))} | ({} if seed else {"past_kept": kept})
        kept = np.append(kept, x[x > 0])
        assert_same(session.submit(feed, state=state).result(), {"y": np.array(kept.sum())})
        session.warmup()
    assert_same(state.read(), {"past_kept": kept})


def masked_mean(position):
    """`position` is added to each entry: the mask's count of those before it, or the length of the cache."""
    return model(
        f"""(float[n, s, 4] x, int64[n, total] mask, float[n, past, 4] past_0)
        => (float[n, 4] y, float[n, all, 4] present_0) {{
            shown = Cast<to = 1>(mask)  weights = Unsqueeze(shown, last)  count = ReduceSum(weights, along)
            size = Shape<start = 1, end = 2>(past_0)  length = Cast<to = 1>(size)
            new = Add(x, {position})  present_0 = Concat<axis = 1>(past_0, new)
            seen = Mul(present_0, weights)  y = ReduceSum<keepdims = 0>(seen, along) }}""",
        last=np.array([2]),
        along=np.array([1]),
    )


def masked_steps(seed):
    for length in range(1, 99):
        yield {"x": floats(1, 1, 4, seed=100 * seed + length), "mask": np.ones((1, length), np.int64)}


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (LOG, lambda seed: (ids((seed + n) % 10) for n in range(99))),
        (masked_mean("length"), masked_steps),
        (masked_mean("count"), masked_steps),
    ],
    ids=["no mask", "a position from the length", "a position from the mask"],
)
def test_steps_of_different_lengths_give_what_they_would_alone(opened, source, steps):
    session = opened(source, merge=True)
    sequences = [Checked(session, source, steps(seed)) for seed in range(3)]
    for sequence, ahead in zip(sequences, (2, 2, 7), strict=True):
        sequence.run(ahead)
    for _ in range(6):
        together(sequences)
        session.warmup()
    assert counted(session, lambda: together(sequences))["merged"] == (3 if source == masked_mean("count") else 2)
    for sequence in sequences:
        sequence.check_state()


def test_a_pytorch_function_carries_a_growing_and_a_fixed_value(opened, route):
    torch = pytest.importorskip("torch")

    def step(x, past, h):
        present = torch.cat([past, x[:, None]], 1)
        return {"y": present.sum(1) + h, "present": present, "hn": h + 1}

    example = {"x": floats(2, 4), "past": floats(2, 3, 4), "h": floats(2, 4)}
    session, x = opened(step, example=example, options={}), floats(5, 4)
    state = session.state()
    for count in range(1, 5):
        assert_same(session.run({"x": x}, state=state), {"y": count * x + count - 1})
