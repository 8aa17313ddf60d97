"""Arrays in .npy and .npz files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from headrace.buckets.budget import LARGEST_REQUEST
from headrace.errors import InputError
from headrace.shapes.specs import Array, Spec, format_bytes, format_names
from headrace.writing import whole_file

_UNNAMED = "arr_0"  # what numpy.savez calls an array that has no name


def check_size(what: str, nbytes: int) -> None:
    if nbytes > LARGEST_REQUEST:
        raise InputError(f"{what} would take {format_bytes(nbytes)}, and the limit is {format_bytes(LARGEST_REQUEST)}")


def read_feed(path: Path, inputs: Sequence[Spec]) -> dict[str, Array]:
    label = repr(str(path))
    try:
        with path.open("rb") as file:
            start, size = file.read(len(npy.MAGIC_PREFIX)), file.seek(0, os.SEEK_END)
            file.seek(0)
            if start.startswith(b"PK"):
                return _read_archive(ZipFile(file), label, inputs)
            if start != npy.MAGIC_PREFIX:
                raise InputError(f"{label} is {'not an .npy or .npz file' if start else 'empty'}")
            (spec,) = _match([_UNNAMED], label, inputs)
            check_size(f"the array in {label}", size)
            return {spec.name: _read_array(file, label, spec)}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror or error}") from error
    except Exception as error:  # zipfile, zlib and NumPy's header parser share no base class
        raise InputError(f"{label} is damaged or cut short: {error}") from error


def _read_archive(archive: ZipFile, label: str, inputs: Sequence[Spec]) -> dict[str, Array]:
    members = archive.infolist()
    specs = _match([member.filename.removesuffix(".npy") for member in members], label, inputs)
    check_size(f"the arrays in {label}", sum(member.file_size for member in members))
    feed = {}
    for spec, member in zip(specs, members, strict=True):
        with archive.open(member) as file:
            feed[spec.name] = _read_array(file, f"{spec.name!r} in {label}", spec)
    return feed


def _match(names: list[str], label: str, inputs: Sequence[Spec]) -> list[Spec]:
    """The input that each name stands for."""
    known, required = {spec.name: spec for spec in inputs}, [spec.name for spec in inputs if spec.required]
    if names == [_UNNAMED] and _UNNAMED not in known:
        if len(required) == 1:
            return [known[required[0]]]
        wanted = format_names(required) or "no inputs"
        raise InputError(f"{label} holds one unnamed array, but the model takes {wanted}; use an .npz with their names")
    present = set(names)
    missing, extra = [name for name in required if name not in present], [name for name in names if name not in known]
    problems = [f"lacks {format_names(missing)}"] * bool(missing) + [f"has extra {format_names(extra)}"] * bool(extra)
    if problems:
        raise InputError(f"{label} {' and '.join(problems)}; the model's inputs are {format_names(list(known))}")
    return [known[name] for name in names]


def _read_array(file: IO[bytes], label: str, spec: Spec) -> Array:
    try:
        array: Array = npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "Object arrays" in str(error):
            raise InputError(f"{label} is an object array, which needs pickle; save it as numbers or as str") from error
        raise
    if spec.is_text and array.dtype.kind in "SU":
        return np.asarray(np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array, object)
    if str(spec.dtype) == "bfloat16" and array.dtype == np.dtype("V2"):  # how NumPy saves it
        array = array.view(np.dtype(spec.dtype))
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), "C")


def as_arrays(results: Mapping[Any, Any], prefix: str = "") -> dict[str, Array]:
    """Results in forms that need no pickle. A sequence or a map becomes an array for each `name/key`."""
    arrays: dict[str, Array] = {}
    for key, value in results.items():
        name = f"{prefix}{key}"
        if isinstance(value, list) and value and isinstance(value[0], dict):  # a classifier's scores, a map a row
            value = {label: np.array([row[label] for row in value]) for label in value[0]}
        if isinstance(value, list | dict):
            arrays |= as_arrays(value if isinstance(value, dict) else dict(enumerate(value)), f"{name}/")
        elif value is not None:
            array = np.asarray(value)
            arrays[name] = array.astype(str) if array.dtype.hasobject else array
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes names as keywords, so it would mistake "file" for its own argument.
    with whole_file(path) as file, ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
