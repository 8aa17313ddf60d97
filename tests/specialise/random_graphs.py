"""Seeded random graphs over the operators that have a rule."""

import contextlib
import math
import random

from tests.specialise.oracle import (
    REFUSALS,
    floats,
    ints,
    make_feed,
    named_shapes,
    open_session,
    parse,
    run,
    size,
    weights,
)

REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"]


class RandomGraph:
    """Grows by random statements that the engine accepts. The dynamic sizes are primes, to recognise them later."""

    INPUTS = "float[B,T,4] x, float[B,T,1] u"
    SAMPLE = {"B": 5, "T": 7}  # noqa: RUF012

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.body = ""
        self.names = 0
        self.shapes = {"x": (5, 7, 4), "u": (5, 7, 1)}
        for _ in range(self.rng.randint(2, 8)):
            self.grow()

    def model(self, output=None):
        return parse(self.body, self.INPUTS, output or list(self.shapes)[-1], opset=19)

    def grow(self):
        body = self.body
        name = self.emit(self.statement())
        model = self.model(name)
        with contextlib.suppress(*REFUSALS):
            shape = run(open_session(model), make_feed(model, named_shapes(model, self.SAMPLE)))[name].shape
            if shape and 0 < math.prod(shape) < 5000:
                self.shapes[name] = shape
                return
        self.body = body

    def emit(self, expression, outputs="{}"):
        self.names += 1
        self.body += f"{outputs.format(f'v{self.names}')} = {expression};"
        return f"v{self.names}"

    def ints(self, *values):
        return self.emit(ints("", *values).removeprefix(" = "))

    def scalar(self, value):
        return self.emit(f"Constant<value_int={value}>()")

    def weights(self, *shape):
        return self.emit(weights("", *shape).removeprefix(" = "))

    def size(self, number):
        """Computes the number from the shapes of tensors that have it."""
        places = [(name, shape.index(number)) for name, shape in self.shapes.items() if number in shape]
        if places and number > 4:
            return self.emit(size("", *self.rng.choice(places)).removeprefix(" = "))
        for prime in (5, 7):
            if 0 < number < 5000 and number % prime == 0:
                return self.emit(f"Mul({self.size(number // prime)}, {self.size(prime)})")
        return self.ints(number)

    def amount(self):
        """A small number, often from arithmetic on sizes."""
        pick = self.rng.choice
        if self.rng.random() < 0.5:
            return self.ints(pick([-2, -1, 0, 0, 1, 2, 3]))
        first, second = self.size(pick([5, 7])), self.size(pick([2, 3, 5, 7]))
        op = pick(["Sub", "Div", "Mod", "Min", "Max", "scale"])
        if op != "scale":
            return self.emit(f"{op}({first}, {second})")
        scale = self.emit(floats("", pick([0.3, 0.5, -0.7])).removeprefix(" = "))
        scaled = self.emit(f"Mul({self.emit(f'Cast<to=1>({first})')}, {scale})")
        return self.emit(f"Cast<to=7>({self.emit(pick(['Floor', 'Ceil', 'Round', 'Abs']) + f'({scaled})')})")

    def joined(self, names):
        return self.emit(f"Concat<axis=0>({', '.join(names)})")

    def target(self, numbers):
        return self.joined(map(self.size, numbers))

    def regrouped(self, shape):
        primes = []
        for dim in shape:
            found = [p for p in (2, 3, 5, 7) for power in range(1, 13) if dim % p**power == 0]
            primes += [*self.rng.sample(found, len(found)), dim // math.prod(found)]
        if self.rng.random() < 0.2:
            self.rng.shuffle(primes)
        cuts = [0, *sorted(self.rng.choices(range(len(primes) + 1), k=self.rng.randint(0, 3))), len(primes)]
        dims = [math.prod(primes[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
        if self.rng.random() < 0.6:
            dims[self.rng.randrange(len(dims))] = -1
        return [0 if (dim,) == shape[i : i + 1] and self.rng.random() < 0.5 else dim for i, dim in enumerate(dims)]

    def sliding(self, a, shape):
        """A convolution or pool over all of a tensor's first two axes."""
        pick, rank = self.rng.choice, min(len(shape), 2)
        lead = self.emit(f"Reshape({a}, {self.target([1, 1, *shape[: rank - 1], -1])})")
        kernel, strides = ([pick([1, 2, 3]) for _ in range(rank)] for _ in range(2))
        pads = f"pads={[self.rng.randrange(taps) for taps in kernel * 2]}"
        window = f"kernel_shape={kernel}, strides={strides}, " + pick(
            [pads, pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"']
        )
        op = pick(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
        if "Conv" in op:
            return f"{op}<{window}, dilations={[pick([1, 1, 2])] * rank}>({lead}, {self.weights(1, 1, *kernel)})"
        counts = f", count_include_pad={pick([0, 1])}" * (op == "AveragePool")
        return f"{op}<{window}, ceil_mode={pick([0, 0, 1])}{counts}>({lead})"

    def resized(self, a, shape, axis):
        pick, axis = self.rng.choice, max(axis % len(shape), len(shape) - 2)
        transform = pick(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
        how = f'mode="{pick(["nearest", "linear"])}", coordinate_transformation_mode="{transform}", axes=[{axis}]'
        how += f', nearest_mode="{pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])}"'
        if pick([0, 1]):
            return f"Resize<{how}>({a}, , {self.emit(floats('', pick([0.5, 0.7, 1.5, 2, 3])).removeprefix(' = '))})"
        return f"Resize<{how}>({a}, , , {self.size(pick([2, 5, 7, 2 * shape[axis]]))})"

    def recurrent(self, a, shape):
        op, gates, outputs = self.rng.choice([("LSTM", 4, 3), ("GRU", 3, 2), ("RNN", 1, 2)])
        direction, sides = self.rng.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        cell = f"{self.weights(sides, 2 * gates, shape[-1])}, {self.weights(sides, 2 * gates, 2)}"
        names = ", ".join(f"{{0}}_{n}" for n in range(outputs))
        name = self.emit(f'{op}<hidden_size=2, direction="{direction}">({self.emit(f"Tanh({a})")}, {cell})', names)
        return f"Identity({name}_{self.rng.randrange(outputs)})"

    def counting(self, number):
        return self.emit(f"Range({self.scalar(0)}, {self.emit(f'Squeeze({self.size(number)})')}, {self.scalar(1)})")

    def statement(self):
        pick = self.rng.choice
        a, b = list(self.shapes)[-1], pick(list(self.shapes))
        shape = self.shapes[a]
        rank = len(shape)
        axis = self.rng.randrange(-rank, rank)
        common = [
            lambda: f"Reshape({a}, {self.target(self.regrouped(shape))})",
            lambda: f"Reshape({a}, {self.emit(f'Shape({b})')})",
            lambda: f"Transpose<perm={self.rng.sample(range(rank), rank)}>({a})",
            lambda: f"{pick(['Add', 'Sub', 'Mul', 'Max'])}({a}, {b})",
            lambda: f"{pick(['Relu', 'Tanh', 'Sigmoid', 'Neg', 'Cos'])}({a})",
        ]
        rare = [
            lambda: f"Mul({a}, {self.weights(*(pick([1, dim]) for dim in shape[-2:]))})",
            lambda: f"Mul({a}, {self.emit(f'Cast<to=1>({self.amount()})')})",
            lambda: f"Add({a}, {self.emit(f'Cast<to=1>({self.counting(shape[-1])})')})",
            lambda: f"MatMul({a}, {pick([b, self.weights(shape[-1], 2)])})",
            lambda: f'Einsum<equation="{pick(["...i,...i->...", "i...,i...->...", "...ij,...kj->...ik"])}">({a}, {a})',
            lambda: f"{pick(['Softmax', 'LogSoftmax', 'Flatten', 'LpNormalization'])}<axis={axis}>({a})",
            lambda: f"LayerNormalization<axis={axis}, epsilon=0.1>({a}, {self.weights(1)})",
            lambda: f"Reduce{pick(REDUCTIONS)}<keepdims={pick([0, 1])}>({a}, {self.ints(axis)})",
            lambda: f"Global{pick(['Average', 'Max'])}Pool({a})",
            lambda: f"CumSum<reverse={pick([0, 1])}, exclusive={pick([0, 1])}>({a}, {self.scalar(axis)})",
            lambda: f"Identity({self.emit(f'TopK<axis={axis}>({a}, {self.amount()})', '{0}, {0}_at')})",
            lambda: f"Concat<axis={axis}>({a}, {b})",
            lambda: (
                f"Identity({self.emit(f'Split<axis={axis}, num_outputs=2>({a})', pick(['{0}, {0}_', '{0}_, {0}']))})"
            ),
            lambda: f"Gather<axis={axis}>({a}, {pick([self.amount(), self.counting(pick([5, 7]))])})",
            lambda: f"Unsqueeze({a}, {self.ints(axis)})",
            lambda: pick([f"Squeeze({a})", f"Squeeze({a}, {self.ints(axis)})"]),
            lambda: (
                f"Slice({a}, {self.amount()}, {pick([self.amount(), self.ints(pick([2**62, -(2**62)]))])},"
                f"{self.ints(axis)}, {self.ints(pick([1, 1, 2, -1, -2]))})"
            ),
            lambda: (
                f'Pad<mode="{pick(["constant", "constant", "edge", "reflect", "wrap"])}">'
                f"({a}, {self.joined([self.amount(), self.amount()])}, , {self.ints(axis)})"
            ),
            lambda: f"Tile({a}, {self.target(pick([1, 1, 1, 2, 5]) for _ in shape)})",
            lambda: f"Expand({a}, {self.target(pick([1, 5, 7]) if dim == 1 else dim for dim in (1, *shape))})",
            lambda: f"Trilu<upper={pick([0, 1])}>({a}, {self.emit(f'Squeeze({self.amount()})')})",
            *[lambda: self.sliding(a, shape)] * 4,
            *[lambda: self.resized(a, shape, axis)] * 2,
            lambda: self.recurrent(a, shape) if rank == 3 else f"Abs({a})",
        ]
        return pick(pick([common, rare, rare]))()
