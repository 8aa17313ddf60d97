"""The soak's models, and the traffic that each one gets. Every result is compared with plain ONNX Runtime's."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx.parser

import headrace as hr
from benchmarks.agreement import Outputs
from benchmarks.ort_peers import ort_named
from benchmarks.workloads import Feed

BATCHES = range(1, 33)
LENGTHS = (1, 2, 3, 5, 8, 13, 21, 34, 55, 200)
"""The longest results are leased."""
PROMPTS = (1, 7, 60)
MOST_STEPS = 48
"""After the longest prompt, a cache outgrows two buckets."""
ROUNDS = 8
"""How often the busy lengths go round in a run, so that the lanes move from bucket to bucket."""
_WIDTH, _BURST, _STATES, _SCRIPTS = 16, 8, 4, 24

Pairs = Iterator[tuple[Outputs, Outputs]]
"""Each result, with what it should be."""
Turn = Callable[[float], Pairs]
"""A few requests of one thread. It is told which share of the run has passed."""


def _model(graph: str, **constants: Any) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> soak {graph}')
    weights = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32) / 4
    for name, value in {"weights": weights, **constants}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model.SerializeToString()


MASKED = _model(
    """(float[batch, length, 16] x) => (float[batch, length, 16] y, float[batch, 16] pooled) {
        mixed = MatMul(x, weights)  y = Softmax<axis = 1>(mixed)  pooled = ReduceMax<keepdims = 0>(mixed, one)
    }""",
    one=[1],
)
"""Both axes are padded, and the length needs masks."""
CUT = _model(
    """(float[length, 16] x) => (float[kept, 16] y) {
        mixed = MatMul(x, weights)  hidden = Tanh(mixed)
        scores = ReduceMax<keepdims = 0>(x, one)  least = ReduceMin(scores)  most = ReduceMax(scores)
        sum = Add(least, most)  bar = Mul(sum, half)  is_good = GreaterOrEqual(scores, bar)
        found = NonZero(is_good)  rows = Squeeze(found, zero)  chosen = Gather(hidden, rows)
        again = MatMul(chosen, weights)  y = Softmax<axis = 0>(again)
    }""",
    zero=[0],
    half=np.float32(0.5),
    one=[1],
)
"""Values decide which rows reach the last piece. They pass through no product first, so TF32 cannot change that."""
FUSIBLE = _model(
    """(float[4, length, 16] x) => (float[4, length, 16] y) {
        mixed = MatMul(x, weights)  column = Unsqueeze(mixed, last)  wide = Mul(column, ramp)  h0 = Tanh(wide)"""
    + "".join(f" a{i} = Mul(h{i}, half)  b{i} = Add(a{i}, h0)  h{i + 1} = Relu(b{i})" for i in range(32))
    + " narrow = ReduceMean<keepdims = 0>(h32, last)  y = Softmax<axis = 1>(narrow) }",
    last=[3],
    half=np.float32(0.5),
    ramp=np.linspace(0, 1, 48, dtype=np.float32),
)
"""It has so many kernels that fused ones win their timing, even on a busy device."""
FUSED_LENGTH = 64
"""Its only bucket, so that one compile is all there is to wait for."""
DECODER = _model(
    """(float[batch, new, 16] x, int64[batch, total] attention_mask, float[batch, past, 16] past_key)
        => (float[batch, new, 16] y, float[batch, total, 16] present_key) {
        key = MatMul(x, weights)  present_key = Concat<axis = 1>(past_key, key)
        turned = Transpose<perm = [0, 2, 1]>(present_key)  products = MatMul(x, turned)  scores = Mul(products, scale)
        is_seen = Cast<to = 9>(attention_mask)  seen = Unsqueeze(is_seen, one)  masked = Where(seen, scores, lowest)
        shares = Softmax(masked)  y = MatMul(shares, present_key)
    }""",
    one=[1],
    scale=np.float32(0.25),
    lowest=np.float32(-1e9),
)
"""Each step appends to its cache."""
RECURRENT = _model(
    """(float[batch, 16] x, float[batch, 16] state) => (float[batch, 16] y, float[batch, 16] stateN) {
        mixed = MatMul(state, weights)  kept = Mul(mixed, half)  sum = Add(kept, x)  stateN = Tanh(sum)
        y = MatMul(stateN, weights)
    }""",
    half=np.float32(0.5),
)
"""Each step replaces its state, and halves what rounding left in it."""


def _floats(draw: np.random.Generator, *shape: int) -> np.ndarray:
    return draw.standard_normal((*shape, _WIDTH), np.float32)


class Requests:
    """Requests with no state, through `run`, `submit` and `map`. The busy lengths drift."""

    def __init__(self, model: bytes, leading: Sequence[tuple[int, ...]], longest: int | None = None) -> None:
        """`leading` has the sizes before the length, for each feed of one length."""
        plain, draw, self.model = ort_named(model, "cpu"), np.random.default_rng(1), model
        lengths = [length for length in LENGTHS if longest is None or length <= longest]
        feeds = [[{"x": _floats(draw, *sizes, length)} for sizes in leading] for length in lengths]
        self._cases = [[(feed, plain(feed)) for feed in of_length] for of_length in feeds]

    def caller(self, session: hr.Session, pick: random.Random) -> Turn:
        ways: list[Callable[[list[Feed]], list[Any]]] = [
            lambda feeds: [session.run(feed) for feed in feeds],
            lambda feeds: [future.result() for future in [session.submit(feed) for feed in feeds]],
            lambda feeds: list(session.map(feeds)),
            lambda feeds: [{n: t.numpy() for n, t in session.run(feed, to="device").items()} for feed in feeds],
        ]

        def turn(progress: float) -> Pairs:
            every = self._cases
            busy = [every[(int(progress * ROUNDS * len(every)) + step) % len(every)] for step in range(4)]
            cases = [pick.choice(pick.choice(busy if pick.random() < 0.97 else every)) for _ in range(_BURST)]
            results = pick.choices(ways, (4, 2, 4, 1))[0]([feed for feed, _ in cases])
            return zip(results, (expected for _, expected in cases), strict=True)

        return turn


class Step(NamedTuple):
    """One step of a sequence, with its result and the state that it leaves."""

    feed: Feed
    result: Mapping[str, np.ndarray]
    after: Mapping[str, np.ndarray]


class Sequences:
    """Steps of states. A thread keeps a few open, and resets, closes or drops each after some steps."""

    def __init__(self, model: bytes, feeds: Callable[[np.random.Generator], Iterator[Feed]], **carried: str) -> None:
        """`carried` has the state's one input, with the output that is its next value."""
        plain, draw, self.model = ort_named(model, "cpu"), np.random.default_rng(2), model
        ((name, output),) = carried.items()
        self._scripts: list[list[Step]] = [[] for _ in range(_SCRIPTS)]
        for script in self._scripts:
            after = None
            for feed in feeds(draw):
                empty = np.zeros_like(feed["x"][:, :0] if feed["x"].ndim == 3 else feed["x"])
                result = dict(plain({**feed, **(after or {name: empty})}))
                after = {name: result.pop(output)}
                script.append(Step(feed, result, after))

    def caller(self, session: hr.Session, pick: random.Random) -> Turn:
        states = [session.state() for _ in range(_STATES)]
        remaining: list[list[Step]] = [[] for _ in states]

        def turn(_: float) -> Pairs:
            for steps in remaining:
                steps += [] if steps else pick.choice(self._scripts)[: pick.randint(1, MOST_STEPS)]
            # A state may get two steps at once, which must run in their order.
            due = [(i, steps.pop(0)) for _ in range(2) for i, steps in enumerate(remaining) if steps]
            if pick.random() < 0.25:
                results = [session.run(step.feed, state=states[i]) for i, step in due]
            else:
                results = [f.result() for f in [session.submit(step.feed, state=states[i]) for i, step in due]]
            yield from zip(results, (step.result for _, step in due), strict=True)
            for i, last in dict(due).items():
                if not remaining[i]:
                    yield states[i].read(), last.after
                    if (ending := pick.choice(("reset", "close", "drop"))) != "drop":
                        getattr(states[i], ending)()
                    if ending != "reset":
                        states[i] = session.state()

        return turn


def _tokens(draw: np.random.Generator) -> Iterator[Feed]:
    prompt = int(draw.choice(PROMPTS))
    for step in range(MOST_STEPS):
        yield {"x": _floats(draw, 1, 1 if step else prompt), "attention_mask": np.ones((1, prompt + step), np.int64)}


def _chunks(draw: np.random.Generator) -> Iterator[Feed]:
    return ({"x": _floats(draw, 1)} for _ in range(MOST_STEPS))


class Load(NamedTuple):
    """What one session is opened with and sent, and the count of its `stats()` that shows that its feature ran."""

    name: str
    traffic: Requests | Sequences
    keywords: Mapping[str, Any]
    count: str = "replays"


def loads(fuses: bool) -> list[Load]:
    """The one that is fused comes first. No other compiles, or swaps would go on for as long as the run."""
    decoder = Sequences(DECODER, _tokens, past_key="present_key")
    recurrent, merge = Sequences(RECURRENT, _chunks, state="stateN"), {"merge": {"largest_batch": 4}}
    fused = {"options": {"compile": True}, "buckets": {"length": [FUSED_LENGTH]}}
    return [
        *[Load("fused replays", Requests(FUSIBLE, [(4,)] * 8, FUSED_LENGTH), fused, "fused_replays")] * fuses,
        Load("padded requests", Requests(MASKED, [(batch,) for batch in BATCHES] * 2), {}, "padded"),
        # By default so small a model would mostly run whole, on the CPU.
        Load("replays in pieces", Requests(CUT, [()] * 32), {"cold": "device"}),
        Load("replays, growing state", decoder, {}),
        Load("replays, replaced state", recurrent, {}),
        Load("merged steps, growing state", decoder, merge, "merged"),
        Load("merged steps, replaced state", recurrent, merge, "merged"),
    ]
