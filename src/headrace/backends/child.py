"""A Python process that works for this one, and never outlives it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from headrace.drivers.memory_file import memory_file

_GUARD = 'read line; kill -s KILL -- "-$0"'
"""Its input ends with this process, however that ends. A thread in the child could not run if the GIL were stuck."""


class Child:
    """Calls `main(argument)` of a module. `multiprocessing` would import the user's script again."""

    def __init__(
        self,
        module: str,
        argument: object,
        folder: Path | None,
        descriptors: Sequence[int] = (),
        env: Mapping[str, str] = {},
    ) -> None:
        """Its temporary files go in `folder`, since it may be killed before it can remove them."""
        start = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import main; main(sys.argv[1])"
        self._log = open(memory_file("stderr"), "ab")  # noqa: SIM115
        with open(self._log_path, "ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start, str(argument), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=descriptors,
                env={**os.environ, **env, **({"TMPDIR": str(folder)} if folder else {})},
                start_new_session=True,  # Ctrl-C is for the parent, and a compiler's processes end with the child
            )
        guard = ["/bin/sh", "-c", _GUARD, str(self.process.pid)]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)

    @property
    def _log_path(self) -> Path:
        return Path(f"/proc/self/fd/{self._log.fileno()}")

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=1)
        code, lines = self.process.returncode or 0, self._log_path.read_text(errors="replace").strip().splitlines()
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return f"it crashed ({how}){f': {lines[-1][:200]}' if lines else ''}"

    def close(self) -> None:
        if self._guard.returncode is None:
            with suppress(ProcessLookupError):  # It may have ended, and its own children too.
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
            self._guard.kill()
            self._guard.communicate()
            self._log.close()
