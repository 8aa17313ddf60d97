"""Versioned JSON."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from headrace.errors import InputError

LARGEST_DOCUMENT = 16 << 20


def parse(data: bytes, label: str, kind: str, newest: int) -> dict[str, Any]:
    """The fields of a document of this kind, without `format` and `version`."""
    if len(data) > LARGEST_DOCUMENT:
        raise InputError(f"{label} is over {LARGEST_DOCUMENT >> 20} MiB, so it is not a Headrace {kind}")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} is not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.pop("format", None) != f"headrace-{kind}":
        raise InputError(f'{label} is not a Headrace {kind}: it lacks "format": "headrace-{kind}"')
    version = document.pop("version", None)
    if type(version) is not int or version < 1:
        raise InputError(f"{label} has the version {version!r}; use {newest}")
    if version > newest:
        raise InputError(f"{label} has format version {version}, and this Headrace reads up to {newest}; upgrade it")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} comes twice")
    return dict(pairs)


def encode(kind: str, version: int, fields: Mapping[str, Any]) -> bytes:
    """A line for each field and for each of its items, which keeps a table's row or a shape in one piece."""

    def lines(value: Any) -> str:
        if value and isinstance(value, dict):
            items = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            return "{\n    " + ",\n    ".join(items) + "\n  }"
        if value and isinstance(value, list):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    document = {"format": f"headrace-{kind}", "version": version, **fields}
    return ("{\n" + ",\n".join(f'  "{key}": {lines(value)}' for key, value in document.items()) + "\n}\n").encode()


def plain(value: Any, other: Callable[[Any], Any]) -> Any:
    """In JSON's types, with `other` for what has no such form."""
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist(), other)
    if isinstance(value, float) and not math.isfinite(value):
        return other(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, other) for key, item in value.items()}
    return [plain(item, other) for item in value] if isinstance(value, Iterable) else other(value)
