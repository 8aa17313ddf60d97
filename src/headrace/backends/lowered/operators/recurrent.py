"""RNN, GRU and LSTM. The input's share of the gates is one product, and both directions step together."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.indexing import clamped
from headrace.backends.lowered.operators.table import filler, lowers
from headrace.backends.lowered.run import Run, Value, require

_ACTIVATIONS = {"Relu": torch.relu, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh}
_State = tuple[Tensor, ...]
"""Each has the axes direction, batch and feature. The first is the step's result."""


def _functions(activations: Sequence[str], clip: float | None) -> list[Callable[[Tensor], Tensor]]:
    def clipped(name: str, x: Tensor) -> Tensor:
        return _ACTIVATIONS[name](x if clip is None else x.clamp(-clip, clip))

    return [partial(clipped, name) for name in activations]


def _scan(
    run: Run,
    cell: Callable[..., _State],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    hidden: int,
    direction: str,
) -> _State:
    """`cell` takes the input's share of the gates, and then the state."""
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    require(x.ndim == 3 and len(w) == len(backward), "the input or the weights have the wrong shape")
    (steps, batch, _), shape = x.shape, (len(w), x.shape[1], hidden)
    require(all(each is None or each.shape == shape for each in initial), "the initial state has the wrong shape")

    def in_turn(each: Sequence[Tensor]) -> Tensor:
        """From one sequence for each direction, one with them side by side, each turned as its direction runs."""
        turned = [one.flip(0) if flips else one for one, flips in zip(each, backward, strict=True)]
        return torch.stack(turned, 1) if len(turned) > 1 else turned[0].unsqueeze(1)

    gates = products.matmul(x, w.flatten(0, 1).t(), None if bias is None else bias.flatten())
    gates = in_turn(gates.unflatten(2, w.shape[:2]).unbind(2))
    state, results, is_real = tuple(x.new_zeros(shape) if each is None else each for each in initial), [], None
    if lengths is not None:
        require(lengths.shape == (batch,), "there must be one length for each sequence")
        lengths = clamped(run, lengths, steps + 1, 0)[:, None]
        is_real = in_turn([torch.arange(steps, device=x.device)[:, None, None] < lengths] * len(w))
    for step, share in enumerate(gates.unbind()):
        new = cell(share, *state)
        state = new if is_real is None else tuple(map(partial(torch.where, is_real[step]), new, state))
        results.append(state[0])
    y = torch.stack(results) if results else x.new_zeros(0, *shape)
    if lengths is not None:
        y, state = torch.where(is_real, y, filler(run, 0, y)), tuple(s.masked_fill(lengths == 0, 0) for s in state)
    return in_turn(y.unbind(1)), *state


def _summed(bias: Tensor) -> Tensor:
    return torch.add(*bias.chunk(2, 1))


@lowers("RNN", anywhere=(3,))
def rnn(
    run: Run,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Value = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Tanh",),
    clip: float | None = None,
    direction: str = "forward",
) -> _State:
    activate = _functions(activations, clip)[0]

    def cell(share: Tensor, h: Tensor) -> _State:
        return (activate(products.matmul(h, r.mT, share)),)

    bias = None if b is None else run.derived("summed bias", _summed, b)
    return _scan(run, cell, x, w, bias, lengths, [h], r.shape[2], direction)


@lowers("GRU")
def gru(
    run: Run,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh"),
    clip: float | None = None,
    direction: str = "forward",
    linear_before_reset: int = 0,
) -> _State:
    (gate, activate), hidden = _functions(activations, clip)[:2], r.shape[2]
    bias, own = (None, None) if b is None else b.chunk(2, 1)

    def through(h: Tensor, part: slice) -> Tensor:
        return products.matmul(h, r[:, part].mT, None if own is None else own[:, None, part])

    def cell(share: Tensor, h: Tensor) -> _State:
        gated, rest = slice(2 * hidden), slice(2 * hidden, None)
        recurrent = through(h, slice(None) if linear_before_reset else gated)
        update, reset = gate(share[..., gated] + recurrent[..., gated]).chunk(2, -1)
        if linear_before_reset:
            candidate = torch.addcmul(share[..., rest], reset, recurrent[..., rest])
        else:
            candidate = share[..., rest] + through(reset * h, rest)
        return (torch.lerp(activate(candidate), h, update),)

    return _scan(run, cell, x, w, bias, lengths, [h], hidden, direction)


def _regated(w: Tensor) -> Tensor:
    """From ONNX's order of the gates to PyTorch's: input, forget, cell, output."""
    i, o, f, c = w.chunk(4, 1)
    return torch.cat([i, f, c, o], 1)


@lowers("LSTM", anywhere=(1, 2, 3))
def lstm(
    run: Run,
    x: Tensor,
    w: Value,
    r: Value,
    b: Value = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh"),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
) -> _State:
    (gate, activate), finish = _functions(activations, clip)[:2], _ACTIVATIONS[activations[2]]
    w, r = run.derived("gates", _regated, w), run.derived("gates", _regated, r).mT
    bias = None if b is None else run.derived("bias of gates", lambda b: _regated(_summed(b)), b)
    peep = None if peepholes is None else peepholes[:, None].chunk(3, 2)

    def cell(share: Tensor, h: Tensor, c: Tensor) -> _State:
        i, f, g, o = products.matmul(h, r, share).chunk(4, 2)
        i = gate(i if peep is None else i + peep[0] * c)
        f = 1 - i if input_forget else gate(f if peep is None else f + peep[2] * c)
        c = torch.addcmul(f * c, i, activate(g))
        return gate(o if peep is None else o + peep[1] * c) * finish(c), c

    def fused_cell(share: Tensor, h: Tensor, c: Tensor) -> _State:
        flat = (each.flatten(0, 1) for each in (share, products.matmul(h, r), c))
        return tuple(each.view(h.shape) for each in torch.ops.aten._thnn_fused_lstm_cell(*flat)[:2])

    is_usual = activations[:3] == ("Sigmoid", "Tanh", "Tanh") and clip is None and peep is None and not input_forget
    fuses = is_usual and x.is_cuda and x.dtype != torch.bfloat16 and not run.style.compiled
    return _scan(run, fused_cell if fuses else cell, x, w, bias, lengths, [h, c], r.shape[1], direction)
