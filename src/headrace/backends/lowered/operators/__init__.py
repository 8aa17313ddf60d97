"""The operators, one family a file. Importing a file enters its operators in the table."""

from headrace.backends.lowered.operators import (  # noqa: F401
    activations,
    attention,
    control,
    convolutions,
    elementwise,
    indexing,
    layout,
    matrices,
    normalisations,
    pools,
    reductions,
    resize,
    sources,
)
from headrace.backends.lowered.operators.table import TABLE

__all__ = ["TABLE"]
