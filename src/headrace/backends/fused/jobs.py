"""Compiles, each in a worker process of its own, a few at a time."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from headrace.backends.child import Child
from headrace.backends.folder import PrivateFolder
from headrace.device.staging import cpu_allowance
from headrace.drivers.memory_file import anonymous_file
from headrace.errors import EngineError

JOB, GRAPH, ANSWER = "job.json", "graph.onnx", "answer.json"
LONGEST_SECONDS = 900
_WORKER = "headrace.backends.fused.worker"
_THREADS = 4
_POLL_SECONDS = 0.1


def _free_turns() -> None:
    """A forked child has none of its parent's threads to give theirs back."""
    global _turns
    _turns = threading.Semaphore(max(1, min(3, int(cpu_allowance()) // _THREADS)))


_turns: threading.Semaphore
_free_turns()
os.register_at_fork(after_in_child=_free_turns)


class Job:
    """One compile. `done` gets the record of its launches, or an EngineError that says what went wrong."""

    def __init__(self, graph: bytes, job: Mapping[str, Any]) -> None:
        self.done: Future[dict[str, Any]] = Future()
        self.seconds, self._is_stopped = 0.0, False
        threading.Thread(target=self._run, args=(graph, job), name="headrace-compiler", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self, graph: bytes, job: Mapping[str, Any]) -> None:
        try:
            with _turns:
                started = time.perf_counter()
                record = self._compile(graph, job)
                self.seconds = time.perf_counter() - started
        except Exception as error:
            self.done.set_exception(EngineError(f"the compiler failed: {error}"))
        else:
            self.done.set_result(record)

    def _compile(self, graph: bytes, job: Mapping[str, Any]) -> dict[str, Any]:
        if self._is_stopped:
            raise EngineError("the session was closed")
        # The graph goes through memory, since it holds the model's small weights.
        with closing(PrivateFolder()) as folder, anonymous_file(graph) as in_memory:
            (folder.path / GRAPH).symlink_to(in_memory)
            (folder.path / JOB).write_text(json.dumps(job))
            env = {
                "TORCHINDUCTOR_CACHE_DIR": str(folder.path / "inductor"),
                "TRITON_CACHE_DIR": str(folder.path / "triton"),
                "TORCHINDUCTOR_COMPILE_THREADS": "1" if job["device"] == "cpu" else str(_THREADS),
                "TORCHINDUCTOR_WORKER_START": "fork",
            }
            with closing(Child(_WORKER, folder.path, folder.path, [int(in_memory.name)], env)) as child:
                if self._exit_code(child.process):
                    raise EngineError(child.last_words())
                answer = json.loads((folder.path / ANSWER).read_text())
        if "error" in answer:
            raise EngineError(answer["error"])
        return answer["record"]  # type: ignore[no-any-return]

    def _exit_code(self, process: subprocess.Popen[bytes]) -> int:
        for _ in range(int(LONGEST_SECONDS / _POLL_SECONDS)):
            if self._is_stopped:
                raise EngineError("the session was closed")
            if (code := process.poll()) is not None:
                return code
            time.sleep(_POLL_SECONDS)
        raise EngineError(f"it did not finish in {LONGEST_SECONDS:g} s")
