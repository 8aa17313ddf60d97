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
SPEECH_NOISE, SPEECH_NOISE_AT_WORST = 0.25, 0.9
"""Bounds on the error's root mean square, as a share of the sound's: over all of it, and over any eight frames.

With its products rounded to TF32 on a CPU, ONNX Runtime's own Piper reaches 0.15 and 0.74. Single samples are then off
by up to half of the peak.
"""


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
    if tolerance < TF32 or (got.dtype, got.shape) != (want.dtype, want.shape):
        compare(who, outputs, expected, tolerance)
        return True
    starts = np.arange(0, want.size, 8 * SPEECH_FRAME)
    error, sound = (np.add.reduceat(each.ravel() ** 2, starts) for each in (got - want, want))
    whole, worst = np.sqrt([error.sum() / sound.sum(), (error / np.maximum(sound, sound.mean())).max()])
    if not (whole <= SPEECH_NOISE and worst <= SPEECH_NOISE_AT_WORST):
        raise WrongResultError(f"{who} is off by {whole:.2g} of the sound, and by {worst:.2g} at worst")
    return True


def compare_detections(who: str, outputs: Outputs, expected: Outputs, tolerance: float) -> None:
    """Rows in any order. Rounding can move a box across a threshold, so up to a tenth may lack a match."""
    (got,), (want,) = arrays(outputs), arrays(expected)
    matches = (np.abs(got[:, None] - want) <= tolerance * np.abs(want).max(0)).all(2)
    unmatched = max(len(got) - matches.any(0).sum(), len(want) - matches.any(0).sum())
    if unmatched > len(want) // 10:
        raise WrongResultError(f"{who} gave {len(got)} boxes for {len(want)}, and {unmatched} have no match")
