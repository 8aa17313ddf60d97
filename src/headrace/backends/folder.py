"""Temporary files that must have names, as when a model refers to its weights by theirs."""

import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import mkdtemp

_GUARD = 'trap "" HUP INT TERM; read line; rm -rf -- "$0"'
"""Its input ends when this process and its forks have. A service manager signals all of them, so it ignores that."""


class PrivateFolder:
    """A temporary folder that goes with `close`, with this object, or with the process, however that ends.

    SIGTERM runs no exit hook, and the program's signal handlers are not ours to set. So a shell waits to remove it.
    """

    def __init__(self) -> None:
        self.path, guard = Path(mkdtemp(prefix="headrace-")), None
        with suppress(OSError):  # an image with no shell must still open a bundle
            command = ["/bin/sh", "-c", _GUARD, str(self.path)]
            guard = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        self._remove = weakref.finalize(self, _remove, self.path, os.getpid(), guard)

    def close(self) -> None:
        self._remove()


def _remove(path: Path, process: int, guard: Popen[bytes] | None) -> None:
    if os.getpid() == process:  # a forked child must leave it to the parent
        shutil.rmtree(path, ignore_errors=True)
        if guard is not None:
            guard.kill()
            guard.communicate()
