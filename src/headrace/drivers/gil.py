"""Getting the GIL back from a thread that is busy in Python.

Each driver call gives the GIL up, and such a thread then keeps it for the interpreter's switch interval: five times
5 ms for a request. Holding it through the calls could deadlock with a program's stream callbacks, so while this is
seen to happen the interval is shortened instead.
"""

import os
import sys
import threading
from contextlib import suppress

DEFAULT_INTERVAL = 0.005
SHORT_INTERVAL = 2**-13
"""About 0.1 ms."""
_DELAYS = 3
"""One alone is usually the creation of an engine instance."""
_SECONDS = 5


class Contention:
    def __init__(self) -> None:
        self.delays = 0
        self.shortened: float | None = None

    def note(self, seconds: float) -> None:
        """How long a call of a few microseconds took."""
        self.delays += 1 if seconds >= DEFAULT_INTERVAL else -bool(self.delays)
        if self.delays < _DELAYS:
            return
        self.delays = 0
        if sys.getswitchinterval() == DEFAULT_INTERVAL:  # any other is the program's choice
            timer = threading.Timer(_SECONDS, self.relent)
            timer.name, timer.daemon = "headrace-gil", True
            with suppress(RuntimeError):  # the interpreter is exiting
                timer.start()
                sys.setswitchinterval(SHORT_INTERVAL)
                self.shortened = sys.getswitchinterval()

    def relent(self) -> None:
        if sys.getswitchinterval() == self.shortened:
            sys.setswitchinterval(DEFAULT_INTERVAL)


contention = Contention()
os.register_at_fork(after_in_child=contention.relent)
