"""Runs an ONNX model that has been cut into pieces. Each piece has a router of its own. See docs/pieces.md."""

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.serving.router import Router

if TYPE_CHECKING:
    from headrace.serving.pieces.router import PiecesRouter

_MOST_WEIGHT_BYTES = 3 << 29
"""A piece is one protobuf message, and those end at 2 GiB."""
log = logging.getLogger("headrace")


class Recipe(NamedTuple):
    """What it takes to open the model, or a piece of it, as the session would."""

    model: Any
    engine: str
    settings: Mapping[str, Any]
    resume: Callable[[Router, bytes], None]
    """Joins a new piece's router to the cache."""


def in_pieces(whole: Router, recipe: Recipe) -> "PiecesRouter | None":
    """A router to take this one's place, if its model needs a cut and gains by it. It has opened no piece yet."""
    traits, limits, settings = whole.traits, whole.table.limits, recipe.settings
    refusals = traits.refusals
    is_refused = refusals is not None and refusals.in_model is not None  # It then has nothing to lose by a cut.
    if not is_refused and (traits.capture_obstacle is None or not whole.options.graphs or limits.direct):
        return None
    if limits.plain or traits.opaque or traits.is_seeded or traits.weight_bytes > _MOST_WEIGHT_BYTES:
        return None
    if (settings.get("fp16") and not refusals) or getattr(settings.get("inherited"), "tensorrt", None) is not None:
        return None  # both would choose other precisions for a piece than for the whole
    # A session of PyTorch's need never import ONNX.
    from headrace.models.onnx.cut import cut
    from headrace.models.onnx.rewriter import Rewriter
    from headrace.serving.pieces.router import PiecesRouter

    on_cpu = frozenset[str]() if traits.rivals else traits.made_on_the_cpu  # another engine may have those kernels
    try:
        is_needed = is_refused or traits.is_random
        is_needed = is_needed or (isinstance(traits.rewriter, Rewriter) and traits.rewriter.needs_cut(on_cpu))
        found = cut(recipe.model, on_cpu, refusals.of if refusals else None) if is_needed else None
    except Exception as error:  # which costs only speed
        log.debug("The model could not be cut.", exc_info=error)
        whole.notes.append(f"It could not be cut into pieces: the pass failed with {error!r}.")
        return None
    if is_needed and found is None:
        whole.notes.append("It is not cut into pieces, since none would have enough work to gain by a graph.")
    return None if found is None else PiecesRouter(whole, found, recipe)
