"""A replay runs none of an opaque model's Python, so a thread looks for changes that the user makes to the model."""

import threading
import time
from collections.abc import Callable

from headrace.backends.protocol import Opaque

_LOOK_SECONDS = 0.1
_RESTS_PER_LOOK = 500


def start_lookout(opaque: Opaque, notice: Callable[[], None], graphs_serve: Callable[[], bool]) -> None:
    def keep_looking() -> None:
        while graphs_serve():
            started = time.thread_time()
            opaque.notice_changes()
            notice()
            time.sleep(max(_LOOK_SECONDS, _RESTS_PER_LOOK * (time.thread_time() - started)))

    threading.Thread(target=keep_looking, name="headrace-lookout", daemon=True).start()
