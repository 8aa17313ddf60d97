"""Matrix products. Both sides of a contraction are masked, since zero times NaN is NaN."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from headrace.models.onnx.specialise.masks import mask, padded_axes, view
from headrace.models.onnx.specialise.moves import align
from headrace.models.onnx.specialise.rules.elementwise import share_range
from headrace.models.onnx.specialise.sizes import Size
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import FLOAT, Tensor

_CONTRACTS = "contracts along it"
_Labels = Sequence[Hashable]


def _contract(
    step: Step, operands: dict[int, _Labels], result: _Labels, stretch: _Labels, zeros: dict[int, Any] | None = None
) -> list[Size]:
    """Mask each operand along the labels that the result lacks, and return the result's dimensions."""
    g = step.g
    tensors, dims = align(g, [step[index] for index in operands], list(operands.values()), stretch)
    g.depend([dim for name, dim in dims.items() if name not in result], _CONTRACTS)
    for (index, labels), tensor in zip(operands.items(), tensors, strict=True):
        axes = [axis for axis, name in enumerate(labels) if name not in result]
        step[index] = mask(g, tensor, axes, (zeros or {}).get(index, 0))
    return [dims[name] for name in result]


def _product(step: Step, right: int = 1, zeros: dict[int, Any] | None = None) -> list[Size]:
    operands: dict[int, _Labels] = {}
    for index, side, matrix in ((0, "A", ["rows", "inner"]), (right, "B", ["inner", "columns"])):
        batch = list(range(2 - step[index].rank, 0))
        first, second = matrix[::-1] if step.attribute(f"trans{side}") else matrix
        labels = [first, *batch, second] if step.attribute(f"transBatch{side}") else [*batch, first, second]
        operands[index] = labels if step[index].rank > 1 else ["inner"]
    stretch = range(2 - max(step[0].rank, step[right].rank), 0)
    result = [*stretch, *["rows"] * (step[0].rank > 1), *["columns"] * (step[right].rank > 1)]
    return _contract(step, operands, result, stretch, zeros)


def zero_point(step: Step, index: int) -> Any:
    return view(step.g, step[index], []) if step.has(index) and step[index].shape in ((), (1,)) else 0


def _quantized(step: Step, right: int, parameters: tuple[int, ...], zeros: tuple[int, int], dtype: Any) -> list[Tensor]:
    """`parameters` belong to the left side, `zeros` are each side's zero point, and `dtype` may be an input's index."""
    others = [index for index in step.given() if index not in (0, right)]
    step.fixed(*others or [len(step.inputs)])
    if any(step[index].shape not in ((), (1,)) for index in others if index in parameters):
        step.g.refuse(step[0].dims, "has a scale for each row")
    if any(step[index].shape not in ((), (1,)) for index in others):
        step.g.refuse(step[right].dims, "has a scale for each row")
    dims = _product(step, right, {0: zero_point(step, zeros[0]), right: zero_point(step, zeros[1])})
    return step.emit(dims, dtypes=[dtype if isinstance(dtype, ir.DataType) else step[dtype].dtype])


def _dynamic_quantize_matmul(step: Step) -> list[Tensor]:
    step.fixed(1, 2, 3, 4)
    share_range(step)
    return step.emit(_product(step), dtypes=[FLOAT])


def _matmul_n_bits(step: Step) -> list[Tensor]:
    step.fixed(1, 2, 3, 4, 5)
    step.g.refuse(step[0].dims[-1:], "matches it with a fixed size")
    step.g.equate(step[0].dims[-1], step.attribute("K"))
    return step.emit([*step[0].dims[:-1], step.attribute("N")])


def _gemm(step: Step) -> list[Tensor]:
    operands: dict[int, _Labels] = {
        0: "km" if step.attribute("transA") else "mk",
        1: "nk" if step.attribute("transB") else "kn",
    }
    if step.has(2):
        operands[2] = "mn"[2 - step[2].rank :]
    return step.emit(_contract(step, operands, "mn", "mn"))


def _quantized_gemm(step: Step) -> list[Tensor]:
    step.fixed(*range(1, 9))
    rows, inner = step[0].dims[:: -1 if step.attribute("transA") else 1]
    step.g.refuse([inner, *([rows] if step.has(6) and step[6].shape[:-1] not in ((), (1,)) else [])], _CONTRACTS)
    columns = step[3].dims[0 if step.attribute("transB") else 1]
    return step.emit([rows, columns], dtypes=[step[8].dtype if step.has(8) else FLOAT])


def _einsum(step: Step) -> list[Tensor]:
    terms, arrow, output = step.attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        output = "." * ("." in terms) + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))

    def spelled(term: str, hidden: int) -> list[Hashable]:
        return [name for letter in term for name in (range(-hidden, 0) if letter == "." else [letter])]

    ranks = {index: step[index].rank - len(term) + 1 for index, term in enumerate(terms.split(",")) if "." in term}
    operands: dict[int, _Labels] = {n: spelled(term, ranks.get(n, 0)) for n, term in enumerate(terms.split(","))}
    for index, labels in operands.items():
        repeated = [axis for axis, name in enumerate(labels) if labels.count(name) > 1]
        step.g.depend([step[index].dims[axis] for axis in padded_axes(step[index].dims, repeated)], _CONTRACTS)
    result = spelled(output, max(ranks.values(), default=0))
    return step.emit(_contract(step, operands, result, result))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["MatMul", "com.microsoft.FusedMatMul"], lambda step: step.emit(_product(step))),
    **dict.fromkeys(["Gemm", "com.microsoft.FusedGemm"], _gemm),
    "Einsum": _einsum,
    "MatMulInteger": partial(_quantized, right=1, parameters=(2,), zeros=(2, 3), dtype=ir.DataType.INT32),
    "QLinearMatMul": partial(_quantized, right=3, parameters=(1, 2, 6, 7), zeros=(2, 5), dtype=7),
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.MatMulIntegerToFloat": partial(_quantized, right=1, parameters=(2, 4), zeros=(4, 5), dtype=2),
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.QGemm": _quantized_gemm,
}
