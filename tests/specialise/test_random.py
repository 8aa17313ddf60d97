from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from headrace.models.onnx.specialise import Unsupported, specialise, study
from tests.specialise.oracle import (
    Bucket,
    assert_same,
    make_feed,
    named_members,
    named_shapes,
    open_session,
    run,
    shapes_of,
    sweep,
)
from tests.specialise.random_graphs import RandomGraph


def check_every_size(graph, counts):
    model = graph.model()
    original, sample = open_session(model), named_shapes(model, graph.SAMPLE)
    feed = make_feed(model, sample)
    assert_same(Bucket(model, sample, []).run(feed), run(original, feed))
    names = graph.rng.choice(["B", "T", "BT", "BT"])
    sizes = {name: usual + graph.rng.choice([0, 1, 3]) * (name in names) for name, usual in graph.SAMPLE.items()}
    try:
        bucket = Bucket(model, named_shapes(model, sizes), named_members(model, set(names)), {}, sample)
    except Unsupported:
        counts["unsupported"] += 1
        return
    ranges = {name: range(1 if name in names else size, size + 1) for name, size in sizes.items()}
    served, declined = sweep(model, bucket, original, ranges, [graph.rng.choice([0, 0, 1, 2])])
    assert tuple(graph.SAMPLE.values()) in served
    counts.update(served=len(served), declined=len(declined))


def check_independent_rows(graph, counts):
    """What merging and splitting rely on: a request's rows are the same in any larger batch."""
    model = graph.model()
    original, source, sample = open_session(model), ir.from_proto(model), named_shapes(model, graph.SAMPLE)
    try:
        bucket = specialise(source, sample, named_members(model, graph.SAMPLE))
    except Unsupported:
        return
    for axis in study(source, sample).axes:
        for rows in (1, 2, 5) if axis.obstacle is None else ():
            sizes = {name: graph.rng.choice([1, 3, usual, usual]) for name, usual in graph.SAMPLE.items()}
            feed = make_feed(model, named_shapes(model, sizes | {"BT"[axis.inputs[0][1]]: rows}))
            if bucket.fit(shapes_of(feed)) is None:  # The engine may crash on an empty tensor.
                continue
            alone = run(original, feed)
            feed |= {name: np.concatenate([feed[name] + 1, feed[name]], at) for name, at in axis.inputs}
            together = run(original, feed)
            assert_same(together | {name: np.split(together[name], 2, at)[1] for name, at in axis.outputs}, alone)
            counts["independent"] += bool(axis.outputs)


@pytest.mark.parametrize("first_seed", range(0, 600, 150))
def test_random_graphs(first_seed):
    counts = Counter()
    for seed in range(first_seed, first_seed + 150):
        graph = RandomGraph(seed)
        try:
            check_every_size(graph, counts)
            check_independent_rows(graph, counts)
        except Exception as error:
            error.add_note(f"seed {seed}: {graph.body}")
            raise
    assert counts["served"] > 1500
    assert counts["declined"] < counts["served"]
    assert counts["unsupported"] < 25
    assert counts["independent"] > 50
