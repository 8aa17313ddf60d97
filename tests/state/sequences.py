"""Models that carry a state, sequences of steps for them, and plain ONNX Runtime's results on those."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx

from tests.models import assert_same, floats, model, plain

FAMILIES = ("gpt2", "llama", "t5")
RECURRENT = model(
    """(float[n, 4] x, float[2, n, 4] state) => (float[n, 4] y, float[2, n, 4] stateN) {
        mixed = MatMul(state, w)  sum = Add(mixed, x)  stateN = Tanh(sum)  y = ReduceSum<keepdims = 0>(stateN, first)
    }""",
    w=floats(4, 4),
    first=np.array([0]),
)
LOG = model(
    """(int64[n, s] ids, float[n, past, 4] past_log) => (float[n, 4] y, float[n, total, 4] present_log) {
        places = Abs(ids)  new = Gather(table, places)
        present_log = Concat<axis = 1>(past_log, new)  y = ReduceMean<keepdims = 0>(present_log, along)
    }""",
    table=floats(10, 4),
    along=np.array([1]),
)
"""It has no mask, and an id past its table makes the CPU's engine fail."""


def ids(*numbers):
    return {"ids": np.array([numbers])}


@cache
def decoder(family):
    return (Path(__file__).parents[2] / "build/decoders" / f"{family}.onnx").read_bytes()  # `make test` exports it


def greedy(family, prompt, rows=1):
    """Yields each step's feed without the cache, and is sent its results."""
    random, past = np.random.default_rng(prompt), 0
    tokens, source = random.integers(64, size=(rows, prompt)), floats(rows, prompt, 16, seed=prompt)
    while True:
        if family == "t5":
            feed = {"encoder_attention_mask": np.ones((rows, prompt), np.int64), "encoder_hidden_states": source}
            feed |= {"input_ids": tokens[:, :1].copy(), "use_cache_branch": np.array([past > 0])}
        else:
            end = past + tokens.shape[1]
            feed = {"attention_mask": np.ones((rows, end), np.int64), "input_ids": tokens}
            feed["position_ids"] = np.tile(np.arange(past, end), (rows, 1))
        past, tokens = past + tokens.shape[1], (yield feed)["logits"][:, -1:].argmax(-1)


def noise(seed, rows=1):
    for step in range(10_000):
        yield {"x": floats(rows, 4, seed=1000 * seed + step)}


class ByHand:
    """Carries the state on the host, around any function from a feed to its results."""

    def __init__(self, source, run=None, rows=1):
        self.run, self.state = run or _engine(source), {}
        for value in onnx.load_from_string(source).graph.input:
            if value.name.startswith(("past", "state")):
                dims = value.type.tensor_type.shape.dim
                shape = [d.dim_value or (rows if d.dim_param in ("n", "B", "batch_size") else 0) for d in dims]
                self.state[value.name] = np.zeros(shape, np.float32)

    def __call__(self, feed):
        results = self.run(self.state | feed)
        for name in self.state:
            output = results.pop(
                name.replace("past_key_values", "past").replace("past", "present") + "N" * (name == "state")
            )
            self.state[name] = output if output.size else self.state[name]
        return results


_engine = cache(plain)


class Checked:
    """One sequence on a state of its own, with each result compared to the engine's."""

    def __init__(self, session, source, feeds, rows=1):
        self.session, self.state, self._feeds = session, session.state(), feeds
        self.engine, self._last = ByHand(source, rows=rows), None

    def next(self):
        self.feed = self._feeds.send(self._last)
        return self.feed

    def check(self, results):
        self._last = expected = self.engine(self.feed)
        assert_same(results, expected, 1e-4)
        if "logits" in expected:
            assert np.array_equal(results["logits"].argmax(-1), expected["logits"].argmax(-1))

    def run(self, steps=1):
        for _ in range(steps):
            self.check(self.session.run(self.next(), state=self.state))

    def check_state(self):
        assert_same(self.state.read(), self.engine.state, 1e-4)


def together(sequences, rounds=1):
    """Each takes a step. They are all ready before any is launched, so that the counts do not depend on timing."""
    stepper = sequences[0].state._stepper
    for _ in range(rounds):
        stepper._patience = lambda _: None
        try:
            futures = [each.session.submit(each.next(), state=each.state) for each in sequences]
        finally:
            del stepper._patience
            stepper.hurry()
        for each, future in zip(sequences, futures, strict=True):
            each.check(future.result(60))
