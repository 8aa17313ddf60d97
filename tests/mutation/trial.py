"""Running scenarios, and judging whether one of them exposes a dropped wait."""

import inspect
import traceback
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pytest

import headrace as hr
from headrace.check.watch import watch
from tests.mutation import waits
from tests.watched import open_device

_ROUNDS = 3
"""A real runtime may finish in time by luck. No number of rounds can expose a needless wait."""


class WrongResultError(AssertionError):
    pass


def expect(is_right):
    """For values, for what is reported to the user, and for errors that must not be lost. Never for a count."""
    if not np.all(is_right):
        raise WrongResultError


def raises(kind, action):
    try:
        action()
    except kind:
        return True
    return False


def scenarios_of(*modules):
    """The public functions that the modules define, by name, and whatever they list in REUSED."""
    found = {}
    for module in modules:
        functions = inspect.getmembers(module, inspect.isfunction)
        found |= {name: f for name, f in functions if f.__module__ == module.__name__ and not name.startswith("_")}
        for test, keywords in getattr(module, "REUSED", ()):
            found[f"{test.__name__}{list(keywords.values()) or ''}"] = partial(test, **keywords)
    return found


@contextmanager
def _no_other_observer():
    """A mutant leaves work unfinished for ever, which HEADRACE_CHECK would hold against later tests."""
    others = watch.observers
    for observer in others:
        watch.remove(observer)
    try:
        yield
    finally:
        for observer in reversed(others):
            watch.add(observer)


def play(scenario, kind):
    """On a device of its own, under the checker. It is given a `monkeypatch` if it asks for one."""
    with _no_other_observer(), pytest.MonkeyPatch.context() as patch, hr.check():
        asks = "monkeypatch" in inspect.signature(scenario).parameters
        scenario(open_device(kind), **{"monkeypatch": patch} if asks else {})


def _is_evidence(error):
    """Not a crash, a failed `assert` or a timeout."""
    frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    compared = isinstance(error, AssertionError) and "assert_same" in frames
    return compared or isinstance(error, hr.RaceError | WrongResultError)


class Trial:
    def __init__(self, all_waits, scenarios, kind="late"):
        self.waits, self.scenarios, self.kind = all_waits, scenarios, kind
        self._reached = cache(self._reach)

    def _reach(self, name):
        """A scenario that fails with every wait in place can expose none. Its own test reports it."""
        waits.reached.clear()
        with waits.watched(self.waits):
            try:
                play(self.scenarios[name], self.kind)
            except (Exception, pytest.fail.Exception, pytest.skip.Exception):
                return set()
        return set(waits.reached)

    def expose(self, wait):
        """The scenario that exposes it or None, and how each one that reached it ended."""
        names, endings = [name for name in self.scenarios if wait.name in self._reached(name)], {}
        for name in sorted(names, key=lambda name: len(self._reached(name))) * _ROUNDS:
            try:
                with waits.dropped(wait):
                    play(self.scenarios[name], self.kind)
                endings[name] = "passed"
            except Exception as error:
                endings[name] = repr(error).partition("\\n")[0]
                if _is_evidence(error):
                    return name, endings
        return None, endings
