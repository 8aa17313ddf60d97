"""Checking a feed against the model, and bringing its values into the form that staging copies."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from headrace.backends.protocol import Traits
from headrace.device.device import Device
from headrace.device.foreign import is_foreign, take_in
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import InputError
from headrace.runtime.request import on_host
from headrace.shapes.axes import Axis
from headrace.shapes.specs import Array, DType, Shape, Spec, format_bytes, format_names, format_shape


def check_names(feed: object, known: Mapping[str, object], required: Iterable[str]) -> None:
    if not isinstance(feed, Mapping):
        wanted = format_names(list(required))
        raise InputError(f"a feed is a dict of arrays by input name ({wanted}), not a {type(feed).__name__}")
    unknown, missing = [name for name in feed if name not in known], [name for name in required if name not in feed]
    if unknown:
        raise InputError(f"there is no input {unknown[0]!r}; the inputs are {format_names(list(known))}")
    if missing:
        raise InputError(f"the feed lacks {format_names(missing)}; {missing[0]!r} is {known[missing[0]]}")


class Intake:
    """A model's signature, and the limit on a request's size."""

    def __init__(self, traits: Traits, device: Device, most_bytes: int, limit: str) -> None:
        self._traits, self._device, self._most_bytes, self._limit = traits, device, most_bytes, limit
        self._flatten = traits.flatten
        self.specs = {spec.name: spec for spec in traits.inputs}
        self.required = [spec for spec in traits.inputs if spec.required]
        self.names = tuple(spec.name for spec in self.required)
        self.dtypes: tuple[Any, ...] = tuple(spec.dtype for spec in self.required)

    def with_optional(self, names: Container[str]) -> "Intake":
        """For feeds that may leave out these inputs."""
        specs = tuple(replace(spec, required=False) if spec.name in names else spec for spec in self._traits.inputs)
        return Intake(replace(self._traits, inputs=specs), self._device, self._most_bytes, self._limit)

    def convert(self, feed: Mapping[str, Any], stream: Stream | None) -> tuple[dict[str, Any], list[Stream]]:
        """Tensors on our device and contiguous arrays, and the producers' streams that must wait for our reads."""
        if self._flatten is not None and isinstance(feed, Mapping):
            feed = self._flatten(feed)
        check_names(feed, self.specs, self.names)
        values, producers = {}, []
        for name, value in feed.items():
            spec = self.specs[name]
            try:
                if spec.dtype is None:
                    values[name] = _as_text(spec, value) if spec.is_text else value
                    continue
                if is_foreign(value):
                    value, producer = take_in(value, self._device, stream)
                    producers += [producer] if producer else []
                values[name] = _as_numbers(spec, spec.dtype, value)
            except (ValueError, OverflowError, BufferError) as error:
                raise InputError(f"input {name!r}: {error}") from error
        numbers = [(spec, values[name]) for name in values if (spec := self.specs[name]).dtype is not None]
        self.check([spec for spec, _ in numbers], [value.shape for _, value in numbers])
        for spec, value in numbers:
            if not isinstance(value, Tensor):
                values[spec.name] = np.require(value, spec.dtype, ["C", "A"])
            elif value.device is not self._device:
                values[spec.name] = self._device.upload(value, stream)
        return values, producers

    def on_host(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {name: on_host(value) for name, value in self.convert(feed, None)[0].items()}

    def own_tensors(self, feed: object) -> list[Any] | None:
        """The values in order if all are our tensors, on our device and of the right type: a stage's usual feed."""
        if type(feed) is not dict or len(feed) != len(self.names):
            return None
        values = [feed.get(name) for name in self.names]
        for value, dtype in zip(values, self.dtypes, strict=True):
            if type(value) is not Tensor or value.device is not self._device or dtype is None or value.dtype != dtype:
                return None
        return values

    def check(self, specs: Sequence[Spec], shapes: Sequence[Shape]) -> int:
        """Returns the request's bytes."""
        total = 0
        for spec, shape in zip(specs, shapes, strict=True):
            if not spec.admits(shape):
                raise InputError(f"input {spec.name!r} has shape {format_shape(shape)}, but the model wants {spec}")
            assert spec.dtype is not None
            total += prod(shape) * spec.dtype.itemsize
            if total > self._most_bytes:
                raise InputError(
                    f"input {spec.name!r} of shape {format_shape(shape)} brings the request to {format_bytes(total)}, "
                    f"and {self._limit} allows {format_bytes(self._most_bytes)}; send less or raise memory_limit"
                )
        return total

    def disagreement(self, shapes: Mapping[str, Shape], axes: Iterable[Axis]) -> InputError | None:
        """Asked only after the engine has failed, since it accepts some sizes that differ, as by broadcasting."""
        groups: defaultdict[object, list[tuple[str, int]]] = defaultdict(list)
        groups.update({number: list(axis.inputs) for number, axis in enumerate(axes)})
        for spec in self.required:
            for axis, dim in enumerate(spec.dims or ()):
                if isinstance(dim, str) and dim.isidentifier():
                    groups[dim].append((spec.name, axis))
        for members in groups.values():
            sized = [(name, axis, shapes[name][axis]) for name, axis in members if name in shapes]
            for name, axis, size in sized[1:]:
                first, first_axis, first_size = sized[0]
                if size != first_size and name != first:
                    return InputError(
                        f"input {name!r} has size {size} on axis {axis}, but {first!r} has {first_size} on axis "
                        f"{first_axis}, and the model wants them equal"
                    )
        return None


def _as_numbers(spec: Spec, dtype: DType, value: Any) -> Array | Tensor:
    if isinstance(value, Tensor):
        array: Array | Tensor = value
    else:
        array = np.asarray(value)
        if type(value) in (list, tuple, int, float, bool) and _fits(array, dtype):
            array = np.asarray(value, dtype)  # an integer out of range raises
    if array.dtype != dtype and (array.dtype.isnative or array.dtype.newbyteorder() != dtype):
        raise ValueError(f"it is {array.dtype} {format_shape(array.shape)}, but the model wants {spec}; cast it first")
    return array


def _fits(array: Array, dtype: DType) -> bool:
    """Python's numbers have no width, so they take the model's, as long as their kind stays."""
    return not array.size or array.dtype.kind in {"b": "b", "i": "iu", "u": "iu"}.get(dtype.kind, "iuf")


def _as_text(spec: Spec, value: Any) -> Array:
    array = np.asarray(value, object)
    if not spec.admits(array.shape) or not all(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"it is {np.asarray(value).dtype} {format_shape(array.shape)}, but the model wants {spec}")
    return array
