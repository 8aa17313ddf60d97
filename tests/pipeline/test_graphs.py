"""Random graphs of stages, and pipelines across devices, under schedules that expose a missing wait."""

import random
from inspect import Parameter, Signature

import pytest

import headrace as hr
from tests.models import assert_same, floats, open_session
from tests.pipeline.stages import DIAMOND, chained, dense, feeds, line
from tests.watched import cpu_devices


def linked(count, seed, peers):
    devices = cpu_devices(count, "seeded", seed)
    for device in devices:
        device.driver.inner.enable_peer = lambda peer: peers
    return devices


@pytest.mark.parametrize("peers", [True, False], ids=["direct", "through the host"])
@pytest.mark.parametrize("seed", range(8))
def test_stages_on_three_devices(seed, peers):
    sources, output = (DIAMOND, "y") if seed % 2 else (line(4), "x4")
    devices, expected, many = linked(3, seed, peers), chained(sources), feeds(8)
    pipeline = hr.Pipeline([open_session(source, devices[index % 3]) for index, source in enumerate(sources)])
    assert_same(pipeline.run(many[0]), expected(many[0], output))
    pipeline.warmup(many[0])
    assert (devices[0].route_to(devices[1]) == "direct") == peers

    def waits():
        return pipeline.stats()["host_waits"] + sum(device.stats()["host_waits"] for device in devices)

    before = waits()
    assert_same(pipeline.run(many[1]), expected(many[1], output))
    assert waits() - before == 1
    on_stream = [pipeline.run(feed, to="device", stream=devices[0].stream()) for feed in many]
    for results in (pipeline.map(many), on_stream):
        for result, feed in zip(results, many, strict=True):
            assert_same(result, expected(feed, output))


def as_function(source, inputs, outputs):
    run = chained([source])

    def function(**values):
        return run(values, *outputs)

    function.__signature__ = Signature([Parameter(name, Parameter.KEYWORD_ONLY) for name in inputs])
    return function


def check_random_graph(seed, devices):
    """Names are reused, so that a later value may hide an earlier one."""
    draw, known, unread = random.Random(seed), ["x0"], {}
    sources, stages = [], []
    for index in range(draw.randint(2, 6)):
        inputs = sorted({known[-1] if draw.random() < 0.7 else draw.choice(known) for _ in range(draw.randint(1, 3))})
        outputs = draw.sample([name for name in "abcdef" if name not in inputs], draw.choice([1, 1, 2]))
        sources.append(source := dense(" ".join(inputs), " ".join(outputs), index))
        kind = draw.choice(["function", "eager", "padded", "padded", "exact", "exact", "exact"])
        keywords = {"eager": {"graphs": False}, "padded": {"buckets": {"n": [draw.randint(3, 5)]}}}.get(kind, {})
        is_function = kind == "function"
        stages.append(
            as_function(source, inputs, outputs)
            if is_function
            else open_session(source, draw.choice(devices), **keywords)
        )
        unread = {name: None for name in unread if name not in inputs} | dict.fromkeys(outputs)
        known += outputs
    expected = chained(sources)
    with hr.Pipeline(stages) as pipeline:
        pipeline.warmup({"x0": floats(3, 4)})
        requests = []
        for turn in range(12):
            feed = {"x0": floats(draw.choice([2, 3, 3]), 4, seed=turn)}
            names = draw.choice([None, list(dict.fromkeys(draw.choices(known[1:], k=2)))])
            where = {"to": draw.choice(["host", "device"]), "stream": draw.choice([None, pipeline.device.stream()])}
            requests.append((pipeline.submit(feed, names, **where), expected(feed, *names or unread)))
        for future, wanted in requests:
            assert_same(dict(sorted(future.result(60).items())), dict(sorted(wanted.items())))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_on_one_device(device, seed):
    check_random_graph(seed, [device])


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_graphs_on_several_devices(seed):
    check_random_graph(seed, linked(3, seed, peers=seed % 2 == 0))
