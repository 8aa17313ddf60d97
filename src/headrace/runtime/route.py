"""Which way a request goes. Running, `stats()` and `explain()` all read the one answer of `choose`."""

from enum import Enum, IntEnum
from typing import NamedTuple


class State(Enum):
    """How far a bucket has come."""

    COLD = "cold"
    BUILDING = "building"
    READY = "ready"
    """It has a graph."""
    REFUSED = "refused"
    """It will never have one."""


class Route(IntEnum):
    """The ways to run a request. Each is also the index of its count."""

    REPLAY = 0
    """A graph of the request's bucket."""
    EAGER = 1
    """The engine is called for each request, because there can be no graph."""
    COLD = 2
    """The engine is called until there is a graph."""
    PLAIN = 3
    """The engine's own call, with none of our staging."""
    SPLIT = 4
    """A few rows at a time, each part on a route of its own."""


COUNTS = {Route.REPLAY: "replays", Route.EAGER: "eager_runs", Route.COLD: "cold_runs", Route.PLAIN: "plain_runs"}
"""Their names in `stats()`."""


class Limits(NamedTuple):
    """What holds for every shape of a session. Each reason is None where it does not apply."""

    plain: str | None = None
    """Why only the engine's own call will do."""
    direct: str | None = None
    """Why that call is best for a request from host to host."""
    obstacle: str | None = None
    """Why nothing is captured."""


def choose(limits: Limits, state: State, is_host_to_host: bool = True, splits: bool = False) -> Route:
    if limits.plain is not None or (limits.direct is not None and is_host_to_host):
        return Route.PLAIN
    if splits and is_host_to_host:
        return Route.SPLIT
    if limits.obstacle is not None or state is State.REFUSED:
        return Route.EAGER
    return Route.REPLAY if state is State.READY else Route.COLD
