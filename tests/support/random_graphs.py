"""Seeded random graphs, each built twice: in Relax, and in float64 by NumPy alone.

A step of `Steps` maps a (batch, tokens, width) tensor to another. Most spell a pattern that is
fused, or miss it narrowly. A step of `Moves` reduces or moves a tensor of any shape, for the sweep.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special
from tvm import relax
from tvm.relax import op

from zoo.programs import program, random_array

BATCH, TOKENS, HEADS, HEAD = 2, 16, 2, 16
WIDTH = HEADS * HEAD


class NumpyOps:
    """The ops that steps use, under Relax's names."""

    erf, sigmoid = map(staticmethod, (special.erf, special.expit))
    softmax, log_softmax = map(staticmethod, (special.softmax, special.log_softmax))

    def __getattr__(self, name):
        return getattr(np, name)

    def __init__(self, dtype):
        self.dtype = dtype

    def const(self, value, dtype=None):
        array = np.asarray(value).astype(dtype or self.dtype)
        return array if dtype else array.astype(float)

    def sides(self, x):
        return x.shape[1:]

    def columns(self, x, start, end):
        return x[..., start:end]

    def part(self, x, axis, start, end):
        return x.take(range(start, end), axis)

    def layer_norm(self, x, gain, shift, epsilon, axes=(-1,)):
        return self.rms_norm(x - x.mean(axes, keepdims=True), gain, epsilon, axes) + shift

    def rms_norm(self, x, gain, epsilon, axes=(-1,)):
        return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon) * gain

    def astype(self, x, dtype):
        return x.astype(dtype).astype(float)

    def padded(self, x, widths, mode="constant", value=0.0):
        return np.pad(x, widths, mode, **({"constant_values": value} if value else {}))


class Tensor:
    """A Relax variable whose operators emit their results."""

    def __init__(self, expr):
        self.var = relax.BlockBuilder.current().emit(expr) if isinstance(expr, relax.Call) else expr

    def __add__(self, other):
        return Tensor(op.add(self.var, other.var))

    def __sub__(self, other):
        return Tensor(op.subtract(self.var, other.var))

    def __mul__(self, other):
        return Tensor(op.multiply(self.var, other.var))

    def __truediv__(self, other):
        return Tensor(op.divide(self.var, other.var))

    def __neg__(self):
        return Tensor(op.negative(self.var))


class RelaxOps:
    def __init__(self, dtype):
        self.dtype = dtype

    def __getattr__(self, name):
        def unwrap(x):
            return [*map(unwrap, x)] if isinstance(x, list) else getattr(x, "var", x)

        function = getattr(op, name, None) or getattr(op.nn, name)
        return lambda *args, **kwargs: Tensor(function(*map(unwrap, args), **kwargs))

    def const(self, value, dtype=None):
        return Tensor(relax.const(np.asarray(value), dtype or self.dtype))

    def sides(self, x):
        return tuple(int(size) for size in [*x.var.ty.shape.values][1:])

    def columns(self, x, start, end):
        return self.strided_slice(x, [-1], [start], [end])

    def part(self, x, axis, start, end):
        return self.strided_slice(x, [axis], [start], [end])

    def layer_norm(self, x, gain, shift, epsilon, axes=(-1,)):
        return self.__getattr__("layer_norm")(x, gain, shift, axes, epsilon=epsilon)

    def rms_norm(self, x, gain, epsilon, axes=(-1,)):
        return self.__getattr__("rms_norm")(x, gain, axes, epsilon=epsilon)

    def padded(self, x, widths, mode="constant", value=0.0):
        return Tensor(op.nn.pad(x.var, [n for pair in widths for n in pair], mode, value))


