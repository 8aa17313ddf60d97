"""Files in memory, for the libraries that read or write only by a path."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    """Its descriptor. `os.memfd_create` is missing from Pythons that were built for older systems, such as conda's."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


@contextmanager
def anonymous_file(content: bytes) -> Iterator[Path]:
    """The path of a file in memory with this content. Its last part is the descriptor, which a child can inherit."""
    with open(memory_file("headrace"), "wb") as file:
        file.write(content)
        file.flush()
        del content
        yield Path(f"/proc/self/fd/{file.fileno()}")
