"""Sending traffic to one contender from a cold start, and then its last requests to the peers."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from benchmarks.results import Result

Episode = Callable[[np.random.Generator], Generator[Any, Any, None]]
"""Yields requests that belong together, such as a decoder's steps, and is sent the answer to each."""

Call = Callable[[Any], Any]

_SAMPLE_EVERY = 17  # prime, so that the samples fall on different steps of an episode
_SAMPLES = 5  # a hundred results can take gigabytes
_CHECKPOINTS = (1, 2, 5, 10, 20, 50)
_LOST_RATIO, _LOST_SECONDS = 2, 1


class Exchange(NamedTuple):
    """One timed request. Its place is its episode's seed and its step in that episode."""

    place: tuple[int, int]
    seconds: float
    request: Any
    answer: Any


def exchanges(run: Call, episode: Episode, first_seed: int) -> Iterator[Exchange]:
    """Endless traffic, which the seed repeats. Making a request is not timed."""
    for seed in count(first_seed):
        requests, answer = episode(np.random.default_rng(seed)), None
        for step in count():
            try:
                request = requests.send(answer)
            except StopIteration:
                break
            start = perf_counter()
            answer = run(request)
            yield Exchange((seed, step), perf_counter() - start, request, answer)


@dataclass
class Log:
    """A run's timings, the places of its last requests, and a few of its first and last exchanges."""

    seconds: np.ndarray
    last: list[tuple[int, int]]
    samples: list[Exchange]


def drive(run: Call, episode: Episode, seconds: float, last: int, at_last_third: Callable[[], object]) -> Log:
    """One request after another for `seconds`. At least one request follows `at_last_third`."""
    timings, places, first, samples = [], deque(maxlen=last), [], deque(maxlen=_SAMPLES)
    start, in_last_third = perf_counter(), False
    for index, exchange in enumerate(exchanges(run, episode, first_seed=1)):
        timings.append(exchange.seconds)
        places.append(exchange.place)
        if index % _SAMPLE_EVERY == 0:
            (samples if index else first).append(exchange)
        elapsed = perf_counter() - start
        if in_last_third and elapsed >= seconds:
            break
        if not in_last_third and elapsed >= seconds * 2 / 3:
            in_last_third = True
            at_last_third()
    return Log(np.array(timings), list(places), [*first, *samples])


@dataclass
class Peer:
    """A peer's timings on the last requests, and the device memory that it took."""

    pending: Iterator[float]
    seconds: list[float] = field(default_factory=list)
    device_bytes: int = 0


def _repeat(open_peer: Callable[[], Call], episode: Episode, first: tuple[int, int]) -> Iterator[float]:
    """The episode before warms the peer up. It passes back its own state, from the start of an episode."""
    for exchange in exchanges(open_peer(), episode, first[0] - 1):
        if exchange.place >= first:
            yield exchange.seconds


def race(
    openers: Mapping[str, Callable[[], Call]], episode: Episode, log: Log, seconds: float, used: Callable[[], int]
) -> dict[str, Peer]:
    """The peers on the log's last requests, best first. One stops once it has clearly lost, or after `seconds`."""
    peers = {name: Peer(_repeat(opener, episode, log.last[0])) for name, opener in openers.items()}
    running = list(peers.values())
    for goal in [*(goal for goal in _CHECKPOINTS if goal < len(log.last)), len(log.last)]:
        for peer in running:
            before = used()
            for timing in islice(peer.pending, goal - len(peer.seconds)):
                peer.seconds.append(timing)
                if sum(peer.seconds) > seconds:
                    break
            peer.device_bytes += used() - before
        lead = min(sum(peer.seconds) for peer in running)
        limit = min(seconds, max(_LOST_RATIO * lead, lead + _LOST_SECONDS))
        if not (running := [peer for peer in running if sum(peer.seconds) <= limit]):
            break
    for peer in peers.values():
        peer.pending = iter(())  # which frees its engine
    return dict(sorted(peers.items(), key=lambda item: (-len(item[1].seconds), sum(item[1].seconds))))


def report_peers(result: Result, log: Log, peers: Mapping[str, Peer], target: float) -> None:
    """Each peer's mean, and the best one's ratio to Headrace on the very requests that it finished."""
    for name, peer in peers.items():
        result.add(name, 1e3 * np.mean(peer.seconds), "ms")
        if len(peer.seconds) < len(log.last):
            result.notes.append(f"{name} was stopped after {len(peer.seconds)} of the {len(log.last)} requests")
    name, best = next(iter(peers.items()))
    ours = log.seconds[-len(log.last) :][: len(best.seconds)]
    result.add("over the best peer", sum(best.seconds) / ours.sum(), "x", least=target)
    result.details["best peer"] = name
