"""Telling whether this thread is inside certain calls."""

import sys
from traceback import walk_stack
from types import CodeType
from typing import TypeVar

T = TypeVar("T")


class Calls:
    """Marked functions. Their frames are the record, so a call costs nothing more and Ctrl-C leaves no stale flag."""

    def __init__(self) -> None:
        self._codes: dict[int, CodeType] = {}

    def mark(self, target: T) -> T:
        """A function, or each method of a class, with the functions defined inside."""
        for member in vars(target).values() if isinstance(target, type) else [target]:
            if (code := getattr(getattr(member, "__wrapped__", member), "__code__", None)) is not None:
                self._add(code)
        return target

    def _add(self, code: CodeType) -> None:
        self._codes[id(code)] = code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._add(constant)

    def are_on_this_thread(self) -> bool:
        return any(id(frame.f_code) in self._codes for frame, _ in walk_stack(sys._getframe()))


model_calls = Calls()
"""Those that run a user's model under locks that come after `no_capture`, which the model therefore must not take."""
