"""When the CPU driver's queued work runs."""

import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

Order = Literal["threads", "late", "seeded"]
_IDLE_SECONDS = 0.2


@dataclass(eq=False)
class Queue:
    """One stream's steps that have yet to run."""

    filled: threading.Condition
    steps: deque["Step"] = field(default_factory=deque)
    running: bool = False
    has_thread: bool = False
    failure: Exception | None = None
    """What went wrong since the last event, which will carry it."""


@dataclass(eq=False)
class Step:
    """One entry of a queue: work, an event, or a wait for another step."""

    queue: Queue
    work: Callable[[], object] | None = None
    after: "Step | None" = None
    is_event: bool = False
    finished_at: float | None = None
    failure: Exception | None = None
    finishing: threading.Condition | None = None
    """Made for the first thread that waits. One condition for all would wake every stream's thread at each step."""


class Schedule:
    """The streams of any number of CPU devices.

    "threads" gives each busy stream a thread. The other orders exist to expose a missing wait: "late" runs only what
    a host wait depends on, and "seeded" also runs other streams' work at random moments.
    """

    def __init__(self, order: Order = "threads", seed: int = 0) -> None:
        self.order = order
        self.queues: dict[int, Queue] = {}
        self._random = random.Random(seed)
        self._lock = threading.RLock()
        self._handles = itertools.count(3)  # 0 to 2 name default streams in DLPack
        self._busy: dict[Queue, None] = {}

    def open_queue(self) -> int:
        handle = next(self._handles)
        self.queues[handle] = Queue(threading.Condition(self._lock))
        return handle

    def add(self, step: Step) -> Step:
        queue = step.queue
        with self._lock:
            if self.order == "threads" and not queue.has_thread:
                threading.Thread(target=self._serve, args=(queue,), name="headrace-cpu-stream", daemon=True).start()
                queue.has_thread = True
            queue.steps.append(step)
            self._busy[queue] = None
            queue.filled.notify()
            self._run_some()
        return step

    def last_steps(self) -> list[Step]:
        with self._lock:
            return [queue.steps[-1] for queue in self._busy]

    def finish(self, step: Step) -> None:
        with self._lock:
            while step.finished_at is None:
                self._run_some()
                if step.finished_at is not None:
                    break
                if self.order == "threads":
                    self._wait_for(step)
                    continue
                queue = step.queue
                while (after := queue.steps[0].after) is not None and after.finished_at is None:
                    queue = after.queue
                if self._is_ready(queue):
                    self._run_next(queue)
                else:
                    self._wait_for(queue.steps[0])

    def _wait_for(self, step: Step) -> None:
        step.finishing = step.finishing or threading.Condition(self._lock)
        step.finishing.wait()

    def _run_some(self) -> None:
        while self.order == "seeded" and self._random.random() < 0.4:
            ready = [queue for queue in self._busy if self._is_ready(queue)]
            if not ready:
                return
            self._run_next(self._random.choice(ready))

    def _serve(self, queue: Queue) -> None:
        with self._lock:
            while queue.filled.wait_for(lambda: queue.steps, _IDLE_SECONDS):
                if (after := queue.steps[0].after) is not None and after.finished_at is None:
                    self._wait_for(after)
                else:
                    self._run_next(queue)
            queue.has_thread = False

    @staticmethod
    def _is_ready(queue: Queue) -> bool:
        if queue.running or not queue.steps:
            return False
        after = queue.steps[0].after
        return after is None or after.finished_at is not None

    def _run_next(self, queue: Queue) -> None:
        step = queue.steps[0]
        queue.running = True
        self._lock.release()
        try:
            if step.work is not None:
                step.work()
        except Exception as error:
            queue.failure = queue.failure or error
        finally:
            step.work = step.after = None
            self._lock.acquire()
            if step.is_event:
                step.failure, queue.failure = queue.failure, None
            step.finished_at = time.perf_counter()
            queue.steps.popleft()
            queue.running = False
            if not queue.steps:
                del self._busy[queue]
            if step.finishing is not None:
                step.finishing.notify_all()
