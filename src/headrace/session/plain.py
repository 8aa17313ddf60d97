"""The engine's own call, from host to host."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from typing import Any

from headrace.check.observer import Work
from headrace.check.watch import watch
from headrace.device.tensor import Tensor
from headrace.errors import HeadraceError
from headrace.session.futures import Chore, Results
from headrace.session.intake import Want


def call_engine(run: Callable[..., list[Any]], feed: Mapping[str, Any], want: Want) -> Results:
    if not watch.observers:
        return dict(zip(want.names, run(feed, want.names), strict=True))
    with watch.on_host(Work("engine run")):
        return dict(zip(want.names, run(feed, want.names), strict=True))


def done_now(run: Callable[[], Results]) -> Chore:
    """In the order of the calls, with any error still left for the request's future."""
    outcome: Future[Results] = Future()
    try:
        outcome.set_result(run())
    except HeadraceError as error:
        outcome.set_exception(error)
    return Chore(outcome.result, 0)


def own_copy(value: Any, waits: bool) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value if waits else deepcopy(value)
