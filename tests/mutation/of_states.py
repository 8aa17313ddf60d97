"""Scenarios for states."""

from contextlib import suppress

import numpy as np

import headrace as hr
from tests.models import model, open_session
from tests.mutation.trial import expect
from tests.state.sequences import LOG, ids

_SUM = model("(float[4] x, float[4] state) => (float[4] y, float[4] stateN) { stateN = Add(state, x) y = Neg(stateN) }")
_ONES = np.ones(4, np.float32)


def a_replay_follows_the_zeroing_of_a_new_state(device):
    with open_session(_SUM, device) as session:
        session.warmup({"x": _ONES, "state": _ONES})
        expect(session.run({"x": _ONES}, state=session.state())["y"] == -1)


def a_fed_value_enters_a_state_after_its_upload(device):
    with open_session(_SUM, device) as session:
        expect(session.run({"x": _ONES, "state": _ONES}, state=session.state())["y"] == -2)


def a_step_on_a_stream_of_the_cpu_advances_only_if_it_succeeds(device):
    with open_session(LOG, device) as session:
        session.run(ids(1), state=(state := session.state()))
        session.warmup(ids(1), state=state)
        with suppress(hr.EngineError):
            session.run(ids(99), to="device", stream=device.stream(), state=state)
        expect(state.read()["past_log"].shape[1] == 1)
