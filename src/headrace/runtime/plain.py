"""The engine's own call, from host to host."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NoReturn

from headrace.backends.protocol import Backend
from headrace.check.observer import Work
from headrace.check.watch import watch
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import EngineError, HeadraceError
from headrace.runtime.pending import OnThread, Pending, Results, outcome_of, settled
from headrace.runtime.request import Want

Blame = Callable[[Mapping[str, Any], EngineError], NoReturn]


class Plain:
    """The plain route of one session."""

    def __init__(self, backend: Backend, blame: Blame, pools: Pools, is_direct: bool) -> None:
        """`blame` raises a failure of the engine as the caller should see it."""
        self._backend, self._blame, self._pools, self._is_direct = backend, blame, pools, is_direct

    def start(self, feed: dict[str, Any], want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        if not blocks or not self._is_direct or Tensor in map(type, feed.values()):
            feed = {name: _own_copy(value, blocks) for name, value in feed.items()}

        def run() -> Results:
            results = self.run(feed, want)
            for name in want.device:
                results[name] = tensor = self._pools.device.device.upload(results[name], caller_stream)
                if caller_stream is None and tensor.ready is not None:
                    self._pools.wait(tensor.ready)
            return results

        if caller_stream is not None:
            return settled(run())  # the uploads must be on the caller's stream before what it queues next
        if not blocks and self._backend.traits.needs_order:
            return settled(outcome_of(run, HeadraceError))
        return OnThread(run, 0 if blocks else sum(getattr(value, "nbytes", 0) for value in feed.values()))

    def run(self, feed: Mapping[str, Any], want: Want) -> Results:
        try:
            return call_engine(self._backend.run, feed, want)
        except EngineError as error:
            self._blame(feed, error)


def call_engine(run: Callable[..., list[Any]], feed: Mapping[str, Any], want: Want) -> Results:
    if not watch.observers:
        return dict(zip(want.names, run(feed, want.names), strict=True))
    with watch.on_host(Work("engine run")):
        return dict(zip(want.names, run(feed, want.names), strict=True))


def _own_copy(value: Any, blocks: bool) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value if blocks else deepcopy(value)
