"""For one choice of outputs: which steps run, and whether each value should go to the host or stay on the device.

This is only a forecast. A value that is not where its reader wants it is moved there, at the cost of a copy.
"""

from collections.abc import Callable, Iterable

from headrace.models.onnx.cut import Block, Branch, Loop, Piece, Step
from headrace.runtime.request import Want


class Demand:
    """Goes backwards through the steps."""

    def __init__(self, main: Block, want: Want, takes_arrays: Callable[[Piece], bool]) -> None:
        self._takes_arrays, self._host, self._device = takes_arrays, set(want.host), set(want.device)
        self.ends_on_host = not want.device
        self.wants: dict[Piece, Want] = {}
        self.steps: dict[Block, list[Step]] = {}
        self._follow(main)

    def _follow(self, block: Block) -> None:
        self.steps[block] = steps = list[Step]()
        for step in reversed(block.steps):
            if needed := tuple(name for name in step.outputs if name in self._host or name in self._device):
                steps.insert(0, step)
                if isinstance(step, Piece):
                    self._piece(step, needed)
                elif isinstance(step, Branch):
                    self._branch(step)
                else:
                    self._loop(step)

    def _piece(self, piece: Piece, needed: tuple[str, ...]) -> None:
        host, device = (tuple(name for name in needed if name in place) for place in (self._host, self._device))
        self.wants[piece] = Want(needed, host, device)
        (self._host if self._takes_arrays(piece) else self._device).update(piece.inputs)
        self._host.update(piece.sizes)

    def _branch(self, branch: Branch) -> None:
        for block in branch.blocks:
            self._pass_back(branch.outputs, block.outputs)
            self._follow(block)
        self._host.add(branch.condition)

    def _loop(self, loop: Loop) -> None:
        (body,) = loop.blocks
        self._host.update(filter(None, (loop.limit, loop.condition, body.outputs[0])))
        self._device.update(body.outputs[1:], loop.initial)
        self._follow(body)

    def _pass_back(self, names: Iterable[str], sources: Iterable[str]) -> None:
        for name, source in zip(names, sources, strict=False):
            for place in (self._host, self._device):
                if name in place:
                    place.add(source)
