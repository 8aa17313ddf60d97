"""A bench in a process of its own, so that a candidate that crashes or hangs takes nothing else with it.

Messages are pickled, but only over a socket pair that no other process has.
"""

import pickle
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from headrace.backends.child import Child
from headrace.errors import HeadraceError
from headrace.tune.bench import Bench, Job, Outcome
from headrace.tune.space import Facts, Keywords


class UnsendableError(Exception):
    """A model that another process cannot rebuild, as when its class is defined in the main module."""


class LostError(HeadraceError):
    """A worker that crashed or ran out of time. It is gone."""


class Worker:
    """The tuner's handle on a process that runs a bench."""

    def __init__(self, job: Job, folder: Path, timeout: float) -> None:
        try:
            message = pickle.dumps(job)
        except Exception as error:  # whatever an object's own hooks raise
            raise UnsendableError(str(error)) from error
        self._connection, theirs = Pipe()
        with theirs:
            self._child = Child(__name__, theirs.fileno(), folder, [theirs.fileno()])
        self.facts: Facts = self._ask(message, timeout)

    def attempt(self, keywords: Keywords, tolerance: float | None, seconds: float, timeout: float) -> Outcome:
        outcome: Outcome = self._ask(pickle.dumps((keywords, tolerance, seconds)), timeout)
        return outcome

    def _ask(self, message: bytes, timeout: float) -> Any:
        try:
            try:
                self._connection.send_bytes(message)
                if not self._connection.poll(timeout):
                    raise LostError(f"it did not finish in the {timeout:.1f} s that it could have")
                answer = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                raise LostError(self._child.last_words()) from None
            if isinstance(answer, Exception):
                raise answer
            return answer
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._child.close()
        self._connection.close()


def main(descriptor: str) -> None:
    """Ends when the tuner does."""
    with Connection(int(descriptor)) as connection, suppress(EOFError):
        try:
            bench = Bench(_job(connection.recv_bytes()))
            connection.send(bench.facts)
            while True:
                connection.send(bench.attempt(*connection.recv()))
        except (HeadraceError, UnsendableError) as error:
            connection.send(error)


def _job(message: bytes) -> Job:
    try:
        job: Job = pickle.loads(message)
    except Exception as error:
        raise UnsendableError(str(error)) from error
    return job
