"""Results go to stdout. Errors and progress go to stderr, and progress only if that is a terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from headrace.errors import HeadraceError


def show(data: Any, text: str, as_json: bool) -> None:
    text = json.dumps(data, indent=2, allow_nan=False) if as_json else printable(text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # the parser ends quietly, as a reader such as `head` expects
        raise
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # or Python would fail again when it flushes at exit
        raise HeadraceError(f"cannot write to stdout: {error.strerror}") from error


def complain(message: str) -> None:
    print(f"headrace: {printable(' '.join(message.split()))}", file=sys.stderr)


def printable(text: str) -> str:
    """A name from a file may hold control characters, or bytes that are no text."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def table(rows: Iterable[Sequence[str]], right: range = range(0)) -> str:
    """Never wrapped or cut, so that a row can be searched for. The columns in `right` are aligned to that side."""
    rows = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def aligned(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if column in right else cell + space

    return "\n".join("  ".join(aligned(*entry) for entry in enumerate(row)).rstrip() for row in rows)


@contextmanager
def working(what: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """With a `total`, the bar is drawn only when told how much is done, so that no thread disturbs a measurement."""
    progress = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=total is None,
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    task = progress.add_task(what, total=total)
    with redirect_stdout(sys.stderr), progress:  # ONNX Runtime prints some of its troubles to stdout
        yield lambda done, now=what: progress.update(task, completed=done, description=printable(now), refresh=True)
