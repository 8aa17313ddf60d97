"""What each operator does to sizes, and what it needs in order to ignore padding. See docs/masks.md."""

from headrace.models.onnx.specialise.rules import (
    attention,
    contractions,
    elementwise,
    indexing,
    normalisations,
    recurrent,
    reductions,
    reshapes,
    resize,
    slices,
    sources,
    windows,
)
from headrace.models.onnx.specialise.step import Rule

RULES: dict[str, Rule] = {
    **attention.RULES,
    **contractions.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **normalisations.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **reshapes.RULES,
    **resize.RULES,
    **slices.RULES,
    **sources.RULES,
    **windows.RULES,
}
