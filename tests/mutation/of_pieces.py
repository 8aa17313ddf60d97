"""Scenarios for models that run in pieces."""

import numpy as np

import headrace as hr
from tests.models import open_session, plain
from tests.mutation.trial import expect, raises
from tests.mutation.unseen import read
from tests.pieces.cases import BRANCH, NESTED, made, rows, turns

_LOOKUP = made(
    """(int64[n] at, bool[m] c) => (float[n, 8] y) {
        y = If<then_branch = a () => (float[n, 8] p) { g = Gather(w, at)  p = MatMul(g, v) },
               else_branch = b () => (float[n, 8] q) { q = Gather(v, at) }>(c)
    }"""
)


def the_host_reads_a_value_after_its_piece(device):
    with open_session(BRANCH, device, lanes=1) as session:
        session.warmup(rows(3))
        expect(np.isclose(session.run(rows(3))["y"], plain(BRANCH)(rows(3))["y"], atol=1e-4))


def a_device_result_that_passes_through_the_pieces_is_complete(device):
    with open_session(NESTED, device) as session:
        expect(read(session.run(turns(0), to="device")["y"]) == turns(0)["x"])


def the_failure_of_a_piece_that_nothing_waits_for_reaches_the_caller(device):
    with open_session(_LOOKUP, device, lanes=1) as session:
        session.warmup(feed := {"at": np.array([1, 2]), "c": np.array([True])})
        expect(raises(hr.EngineError, lambda: session.run(feed | {"at": np.array([1, 99])}, to="device")))
