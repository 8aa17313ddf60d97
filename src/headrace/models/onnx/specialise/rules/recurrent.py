"""LSTM, GRU, RNN and ReverseSequence. Nothing here adds `sequence_lens`, which a GPU engine reads on the host.

Going forwards, padding comes after every real step, so only the final state needs care. Going backwards, the real
steps are moved to the end, where the scan starts.
"""

import numpy as np

from headrace.models.onnx.specialise.graph import Graph
from headrace.models.onnx.specialise.masks import expand, is_real, mask, positions, view
from headrace.models.onnx.specialise.moves import align, cut, take
from headrace.models.onnx.specialise.sizes import Size, Sym
from headrace.models.onnx.specialise.step import Rule, Step
from headrace.models.onnx.specialise.tensors import NoRule, Tensor

_SHUT = 1e4  # enough to saturate a gate, and within the range of fp16


def _recurrent(step: Step) -> list[Tensor]:
    g = step.g
    if step.attribute("layout"):
        raise NoRule("has the batch first")
    step.fixed(1, 2, 3, 7)
    step.compacted(0, 0)
    labels: dict[int, list[str | None]] = {
        0: [None, "batch", None],
        4: ["batch"],
        5: [None, "batch", None],
        6: [None, "batch", None],
    }
    given = step.given(*labels)
    for index, tensor in zip(given, align(g, [step[n] for n in given], [labels[n] for n in given])[0], strict=True):
        step[index] = tensor
    (time, batch, features), (directions, _, hidden) = step[0].dims, step[2].shape
    g.refuse([features, *(step[n].dims[axis] for n in step.given(5, 6) for axis in (0, 2))], "contracts along it")
    g.depend([time], "scans along it")
    if step.has(4):  # The model's own lengths hide the padding.
        step[4] = _lengths(g, step[4], time)
    if step.has(4) or not isinstance(time, Sym):
        return step.emit([time, directions, batch, hidden], *[[directions, batch, hidden]] * 2)
    return _over_padded_time(step, time)


def _lengths(g: Graph, lengths: Tensor, time: Size) -> Tensor:
    """Padded rows get a length of 1. A length past the true size is put past the bucket's, to be rejected still."""
    lengths = mask(g, lengths, None, 1)
    if not isinstance(time, Sym):
        return lengths
    return g.math("Where", g.math("Less", lengths, time + 1), lengths, time.bucket + 1)


def _reverse_sequence(step: Step) -> list[Tensor]:
    axis = step.axis(0, "time_axis")
    x = step.compacted(0, axis)
    step.g.depend([x.dims[axis]], "scans along it")
    labels = ["batch" if each == step.axis(1, "batch_axis") else None for each in range(x.rank)]
    (step[0], lengths), _ = align(step.g, [x, step[1]], [labels, ["batch"]])
    step[1] = _lengths(step.g, lengths, x.dims[axis])
    return step.emit(step[0].dims)


def _over_padded_time(step: Step, time: Sym) -> list[Tensor]:
    g, batch, hidden = step.g, step[0].dims[1], step[2].shape[2]
    direction, rows = step.attribute("direction", "forward"), step[0].shape[1]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if step.uses(2):
        _hold_cell(step, time)
    x, gap = step[0], time.bucket - time
    turned = g.math("Add", positions(g, time), time)
    turned = g.math("Where", g.math("Less", turned, time.bucket), turned, g.math("Sub", turned, time.bucket))
    late = g.emit("Gather", [x, turned], x.dims, axis=0)
    # For both directions, the batch holds both arrangements. That leaves the weights as they are.
    step[0] = _join(g, [late if each else x for each in backwards], 1)
    for index in step.given(5, 6):
        step[index] = _join(g, [step[index]] * len(backwards), 1)
    state = [len(backwards), step[0].dims[1], hidden]
    results = step.emit([time, *state], state, state)

    def own(tensor: Tensor, axis: int, number: int) -> Tensor:
        if len(backwards) == 1:
            return tensor
        half = cut(g, cut(g, tensor, axis, number, 1), axis + 1, number * rows, rows)
        return view(g, half, half.resized(axis + 1, batch))

    outputs, states = [], []
    for number, is_backward in enumerate(backwards):
        y = own(results[0], 1, number)
        outputs.append(take(g, y, 0, g.math("Add", positions(g, time), gap), time) if is_backward else y)
        states.append(view(g, cut(g, outputs[-1], 0, 0 if is_backward else time - 1, 1), [1, batch, hidden]))
    cells = [_join(g, [own(results[2], 0, number) for number in range(len(backwards))], 0)] if step.uses(2) else []
    return [_join(g, outputs, 1), _join(g, states, 0), *cells]


def _join(g: Graph, tensors: list[Tensor], axis: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return g.emit("Concat", tensors, tensors[0].resized(axis, sum(each.shape[axis] for each in tensors)), axis=axis)


def _hold_cell(step: Step, time: Sym) -> None:
    """Add a feature that, in the padding, shuts the input gate and opens the forget gate, so that the cell stays."""
    g, x, (directions, _, hidden) = step.g, step[0], step[2].shape
    activations = [name.lower() for name in step.attribute("activations", [])]
    if step.attribute("clip") is not None or step.attribute("input_forget") or set(activations[::3]) - {"sigmoid"}:
        g.refuse([time], "has gates that cannot hold its cell")
    flag = g.cast(g.math("Not", is_real(g, x.dims, [0])), x.dtype)
    step[0] = _join(g, [mask(g, x, [0], 0), expand(g, flag, x.resized(2, 1))], 2)
    gates = np.repeat([-_SHUT, 0, _SHUT, 0], hidden)  # input, output, forget, cell
    step[1] = _join(g, [step[1], g.constant(np.tile(gates[:, None], (directions, 1, 1)), x.dtype)], 2)


RULES: dict[str, Rule] = {**dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent), "ReverseSequence": _reverse_sequence}