@dataclass
class Steps:
    """`weight(array)` gives the tensor that stands for a weight, and `keeps` is a padding mask."""

    ops: object
    random: np.random.Generator
    weight: object
    keeps: object

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def vector(self, mean=0.0, width=WIDTH):
        return self.weight(mean + 0.2 * self.random.standard_normal(width))

    def dense(self, x, width=WIDTH):
        matrix = self.random.standard_normal((WIDTH, width)) / math.sqrt(WIDTH)
        if self.pick(True, False):
            matrix = self.ops.permute_dims(self.weight(matrix.T), [1, 0])
        else:
            matrix = self.weight(matrix)
        if self.pick(True, False):
            y = self.ops.matmul(self.ops.reshape(x, (-1, WIDTH)), matrix)
            y = self.ops.reshape(y, (-1, TOKENS, width))
        else:
            y = self.ops.matmul(x, matrix)
        return y + self.vector(width=width) if self.pick(True, False) else y

    def activation(self, x):
        ops, c = self.ops, self.ops.const
        root, cubic = self.pick((2**0.5, 0.044715), (2**0.5, 0.044715), (1.7, 0.1))
        inner = (x + c(cubic) * x * x * x) * c((2 / math.pi) ** 0.5)
        return self.pick(
            lambda: x * c(0.5) * (c(1) + ops.erf(x / c(root))),
            lambda: c(0.5) * x * (c(1) + ops.tanh(inner)),
            lambda: x * ops.sigmoid(x * c(self.pick(1, 1.702))),
        )()

    def norm(self, x):
        ops, epsilon = self.ops, self.pick(1e-5, 1e-3, 0.5)
        gain, shift = self.vector(1), self.vector()
        if self.pick(True, False):
            return ops.layer_norm(x, gain, shift, epsilon)
        axes = self.pick((-1, -1), (-1, -1), (1, 1), (1, -1), (None, -1))
        top = x if axes[0] is None else x - ops.mean(x, axes[0], keepdims=True)
        spread = ops.mean(top * top, axes[1], keepdims=True)
        return top / ops.sqrt(spread + ops.const(epsilon)) * gain + shift

    def post_norm_mlp(self, x):
        offset = self.ops.const(self.pick(0, 0, 4, -8))
        normed = self.norm(self.dense(x) + offset)
        return self.dense(self.activation(self.dense(normed))) + normed

    def pre_norm_gated_mlp(self, x):
        normed = self.norm(x)
        if self.pick(True, False):
            gate, up = self.dense(normed), self.dense(normed)
        else:
            both = self.dense(normed, 2 * WIDTH)
            starts = self.pick((0, WIDTH), (WIDTH, 0), (0, WIDTH - 8))
            gate, up = (self.ops.columns(both, start, start + WIDTH) for start in starts)
        return x + self.dense(self.activation(gate) * up)

    def heads(self, x):
        return self.ops.permute_dims(self.ops.reshape(x, (-1, TOKENS, HEADS, HEAD)), [0, 2, 1, 3])

    def rotary(self, x, shift):
        """With a shift other than half a head, the columns are paired in another way."""
        angles = np.arange(TOKENS)[:, None] * np.tile(100.0 ** -np.linspace(0, 1, HEAD // 2), 2)
        low, high = self.ops.columns(x, 0, shift), self.ops.columns(x, shift, HEAD)
        turned = self.ops.concat([-high, low], -1)
        return x * self.ops.const(np.cos(angles)) + turned * self.ops.const(np.sin(angles))

    def attention(self, x):
        ops, c = self.ops, self.ops.const
        source = self.pick(self.norm, lambda x: x)(x)
        q, k, v = (self.heads(self.dense(source)) for _ in range(3))
        if shift := self.pick(0, 0, HEAD // 2, HEAD // 2, 4):
            q, k = self.rotary(q, shift), self.rotary(k, shift)
        scores = ops.matmul(q, ops.permute_dims(k, [0, 1, 3, 2])) * c(self.pick(0.25, 0.25, -0.25))
        # The first key is never padding, and every query sees it or itself.
        gap = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
        band = (gap <= self.pick(0, 1, 3, TOKENS)) & (gap >= -self.pick(2, 3, TOKENS))
        fill = c(self.pick(-np.inf, -1e4))
        scores = self.pick(
            lambda: scores,
            lambda: ops.where(c(band, "bool"), scores, fill),
            lambda: scores + ops.where(c(band, "bool"), c(0), fill),
            lambda: scores + ops.where(self.keeps, c(0), fill),
            lambda: ops.where(self.keeps, scores + c(-0.1 * abs(gap)), fill),
        )()
        mixed = ops.matmul(ops.softmax(scores, -1), v)
        order = self.pick([0, 2, 1, 3], [0, 2, 1, 3], [0, 2, 3, 1], [0, 1, 2, 3])
        return x + self.dense(ops.reshape(ops.permute_dims(mixed, order), (-1, TOKENS, WIDTH)))

    def view(self, x):
        axes = self.pick([0, 2, 1, 3], [0, 3, 2, 1], [0, 1, 3, 2])
        x = self.ops.permute_dims(self.ops.reshape(x, (-1, TOKENS, HEADS, HEAD)), axes)
        return self.dense(self.ops.reshape(x, (-1, TOKENS, WIDTH)))

    def graph(self, x):
        """The last value, and perhaps one on the way, which no fusion may then swallow."""
        values = [x]
        for _ in range(3):
            blocks = self.post_norm_mlp, self.pre_norm_gated_mlp, self.view, *[self.attention] * 2
            values.append(self.pick(*blocks)(values[-1]))
        return (values[-1], *self.pick(values[1:2], []))


def random_case(seed, dtype):
    """A module, its weights, inputs for it, and the outputs that they should give."""
    x = np.random.default_rng(seed).standard_normal((BATCH, TOKENS, WIDTH)).astype(dtype)
    keeps = (np.arange(TOKENS) < np.array([[TOKENS], [5]])).reshape(BATCH, 1, 1, TOKENS)
    weights = []

    def record(array):
        weights.append(np.ascontiguousarray(array.astype(dtype)))
        return weights[-1].astype(float)

    steps = Steps(NumpyOps(dtype), np.random.default_rng(seed), record, keeps)
    expected = steps.graph(x.astype(float))

    def body(*variables):
        (x, keeps, *tensors), random = map(Tensor, variables), np.random.default_rng(seed)
        steps = Steps(RelaxOps(dtype), random, lambda _: tensors.pop(0), keeps)
        return tuple(result.var for result in steps.graph(x))

    batch, bounds = (BATCH, None) if seed % 2 else ("batch", {"batch": (1, 4)})
    shapes = (batch, TOKENS, WIDTH), (batch, 1, 1, TOKENS, "bool"), *(w.shape for w in weights)
    mod = program(body, *shapes, dtype=dtype, bounds=bounds, num_input=2)
    params = {f"x{number}": weight for number, weight in enumerate(weights, start=2)}
    return mod, params, {"x0": x, "x1": keeps}, expected


@dataclass
class Moves:
    """Each step keeps the batch first, and the values near 1."""

    ops: object
    random: np.random.Generator

    pick = Steps.pick

    def axis(self, x):
        """An axis, and its size."""
        axis = int(self.random.integers(len(sides := self.ops.sides(x))))
        return axis + 1, sides[axis]

    def constant(self, *shape):
        return self.ops.const(self.random.standard_normal(shape) / math.sqrt(shape[0]))

    def elementwise(self, x):
        ops, shape = self.ops, [self.pick(1, size) for size in self.ops.sides(x)]
        other = self.constant(1, *shape)
        return self.pick(lambda: x + other, lambda: ops.tanh(x * other), lambda: ops.abs(x) - x)()

    def permute(self, x):
        order = self.random.permutation(len(self.ops.sides(x))) + 1
        return self.ops.permute_dims(x, [0, *map(int, order)])

    def reshape(self, x):
        (axis, size), sides = self.axis(x), list(self.ops.sides(x))
        if len(sides) < 5 and (factors := [n for n in range(2, size) if size % n == 0]):
            sides[axis - 1 : axis] = (factor := self.pick(*factors)), size // factor
        elif axis > 1:
            sides[axis - 2 : axis] = [sides[axis - 2] * size]
        return self.ops.reshape(x, (-1, *sides))

    def part(self, x):
        axis, size = self.axis(x)
        return self.ops.part(x, axis, self.pick(0, size // 3), size - self.pick(0, size // 4))

    def take(self, x):
        axis, size = self.axis(x)
        indices = self.random.integers(-2, size + 2, self.pick(size, size + 3))
        return self.ops.take(
            x, self.ops.const(indices, "int64"), axis, mode=self.pick("clip", "wrap")
        )

    def pad(self, x):
        widths = [self.pick((0, 0), (0, 0), (1, 2), (0, 8)) for _ in self.ops.sides(x)]
        return self.ops.padded(x, [(0, 0), *widths], value=self.pick(0.0, -1.0))

    def concat(self, x):
        axis, size = self.axis(x)
        if size > 1 and self.pick(True, False):
            pieces = [self.ops.part(x, axis, 1, size), self.ops.part(x, axis, 0, 1)]
        else:
            steps = self.elementwise, self.normalize, self.dense, self.dense, lambda x: x
            pieces = [self.pick(*steps)(x) for _ in range(2)]
        return self.ops.concat(pieces, axis)

    def dense(self, x):
        width = self.ops.sides(x)[-1]
        return self.ops.matmul(x, self.constant(width, width))

    def reduce(self, x):
        ops, axes = self.ops, tuple(sorted({self.axis(x)[0], self.axis(x)[0]}))
        function, keeps = self.pick(ops.mean, ops.max, ops.min), len(axes) == len(ops.sides(x))
        return self.pick(
            lambda: function(x, axes, keepdims=keeps),
            lambda: x - function(x, axes, keepdims=True),
            lambda: ops.tanh(x) * ops.sigmoid(ops.sum(x * ops.const(2**-4), axes, keepdims=True)),
        )()

    def normalize(self, x):
        ops, (axis, size) = self.ops, self.axis(x)
        if axis < len(ops.sides(x)) or self.pick(True, False):
            return self.pick(ops.softmax, ops.log_softmax)(ops.tanh(x), axis)
        return ops.layer_norm(x, self.constant(size), self.constant(size), 0.5)

    def graph(self, x):
        steps = self.elementwise, self.permute, self.reshape, self.part, self.take, self.pad
        steps += self.permute, self.reshape, self.concat, self.dense, self.reduce, self.normalize
        values = [x]
        for _ in range(7):
            values.append(self.pick(*steps)(values[-1]))
        return (values[-1], *self.pick([self.pick(*values[1:])], []))


def swept_case(seeds, dtype):
    """A module with a graph for each seed, and what gives a batch its inputs and outputs."""
    shapes = [((6, 4, 8), (3, 5, 7), (12, 16), (2, 6, 4, 24), (77,))[seed % 5] for seed in seeds]

    def graphs(ops, tensors):
        pairs = zip(seeds, tensors, strict=True)
        return [y for seed, x in pairs for y in Moves(ops, np.random.default_rng(seed)).graph(x)]

    def body(*variables):
        return tuple(y.var for y in graphs(RelaxOps(dtype), map(Tensor, variables)))

    def call(batch):
        random = np.random.default_rng(batch)
        batches = (3 if seed % 2 else batch for seed in seeds)
        arrays = [
            random_array(random, (n, *x), dtype) for n, x in zip(batches, shapes, strict=True)
        ]
        return arrays, graphs(NumpyOps(dtype), arrays)

    pairs = zip(seeds, shapes, strict=True)
    return program(body, *((3 if n % 2 else "batch", *x) for n, x in pairs), dtype=dtype), call
