"""Padding the axes that the user names, of a model whose structure cannot be read."""

import numpy as np
import pytest
import torch

from tests.engines.torch.modules import check, dense, rows
from tests.models import floats


def test_a_named_batch_is_padded_and_an_unnamed_one_is_not(open_model, where):
    model, sizes = dense(where), np.random.default_rng(0).integers(1, 9, 20)
    session = open_model(model, {"x": np.zeros((1, 4), np.float32)}, buckets={"x:0": [4, 8]})
    session.warmup(rows(3), rows(7))
    grown = check(session, model, [rows(size, size) for size in [*sizes, 9]], where)
    assert (grown["replays"], grown["padded"]) == (20, sum(size not in (4, 8) for size in sizes))
    assert "'x:0' is padded to 4, 8: in runs, no row's result depended on the others" in session.explain()
    unnamed = open_model(model, rows(2))
    unnamed.warmup(rows(5), rows(6), rows(7))
    assert check(unnamed, model, [rows(5), rows(7)], where)["padded"] == 0


MIXING = {
    "mean": lambda x: x - x.mean(0),
    "maximum": lambda x: x - x.amax(0),
    "product": lambda x: x * x.sum(0),
    "rare": lambda x: x / x.abs().amax().clamp(min=100),
    "hidden in integers": lambda x: (x - x.mean(0)).argmax(1),
    "reversed": lambda x: x.flip(0),
    "count": lambda x: x / len(x),
    "large counts": lambda x: x * (2 if len(x) > 6 else 1),
    "squeezed": lambda x: x.squeeze(),
    "reduced": lambda x: {"rows": x, "sum": x.sum(0)},
}


@pytest.mark.parametrize("case", MIXING)
def test_rows_that_are_not_independent_are_not_padded(open_model, where, case, caplog):
    zeros = {"x": np.zeros((3, 4), np.float32)}  # which hide the most
    session = open_model(MIXING[case], zeros, buckets={"x:0": [4, 8]})
    session.warmup(zeros)
    assert check(session, MIXING[case], [rows(size) for size in (1, 3, 5)], where)["padded"] == 0
    assert "'x:0' is not padded" in session.explain() and "'x:0' is not padded" in caplog.text


def test_equal_sizes_do_not_make_a_tie(open_model, where):
    def model(x, scale, state, keys):
        return {"scores": (x * scale + state.t()) @ keys.t()}

    def feed(size, keys=4):
        return {"x": floats(size, 4), "scale": floats(4), "state": floats(4, size), "keys": floats(keys, 4)}

    def other(x, bias, weights, keys):
        return {"scores": (x * weights + bias[:, None]) @ keys.t()}

    def other_feed(size, keys=4):
        return {"x": floats(size, 4), "bias": floats(size), "weights": floats(4), "keys": floats(keys, 4)}

    for function, make, example, tie in [(other, other_feed, 4, "'bias:0'"), (model, feed, 2, "'state:1'")]:
        session = open_model(function, make(example), buckets={"x:0": [8]})
        session.warmup(make(5))
        assert f"'x:0' moves with {tie}." in session.explain()
        assert check(session, function, [make(3), make(4), make(7)], where)["padded"] == 3


def test_a_state_with_as_many_layers_as_rows_is_tied(open_model, where):
    def model(x, state):
        return {"state": state.flip(0) + x}

    def feed(size):
        return rows(size) | {"state": floats(2, size, 4)}

    session = open_model(model, feed(2), buckets={"x:0": [8]})
    session.warmup(feed(5))
    assert check(session, model, [feed(2), feed(3)], where)["padded"] == 2, session.explain()


def test_an_exported_program_brings_its_names_ties_and_example(open_model, where):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = dense(where)

        def forward(self, x, factor, rowScale):
            return {"y": self.dense(x) * rowScale * factor}

    def feed(size):
        return rows(size) | {"rowScale": floats(size, 1)}

    model, batch = Scaled(), torch.export.Dim("batch")
    x, scale = (torch.tensor(array, device=where) for array in feed(3).values())
    shapes = {"x": {0: batch}, "factor": None, "rowScale": {0: batch}}
    program = torch.export.export(model, (x, 2), {"rowScale": scale}, dynamic_shapes=shapes)
    session = open_model(program, None, buckets={"batch": [8]})
    assert {spec.name: spec.dims for spec in session.inputs} == {"x": ("batch", 4), "rowScale": ("batch", 1)}
    session.warmup(feed(5))
    grown = check(session, lambda x, rowScale: model(x, 2, rowScale), [feed(2), feed(7)], where)
    assert grown["replays"] == grown["padded"] == 2
