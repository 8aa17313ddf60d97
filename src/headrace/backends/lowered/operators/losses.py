"""The classification losses."""

from torch import Tensor

from headrace.backends.lowered.operators.indexing import clamped
from headrace.backends.lowered.operators.table import lowers
from headrace.backends.lowered.run import Run, Value, require


@lowers("NegativeLogLikelihoodLoss")
def likelihood_loss(
    run: Run, x: Tensor, labels: Tensor, weights: Value = None, *, ignore_index: Value = None, reduction: str = "mean"
) -> Tensor:
    require(labels.shape == (x.shape[0], *x.shape[2:]), "the labels have the wrong shape")
    require(weights is None or weights.shape == x.shape[1:2], "there must be one weight for each class")
    is_ignored = labels != labels if ignore_index is None else labels == ignore_index
    classes = clamped(run, labels.masked_fill(is_ignored, 0), x.shape[1]).long() % x.shape[1]
    shares = (x.new_ones(labels.shape) if weights is None else weights[classes]).masked_fill(is_ignored, 0)
    losses = -x.gather(1, classes.unsqueeze(1)).squeeze(1).masked_fill(is_ignored, 0) * shares
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


@lowers("SoftmaxCrossEntropyLoss")
def entropy_loss(
    run: Run, x: Tensor, labels: Tensor, weights: Value = None, *, ignore_index: Value = None, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    x = x.log_softmax(1)
    return likelihood_loss(run, x, labels, weights, ignore_index=ignore_index, reduction=reduction), x
