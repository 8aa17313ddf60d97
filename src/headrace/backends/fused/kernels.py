"""Where a bucket's fused kernels come from: the cache, or else a compile. Nothing here imports PyTorch."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
import onnx_ir as ir

from headrace.backends.fused.jobs import Job
from headrace.backends.lowered import loading
from headrace.backends.lowered.style import fused_style
from headrace.backends.protocol import Instance
from headrace.device.device import Device
from headrace.device.stream import Stream
from headrace.fingerprints import file_digest, key_of
from headrace.models.onnx.load import tensors
from headrace.models.onnx.saved import Store

if TYPE_CHECKING:
    from headrace.backends.lowered.model import LoweredModel

KIND = "fused"
FIRST_GUESS_SECONDS = 15.0
"""Of a compile, until one has been timed."""


@cache
def _versions() -> str:
    """Of all that shapes the code. Ours follows its source, so that nobody has to remember to raise it."""
    folder = Path(__file__).parents[1]
    sources = sorted(path for package in ("fused", "lowered") for path in (folder / package).rglob("*.py"))
    return key_of(loading.version(), loading.version("triton"), [file_digest(path) for path in sources])


class Fuser:
    """Makes the fused kernels of one model's buckets."""

    def __init__(self, device: Device, uses_tf32: bool, lowered: Callable[[], "LoweredModel"]) -> None:
        driver, self.lowered = device.driver, lowered
        where = "cpu" if driver.is_host else f"cuda:{driver.index}"
        self.job = {"device": where, "style": asdict(fused_style(driver.is_host)), "tf32": uses_tf32}
        self.hardware = np.show_config(mode="dicts")["SIMD Extensions"] if driver.is_host else driver.description
        self.store: Store | None = None
        self.seconds = FIRST_GUESS_SECONDS
        self.jobs: WeakSet[Job] = WeakSet()

    def keep_in(self, store: Store) -> None:
        self.store = store

    def kernels(self, rewritten: Any) -> "Fused":
        return Fused(self, rewritten.model)

    def close(self) -> None:
        for job in list(self.jobs):
            job.stop()


class Fused:
    """One bucket's fused kernels, which may not have been compiled yet."""

    name = "fused kernels"

    def __init__(self, fuser: Fuser, model: ir.Model) -> None:
        self._fuser, self._model = fuser, model
        self._record: Any = None
        if (store := fuser.store) is not None and store.names(KIND):
            self._record = store.get(KIND, self._key(self._graph()))

    def _graph(self) -> bytes:
        """Without its large weights, whose places in their file change from one process to the next."""
        proto = ir.to_proto(self._model)
        proto.opset_import.sort(key=lambda opset: opset.domain)
        for tensor in tensors(proto):
            for entry in tensor.external_data:
                entry.value = "0" if entry.key == "offset" else entry.value
        return bytes(proto.SerializeToString(deterministic=True))

    def _key(self, graph: bytes) -> str:
        return key_of(_versions(), self._fuser.hardware, self._fuser.job["style"], sha256(graph).hexdigest())

    @property
    def price(self) -> float:
        return self._fuser.seconds if self._record is None else 0

    def is_ready(self) -> bool:
        return self._record is not None

    @property
    def has_won(self) -> bool:
        return self._record is not None and "has won" in self._record

    def note_win(self) -> None:
        if self._record is not None and not self.has_won and (store := self._fuser.store) is not None:
            self._record["has won"] = True
            store.put(KIND, self._key(self._graph()), self._record)

    def prepare(self) -> Future[None]:
        imported = loading.import_in_background()
        if self._record is not None:
            return imported
        done: Future[None] = Future()
        self._fuser.jobs.add(job := Job(graph := self._graph(), self._fuser.job))
        job.done.add_done_callback(partial(self._keep, job, self._key(graph), done))
        return done

    def _keep(self, job: Job, key: str, done: Future[None], _: object) -> None:
        try:
            loading.import_in_background().result()
            self._record, self._fuser.seconds = job.done.result(), job.seconds
            if self._fuser.store is not None:
                self._fuser.store.put(KIND, key, self._record)
        except Exception as error:  # A warm-up may be waiting for `done`.
            done.set_exception(error)
        else:
            done.set_result(None)

    def instance(self, stream: Stream, rewritten: Any) -> Instance:
        return self._fuser.lowered().fused_instance(self._model, self._record, stream)
