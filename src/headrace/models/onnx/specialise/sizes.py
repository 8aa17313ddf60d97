"""Sizes as expressions over the true sizes of a request's padded axes.

A size that does not depend on them is a plain number. Expressions are interned and kept in a normal form, so two
that are equal by simple algebra are the same object. Each knows its value at the bucket, its value at the sample
request, and bounds that hold for every request.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from headrace.models.onnx.specialise.program import OPERATIONS

Size: TypeAlias = "int | Sym"
_FRACTIONAL = {"+", "-", "*", "/", "pow", "sqrt", "float32"}
_CHOOSING = {"min", "max", "select"}
_UNBOUNDED = (-math.inf, math.inf)


class Sym:
    """A number that depends on the request. `==` compares expressions, not values."""

    __slots__ = ("args", "bucket", "high", "id", "is_integer", "low", "members", "op", "sample", "table")

    def __init__(self, table: dict[Any, "Sym"], op: str, args: tuple[Any, ...], bounds: tuple[float, float]) -> None:
        self.table, self.op, self.args, self.id = table, op, args, len(table)
        self.low, self.high = bounds
        self.is_integer = op not in _FRACTIONAL and (op not in _CHOOSING or all(map(is_integer, args)))
        self.bucket: Any = 0
        self.sample: Any = 0
        self.members: frozenset[int] = frozenset()  # the input axes that it depends on, by number
        table[op, args] = self

    def __add__(self, other: Size) -> Size:
        return _combine((1, self), (1, other))

    def __sub__(self, other: Size) -> Size:
        return _combine((1, self), (-1, other))

    def __rsub__(self, other: Size) -> Size:
        return _combine((-1, self), (1, other))

    def __neg__(self) -> Size:
        return _combine((-1, self))

    def __mul__(self, other: Size) -> Size:
        return product([self, other])

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(plain(self), plain(other))

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, plain(self))

    def __mod__(self, other: Size) -> Size:
        return _remainder(plain(self), plain(other))

    def __rmod__(self, other: Size) -> Size:
        return _remainder(other, plain(self))

    __radd__, __rmul__ = __add__, __mul__


def input_size(table: dict[Any, Sym], members: frozenset[int], bucket: int, sample: int, high: int) -> Sym:
    """The size of an input axis, or of several that broadcast against each other."""
    if (found := table.get(("input", (members,)))) is None:
        found = Sym(table, "input", (members,), (1, high))
        found.bucket, found.sample, found.members = bucket, sample, members
    return found


def at_bucket(size: Any) -> Any:
    return size.bucket if isinstance(size, Sym) else size


def at_sample(size: Any) -> Any:
    return size.sample if isinstance(size, Sym) else size


def is_integer(size: Any) -> bool:
    return size.is_integer if isinstance(size, Sym) else isinstance(size, int)


def bounds(size: Any) -> tuple[float, float]:
    return (size.low, size.high) if isinstance(size, Sym) else (size, size)


def apply(op: str, *args: Any, within: tuple[float, float] = _UNBOUNDED) -> Any:
    """An operation with no algebra of its own."""
    syms = [arg for arg in args if isinstance(arg, Sym)]
    if not syms:
        return OPERATIONS[op](*args)
    if within[0] == within[1]:
        return int(within[0])
    if (found := syms[0].table.get((op, args))) is None:
        values = OPERATIONS[op](*map(at_bucket, args)), OPERATIONS[op](*map(at_sample, args))
        found = Sym(syms[0].table, op, args, within)
        found.bucket, found.sample = values
        found.members = syms[0].members.union(*(sym.members for sym in syms[1:]))
    return found


_integer: Callable[..., Size] = apply


def merged(dims: Iterable[Size]) -> Size:
    """The dimension that a reshape makes of these. If any but the first is padded, it has padding between its rows."""
    found = segments(dims)
    if len(found) < 2:
        return product(found)
    return _integer("merged", *found, within=bounds(product(found)))


def segments(dims: Iterable[Size]) -> list[Size]:
    """The layout of these dimensions in memory: each fixed one joins the one before it."""
    found: list[Size] = []
    for dim in dims:
        for part in parts(dim):
            if isinstance(part, int) and found:
                found[-1] *= part
            elif part != 1:
                found.append(part)
    return found


def parts(dim: Size) -> tuple[Size, ...]:
    return dim.args if isinstance(dim, Sym) and dim.op == "merged" else (dim,)


def plain(dim: Size) -> Size:
    """The number of real rows, without their layout."""
    return product(dim.args) if isinstance(dim, Sym) and dim.op == "merged" else dim


def linear(size: Size) -> tuple[int, dict[Sym, int]]:
    """A constant, and the coefficient of each term."""
    size = plain(size)
    if not isinstance(size, Sym):
        return size, {}
    if size.op == "sum":
        return size.args[0], dict(zip(size.args[2::2], size.args[1::2], strict=True))
    return 0, {size: 1}


def _combine(*weighted: tuple[int, Size]) -> Size:
    constant, terms = 0, dict[Sym, int]()
    for weight, size in weighted:
        offset, more = linear(size)
        constant += weight * offset
        for term, coefficient in more.items():
            terms[term] = terms.get(term, 0) + weight * coefficient
    return _sum(constant, terms)


def _sum(constant: int, terms: dict[Sym, int]) -> Size:
    kept = sorted((term for term in terms if terms[term]), key=lambda term: term.id)
    if not kept:
        return constant
    if not constant and len(kept) == 1 and terms[kept[0]] == 1:
        return kept[0]
    ends = [sorted((terms[term] * term.low, terms[term] * term.high)) for term in kept]
    within = constant + sum(low for low, _ in ends), constant + sum(high for _, high in ends)
    return _integer("sum", constant, *(item for term in kept for item in (terms[term], term)), within=within)


def factors(*sizes: Size) -> tuple[int, list[Sym]]:
    """Their product, as a constant and the expressions that it multiplies, in order."""
    scale, found = 1, list[Sym]()
    for part in (part for size in sizes for part in parts(size)):
        constant, terms = linear(part)
        if not terms:
            scale *= constant
            continue
        common = math.gcd(constant, *terms.values())
        rest = _sum(constant // common, {term: coefficient // common for term, coefficient in terms.items()})
        assert isinstance(rest, Sym)
        scale *= common
        found += rest.args if rest.op == "product" else [rest]
    return scale, found


def product(sizes: Iterable[Size]) -> Size:
    scale, found = factors(*sizes)
    if len(found) < 2:
        return _combine((scale, found[0])) if found else scale
    found.sort(key=lambda sym: sym.id)
    within = _UNBOUNDED
    if all(sym.low >= 0 and sym.high < math.inf for sym in found):
        within = math.prod(sym.low for sym in found), math.prod(sym.high for sym in found)
    return _combine((scale, apply("product", *found, within=within)))


def quotient(dividend: Size, divisor: Size) -> "Size | None":
    """None unless it divides at every size."""
    (scale, above), (other, below) = factors(dividend), factors(divisor)
    for factor in below:
        if factor not in above:
            return None
        above.remove(factor)
    return None if scale % other else product([scale // other, *above])


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if (exact := quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Sym) or divisor < 0:
        low, high = bounds(dividend)
        return _integer("//", dividend, divisor, within=(0, high) if low >= 0 < bounds(divisor)[0] else _UNBOUNDED)
    constant, terms = linear(dividend)
    whole = _sum(constant // divisor, {term: n // divisor for term, n in terms.items() if n % divisor == 0})
    terms = {term: n for term, n in terms.items() if n % divisor}
    common = math.gcd(divisor, *terms.values())
    constant, divisor = constant % divisor // common, divisor // common
    rest = _sum(constant, {term: n // common for term, n in terms.items()})
    if not isinstance(rest, Sym):
        return whole
    (term, coefficient), *others = terms.items()
    if not others and coefficient == common and term.op == "//" and _is_small(term.args[1]):
        return whole + _floor_divide(term.args[0] + constant * term.args[1], term.args[1] * divisor)
    low, high = (end if math.isinf(end) else end // divisor for end in bounds(rest))
    return whole + _integer("//", rest, divisor, within=(low, high))


def _is_small(divisor: Size) -> bool:
    return isinstance(divisor, int) and 0 < divisor < 2**31


def _remainder(dividend: Size, divisor: Size) -> Size:
    if quotient(dividend, divisor) is not None:
        return 0
    low, high = bounds(divisor)
    return _integer("%", dividend, divisor, within=(0, high - 1) if low > 0 else _UNBOUNDED)


def less(first: Size, second: Size) -> Any:
    """1 or 0, as for the other comparisons."""
    low, high = bounds(gap := second - first)
    return 1 if low > 0 else 0 if high <= 0 else apply("<", 0, gap, within=(0, 1))


def at_most(first: Size, second: Size) -> Any:
    return less(first, second + 1)


def equal(first: Size, second: Size) -> Any:
    low, high = bounds(gap := second - first)
    return 0 if low > 0 or high < 0 else apply("==", 0, gap, within=(0, 1))


def minimum(first: Size, second: Size) -> Any:
    if at_most(first, second) == 1:
        return first
    if at_most(second, first) == 1:
        return second
    low, high = map(min, bounds(first), bounds(second))
    return apply("min", first, second, within=(low, high))


def maximum(first: Size, second: Size) -> Any:
    if at_most(first, second) == 1:
        return second
    if at_most(second, first) == 1:
        return first
    low, high = map(max, bounds(first), bounds(second))
    return apply("max", first, second, within=(low, high))


def select(condition: Size, chosen: Any, otherwise: Any) -> Any:
    if not isinstance(condition, Sym) or chosen == otherwise:
        return chosen if condition else otherwise
    ends = [*bounds(chosen), *bounds(otherwise)]
    whole = is_integer(chosen) and is_integer(otherwise)
    return apply("select", condition, chosen, otherwise, within=(min(ends), max(ends)) if whole else _UNBOUNDED)
