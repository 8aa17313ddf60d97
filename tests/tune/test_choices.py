"""What is tried, and what counts as better. Nothing here runs a model."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.shapes.axes import Axis
from headrace.shapes.buckets import bucket_for, cheapest_ladder
from headrace.stored.keywords import PLANNED, check_harmless
from headrace.tune.score import Score, compare
from headrace.tune.space import Facts, changes

AXES = (Axis((("x", 0),), (("y", 0),), None), Axis((("x", 1),), (), "it is mixed"))
GPU = Facts("OrtBackend", False, frozenset({"Conv", "Attention"}), AXES, True, True, True, 512 << 10)
SHAPES = [{"x": (1, width)} for width in (10, 10, 10, 11, 30, 31, 90)]


def names(facts=GPU, goal="latency", allow=(), **keywords):
    return [change.name for change in changes(facts, goal, allow, SHAPES, keywords)]


@given(st.lists(st.integers(0, 40), max_size=9), st.integers(1, 4))
def test_no_ladder_pads_less_than_the_cheapest(seen, most):
    def cost(ladder):
        return sum(bucket_for(size, ladder) for size in seen)

    ladder, sizes = cheapest_ladder(seen, most), sorted(set(seen) - {0})
    assert ladder == sorted(set(ladder)) and len(ladder) <= most and ladder[-1:] == sizes[-1:]
    rivals = [[*lower, *sizes[-1:]] for count in range(most) for lower in combinations(sizes[:-1], count)]
    assert cost(ladder) == min(map(cost, rivals))


def test_the_layout_comes_first_and_a_lower_precision_only_if_allowed():
    assert names()[0] == "prefer_nhwc=1" and not [name for name in names() if "16=" in name]
    assert [name for name in names(allow=["fp16", "bf16"]) if "16=" in name] == ["fp16=True"]
    assert names(replace(GPU, engine="MigraphxBackend"), allow=["bf16"])[0] == "bf16=True"


def test_what_the_caller_set_is_not_searched():
    left = names(goal="throughput", allow=["fp16"], options={"prefer_nhwc": 0, "fp16": False}, lanes=2, buckets=None)
    gone = set(names(goal="throughput", allow=["fp16"])) - set(left)
    assert {name.split("=")[0] for name in gone} == {"prefer_nhwc", "fp16", "lanes", "buckets x:1"}


def test_a_ladder_is_for_the_axes_that_vary_and_leaves_the_batch_padded():
    ladders = [change.keywords for change in changes(GPU, "latency", (), SHAPES, {}) if "buckets" in change.keywords]
    assert ladders[-1] == {"buckets": {"x:0": "auto", "x:1": [11, 31, 90]}}


def test_one_precision_replaces_the_other():
    half, brain = changes(replace(GPU, engine="MigraphxBackend"), "latency", ("fp16", "bf16"), SHAPES, {})[:2]
    assert brain.onto(half.onto({"options": {"target": "gpu"}})) == {"options": {"target": "gpu", "bf16": True}}


def test_a_plan_may_hold_whatever_is_searched():
    for engine, is_host in product(("OrtBackend", "MigraphxBackend", "TorchBackend"), (True, False)):
        for change in changes(replace(GPU, engine=engine, is_host=is_host), "throughput", ("fp16", "bf16"), SHAPES, {}):
            assert change.keywords.keys() <= PLANNED.keys()
            check_harmless(change.keywords.get("options", {}))


def test_a_gain_inside_the_noise_is_none_and_among_equals_less_memory_wins():
    default = Score(100, 1, 0.02, 100 << 20)
    assert Score(90, 0.9, 0.05, 200 << 20).beats(default)
    assert not Score(90, 0.9, 0.15, 100 << 20).beats(default)
    assert Score(101, 1.01, 0.02, 50 << 20).beats(default)
    assert not Score(101, 1.01, 0.02, 98 << 20).beats(default)
    assert not Score(110, 1.1, 0.5, 50 << 20).beats(default)


def test_noise_is_seldom_taken_for_a_gain_and_a_real_gain_is_seen_through_drift():
    def wins(true_ratio, seed):
        random = np.random.default_rng(seed)
        default, candidate = random.lognormal(0, 0.05, (2, 12)) * random.uniform(1, 3, 12)
        return Score(0, *compare(candidate * true_ratio, default), 0).beats(Score(0, 1, 0.02, 0))

    assert sum(wins(1, seed) for seed in range(200)) <= 6
    assert sum(wins(0.8, seed) for seed in range(200)) >= 194
