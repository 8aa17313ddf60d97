"""What the two ways of keeping states have in common: a step, its memory, and that memory's place in the budget."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from headrace.device.pool import Lease
from headrace.device.stream import Stream
from headrace.errors import OutOfMemoryError
from headrace.runtime.pending import Pending, Results
from headrace.runtime.request import Want
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.forms import Form
from headrace.runtime.state.stack import Stack
from headrace.serving.router import Router
from headrace.shapes.specs import Array, Shape, format_bytes


class Account:
    """The states' part of a session's memory. It widens the share of the requests' pool, at the cost of programs."""

    def __init__(self, router: Router) -> None:
        self._router, self._pool = router, router.pools.device
        self._claiming = threading.Lock()
        self.nbytes = 0

    def claim(self, home: "Home", nbytes: int, freed: int) -> None:
        """A home that takes the place of another needs room only for the difference."""
        budget, more = self._router.budget, nbytes - freed
        with self._claiming:
            if more > 0 and more > budget.room_for_programs() + budget.program_bytes:
                self._pool.trim()
                if more > budget.room_for_programs() + budget.program_bytes:
                    raise OutOfMemoryError(
                        f"{budget.name} leaves no room for a state of {format_bytes(nbytes)}, beside the "
                        f"{format_bytes(self.nbytes)} that states hold; close one, or raise memory_limit"
                    )
            home.nbytes = nbytes
            self.add(nbytes)
        if more > 0:
            self._router.scheduler.keep_within_limit()

    def add(self, nbytes: int) -> None:
        """It takes no lock, since a finalizer calls it."""
        self.nbytes += nbytes
        self._pool.limit += nbytes


class Home:
    """The memory of one state's values, counted for as long as it lives."""

    __slots__ = ("_account", "arrays", "block", "form", "loaded", "nbytes")
    arrays: Sequence[Array]
    block: Lease

    def __init__(self, account: Account, form: Form, nbytes: int, old: "Home | None" = None) -> None:
        self._account, self.nbytes = account, 0
        self.form = form
        """Of the values in it. A step that writes in place changes this only once it has succeeded."""
        self.loaded: Any = None
        """What its latest replay left in a lane's arena."""
        account.claim(self, nbytes, old.nbytes if old else 0)

    def __del__(self) -> None:
        self._account.add(-self.nbytes)


class Held(NamedTuple):
    """The values of some states at one moment.

    These are two lists, since a pair for each of a thousand states would keep the garbage collector busy.
    """

    forms: list[Form]
    homes: list[Home]

    @classmethod
    def now(cls, homes: list[Home]) -> "Held":
        return cls([home.form for home in homes], homes)


class Fed(NamedTuple):
    """The inputs of a launch that do not come from its states."""

    key: Hashable
    """For their shapes, or None."""
    values: list[Any]
    optional: Mapping[str, Any]

    def feed(self, carry: Carry, carried: Sequence[Any]) -> dict[str, Any]:
        return dict(zip((*carry.intake.names, *carry.names), (*self.values, *carried), strict=True), **self.optional)


class Stepping(Pending):
    """A launch of one or more steps. No state has changed until it is given what `finish` leaves in `after`."""

    after: Held

    def __init__(self, pending: Pending, keep: Callable[[Results], Held]) -> None:
        """`keep` takes the carried outputs out of the results."""
        self._pending, self._keep = pending, keep
        self.done, self.waits = pending.done, pending.waits

    def finish(self) -> Results:
        results = self._pending.finish()
        if not self.waits and self.done is not None and self.done.device.driver.is_host:
            self.done.synchronize()  # on the CPU the engine can still fail, which must leave the state as it was
        self.after, self.route = self._keep(results), self._pending.route
        return results

    def let_go(self) -> None:
        """Of the states' memory, which must be free by the time that a caller learns of the step's end."""
        del self._pending, self._keep
        self.after = Held([], [])


class Store(Protocol):
    """Keeps states' values, and runs steps on them."""

    def zeros(self, carry: Carry, shapes: tuple[Shape, ...]) -> Home: ...

    def replaced(self, home: Home, values: Sequence[Any], stream: Stream | None) -> Home:
        """A copy with these arrays or tensors in it, where they are not None."""

    def read(self, home: Home) -> list[Array]: ...

    def start(
        self,
        carry: Carry,
        held: Held,
        stack: Stack | None,
        fed: Fed,
        want: Want,
        stream: Stream | None,
        blocks: bool,
    ) -> Stepping:
        """Several states have a `stack`."""

    def close(self) -> None: ...
