"""Symbolic dimensions and their arithmetic."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

Symbol = frozenset[int]
"""A size known only at run time: the broadcast of these numbered sizes. Equal symbols are always equal sizes."""
Factor = int | Symbol


@dataclass(frozen=True)
class Product:
    """A dynamic dimension. Its factors are in memory order, so batch x heads is not heads x batch."""

    factors: tuple[Factor, ...]


Dim = int | Product


def factors(*dims: Dim) -> list[Factor]:
    return [factor for dim in dims for factor in ((dim,) if isinstance(dim, int) else dim.factors)]


def symbols(dims: Iterable[object]) -> list[Symbol]:
    return [f for dim in dims if isinstance(dim, Product) for f in dim.factors if not isinstance(f, int)]


def constant(parts: Iterable[Factor]) -> int:
    return prod(part for part in parts if isinstance(part, int))


def product(parts: Iterable[Factor]) -> Dim:
    merged: list[Factor] = []
    for part in parts:
        if isinstance(part, int) and merged and isinstance(merged[-1], int):
            merged[-1] *= part
        elif part != 1:
            merged.append(part)
    return constant(merged) if all(isinstance(part, int) for part in merged) else Product(tuple(merged))


def quotient(dividend: list[Factor], divisor: list[Factor]) -> Dim | None:
    """None unless the division is exact at every size."""
    left = [part for part in dividend if not isinstance(part, int)]
    for part in divisor:
        if part in left:
            left.remove(part)
        elif not isinstance(part, int):
            return None
    if constant(divisor) <= 0 or constant(dividend) % constant(divisor):
        return None
    return product([*left, constant(dividend) // constant(divisor)])


def lone_symbol(dim: Dim) -> Symbol | None:
    return symbols([dim])[0] if isinstance(dim, Product) and len(dim.factors) == 1 else None


def element_count(shape: Iterable[Dim]) -> int | None:
    count = product(factors(*shape))
    return count if isinstance(count, int) else None
