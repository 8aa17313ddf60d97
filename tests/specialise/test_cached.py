"""Fused attention over a cache, as decoders for ONNX Runtime are exported, at every length in a bucket."""

import itertools

import numpy as np
import pytest

from tests.models import counted
from tests.models import open_session as open_ours
from tests.specialise.oracle import (
    Bucket,
    assert_same,
    ints,
    make_feed,
    named_members,
    named_shapes,
    open_session,
    parse,
    run,
    size,
    weights,
)
from tests.state.sequences import Checked, together

INPUTS = "float[B,S,64] x, float[B,2,past,16] past_k, float[B,2,past,16] past_v, int64[B,T] mask"
HEADS = f"{ints('one', 1)} {ints('widths', 32, 32)} k, v = Split<axis=2>(x, widths);"


def grouped(settings="", given="x, k, v", more=""):
    body = f"""{HEADS} {weights("cos", 200, 8)} {weights("sin", 200, 8)}
        {size("t", "mask", 1)} packed = Concat<axis=2>(x, k, v);
        shown = ReduceSum(mask, one); last = Sub(shown, one); lengths = Cast<to=6>(last); total = Cast<to=6>(t);
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>(
            {given}, past_k, past_v, lengths, total{more})"""
    return parse(body, INPUTS, "y present_k present_v")


MODELS = {
    "plain": grouped(),
    "packed, with a window": grouped(", local_window_size=3, scale=0.1, softcap=2.0", "packed, , "),
    "rotating": grouped(", do_rotary=1", more=", cos, sin"),
    "rotating pairs": grouped(", do_rotary=1, rotary_interleaved=1", "packed, , ", ", cos, sin"),
}
CAUSAL = parse(
    f"{HEADS} y, present_k, present_v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>"
    "(k, v, k, , , , past_k, past_v)",
    INPUTS,
    "y present_k present_v",
)
PHASES = {
    "a prompt": ({"B": 2, "S": 6, "past": 0, "T": 6}, "ST", [(2, s, 0, s) for s in range(2, 7)]),
    "a step": (
        {"B": 3, "S": 1, "past": 6, "T": 8},
        ["B", "past", "T"],
        [(b, 1, p, p + 1) for b, p in itertools.product((2, 3, 1), range(1, 7))],
    ),
    "several tokens": (
        {"B": 1, "S": 4, "past": 6, "T": 9},
        ["S", "past", "T"],
        [(1, s, p, p + s) for s, p in itertools.product((2, 3), range(1, 7))],
    ),
    "a cache with room": ({"B": 2, "S": 1, "past": 8, "T": 8}, "T", [(2, 1, 8, t) for t in range(2, 9)]),
}


def sweep(model, phase):
    sizes, padded, requests = PHASES[phase]
    shapes = [named_shapes(model, dict(zip(sizes, request, strict=True))) for request in requests]
    bucket = Bucket(model, named_shapes(model, sizes), named_members(model, set(padded)), {}, shapes[0])
    original = open_session(model)
    for each, flavour in zip(shapes, itertools.cycle(range(3))):
        feed = make_feed(model, each)
        feed["mask"][...] = 1
        if len(feed["mask"]) > 1 and feed["mask"].shape[1] > 2:
            feed["mask"][1, -1] = 0  # a shorter sequence
        assert_same(bucket.run(feed, flavour), run(original, feed))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", MODELS)
def test_group_query_attention(name, phase):
    sweep(MODELS[name], phase)


@pytest.mark.parametrize("phase", ["a prompt", "a step"])
def test_causal_multi_head_attention(phase):
    sweep(CAUSAL, phase)


@pytest.mark.parametrize("graphs", [True, "auto"])
@pytest.mark.parametrize(("name", "merged"), [("rotating", 3), ("causal", 2)])
def test_the_steps_of_states_replay_and_merge(cpu, name, merged, graphs):
    def steps(seed):
        for total in range(seed, 99):
            x = np.random.default_rng([seed, total]).standard_normal((1, seed if total == seed else 1, 64), np.float32)
            yield {"x": x, "mask": np.ones((1, total), np.int64)}

    source = MODELS.get(name, CAUSAL).SerializeToString()
    with open_ours(source, cpu, merge=True, graphs=graphs) as session:
        sequences = [Checked(session, source, steps(seed), 1) for seed in (2, 2, 5)]
        for _ in range(10):
            together(sequences)
            session.warmup()
        assert graphs == "auto" or session.stats()["replays"] >= 5, session.explain()
        assert counted(session, lambda: together(sequences))["merged"] == merged, session.explain()
        for sequence in sequences:
            sequence.check_state()
