"""Sets of bytes."""

from itertools import count
from typing import NamedTuple

_private = count(-1, -1)


class Span(NamedTuple):
    """`rows` stretches of `width` bytes, each starting `pitch` after the last."""

    start: int
    width: int
    pitch: int = 0
    rows: int = 1

    @property
    def end(self) -> int:
        return self.start + (self.rows - 1) * self.pitch + self.width

    @property
    def nbytes(self) -> int:
        return self.width * self.rows


def private_span() -> Span:
    """Stands for memory whose address only its owner knows, such as an engine's working memory."""
    return Span(next(_private), 1)


def overlap(first: Span, second: Span) -> Span | None:
    """One stretch of bytes that both hold, if there is any."""
    if not (first.nbytes and second.nbytes):
        return None
    few, many = (first, second) if first.rows <= second.rows else (second, first)
    for row in range(few.rows):
        start = few.start + row * few.pitch
        reaching = max(0, (start - many.start - many.width) // many.pitch + 1) if many.pitch else 0
        other = many.start + reaching * many.pitch  # the first row that ends after `start`
        low, high = max(start, other), min(start + few.width, other + many.width)
        if reaching < many.rows and low < high:
            return Span(low, high - low)
    return None
