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
SPEECH_FRAME = 256  # samples
SPEECH_NOISE = 0.25
"""As a share of the root mean square. With its products rounded to TF32, ONNX Runtime's own Piper is off by up to 0.15
of that, and in single samples by half of the peak."""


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


def compare_speech(who: str, outputs: Outputs, expected: Outputs, tolerance: float) -> bool:
    """Whether the samples could be compared. Rounding can move a duration by a frame, which shifts all that follows."""
    (got,), (want,) = arrays(outputs), arrays(expected)
    if tolerance >= TF32 and 0 < abs(got.size - want.size) <= 3 * SPEECH_FRAME and np.isfinite(got).all():
        return False
    if tolerance < TF32 or got.shape != want.shape:
        compare(who, outputs, expected, tolerance)
    elif not (share := np.linalg.norm(got - want) / np.linalg.norm(want)) <= SPEECH_NOISE:
        raise WrongResultError(f"{who} is off by {share:.2g} of the sound, where rounding explains {SPEECH_NOISE}")
    return True


def compare_detections(who: str, outputs: Outputs, expected: Outputs, tolerance: float) -> None:
    """Rows in any order. Rounding can move a box across a threshold, so up to a tenth may lack a match."""
    (got,), (want,) = arrays(outputs), arrays(expected)
    matches = (np.abs(got[:, None] - want) <= tolerance * np.abs(want).max(0)).all(2)
    unmatched = max(len(got) - matches.any(0).sum(), len(want) - matches.any(0).sum())
    if unmatched > len(want) // 10:
        raise WrongResultError(f"{who} gave {len(got)} boxes for {len(want)}, and {unmatched} have no match")
