"""States: a decoder's cache on the device, and the steps of many states in one launch."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

import headrace as hr
from benchmarks import decoder_peers, episodes, workloads
from benchmarks.agreement import Runner, compare, rounding
from benchmarks.footprint import MIB, baseline
from benchmarks.machine import Machine
from benchmarks.ort_peers import ort_named
from benchmarks.race import drive, race, report_peers
from benchmarks.results import Result, Row
from benchmarks.suites.traffic import LAST, load_libraries
from benchmarks.workloads import Feed

STREAMS, SEQUENCES = 1000, 16
_CHECKED_STEPS = 6
_PEER_SECONDS = 1


def _feeds(seed: int) -> list[Feed]:
    return list(episodes.generation(passes_cache=False)(np.random.default_rng(seed)))


def _check(who: str, run: Runner, expected: list[dict[str, np.ndarray]], machine: Machine) -> None:
    for feed, outputs in zip(_feeds(1), expected, strict=False):
        compare(who, run(feed), outputs, rounding(machine.device))


def _expected() -> list[dict[str, np.ndarray]]:
    return [*map(decoder_peers.ort_passed_back(workloads.distilgpt2(), "cpu"), _feeds(1)[:_CHECKED_STEPS])]


def stepping(session: hr.Session) -> Runner:
    """A new state for each prompt, which counts in that request's time."""
    states: deque[hr.State] = deque(maxlen=1)

    def step(feed: Feed) -> dict[str, np.ndarray]:
        if episodes.is_prompt(feed):
            states.append(session.state())
        return session.run(feed, state=states[0])

    return step


def one_decoder(most_ms: float, machine: Machine, result: Result, **keywords: Any) -> None:
    model, episode, device = workloads.distilgpt2(), episodes.generation(passes_cache=False), hr.Device(machine.device)

    def used() -> int:
        return device.driver.memory()[0]

    def checked(name: str, open_peer: Callable[..., Runner]) -> Runner:
        _check(name, run := open_peer(model, machine.device), expected, machine)
        return run

    load_libraries(machine.device)
    expected = _expected()
    before, earlier, start = baseline(device), {}, perf_counter()
    with hr.Session(model, machine.device, **keywords) as session:
        opening, step = perf_counter() - start, stepping(session)
        log = drive(step, episode, machine.traffic_seconds, LAST, lambda: earlier.update(session.stats()))
        held, stats = used() - before, session.stats()
        _check("Headrace", step, expected, machine)
        result.describe(session)

    last = log.seconds[-LAST:]
    result.notes.append(f"means, from {len(log.seconds):,} requests in {machine.traffic_seconds:g} s")
    result.add(f"Headrace, last {len(last)}", 1e3 * last.mean(), "ms", most=most_ms)
    openers = {"ORT, cache passed back": decoder_peers.ort_passed_back, "ORT, cache bound": decoder_peers.ort_bound}
    if machine.torch:
        openers["Transformers, static cache, compiled"] = decoder_peers.transformers_compiled
    checked_openers = {name: partial(checked, name, opener) for name, opener in openers.items()}
    peers = race(checked_openers, episode, log, machine.traffic_seconds, used)
    report_peers(result, log, peers, 1 / 1.1)
    best = 1e3 * np.mean(next(iter(peers.values())).seconds)
    result.add("Headrace, from the cold start", 1e3 * (opening + log.seconds.sum()) / len(log.seconds), "ms", most=best)
    result.add("p99 from the cold start", 1e3 * np.percentile(log.seconds, 99), "ms")
    replays, requests = (stats[key] - earlier[key] for key in ("replays", "requests"))
    result.add("replays in the last third", 100 * replays / requests, "%", least=95)
    result.add("builds", stats["builds"])
    if machine.gpu:
        result.add("device memory", held / MIB, "MiB", most=8192)
        result.add("ORT's device memory", peers["ORT, cache bound"].device_bytes / MIB, "MiB")


def static_cache(machine: Machine, result: Result) -> None:
    """The module that is Transformers' peer above, on its own kernels. Steps only, since prompts are not padded."""
    import torch

    forward, cache = decoder_peers.with_static_cache(workloads.distilgpt2(), machine.device)
    names, feeds, expected = ("input_ids", "position_ids"), _feeds(1), _expected()

    def eagerly(feed: Feed) -> dict[str, np.ndarray]:
        with torch.no_grad():
            return {
                "logits": forward(*(torch.tensor(feed[n]).to(machine.device) for n in names))["logits"].cpu().numpy()
            }

    def step(run: Runner, feed: Feed) -> dict[str, np.ndarray]:
        if episodes.is_prompt(feed):
            cache.reset()
        return run({name: feed[name] for name in names})

    with hr.Session(forward, machine.device, example=(example := {name: feeds[1][name] for name in names})) as session:
        session.warmup(example)
        for name, run in (("Headrace", session.run), ("PyTorch", eagerly)):
            _check(name, partial(step, run), expected, machine)
            seconds = []
            for feed in feeds * 3:
                start = perf_counter()
                step(run, feed)
                seconds += [perf_counter() - start] * (not episodes.is_prompt(feed))
            result.time(name, np.array(seconds))
        result.describe(session)


