"""Which sizes move together, and what stands in the way of padding them."""

from collections.abc import Iterable
from itertools import count

from headrace.engines.onnx.axes.dims import Dim, Product, Symbol, symbols


class Groups:
    """A union-find over numbered sizes.

    Input axes come first. A size that the graph computes either joins the blocked group it was computed from, or
    has a negative number and no group, so that it never ties two unrelated axes together.
    """

    def __init__(self, input_axes: int) -> None:
        self._parents = list(range(input_axes))
        self._ungrouped = count(-1, -1)
        self._obstacles: dict[int, str] = {}
        self._together: dict[tuple[Symbol, ...], str] = {}

    def of(self, symbol: Symbol) -> int | None:
        number = max(symbol)
        return None if number < 0 else self.root(number)

    def root(self, number: int) -> int:
        while self._parents[number] != number:
            self._parents[number] = self._parents[self._parents[number]]
            number = self._parents[number]
        return number

    def computed(self, source: Symbol | None = None) -> Product:
        """A new size. The caller has blocked every group that it depends on."""
        group = None if source is None else self.of(source)
        if group is None:
            return Product((frozenset([next(self._ungrouped)]),))
        self._parents.append(group)
        return Product((frozenset([len(self._parents) - 1]),))

    def tie(self, first: Symbol, second: Symbol, where: str) -> None:
        one, other = self.of(first), self.of(second)
        if one is None or other is None:
            self.block([first, second], f"{where} matches it with a computed size")
        else:
            self._parents[other] = one

    def block(self, blocked: Iterable[Symbol], obstacle: str) -> None:
        for symbol in blocked:
            if (group := self.of(symbol)) is not None:
                self._obstacles.setdefault(group, obstacle)

    def block_all(self, obstacle: str) -> None:
        self.block((frozenset([number]) for number in range(len(self._parents))), obstacle)

    def note_shape(self, shape: Iterable[Dim], where: str) -> None:
        """Kept to the end, because a later operator may tie two of its axes."""
        if len(found := symbols(shape)) > 1:
            self._together.setdefault(tuple(found), where)

    def join_if_apart(self, roots: set[int]) -> None:
        if len(roots) > 1 and all(sum(self.of(s) in roots for s in found) < 2 for found in self._together):
            joined = min(roots)
            for root in roots:
                self._parents[root] = joined

    def obstacles(self) -> dict[int, str]:
        """The first obstacle of each group that has one."""
        first: dict[int, str] = {}
        for number, obstacle in self._obstacles.items():
            first.setdefault(self.root(number), obstacle)
        for found, where in self._together.items():
            groups = [self.of(symbol) for symbol in found]
            for group in groups:
                if group is not None and groups.count(group) > 1:
                    first.setdefault(group, f"{where} has it twice in one tensor")
        return first
