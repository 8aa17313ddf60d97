"""Load serve.py on this machine, and check each answer: `python examples/serve_load.py model.onnx`."""

import argparse
import asyncio
import time

import aiohttp
import numpy as np
import onnxruntime as ort

TYPES = {"float": "float32", "double": "float64"}
TOLERANCE = 1e-2
"""Of the largest value. A GPU multiplies in TF32, and the reference is the CPU's."""


def draw_cases(model, count: int, length: int = 16) -> list[tuple[dict, dict]]:
    """Random requests of one row, with their answers. Integers are 0 or 1, which suits both indices and masks."""
    reference, random = ort.InferenceSession(model, providers=["CPUExecutionProvider"]), np.random.default_rng(0)
    names, cases = [output.name for output in reference.get_outputs()], []
    for _ in range(count):
        feed = {}
        for spec in reference.get_inputs():
            kind = spec.type.removeprefix("tensor(").removesuffix(")")
            dtype = np.dtype(TYPES.get(kind, kind))
            shape = [dim if isinstance(dim, int) else length if axis else 1 for axis, dim in enumerate(spec.shape)]
            feed[spec.name] = (random.random(shape) if dtype.kind == "f" else random.integers(0, 2, shape)).astype(
                dtype
            )
        answer = dict(zip(names, reference.run(None, feed), strict=True))
        cases.append(({name: array.tolist() for name, array in feed.items()}, answer))
    return cases


async def load(port: int, cases: list[tuple[dict, dict]], requests: int, clients: int) -> dict[str, float]:
    """A refused request is sent again. Any other failure, or a wrong answer, raises."""
    numbers, seconds, refused = iter(range(requests)), [], 0

    async def ask(http: aiohttp.ClientSession, feed: dict) -> dict:
        nonlocal refused
        while True:
            async with http.post("/run", json=feed) as response:
                if response.status != 503:
                    response.raise_for_status()
                    return await response.json()
            refused += 1
            await asyncio.sleep(0.01)

    async def client(http: aiohttp.ClientSession) -> None:
        for number in numbers:
            (feed, expected), sent = cases[number % len(cases)], time.perf_counter()
            answer = await ask(http, feed)
            seconds.append(time.perf_counter() - sent)
            for name, wanted in expected.items():
                slack = TOLERANCE * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
                np.testing.assert_allclose(np.array(answer[name], wanted.dtype), wanted, 0, slack, strict=True)

    started = time.perf_counter()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    median, p99 = np.percentile(seconds, [50, 99]) * 1e3
    rate = len(seconds) / (time.perf_counter() - started)
    return {"right": len(seconds), "refused": refused, "a second": rate, "median ms": median, "p99 ms": p99}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    arguments = parser.parse_args()
    cases = draw_cases(arguments.model, 256)
    for name, figure in asyncio.run(load(arguments.port, cases, arguments.requests, arguments.clients)).items():
        print(f"{figure:10,.0f} {name}")
