"""Branches and loops. Their subgraphs come as functions of the run and the subgraph's inputs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
import torch

from headrace.backends.lowered.operators.table import lowers
from headrace.backends.lowered.run import Run, Value, require

_Body: TypeAlias = Callable[..., list[Value]]


@lowers("If", host=(0,), passes_on=True)
def branch(run: Run, condition: Value, *, then_branch: _Body, else_branch: _Body) -> Value:
    return tuple((then_branch if run.array(condition).item() else else_branch)(run))


def _stacked(run: Run, values: Sequence[Value], axis: int = 0) -> Value:
    if all(type(value) is np.ndarray for value in values):
        return np.stack(values, axis)
    return torch.stack([run.tensor(value) for value in values], axis)


@lowers("Loop", host=(0, 1), passes_on=True)
def loop(run: Run, trips: Value = None, condition: Value = None, *initial: Value, body: _Body) -> Value:
    going, state, rows = np.array(True) if condition is None else condition, list(initial), []
    for trip in count() if trips is None else range(run.array(trips).item()):
        if not run.array(going).item():
            break
        going, *results = body(run, np.array(trip, np.int64), going, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if not rows:
        return *state, *body.when_empty[1 + len(state) :]  # type: ignore[attr-defined]
    return *state, *(_stacked(run, column) for column in zip(*rows, strict=True))


@lowers("Scan", passes_on=True)
def scan(
    run: Run,
    *inputs: Value,
    body: _Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Value:
    def at(settings: Sequence[int], index: int) -> int:
        return settings[index] if settings else 0

    state, rows = list(inputs[:-num_scan_inputs]), []
    scanned = [
        run.tensor(x).unbind(at(scan_input_axes, index))[:: -1 if at(scan_input_directions, index) else 1]
        for index, x in enumerate(inputs[-num_scan_inputs:])
    ]
    require(scanned[0], "there is nothing to scan")
    for items in zip(*scanned, strict=True):
        results = body(run, *state, *items)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return *state, *(
        _stacked(run, column[:: -1 if at(scan_output_directions, index) else 1], at(scan_output_axes, index))
        for index, column in enumerate(zip(*rows, strict=True))
    )
