"""Small models whose work depends on values, each with requests that take it different ways."""

import numpy as np

from tests.models import floats, model

W, V = floats(8, 8) / 3, floats(8, 8, seed=1) / 3
NUMBERS = {"zero": np.float32(0), "one": np.float32(1), "half": np.float32(0.5), "i0": np.int64(0), "i1": np.int64(1)}
AXES = {"first": np.int64([0]), "second": np.int64([1]), "last": np.int64([-1])}


def made(graph, opset=18, **weights):
    """With those of the usual constants that its text names."""
    words = set(graph.translate(str.maketrans("(),", "   ")).split())
    usual = {name: value for name, value in (NUMBERS | AXES | {"w": W, "v": V}).items() if name in words}
    return model(graph, opset, **usual | weights)


DETECTOR = made(
    """(float[n, 8] x, float[n, 4] corners) => (float[k, 4] found, float[k] scores) {
        h = MatMul(x, w)  score = ReduceMean<keepdims = 0>(h, second)  odds = Sigmoid(score)
        boxes = Abs(corners)  b = Unsqueeze(boxes, first)  s = Unsqueeze(odds, both)
        kept = NonMaxSuppression(b, s, most, overlap, least)
        rows = Gather<axis = 1>(kept, i2)  found = Gather(boxes, rows)  scores = Gather(odds, rows)
    }""",
    both=np.int64([0, 1]),
    most=np.int64([100]),
    overlap=np.float32([0.5]),
    least=np.float32([0.5]),
    i2=np.int64(2),
)


def picture(rows=12, seed=0, score=None):
    """With a `score`, every box has one near that, and no two overlap."""
    if score is None:
        return {"x": floats(rows, 8, seed=seed), "corners": floats(rows, 4, seed=seed + 1)}
    x = np.linalg.solve(W.T, np.ones(8, np.float32)) * (score * np.linspace(1, 2, rows, dtype=np.float32))[:, None]
    return {"x": x, "corners": np.float32([0, 0, 1, 1]) + 2 * np.arange(rows, dtype=np.float32)[:, None]}


SPEECH = made(
    """(float[n, 8] x, float[n] durations, float loudness) => (float[frames, 8] wave) {
        h = MatMul(x, w)  a = ReduceMean<keepdims = 0>(h, second)  b = Mul(a, zero)  predicted = Add(durations, b)
        whole = Ceil(predicted)  ends = CumSum(whole, i0)  starts = Sub(ends, whole)
        total = ReduceSum<keepdims = 0>(whole)  count = Cast<to = 7>(total)
        steps = Range(i0, count, i1)  times = Cast<to = 1>(steps)  column = Unsqueeze(times, second)
        before = Less(column, ends)  after = GreaterOrEqual(column, starts)  within = And(before, after)
        path = Cast<to = 1>(within)  spread = MatMul(path, h)
        noise = RandomNormalLike(spread)  scaled = Mul(noise, loudness)  noisy = Add(spread, scaled)
        g = MatMul(noisy, v)  wave = Softmax<axis = 0>(g)
    }"""
)


def sentence(length=5, seed=0, each=None, loudness=0):
    durations = np.random.default_rng(seed).uniform(0.1, 3, length) if each is None else np.full(length, each)
    x = floats(length, 8, seed=seed)
    return {"x": x, "durations": durations.astype(np.float32), "loudness": np.array(loudness, np.float32)}


BRANCH = made(
    """(float[n, 8] x) => (float[n, 8] y) {
        h = MatMul(x, w)  total = ReduceSum<keepdims = 0>(x)  c = Greater(total, zero)
        z = If<then_branch = a () => (float[n, 8] p) { m = MatMul(h, v)  p = Tanh(m) },
               else_branch = b () => (float[n, 8] q) { e = Neg(h)  f = Sigmoid(e)  q = Add(f, x) }>(c)
        y = Mul(z, h)
    }"""
)
COUNTED_LOOP = made(
    """(float[n, 8] x, int64 turns) => (float[n, 8] y, float[t, n, 8] each) {
        h = Relu(x)
        y, each = Loop<body = b (int64 i, bool go, float[n, 8] p) => (bool on, float[n, 8] q, float[n, 8] r) {
            on = Identity(go)  m = MatMul(p, w)  k = Cast<to = 1>(i)  r = Add(m, k)  s = Add(r, x)  q = Tanh(s)
        }>(turns, "", h)
    }"""
)
WHILE_LOOP = made(
    """(float[n, 8] x) => (float[m, 8] y) {
        size = ReduceL1<keepdims = 0>(x)  starts = Greater(size, one)
        rest, y = Loop<body = b (int64 i, bool go, float[n, 8] p, float[m, 8] so_far)
                             => (bool on, float[n, 8] q, float[l, 8] longer) {
            q = Mul(p, half)  left = ReduceL1<keepdims = 0>(q)  on = Greater(left, one)
            more = MatMul(q, w)  longer = Concat<axis = 0>(so_far, more)
        }>("", starts, x, x)
    }"""
)
TWO_STAGES = made(
    """(float[n, 8] x) => (float[k, 8] y, int64[1, j] found) {
        h = MatMul(x, w)  s = ReduceMean<keepdims = 0>(h, second)  good = Greater(s, zero)
        chosen = Compress<axis = 0>(h, good)
        g = MatMul(chosen, v)  y = Softmax<axis = 0>(g)  t = ReduceSum<keepdims = 0>(g, second)
        better = Greater(t, zero)  found = NonZero(better)
    }"""
)
SELECTION = made(
    """(float[n, 8] x) => (float[n, 8] y) {
        h = MatMul(x, w)  inside = Greater(h, zero)  places = NonZero(inside)  at = Transpose(places)
        picked = GatherND(h, at)  roots = Sqrt(picked)  y = ScatterND(h, at, roots)
    }"""
)
NESTED = made(
    """(float[n, 8] x, int64 turns) => (float[n, 8] y) {
        y = Loop<body = b (int64 i, bool go, float[n, 8] p) => (bool on, float[n, 8] q) {
            on = Identity(go)  total = ReduceSum<keepdims = 0>(p)  c = Greater(total, zero)
            q = If<then_branch = a () => (float[n, 8] r) { r = MatMul(p, w) },
                   else_branch = d () => (float[n, 8] s) { s = Identity(x) }>(c)
        }>(turns, "", x)
    }"""
)


def rows(count, seed=0, scale=1):
    return {"x": floats(count, 8, seed=seed) * np.float32(scale)}


def turns(count, length=3, seed=0):
    return rows(length, seed) | {"turns": np.array(count, np.int64)}


CASES = {
    "detector": (DETECTOR, [picture(12, seed) for seed in range(3)] + [picture(11, 5), picture(12, score=1)]),
    "speech": (SPEECH, [sentence(length, length) for length in (5, 6, 7, 8, 3)]),
    "branch": (BRANCH, [rows(3, seed, sign) for seed in range(2) for sign in (1, -1)] + [rows(4)]),
    "counted loop": (COUNTED_LOOP, [turns(3), turns(1, seed=1), turns(5, 4)]),
    "while loop": (WHILE_LOOP, [rows(2, 0, 0.3), rows(2, 1, 0.5), rows(2, 2, 0.2)]),
    "two stages": (TWO_STAGES, [rows(12, seed) for seed in range(4)]),
    "selection": (SELECTION, [rows(3), rows(4, 1), rows(3, 2, 0)]),
    "nested": (NESTED, [turns(3), turns(4, seed=1), turns(2, seed=3)]),
}
