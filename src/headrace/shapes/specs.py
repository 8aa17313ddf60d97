"""What a model declares about its inputs and outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Spec:
    """One input or output, as the model declares it."""

    name: str
    dtype: DType | None
    """None for a value that is not a tensor of numbers: strings, a sequence, a map."""
    dims: tuple[int | str | None, ...] | None
    """A size, a name or None for each axis; None when even the rank is open."""
    required: bool = True
    is_text: bool = False

    def admits(self, shape: Shape) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            size == dim for size, dim in zip(shape, self.dims, strict=True) if isinstance(dim, int)
        )

    def __str__(self) -> str:
        dims = (
            "of any shape" if self.dims is None else f"[{', '.join('?' if d is None else str(d) for d in self.dims)}]"
        )
        if self.dtype is None:
            return f"strings {dims}" if self.is_text else "not a tensor of numbers"
        return f"{self.dtype} {dims}"


def format_shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def format_names(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def format_bytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"
