"""Sessions in Ray Data and Ray Serve, each on the device that Ray gave its worker."""

import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray._private.accelerators import get_accelerator_manager_for_resource

from headrace.backends.folder import PrivateFolder
from headrace.device.device import Device
from headrace.errors import BusyError, DeviceError, InputError, ModelError
from headrace.runtime.pending import Results
from headrace.runtime.request import choose_outputs
from headrace.serving.runner import Feed, Outputs
from headrace.session.session import Session
from headrace.shapes.specs import Spec, format_names, format_shape
from headrace.stored.bundle import is_bundle, model_files

__all__ = ["Predictor", "Replica", "Shipment", "deployment", "ship"]

_KINDS = {"CUDA_VISIBLE_DEVICES": "cuda", "HIP_VISIBLE_DEVICES": "hip"}


@dataclass(frozen=True)
class Shipment:
    """A model's files in Ray's object store, by relative path. The first is the model itself."""

    name: str
    files: dict[str, Any]

    def unpack(self, folder: Path) -> Path:
        for name, reference in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (folder / name).write_bytes(ray.get(reference))
            except ray.exceptions.ObjectLostError as error:
                raise ModelError(f"{self.name!r} is lost; keep the program that called ship() running") from error
        return folder / next(iter(self.files))


def ship(model: str | os.PathLike[str]) -> Shipment:
    """Read an ONNX file with its external weights, a bundle or a compiled .pt2, for workers that lack this disk."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"ship() takes a path, not {type(model).__name__}; a model in memory travels as it is")
    path = Path(model)
    try:
        files = {path.name: path} if is_bundle(path) or zipfile.is_zipfile(path) else model_files(path)
        return Shipment(os.fspath(model), {name: ray.put(np.fromfile(file, np.uint8)) for name, file in files.items()})
    except OSError as error:
        raise ModelError(f"cannot ship {os.fspath(model)!r}: {error}") from error


def given_devices() -> list[Device]:
    """The GPUs that Ray gave this worker, or else the CPU. Ray does not hide the others from a worker with none."""
    given = ray.get_runtime_context().get_accelerator_ids()["GPU"] if ray.is_initialized() else []
    if not given:
        return [Device("cpu")]
    variable = get_accelerator_manager_for_resource("GPU").get_visible_accelerator_ids_env_var()
    visible = os.environ.get(variable or "")  # Ray can be told not to set it, and its ids are then the machine's
    try:
        if variable not in _KINDS:
            raise DeviceError("it is neither NVIDIA's nor AMD's")
        indices = sorted(int(gpu) if visible is None else visible.split(",").index(gpu) for gpu in given)
        return [Device(f"{_KINDS[variable]}:{index}") for index in indices]
    except (DeviceError, ValueError) as error:
        reason = error if isinstance(error, DeviceError) else f"{variable} is {visible!r}"
        raise DeviceError(
            f"Ray gave this worker GPU {format_names(given)}, which cannot be used: {reason}. num_gpus=0 uses the CPU"
        ) from error


class _Worker:
    """A session inside one of Ray's workers."""

    def __init__(self, model: Any, *, outputs: Outputs = None, **keywords: Any) -> None:
        if "device" in keywords:
            raise InputError(f"device={keywords['device']!r} is for Ray to choose; give Ray num_gpus instead")
        devices = given_devices()
        if isinstance(model, Shipment):
            self._folder = PrivateFolder()  # later engine instances open the files again
            model = model.unpack(self._folder.path)
        elif isinstance(model, str | os.PathLike) and not os.path.exists(model):
            name = repr(os.fspath(model))
            raise ModelError(f"this worker has no {name}; send the driver's file by passing headrace.ray.ship({name})")
        self.session = Session(model, devices, **keywords)
        self.outputs = choose_outputs([spec.name for spec in self.session.outputs], outputs, "host").names


class Predictor(_Worker):
    """For `Dataset.map_batches`. The columns named as inputs give way to the outputs, and the others pass through.

    model: a `Shipment`, a path on the worker, or a model in memory.
    outputs: those to keep; by default all. The other keywords are `Session`'s.
    """

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InputError(
                f"Predictor takes a dict of arrays, not a {type(batch).__name__}; use batch_format='numpy'"
            )
        feed = {spec.name: _dense(spec, batch[spec.name]) for spec in self.session.inputs if spec.name in batch}
        others = {name: column for name, column in batch.items() if name not in feed}
        if taken := [name for name in self.outputs if name in others]:
            raise InputError(f"output {taken[0]!r} would replace the column of that name; rename or drop the column")
        results, rows = self.session.run(feed, self.outputs), len(next(iter(batch.values())))
        for name, value in results.items():
            shape = value.shape if isinstance(value, np.ndarray) else (len(value),)
            if shape[:1] != (rows,):
                raise InputError(
                    f"output {name!r} has shape {format_shape(shape)} for a batch of {rows} rows, "
                    "so it cannot be a column; name the others with outputs=[...]"
                )
        return others | results


def _dense(spec: Spec, column: Any) -> Any:
    """Ray gives a column of lists, as Parquet stores vectors, as an array of arrays."""
    if spec.dtype is None or getattr(column, "dtype", None) != np.dtype(object):
        return column
    try:
        return np.stack([_dense(spec, row) for row in column])
    except ValueError as error:
        raise InputError(
            f"the rows of column {spec.name!r} differ in shape; pad them, or fill those missing"
        ) from error


class Replica(_Worker):
    """What `deployment` deploys. Its arguments are those of `Predictor`."""

    async def run(self, feed: Feed, *, block: bool = True) -> Results:
        return await self.session.submit(feed, self.outputs, block=block)

    async def __call__(self, request: Any) -> Any:
        """Over HTTP, a feed and its results are JSON objects of nested lists."""
        from starlette.responses import JSONResponse, Response

        try:
            results = await self.run(await request.json(), block=False)
        except (ValueError, BusyError) as error:
            return JSONResponse({"error": str(error)}, 503 if isinstance(error, BusyError) else 400)
        return Response(json.dumps(results, default=lambda array: array.tolist()), media_type="application/json")


def deployment(**options: Any) -> Any:
    """A Ray Serve deployment, with the options of `serve.deployment`. Its `bind` takes the arguments of `Predictor`."""
    from ray import serve  # slow to import, and Ray Data's workers do not need it

    return serve.deployment(**{"max_ongoing_requests": 64} | options)(Replica)  # Serve's 5 leave little to merge
