"""Operators of which only the batch, or the rows, can be padded. ONNX's shape inference gives their other sizes."""

from functools import partial

from headrace.models.onnx.specialise.infer import infer, static_type
from headrace.models.onnx.specialise.masks import mask, padded_axes
from headrace.models.onnx.specialise.moves import align
from headrace.models.onnx.specialise.sizes import Sym
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import FLOAT, INT64, NoRule, Tensor

_PREDICTORS = "LinearClassifier LinearRegressor Normalizer Scaler"


def _by_row(step: Step, batched: tuple[int, ...] = (0,), least_rank: int = 2) -> list[Tensor]:
    """The inputs in `batched`, and all outputs, have the batch first."""
    g, given = step.g, step.given(*batched)
    others = [dim for index in step.given() for dim in (*step[index].dims[index in given :], *step[index].carried())]
    if step[0].rank < least_rank or any(isinstance(dim, Sym) for dim in others):
        raise NoRule("has a mask rule only for its batch")
    labels = [[0, *[None] * (step[index].rank - 1)] for index in given]
    tensors, dims = align(g, [step[index] for index in given], labels)
    for index, tensor in zip(given, tensors, strict=True):
        step[index] = mask(g, tensor, [0], 0) if index else tensor  # the later ones are offsets
    types = infer(step)
    found = [static_type(types.get(f"out{index}")) for index in range(len(step.node.outputs))]
    shapes = [shape for _, shape in found if shape and shape[0] == tensors[0].shape[0]]
    if len(shapes) < len(found):
        raise NoRule("has outputs whose shapes are not known")
    return step.emit(*([dims[0], *shape[1:]] for shape in shapes), dtypes=[dtype for dtype, _ in found])


def _dft(step: Step) -> list[Tensor]:
    (axis,) = step.constants(2, "axis") or [-2 if step.g.opset >= 20 else 1]
    x = step[0]
    own = range(x.rank)[axis], x.rank - 1
    if padded_axes(x.dims, own) or any(step[index].carried() for index in step.given(1)):
        raise NoRule("transforms along it")
    dtype, shape = static_type(infer(step).get("out0"))
    if shape is None:
        raise NoRule("has outputs whose shapes are not known")
    return step.emit([shape[n] if n in own else dim for n, dim in enumerate(x.dims)], dtypes=[dtype])


def _trees(step: Step) -> list[Tensor]:
    """ONNX infers no shapes for these in their first opset, nor in those that have retired them."""
    if step[0].rank != 2 or isinstance(step[0].dims[1], Sym):
        raise NoRule("has a mask rule only for its batch")
    rows = step[0].dims[0]
    if step.node.op_type == "TreeEnsembleRegressor":
        return step.emit([rows, step.attribute("n_targets")], dtypes=[FLOAT])
    if not (classes := step.attribute("classlabels_int64s")):
        raise NoRule("has no mask rule for labels that are strings")
    return step.emit([rows], [rows, len(classes)], dtypes=[INT64, FLOAT])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["ai.onnx.ml.TreeEnsembleClassifier", "ai.onnx.ml.TreeEnsembleRegressor"], _trees),
    **{f"ai.onnx.ml.{name}": _by_row for name in _PREDICTORS.split()},
    "Col2Im": _by_row,
    "DeformConv": partial(_by_row, batched=(0, 2, 4)),
    "Det": partial(_by_row, least_rank=3),
    "DFT": _dft,
}
