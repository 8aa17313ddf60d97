"""A contender's figures count only if it gives plain ONNX Runtime's result."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks.workloads import Feed

Outputs = Mapping[str, np.ndarray] | Sequence[np.ndarray]
Runner = Callable[[Feed], Outputs]

# As shares of the largest expected value. On a GPU, both engines multiply in TF32, which keeps 10 bits of
# mantissa, and two choices of kernel round differently.
FLOAT32 = 1e-4
TF32 = 1e-2


class WrongResultError(Exception):
    pass


def rounding(device: str) -> float:
    return FLOAT32 if device == "cpu" else TF32


def arrays(outputs: Outputs) -> list[np.ndarray]:
    return list(outputs.values() if isinstance(outputs, Mapping) else outputs)


def compare(who: str, outputs: Outputs, expected: Outputs, tolerance: float) -> None:
    for got, want in zip(arrays(outputs), arrays(expected), strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise WrongResultError(f"{who} gave {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
        error, allowed = np.abs(got - want).max(), tolerance * np.abs(want).max()
        if not error <= allowed:  # NaN fails too
            raise WrongResultError(f"{who} is off by {error:.3g}, where rounding explains {allowed:.3g}")


def verify(who: str, run: Runner, reference: Runner, feeds: Sequence[Feed], tolerance: float) -> None:
    """Compare only after all the calls, which also catches a result that a later call overwrites."""
    for feed, outputs in zip(feeds, [run(feed) for feed in feeds], strict=True):
        compare(who, outputs, reference(feed), tolerance)
