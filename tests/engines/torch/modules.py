"""Small modules, and eager PyTorch's result that every route must give."""

import torch
from torch import nn

from tests.models import assert_same, counted, floats


def dense(where):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval().to(where)


class Wrapped(nn.Module):
    """`body(self, x)` as a module with the given attributes, of which tensors are buffers."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            self.register_buffer(name, value) if isinstance(value, torch.Tensor) else setattr(self, name, value)
        self.eval()

    def forward(self, x):
        return self.body(self, x)


def rows(count, seed=0):
    return {"x": floats(count, 4, seed=seed)}


@torch.no_grad()
def eager(model, feed, where):
    tensors = {name: torch.tensor(array, device=where) for name, array in feed.items()}
    result = model(*tensors.values()) if len(tensors) == 1 else model(**tensors)
    named = {"output": result} if isinstance(result, torch.Tensor) else result
    return {name: tensor.contiguous().cpu().numpy().copy() for name, tensor in named.items()}


def check(session, model, feeds, where, tolerance=1e-5):
    """Compares each feed's result with eager PyTorch's, and returns how the session's counts grew."""
    results = []
    grown = counted(session, lambda: results.extend(map(session.run, feeds)))
    for feed, result in zip(feeds, results, strict=True):
        assert_same(result, eager(model, feed, where), tolerance)
    return grown
