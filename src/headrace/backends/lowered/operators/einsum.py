"""Einsum, as matrix products of two operands at a time."""

import math
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_letters

import torch
from torch import Tensor

from headrace.backends.lowered.operators.matrices import matmul
from headrace.backends.lowered.operators.table import lowers
from headrace.backends.lowered.run import Run, require


@lru_cache(256)
def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand and of the result, with no ellipsis left."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    require([len(term) for term in terms] == list(ranks), "the equation does not fit the operands' ranks")
    return terms, result.replace("...", spare)


def _arranged(x: Tensor, old: str, new: str) -> Tensor:
    """With only one operand, PyTorch's einsum multiplies nothing."""
    return x if old == new else torch.einsum(f"{old}->{new}", x).to(x.dtype)


def _product(run: Run, a: Tensor, first: str, b: Tensor, second: str, needed: str) -> tuple[Tensor, str]:
    def letters(term: str, is_shared: bool, is_needed: bool) -> str:
        chosen = (c for c in term if (c in first and c in second) == is_shared and (c in needed) == is_needed)
        return "".join(dict.fromkeys(chosen))

    batch, summed = letters(first, True, True), letters(first, True, False)
    rows, columns = letters(first, False, True), letters(second, False, True)
    a, b, start = _arranged(a, first, batch + rows + summed), _arranged(b, second, batch + summed + columns), len(batch)
    tall, wide = a.shape[start : start + len(rows)], b.shape[start + len(summed) :]
    inner = torch.broadcast_shapes(a.shape[start + len(rows) :], b.shape[start : start + len(summed)])
    a = a.expand((*a.shape[:start], *tall, *inner)).reshape(*a.shape[:start], math.prod(tall), math.prod(inner))
    b = b.expand((*b.shape[:start], *inner, *wide)).reshape(*b.shape[:start], math.prod(inner), math.prod(wide))
    result = matmul(run, a, b) if summed else a * b
    return result.reshape((*result.shape[:start], *tall, *wide)), batch + rows + columns


@lowers("Einsum")
def einsum(run: Run, *operands: Tensor, equation: str) -> Tensor:
    terms, result = _labels(equation, tuple(x.ndim for x in operands))
    x, term = operands[0], terms[0]
    for index in range(1, len(operands)):
        x, term = _product(run, x, term, operands[index], terms[index], "".join(terms[index + 1 :]) + result)
    return _arranged(x, term, result)
