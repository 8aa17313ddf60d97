"""Digests of a model's content."""

import hashlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from headrace.errors import ModelError
from headrace.fingerprints import changed_since, digest_and_search, file_identity, key_of

_MENTION = b"location"
"""A model that keeps weights in other files has this word in it, so most need not be parsed."""
WORTH_REMEMBERING = 8 << 20
SETTLED_NS = 3 * 10**9
"""A file can change again within one tick of its file system's clock, which may be 2 s."""


class Memo(Protocol):
    """Where the hashes of large files are remembered."""

    def get(self, kind: str, name: str) -> Any: ...
    def put(self, kind: str, name: str, body: Any) -> None: ...


def combine(size: int, graph: str, weights: Mapping[str, str]) -> str:
    """It starts with the size, so that a cache can tell without hashing that it has nothing on a model."""
    return f"{size}-{key_of(graph, dict(weights))}"


def of_bytes(data: bytes) -> str:
    return combine(len(data), hashlib.sha256(data).hexdigest(), {})


def of_file(path: Path, memo: Memo | None, since_ns: int | None = None) -> str:
    """With its external weights. Raises ModelError if any of them changed after `since_ns`."""
    try:
        graph, names = hash_file(path, memo, is_graph=True)
        weights = {name: hash_file(path.parent / name, memo)[0] for name in names}
        if since_ns is not None and changed_since([path, *(path.parent / name for name in names)], since_ns):
            raise ModelError(f"{str(path)!r} has changed since it was loaded")
        return combine(path.stat().st_size, graph, weights)
    except OSError as error:
        raise ModelError(f"cannot read {str(error.filename or path)!r}: {error.strerror}") from error


def hash_file(path: Path, memo: Memo | None = None, *, is_graph: bool = False) -> tuple[str, list[str]]:
    """Its SHA-256 and, for an ONNX graph, the locations of its external weights."""
    before, started = file_identity(path), time.time_ns()
    if not path.is_file():
        raise ModelError(f"{str(path)!r} is not an ordinary file")
    name = key_of(os.path.realpath(path), before, is_graph)
    if before[2] < WORTH_REMEMBERING or started - before[-1] < SETTLED_NS:
        memo = None
    if memo is not None and (known := memo.get("digests", name)) is not None:
        return known["sha256"], known["weights"]
    digest, mentions = digest_and_search(path, _MENTION if is_graph else b"")
    weights = weight_locations(path) if mentions and path.suffix.lower() != ".pt2" else []
    if file_identity(path) != before:
        raise ModelError(f"{str(path)!r} changed while it was being read")
    if memo is not None:
        memo.put("digests", name, {"sha256": digest, "weights": weights})
    return digest, weights


def weight_locations(path: Path, label: str | None = None) -> list[str]:
    from headrace.models.onnx.load import locations, parse, tensors

    return sorted(locations(tensors(parse(path.read_bytes(), label or repr(str(path))))))
