"""uint16 and uint32, which PyTorch can only copy and cast. Operators work on them as int64."""

from collections.abc import Callable

import torch

from headrace.backends.lowered.run import Run, Value

_UNSIGNED = (torch.uint16, torch.uint32)
_TYPED_BY = {"Where": 1, "OneHot": 2, "ArgMax": None, "ArgMin": None, "NonZero": None}
"""The input whose type the first result has, where that is not the first."""
CASTS = frozenset(["BitCast", "Cast", "DequantizeLinear", "QuantizeLinear"])
"""The operators that need to see their inputs' own types."""


def widening(op: str, function: Callable[..., Value], run: Run, *arguments: Value) -> Value:
    """`function`, whose inputs have all been placed."""
    types = [each.dtype if isinstance(each, torch.Tensor) and each.dtype in _UNSIGNED else None for each in arguments]
    result = function(run, *(each.long() if kind else each for each, kind in zip(arguments, types, strict=True)))
    first, *rest = result if type(result) is tuple else [result]
    if any(types) and (index := _TYPED_BY.get(op, 0)) is not None and types[index] and first.dtype == torch.int64:
        return first.to(types[index]), *rest
    return result