def _rate(rounds: Iterator[int], seconds: float) -> float:
    """The work that the rounds say they did, for each second of the last third."""
    start = perf_counter()
    while perf_counter() - start < seconds * 2 / 3:
        next(rounds)
    work, start = 0, perf_counter()
    while not work or perf_counter() - start < seconds / 3:
        work += next(rounds)
    return work / (perf_counter() - start)


def many_streams(machine: Machine, result: Result) -> None:
    """In each round every stream submits a chunk, and then all the results are read."""
    model, rate = workloads.silero(), np.array(16_000, np.int64)
    chunks = np.random.default_rng(0).uniform(-0.25, 0.25, (8, STREAMS, 1, 576)).astype(np.float32)
    feeds = [[{"input": chunk, "sr": rate} for chunk in each] for each in chunks]

    def by_hand(run: Runner) -> Iterator[np.ndarray]:
        """As one batch, which needs streams that all start and step together."""
        state = np.zeros((2, STREAMS, 128), np.float32)
        for each in cycle(feeds):
            outputs = run({"input": np.concatenate([feed["input"] for feed in each]), "state": state, "sr": rate})
            state = outputs["stateN"]
            yield outputs["output"]

    with hr.Session(model, machine.device, merge=True) as session:
        states = [session.state() for _ in range(STREAMS)]

        def rounds() -> Iterator[list[dict[str, np.ndarray]]]:
            for each in cycle(feeds):
                futures = [session.submit(feed, state=state) for feed, state in zip(each, states, strict=True)]
                yield [future.result() for future in futures]

        ours = _rate(map(len, rounds()), machine.traffic_seconds)
        for state in states:
            state.reset()
        for results, expected in islice(zip(rounds(), by_hand(ort_named(model, "cpu")), strict=True), _CHECKED_STEPS):
            compare(
                "Headrace", [np.concatenate([r["output"] for r in results])], [expected], 5 * rounding(machine.device)
            )
        result.describe(session)
    result.add("Headrace", ours, "chunks/s", least=100_000)
    run, alone = ort_named(model, machine.device), {"state": np.zeros((2, 1, 128), np.float32)}
    result.add(
        "ORT, a call for each",
        _rate((len(run(f | alone)["output"]) for f in cycle(feeds[0])), _PEER_SECONDS),
        "chunks/s",
    )
    result.add("ORT, all in one batch", _rate(map(len, by_hand(run)), _PEER_SECONDS), "chunks/s")


def many_decoders(machine: Machine, result: Result, merge: Any = True, **keywords: Any) -> None:
    """Each sequence has a prompt of its own length, and is followed by another when it ends. A prompt is one token."""
    model, texts = workloads.distilgpt2(), [_feeds(seed) for seed in range(1, 8 * SEQUENCES + 1)]

    def rounds(session: hr.Session) -> Iterator[list[dict[str, np.ndarray]]]:
        for first in count(0, SEQUENCES):
            states = [session.state() for _ in range(SEQUENCES)]
            prompts, *steps = zip(*texts[first % len(texts) :][:SEQUENCES], strict=True)
            futures = [session.submit(feed, state=state) for feed, state in zip(prompts, states, strict=True)]
            for feeds in steps:
                results = []
                for index, feed in enumerate(feeds):  # each goes on as soon as it has its own result
                    results.append(futures[index].result())
                    futures[index] = session.submit(feed, state=states[index])
                yield results
            yield [future.result() for future in futures]

    with hr.Session(model, machine.device, **keywords) as session:
        steps = map(stepping(session), (feed for feeds in cycle(texts) for feed in feeds))
        one = _rate(map(len, steps), machine.traffic_seconds / 2)
    device = hr.Device(machine.device)
    before = baseline(device)
    with hr.Session(model, machine.device, merge=merge, **keywords) as session:
        many = _rate(map(len, rounds(session)), machine.traffic_seconds)
        held = device.driver.memory()[0] - before
        for expected, results in zip(_expected(), rounds(session), strict=False):
            compare("Headrace", results[0], expected, rounding(machine.device))
        result.describe(session)
    result.add("one state", one, "tokens/s")
    result.add(f"{SEQUENCES} states", many, "tokens/s")
    result.add("over one", many / one, "x", least=6)
    if machine.gpu:
        result.add("device memory", held / MIB, "MiB")


ROWS = [
    Row("distilgpt2, with state=", partial(one_decoder, 0.8, engine="onnxruntime")),
    Row("distilgpt2 in PyTorch, with a StaticCache", static_cache, needs_gpu=True),
    Row(f"silero, {STREAMS:,} states", many_streams),
    Row(f"distilgpt2, {SEQUENCES} states", many_decoders),
]
