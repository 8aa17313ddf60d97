"""The handle that a caller holds."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from headrace.errors import ClosedError
from headrace.runtime.ending import our_calls
from headrace.runtime.state.carry import Carry
from headrace.serving.state.store import Home
from headrace.shapes.specs import Array

if TYPE_CHECKING:
    from headrace.serving.state.stepper import Stepper

CLOSED = "the state is closed; use an open one, from session.state()"


@our_calls.mark
class State:
    """What a session carries from one step of a sequence to the next. `Session.state` makes one.

    Its methods take effect after the steps that were submitted before them.
    """

    __slots__ = ("__weakref__", "_carry", "_home", "_is_closed", "_is_new", "_session", "_stepper", "_turn", "_waiting")

    def __init__(self, session: Any, stepper: Stepper, carry: Carry, home: Home) -> None:
        self._session, self._stepper, self._carry = session, stepper, carry
        self._home: Home | None = home
        self._is_new, self._is_closed = True, False
        """A new state's zeros are for a batch of one, until a step shows the true sizes."""
        self._turn: object = None
        """The step or the caller that may use it now."""
        self._waiting: deque[Any] = deque()

    @property
    def carry(self) -> dict[str, str | None]:
        """Each carried input, with the output that gives its next value."""
        return dict(zip(self._carry.names, self._carry.outputs, strict=True))

    def read(self) -> dict[str, Array]:
        """A copy of its values on the host, by input name. A feed that has them puts them into any state."""
        self._session._enter()
        return self._stepper.in_turn(self, self._read)

    def _read(self) -> dict[str, Array]:
        carry = self._carry
        self._require_open()
        if self._is_new or self._home is None:
            return dict(zip(carry.names, map(np.zeros, carry.first_shapes(), carry.dtypes), strict=True))
        return dict(zip(carry.names, self._stepper.store.read(self._home), strict=True))

    def reset(self) -> None:
        """Make it as new: zeros, with growing axes empty."""
        self._session._enter()
        self._stepper.in_turn(self, self._reset)

    def _reset(self) -> None:
        self._require_open()
        self._home, self._is_new = None, True

    def close(self) -> None:
        """Give back its memory. Dropping it does the same."""
        if not (self._is_closed or self._session._ending.reason):
            self._stepper.in_turn(self, self._close)

    def _close(self) -> None:
        self._home, self._is_closed = None, True
        self._stepper.states.discard(self)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClosedError(CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
