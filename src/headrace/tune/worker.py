"""A bench in a process of its own, so that a candidate that crashes or hangs takes nothing else with it.

The process is a plain `python -c`: `multiprocessing` would import the caller's main module again. Messages are
pickled, but only over a socket pair that no other process has.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError
from headrace.tune.bench import Bench, Job, Outcome
from headrace.tune.space import Facts, Keywords

_START = "import sys; sys.path[:] = sys.argv[2:]; from headrace.tune.worker import serve; serve(int(sys.argv[1]))"
_GUARD = 'read line; kill -s KILL -- "-$0"'
"""Its input ends when the tuner does, however that ends. A thread in the worker could not run if the GIL were stuck."""


class UnsendableError(Exception):
    """A model that another process cannot rebuild, as when its class is defined in the main module."""


class LostError(HeadraceError):
    """A worker that crashed or ran out of time. It is gone."""


class Worker:
    """The tuner's handle on a process that runs a bench."""

    def __init__(self, job: Job, folder: Path, timeout: float) -> None:
        """Its temporary files go in `folder`, since it may be killed before it can remove them."""
        try:
            message = pickle.dumps(job)
        except Exception as error:  # whatever an object's own hooks raise
            raise UnsendableError(str(error)) from error
        self._log = folder / "stderr"
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TMPDIR": str(folder)},
                start_new_session=True,  # Ctrl-C is for the tuner, and a compiler's processes end with the worker
            )
        guard = ["/bin/sh", "-c", _GUARD, str(self._process.pid)]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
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
                raise LostError(self._last_words()) from None
            if isinstance(answer, Exception):
                raise answer
            return answer
        except BaseException:
            self.close()
            raise

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)
        code, lines = self._process.returncode or 0, self._log.read_text(errors="replace").strip().splitlines()
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return f"it crashed ({how}){f': {lines[-1][:200]}' if lines else ''}"

    def close(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
        self._guard.kill()
        self._guard.communicate()
        self._connection.close()


def serve(descriptor: int) -> None:
    """Ends when the tuner does."""
    with Connection(descriptor) as connection, suppress(EOFError):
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
