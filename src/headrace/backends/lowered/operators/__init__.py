"""The operators, one family a file. Importing a file enters its operators in the table."""

from headrace.backends.lowered.operators import (  # noqa: F401
    activations,
    attention,
    control,
    convolutions,
    einsum,
    elementwise,
    indexing,
    layout,
    losses,
    matrices,
    normalisations,
    pools,
    quantised,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    signal,
    sources,
    transformers,
)
from headrace.backends.lowered.operators.table import TABLE

__all__ = ["TABLE"]
