"""Compiles, each in a worker process of its own."""

import json
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import onnx_ir as ir

from headrace.backends.child import Child
from headrace.backends.folder import PrivateFolder
from headrace.backends.migraphx.faults import Refused
from headrace.backends.migraphx.library import Library
from headrace.backends.migraphx.model import Model, Shapes
from headrace.backends.migraphx.settings import Settings
from headrace.drivers import rocm
from headrace.drivers.memory_file import anonymous_file
from headrace.drivers.protocol import Driver
from headrace.errors import ClosedError, EngineError
from headrace.models.onnx import screen
from headrace.shapes.specs import Array

_WORKER = "headrace.backends.migraphx.worker"


class Compiles:
    """One session's workers. None waits for a turn, so that a long compile holds up no other."""

    def __init__(self, library: Library, settings: Settings, driver: Driver) -> None:
        self._name = library.name
        self._job = {
            "library": str(library.path),
            "runtime": None if driver.is_host else rocm.load().path,
            "device": driver.index,
            "target": settings.target,
            "precision": "fp16" if settings.fp16 else "bf16" if settings.bf16 else None,
            "exhaustive_tune": settings.exhaustive_tune,
        }
        self._children: set[Child] = set()
        self._lock = threading.Lock()
        self.is_stopped = False

    def run(self, model: Model, shapes: Shapes, trial: Mapping[str, Array] | None) -> bytes:
        """The program in its saved form. Everything passes through memory, since it holds weights or a request."""
        proto, arrays = model.for_parser(shapes), trial or {}
        ends = accumulate((array.nbytes for array in arrays.values()), initial=0)
        job: dict[str, Any] = self._job | {"shapes": shapes, "weights_folder": model.weights_folder, "trial": None}
        job["spans"] = dict(zip(arrays, pairwise(ends), strict=True))
        contents = {"graph": proto.SerializeToString(), "saved": b""}
        if trial is not None:
            contents["trial"] = b"".join(array.tobytes() for array in trial.values())
        try:
            with ExitStack() as files:
                paths = {name: files.enter_context(anonymous_file(contents.pop(name))) for name in list(contents)}
                order = files.enter_context(anonymous_file(json.dumps(job | paths, default=str).encode()))
                self._work(order, [int(path.name) for path in (order, *paths.values())], model.source.label)
                if not (answer := json.loads(order.read_text())):
                    return paths["saved"].read_bytes()
        except OSError as error:
            raise EngineError(f"the process in which {self._name} compiles could not run: {error}") from error
        finally:
            model.source.require_unchanged(weights_only=True)
        if (index := answer.get("node")) is None:
            raise EngineError(f"{self._name} could not compile {model.source.label} ({answer['error']})")
        what = "".join(f"the operator {screen.label(ir.from_proto(n))} of " for n in proto.graph.node[index:][:1])
        raise Refused(f"{self._name} cannot parse {what}{model.source.label} at these shapes ({answer['error']})")

    def _work(self, order: Path, descriptors: list[int], label: str) -> None:
        with ExitStack() as ending:
            folder = None
            with suppress(OSError):  # Without one, MIGraphX says whether it needs temporary files.
                folder = ending.enter_context(closing(PrivateFolder())).path
            with self._lock:
                self._require_open()
                self._children.add(child := ending.enter_context(closing(Child(_WORKER, order, folder, descriptors))))
            ending.callback(self._children.discard, child)
            child.process.communicate()
            self._require_open()
            if child.process.returncode:
                raise Refused(f"{self._name} could not compile and run {label} at these shapes: {child.last_words()}")

    def _require_open(self) -> None:
        if self.is_stopped:
            raise ClosedError("the session is closed")

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
            for child in list(self._children):
                child.process.kill()
