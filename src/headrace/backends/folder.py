"""Temporary files that must have names, as when a model refers to its weights by theirs."""

import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import mkdtemp

_CLEAN_UP = 'trap "" HUP INT TERM; read line; rm -rf -- "$0"'
"""`read` returns once this process and its forks have ended. A service manager's signal must not end the shell too."""


class PrivateFolder:
    """A temporary folder that goes with `close`, with this object, or with the process, however that ends.

    SIGTERM runs no exit hook, and the program's signal handlers are not ours to set. So a shell waits to remove it.
    """

    def __init__(self) -> None:
        self.path, cleaner = Path(mkdtemp(prefix="headrace-")), None
        with suppress(OSError):  # an image with no shell must still open a bundle
            command = ["/bin/sh", "-c", _CLEAN_UP, str(self.path)]
            cleaner = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        self._remove = weakref.finalize(self, _remove, self.path, os.getpid(), cleaner)

    def close(self) -> None:
        self._remove()


def _remove(path: Path, process: int, cleaner: Popen[bytes] | None) -> None:
    if os.getpid() == process:  # a forked child must leave it to the parent
        shutil.rmtree(path, ignore_errors=True)
        if cleaner is not None:
            cleaner.kill()
            cleaner.communicate()
