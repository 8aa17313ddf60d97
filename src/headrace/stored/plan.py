"""The tuner's result, and its file."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from headrace.drivers import VENDORS
from headrace.errors import InputError
from headrace.shapes.specs import format_names
from headrace.stored import documents
from headrace.stored.keywords import PLANNED
from headrace.writing import whole_file

VERSION = 1
_GOALS = ("latency", "throughput")
_KINDS = ["cpu", *VENDORS]
_MOST_AXES = 32


@dataclass(frozen=True)
class Plan:
    """How to run one model on one machine. `tune` makes it, and `Session(model, plan=plan)` follows it."""

    model: str
    """The digest of the model."""
    machine: dict[str, Any]
    goal: str
    keywords: dict[str, Any]
    """Of `Session`."""
    shapes: list[dict[str, Any]] = field(default_factory=list)
    """Of each sample, by input name."""
    candidates: list[dict[str, Any]] = field(default_factory=list)
    """What was tried: `name`, `keywords`, `microseconds`, `bytes`, `verdict` and perhaps more."""

    def __post_init__(self) -> None:
        """A plan holds only JSON's types, so that it equals itself once saved and loaded."""
        for name, kind in {"model": str, "machine": dict, "keywords": dict, "shapes": list, "candidates": list}.items():
            value = documents.plain(getattr(self, name), _number_as_text if name == "keywords" else lambda _: None)
            if not isinstance(value, kind) or (kind is list and not all(isinstance(item, dict) for item in value)):
                wanted = {str: "a string", dict: "an object", list: "a list of objects"}[kind]
                raise InputError(f"{name!r} is {value!r:.80}; use {wanted}")
            object.__setattr__(self, name, value)
        if self.goal not in _GOALS:
            raise InputError(f"'goal' is {self.goal!r:.80}; use 'latency' or 'throughput'")
        if (device := self.machine.get("kind", "cpu")) not in _KINDS:
            raise InputError(f"the machine's 'kind' is {device!r:.80}; use {format_names(_KINDS)}")
        if unknown := [key for key in self.keywords if key not in PLANNED]:
            raise InputError(f"'keywords' has {unknown[0]!r}; a plan can set {format_names(list(PLANNED), 16)}")
        if not isinstance(options := self.keywords.get("options"), dict | None):
            raise InputError(f"'options' is {options!r:.80}; use an object")
        for name, shape in [entry for sample in self.shapes for entry in sample.items()]:
            if type(shape) is not list or len(shape) > _MOST_AXES or any(type(n) is not int or n < 0 for n in shape):
                raise InputError(f"'shapes' gives {name!r} {shape!r:.80}; use a list of whole numbers")
        object.__setattr__(self, "shapes", [{name: tuple(s) for name, s in each.items()} for each in self.shapes])

    def save(self, path: str | os.PathLike[str]) -> None:
        with whole_file(Path(path)) as file:
            file.write(self.encode())

    def encode(self) -> bytes:
        return documents.encode("plan", VERSION, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        label = f"the plan {os.fspath(path)!r}"
        try:
            with open(path, "rb") as file:
                data = file.read(documents.LARGEST_DOCUMENT + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from error
        return cls.decode(data, label)

    @classmethod
    def decode(cls, data: bytes, label: str) -> Self:
        given, names = documents.parse(data, label, "plan", VERSION), [each.name for each in fields(cls)]
        if unknown := [key for key in given if key not in names]:
            raise InputError(f"{label} has the key {unknown[0]!r}; its keys are {format_names(names)}")
        if missing := [name for name in names[:4] if name not in given]:
            raise InputError(f"{label} lacks {format_names(missing)}")
        try:
            return cls(**given)
        except (InputError, RecursionError) as error:
            raise InputError(f"{label} is not valid: {error}") from error


def _number_as_text(value: Any) -> str:
    """JSON has no infinity, which a mask may be padded with."""
    if not isinstance(value, float):
        raise InputError(f"'keywords' holds {value!r:.80}, which JSON cannot; give it to Session instead")
    return repr(value)
