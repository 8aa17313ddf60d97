"""Find the speech in many audio streams at once, with Silero VAD. Each is a task with a state of its own.

    python examples/audio_streams.py call.wav other.wav --copies 200

Needs the `silero-vad` package, for its model. The files must be mono, 16-bit and 16 kHz.
"""

import argparse
import asyncio
import time
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import headrace as hr

RATE, CHUNK, CONTEXT = 16_000, 512, 64
"""The model is given each chunk after the last samples of the one before."""


async def speech(session: hr.Session, samples: np.ndarray) -> list[float]:
    """The chance of speech in each chunk. A server would await the next chunk from its socket."""
    samples, rate, chances = np.pad(samples, (CONTEXT, 0)), np.array(RATE), []
    with session.state() as state:
        for start in range(0, len(samples) - CONTEXT - CHUNK + 1, CHUNK):
            feed = {"input": samples[None, start : start + CONTEXT + CHUNK], "sr": rate}
            chances.append((await session.submit(feed, state=state))["output"].item())
    return chances


async def serve(streams: list[np.ndarray]) -> list[list[float]]:
    model = Path(find_spec("silero_vad").origin).with_name("data") / "silero_vad.onnx"
    with hr.Session(model, merge=True, queue=len(streams)) as session:
        return await asyncio.gather(*(speech(session, samples) for samples in streams))


def read(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"{path} is not mono, 16-bit and 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the speech in many audio streams at once.")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--copies", type=int, default=1, help="streams to make of each file")
    args = parser.parse_args()

    streams, start = [*map(read, args.files)] * args.copies, time.perf_counter()
    results = asyncio.run(serve(streams))
    for path, chances in zip(args.files, results, strict=False):
        print(f"{path}: {sum(chance > 0.5 for chance in chances) * CHUNK / RATE:.1f} s of speech")
    print(f"{len(streams)} streams, {sum(map(len, results)) / (time.perf_counter() - start):,.0f} chunks a second")


if __name__ == "__main__":
    main()
