"""How soon a new session reaches warm speed. `python -m benchmarks.restart` measures it in a new process."""

import json
import sys
from time import perf_counter

import numpy as np

import headrace as hr

_NEARLY = 1.15
_IN_A_ROW = 5
_MOST_SECONDS = 20


def until_warm(session: hr.Session, feed: dict[str, np.ndarray], warm_seconds: float) -> None:
    """Only real traffic: no `warmup`."""
    deadline, quick = perf_counter() + _MOST_SECONDS, 0
    while quick < _IN_A_ROW:
        if (start := perf_counter()) > deadline:
            raise TimeoutError(f"not at warm speed after {_MOST_SECONDS} s: {session.explain()}")
        session.run(feed)
        quick = quick + 1 if perf_counter() - start <= _NEARLY * warm_seconds else 0


def main(model: str, inputs: str, device: str, cache: str, warm_seconds: str) -> None:
    """The clock starts once the libraries are imported and the device is open, as they were for the first start."""
    import onnxruntime  # noqa: F401

    feed, opened = dict(np.load(inputs)), hr.Device(device)
    start = perf_counter()
    with hr.Session(model, opened, cache_dir=cache) as session:
        until_warm(session, feed, float(warm_seconds))
        print(json.dumps({"seconds": perf_counter() - start, "explain": session.explain()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
