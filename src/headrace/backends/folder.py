"""An engine's temporary files."""

import os
import shutil
import weakref
from pathlib import Path
from tempfile import mkdtemp


class PrivateFolder:
    """It goes with `remove`, with this object, or at exit."""

    def __init__(self) -> None:
        self.path = Path(mkdtemp(prefix="headrace-"))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: Path, process: int) -> None:
    if os.getpid() == process:  # a forked child must leave it to the parent
        shutil.rmtree(path, ignore_errors=True)
