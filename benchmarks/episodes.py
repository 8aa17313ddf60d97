"""Each model's real traffic. Large inputs are views of arrays made beforehand, so a request costs little to make."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.pages import draw_line
from benchmarks.race import Episode
from benchmarks.workloads import Feed

Requests = Generator[Feed, Any, None]

SIGMA = 0.6
DETECTOR_SIDES = range(736, 1505, 32)
DECODER_STEPS = 63
SILERO_CHUNKS = 100
GPT2_CACHE = {f"past_key_values.{n}.{kind}": f"present.{n}.{kind}" for n in range(6) for kind in ("key", "value")}


def _lengths(rng: np.random.Generator, median: int, count: int = 1) -> np.ndarray:
    """Log-normal, up to the 512 positions that the encoder has."""
    return np.clip(np.rint(rng.lognormal(math.log(median), SIGMA, count)), 3, 512).astype(np.int64)


def _window(rng: np.random.Generator, values: np.ndarray, *shape: int) -> np.ndarray:
    size = math.prod(shape)
    start = 16 * rng.integers((values.size - size) // 16)
    return values[start : start + size].reshape(shape)


def _noise(size: int) -> np.ndarray:
    return 2 * np.random.default_rng(0).random(size, np.float32) - 1


def sentences(count: int) -> Episode:
    """Padded to the longest and masked, as a tokenizer gives them."""

    def episode(rng: np.random.Generator) -> Requests:
        lengths = _lengths(rng, 24, count)
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = rng.integers(1000, 30_000, mask.shape) * mask
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    return episode


def text_lines() -> Episode:
    noise = _noise(1 << 22)

    def episode(rng: np.random.Generator) -> Requests:
        yield {"x": _window(rng, noise, 6, 3, 48, rng.integers(320, 1201))}

    return episode


def pages() -> Episode:
    """Pages of text, because the detector finds nothing in noise and any result would look right.

    A page repeats every 32 rows, so three times its height in rows makes three equal channels without a copy.
    """
    line = draw_line(max(DETECTOR_SIDES), 32) / np.float32(127.5) - 1
    by_width = {width: np.tile(line[:, :width], (3 * max(DETECTOR_SIDES) // 32 + 1, 1)) for width in DETECTOR_SIDES}

    def episode(rng: np.random.Generator) -> Requests:
        (height, width), top = rng.choice(DETECTOR_SIDES, 2), rng.integers(32)
        yield {"x": by_width[width][top : top + 3 * height].reshape(1, 3, height, width)}

    return episode


def audio_streams(streams: int = 64) -> Episode:
    """Chunks of 512 samples after 64 of context, as the silero-vad package sends them."""
    noise, rate = _noise(1 << 20) / 4, np.array(16_000, np.int64)

    def episode(rng: np.random.Generator) -> Requests:
        state = np.zeros((2, streams, 128), np.float32)
        for _ in range(SILERO_CHUNKS):
            state = (yield {"input": _window(rng, noise, streams, 576), "state": state, "sr": rate})["stateN"]

    return episode


def empty_cache() -> Feed:
    return dict.fromkeys(GPT2_CACHE, np.zeros((1, 12, 0, 64), np.float32))


def is_prompt(feed: Feed) -> bool:
    return not feed["position_ids"][0, 0]


def generation(passes_cache: bool = True) -> Episode:
    """A prompt, then one token a step. Tokens are drawn, not chosen, so that every contender is sent the same ones."""

    def episode(rng: np.random.Generator) -> Requests:
        cache, past = empty_cache() if passes_cache else {}, 0
        for new in [*_lengths(rng, 40), *[1] * DECODER_STEPS]:
            outputs = yield {
                "input_ids": rng.integers(50_257, size=(1, new)),
                "attention_mask": np.ones((1, past + new), np.int64),
                "position_ids": np.arange(past, past + new)[None],
                **cache,
            }
            cache, past = {name: outputs[GPT2_CACHE[name]] for name in cache}, past + new

    return episode


def phonemes() -> Episode:
    """Every other id is the blank that Piper puts between sounds. Its noise is off, so that results can be compared."""
    scales = np.array([0, 1, 0], np.float32)

    def episode(rng: np.random.Generator) -> Requests:
        lengths = _lengths(rng, 100)
        ids = rng.integers(14, 60, (1, lengths[0]))
        ids[0, 1::2], ids[0, 0], ids[0, -1] = 0, 1, 2
        yield {"input": ids, "input_lengths": lengths, "scales": scales}

    return episode


def frames() -> Episode:
    feeds = workloads.yolo().feeds(16)

    def episode(rng: np.random.Generator) -> Requests:
        yield feeds[rng.integers(len(feeds))]

    return episode


def candidates() -> Episode:
    full = workloads.ranker().feeds(8, 512)
    feeds = [{name: array[:batch] for name, array in full[batch % 8].items()} for batch in range(1, 513)]

    def episode(rng: np.random.Generator) -> Requests:
        yield feeds[rng.integers(len(feeds))]

    return episode
