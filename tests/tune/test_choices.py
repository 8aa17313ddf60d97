"""What is tried, and what counts as better. Nothing here runs a model."""

import re
from dataclasses import replace
from itertools import combinations, groupby, product
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.migraphx.backend import MigraphxBackend
from headrace.backends.ort import tuning as ort
from headrace.shapes.axes import Axis
from headrace.shapes.buckets import bucket_for, cheapest_ladder
from headrace.stored.keywords import PLANNED, check_harmless
from headrace.tune import space
from headrace.tune.score import Score, compare
from headrace.tune.space import Facts, changes

AXES = (Axis((("x", 0),), (("y", 0),), None), Axis((("x", 1),), (), "it is mixed"))
SHAPES = [{"x": (1, width)} for width in (10, 10, 10, 11, 30, 31, 90)]


def facts_of(engine, is_host=False, operators=("Conv", "Attention")):
    """No adapter's choices need more of it than the kind of its device."""
    backend = Mock(**{"_device.driver.is_host": is_host})
    if engine == "torch":
        tuning = pytest.importorskip("headrace.backends.torch.backend").TorchBackend.tuning(backend)
    else:
        tuning = MigraphxBackend.tuning(backend) if engine == "migraphx" else ort.tuning(is_host, operators)
    return Facts(tuning, is_host, AXES, True, True, True, 512 << 10)


GPU = facts_of("onnxruntime")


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
    assert names(facts_of("migraphx"), allow=["bf16"])[0] == "bf16=True"


@pytest.mark.parametrize(
    ("case", "order"),
    [
        (
            ["onnxruntime"],
            "fp16 prefer_nhwc fuse_conv_bias buckets lanes cudnn_conv_algo_search staging_threads sdpa_kernel staging "
            "graphs cudnn_conv_use_max_workspace cudnn_conv_algo_search",
        ),
        (["onnxruntime", False, ["MatMul"]], "fp16 staging buckets lanes staging_threads graphs"),
        (["onnxruntime", True], "fp16 intra_op_num_threads fixed_dimensions buckets graphs"),
        (["migraphx"], "fp16 bf16 staging buckets lanes staging_threads graphs exhaustive_tune"),
        (["torch"], "staging buckets lanes staging_threads graphs compile"),
    ],
)
def test_each_engines_options_take_their_places_among_the_keywords(monkeypatch, case, order):
    monkeypatch.setattr(space, "THREADS", 4)
    tried = names(facts_of(*case), "throughput", ["fp16", "bf16"])
    assert [name for name, _ in groupby(re.split("[= ]", name)[0] for name in tried)] == order.split()


def test_options_that_need_graphs_or_dynamic_axes_are_not_tried_without():
    cpu = facts_of("onnxruntime", True)
    assert "fixed_dimensions=True" not in names(replace(cpu, axes=())) + names(cpu, graphs=False)
    assert names(facts_of("torch", True), graphs=False) == []


def test_what_the_caller_set_is_not_searched():
    left = names(goal="throughput", allow=["fp16"], options={"prefer_nhwc": 0, "fp16": False}, lanes=2, buckets=None)
    gone = set(names(goal="throughput", allow=["fp16"])) - set(left)
    assert {name.split("=")[0] for name in gone} == {"prefer_nhwc", "fp16", "lanes", "buckets x:1"}


def test_a_ladder_is_for_the_axes_that_vary_and_leaves_the_batch_padded():
    ladders = [change.keywords for change in changes(GPU, "latency", (), SHAPES, {}) if "buckets" in change.keywords]
    assert ladders[-1] == {"buckets": {"x:0": "auto", "x:1": [11, 31, 90]}}


def test_one_precision_replaces_the_other():
    half, brain = changes(facts_of("migraphx"), "latency", ("fp16", "bf16"), SHAPES, {})[:2]
    assert brain.onto(half.onto({"options": {"target": "gpu"}})) == {"options": {"target": "gpu", "bf16": True}}


def test_a_plan_may_hold_whatever_is_searched():
    for engine, is_host in product(("onnxruntime", "migraphx", "torch"), (True, False)):
        for change in changes(facts_of(engine, is_host), "throughput", ("fp16", "bf16"), SHAPES, {}):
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
