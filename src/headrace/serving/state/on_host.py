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

    def _held(self, forms: Forms, arrays: Sequence[Array], old: Home | None = None) -> Held:
        form = forms.of(tuple([array.shape for array in arrays]))
        home = Home(self._account, form.nbytes, old)
        home.arrays = arrays
        return form, home

    def zeros(self, carry: Carry, shapes: tuple[Shape, ...]) -> Held:
        return self._held(carry.forms, [*map(np.zeros, shapes, carry.dtypes)])

    def replaced(self, held: Held, values: Sequence[Any], stream: Stream | None) -> Held:
        pairs = zip(held[1].arrays, values, strict=True)
        return self._held(held[0].forms, [old if new is None else on_host(new).copy() for old, new in pairs], held[1])

    def read(self, held: Held) -> list[Array]:
        return [array.copy() for array in held[1].arrays]

    def start(
        self,
        carry: Carry,
        helds: Sequence[Held],
        stack: Stack | None,
        fed: Fed,
        want: Want,
        stream: Stream | None,
        blocks: bool,
    ) -> Stepping:
        written, states = carry.written(fed.values), [home.arrays for _, home in helds]
        more = tuple(name for name in dict.fromkeys(written.values()) if name not in want.names)

        def keep(results: Results) -> list[Held]:
            new = {i: results[name] if name in more else on_host(results[name]).copy() for i, name in written.items()}
            for name in more:
                del results[name]
            after = []
            for step, (_, old) in enumerate(helds):
                arrays = list(old.arrays)
                for index, whole in new.items():
                    arrays[index] = stack.own(index, step, whole) if stack else whole
                after.append(self._held(carry.forms, arrays, old))
            return after

        feed = fed.feed(carry, stack.carried(states) if stack else states[0])
        # Nothing changes these arrays, so they can be read later, as those of a caller who blocks can.
        pending = self._router.start(feed, Want(want.names + more, want.host + more, want.device), stream, True)
        return Stepping(pending, keep)

    def close(self) -> None:
        """It keeps nothing of its own."""
