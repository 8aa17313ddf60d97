"""Keys, hashes of files, and telling whether a file has changed. Stored names are made of these, so they must stay."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_CHUNK = 8 << 20


def key_of(*parts: Any) -> str:
    return key_of_text(json.dumps(parts, sort_keys=True))


def key_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    return digest_and_search(path, b"")[0]


def digest_and_search(path: Path, word: bytes) -> tuple[str, bool]:
    """Its SHA-256, and whether it holds the word. No file holds an empty one."""
    digest, tail, holds = hashlib.sha256(), b"", False
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            if word and not holds:
                holds, tail = word in chunk or word in tail + chunk[: len(word)], chunk[-len(word) :]
    return digest.hexdigest(), holds


def file_identity(path: Path) -> tuple[int, ...]:
    """For where a false alarm costs little: unlike the stamp, it also changes with the file's mode or links.

    A program can set the time of modification back, but not that of the inode's change.
    """
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp(model: Path | str | bytes | None) -> object:
    """Changes when a model's file does. A small one can be rewritten within a tick of the clock, hence the checksum."""
    if isinstance(model, Path | str) and os.path.isfile(model):
        with suppress(OSError), open(model, "rb") as file:
            status = os.fstat(file.fileno())
            return status.st_ino, status.st_size, status.st_mtime_ns, zlib.crc32(file.read(1 << 20))
    return None


def changed_since(paths: Iterable[Path | str], since_ns: int) -> bool:
    """For files of weights, which could be stamped beforehand only by parsing their model to find them."""
    return any(max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns) > since_ns for path in paths)
