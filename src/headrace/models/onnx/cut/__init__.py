"""Cuts an ONNX model into pieces that can be captured, with host steps between them. See docs/pieces.md."""

from headrace.models.onnx.cut.dependence import needs_cut
from headrace.models.onnx.cut.planner import cut
from headrace.models.onnx.cut.steps import Block, Branch, Cut, Kind, Loop, Piece, Step

__all__ = ["Block", "Branch", "Cut", "Kind", "Loop", "Piece", "Step", "cut", "needs_cut"]
