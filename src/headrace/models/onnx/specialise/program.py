"""The flat program that checks a request's sizes and works out those that depend on them.

It is plain data, and may come from an untrusted bundle: it can name only the operations below, and has no loops.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


def _int64(value: int) -> int:
    if abs(value) >> 63:
        raise OverflowError("a size is out of range")
    return value


def _product(*values: int) -> int:
    return _int64(math.prod(values))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "sum": lambda constant, *terms: _int64(constant + sum(map(operator.mul, terms[::2], terms[1::2]))),
    "product": _product,
    "merged": _product,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": lambda first, second: int(first < second),
    "==": lambda first, second: int(first == second),
    "min": min,
    "max": max,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "+": lambda first, second: float(first) + second,
    "-": lambda first, second: float(first) - second,
    "*": lambda first, second: float(first) * second,
    "/": operator.truediv,
    "pow": math.pow,
    "sqrt": math.sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "trunc": math.trunc,
    "float32": lambda value: struct.unpack("f", struct.pack("f", value))[0],
}


@dataclass(frozen=True)
class Program:
    """Works on one list of values: the arguments, then the constants, then the result of each step."""

    constants: Sequence[float]
    steps: Sequence[tuple[str, Sequence[int]]]
    conditions: Sequence[int]

    def run(self, arguments: list[Any]) -> list[Any] | None:
        """All the values, or None if a condition does not hold."""
        values = [*arguments, *self.constants]
        read = values.__getitem__
        try:
            for op, operands in self.steps:
                values.append(OPERATIONS[op](*map(read, operands)))
        except (ArithmeticError, ValueError, TypeError):
            return None
        return values if all(map(read, self.conditions)) else None
