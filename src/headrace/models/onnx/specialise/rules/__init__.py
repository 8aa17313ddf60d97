"""What each operator does to sizes, and what it needs in order to ignore padding. See docs/masks.md."""

from headrace.models.onnx.specialise.rules import (
    attention,
    batched,
    contractions,
    elementwise,
    grouped,
    indexing,
    normalisations,
    recurrent,
    reductions,
    reshapes,
    resize,
    sequences,
    slices,
    sources,
    windows,
)
from headrace.models.onnx.specialise.step import Rule

RULES: dict[str, Rule] = {
    **attention.RULES,
    **grouped.RULES,
    **batched.RULES,
    **contractions.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **normalisations.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **reshapes.RULES,
    **resize.RULES,
    **sequences.RULES,
    **slices.RULES,
    **sources.RULES,
    **windows.RULES,
}
