"""States as arrays, where requests take the engine's own call. Its outputs are the next inputs, with no copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.device.stream import Stream
from headrace.runtime.pending import Results
from headrace.runtime.request import Want, on_host
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.forms import Forms
from headrace.runtime.state.stack import Stack
from headrace.serving.router import Router
from headrace.serving.state.store import Account, Fed, Held, Home, Stepping
from headrace.shapes.specs import Array, Shape


class HostStore:
    """The arrays that it holds are never written."""

    def __init__(self, router: Router, account: Account) -> None:
        self._router, self._account = router, account

    def _home(self, forms: Forms, arrays: Sequence[Array], old: Home | None = None) -> Home:
        form = forms.of(tuple([array.shape for array in arrays]))
        home = Home(self._account, form, form.nbytes, old)
        home.arrays = arrays
        return home

    def zeros(self, carry: Carry, shapes: tuple[Shape, ...]) -> Home:
        return self._home(carry.forms, [*map(np.zeros, shapes, carry.dtypes)])

    def replaced(self, home: Home, values: Sequence[Any], stream: Stream | None) -> Home:
        pairs = zip(home.arrays, values, strict=True)
        return self._home(home.form.forms, [old if new is None else on_host(new).copy() for old, new in pairs], home)

    def read(self, home: Home) -> list[Array]:
        return [array.copy() for array in home.arrays]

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
        written, states = carry.written(fed.values), [home.arrays for home in held.homes]
        more = tuple(name for name in dict.fromkeys(written.values()) if name not in want.names)

        def keep(results: Results) -> Held:
            new = {i: results[name] if name in more else on_host(results[name]).copy() for i, name in written.items()}
            for name in more:
                del results[name]
            after = []
            for step, old in enumerate(held.homes):
                arrays = list(old.arrays)
                for index, whole in new.items():
                    arrays[index] = stack.own(index, step, whole) if stack else whole
                after.append(self._home(carry.forms, arrays, old))
            return Held.now(after)

        feed = fed.feed(carry, stack.carried(states) if stack else states[0])
        # Nothing changes these arrays, so they can be read later, as those of a caller who blocks can.
        pending = self._router.start(feed, Want(want.names + more, want.host + more, want.device), stream, True)
        return Stepping(pending, keep)

    def close(self) -> None:
        """It keeps nothing of its own."""
