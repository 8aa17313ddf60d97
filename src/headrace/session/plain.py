"""The engine's own call, from host to host."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np

from headrace.check.observer import Work
from headrace.check.watch import watch
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.engines.protocol import Engine
from headrace.errors import EngineError, HeadraceError
from headrace.session.futures import Chore, Results, outcome_of, settled
from headrace.session.intake import Intake, Want


class Plain:
    def __init__(self, engine: Engine, intake: Intake, pools: Pools, is_direct: bool) -> None:
        self._engine, self._intake, self._pools, self._is_direct = engine, intake, pools, is_direct
        self.runs = 0

    def start(self, feed: dict[str, Any], want: Want, given: Stream | None, waits: bool) -> Chore:
        self.runs += 1
        if not waits or not self._is_direct or Tensor in map(type, feed.values()):
            feed = {name: _own_copy(value, waits) for name, value in feed.items()}

        def run() -> Results:
            results = self.run(feed, want)
            for name in want.device:
                results[name] = tensor = self._pools.device.device.upload(results[name], given)
                if given is None and tensor.ready is not None:
                    self._pools.wait(tensor.ready)
            return results

        if given is not None:
            return settled(run())  # the uploads must be on the caller's stream before what it queues next
        if not waits and self._engine.traits.needs_order:
            return settled(outcome_of(run, HeadraceError))
        return Chore(run, 0 if waits else sum(getattr(value, "nbytes", 0) for value in feed.values()))

    def run(self, feed: Mapping[str, Any], want: Want) -> Results:
        try:
            return call_engine(self._engine.run, feed, want)
        except EngineError as error:
            self.blame(feed, error)

    def blame(self, feed: Mapping[str, Any], error: EngineError) -> NoReturn:
        """The inputs if their sizes disagree, or else the engine."""
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray | Tensor)}
        if (disagreement := self._intake.disagreement(shapes)) is not None:
            raise disagreement from error
        raise error


def call_engine(run: Callable[..., list[Any]], feed: Mapping[str, Any], want: Want) -> Results:
    if not watch.observers:
        return dict(zip(want.names, run(feed, want.names), strict=True))
    with watch.on_host(Work("engine run")):
        return dict(zip(want.names, run(feed, want.names), strict=True))


def _own_copy(value: Any, waits: bool) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value if waits else deepcopy(value)
