"""A rehearsal's view of the Python code that this thread runs, for what passes by PyTorch's operators."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from headrace.models.torch.watch import GENERATORS, Watch, generator_state, global_names, is_machinery, is_users


class Frames:
    """Follows a rehearsal's Python calls, and notes what they read and change."""

    def __init__(self, where: Any, requests: threading.RLock) -> None:
        """`requests` is held from the moment that there is something to put back, so that no request's own is lost."""
        self.effect: str | None = None
        self.read: str | None = None
        self.shared = Watch()
        """The globals and class attributes that the run could read."""
        self._where, self._requests = where, requests
        self._seen: set[CodeType] = set()
        self._generators: set[int] = set()
        self._undo = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        with self._undo:
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(previous if callable(previous) else None)
                if hasattr(previous, "enable"):  # cProfile
                    previous.enable()
                if (name := self.shared.changed()) is not None:
                    self.effect = f"it changes {name!r}"

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            owner = called.__self__
            if called.__name__ in ("tolist", "numpy") and isinstance(owner, torch.Tensor):
                if owner.device == self._where:
                    self.read = f"it reads a tensor's values (.{called.__name__}())"
            elif owner is random._inst:
                self._guard(owner)
        elif event == "call" and (code := frame.f_code) not in self._seen:
            self._seen.add(code)
            if not is_machinery(frame.f_globals.get("__name__")) and code.co_name != "<module>":
                self._on_code(code, frame)

    def _on_code(self, code: CodeType, frame: FrameType) -> None:
        """A method's globals and class attributes are not in the model's copy. NumPy's draws raise no event."""
        scope = frame.f_globals
        named = [scope.get(name) for name in global_names(code)]
        if any(value is np.random or (value is np and "random" in code.co_names) for value in named):
            self._guard(np.random.mtrand._rand)
        for value in named:
            if isinstance(generator := getattr(value, "__self__", value) if callable(value) else value, GENERATORS):
                self._guard(generator)
        if is_users(scope.get("__name__")):
            self.shared.add_names("", scope, global_names(code))
            for kind in type(frame.f_locals.get("self")).__mro__:
                if is_users(kind.__module__):
                    self.shared.add_names(kind.__name__, vars(kind), list(vars(kind)))
            if stored := {name: scope[name] for name in global_names(code, "STORE_GLOBAL") if name in scope}:
                self._undo.enter_context(self._requests)
                self._undo.callback(scope.update, stored)

    def _guard(self, generator: Any) -> None:
        if id(generator) in self._generators or isinstance(generator, random.SystemRandom):
            return
        self._generators.add(id(generator))
        self._undo.enter_context(self._requests)
        state = generator_state(generator)

        @self._undo.callback
        def put_back() -> None:
            if str(generator_state(generator)) != str(state):
                self.effect = "it draws random numbers in Python"
                _setter(generator)(state)


def _setter(generator: Any) -> Callable[[Any], object]:
    if isinstance(generator, np.random.Generator):
        return lambda state: setattr(generator.bit_generator, "state", state)
    return generator.setstate if isinstance(generator, random.Random) else generator.set_state
