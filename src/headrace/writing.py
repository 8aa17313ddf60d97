"""Writing a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from headrace.errors import HeadraceError, InputError


def check_target(path: Path, suffixes: Sequence[str], *sources: Path | None) -> None:
    """Asked before the work, so that none is wasted."""
    label = repr(str(path))
    if os.path.exists(path):
        if any(source and os.path.exists(source) and path.samefile(source) for source in sources):
            raise InputError(f"{label} is one of the files being read; write to another")
        if not path.is_file():
            raise InputError(f"cannot write {label}: it is not an ordinary file")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"cannot write {label}: its name must end in {' or '.join(suffixes)}")
    if not os.path.isdir(path.parent):
        raise InputError(f"cannot write {label}: there is no folder {str(path.parent)!r}")
    try:
        with suppress(FileNotFoundError):
            path.stat()  # the system judges the name
        TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {label}: {getattr(error, 'strerror', error)}") from error


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A name to write under. The block renames the file once it is whole, or else it is removed."""
    draft = folder / f".headrace-{secrets.token_hex(8)}"
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def whole_file(path: Path, mode: int | None = None) -> Iterator[IO[bytes]]:
    """`mode` holds whatever the umask is."""
    target = Path(os.path.realpath(path))
    try:
        with draft_in(target.parent) as draft:
            with draft.open("xb") as file:
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
                yield file
            draft.replace(target)
    except OSError as error:
        raise HeadraceError(f"cannot write {str(path)!r}: {error.strerror}") from error
