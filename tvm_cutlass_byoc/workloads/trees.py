"""Elementwise trees: a GEMM's epilogue, and what comes before and after a norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from .dtypes import DTYPES, rounded, widened
from .sizes import ONE, ZERO
from .views import COLUMN, ROW, View


@dataclass(frozen=True)
class Elementwise:
    numpy: Callable[..., np.ndarray]
    cuda: str  # Over kernels/common/math.cuh.
    takes_integers: bool = False
    attributes: tuple[str, ...] = ()  # Of the Relax op. They follow its arguments.


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


# Every op that a tree may hold, by its Relax name. A new activation is one row.
ELEMENTWISE = {
    "add": Elementwise(np.add, "{0} + {1}", True),
    "subtract": Elementwise(np.subtract, "{0} - {1}", True),
    "multiply": Elementwise(np.multiply, "{0} * {1}", True),
    "divide": Elementwise(np.divide, "{0} / {1}"),
    "negative": Elementwise(np.negative, "-{0}", True),
    "square": Elementwise(np.square, "{0} * {0}", True),
    "abs": Elementwise(np.abs, "{0} < 0 ? -{0} : {0}", True),
    "maximum": Elementwise(np.maximum, "larger({0}, {1})", True),
    "minimum": Elementwise(np.minimum, "smaller({0}, {1})", True),
    "clip": Elementwise(np.clip, "smaller(larger({0}, {1}), {2})", True),
    "right_shift": Elementwise(np.right_shift, "{0} >> {1}", True),
    "greater": Elementwise(np.greater, "{0} > {1}", True),
    "greater_equal": Elementwise(np.greater_equal, "{0} >= {1}", True),
    "less": Elementwise(np.less, "{0} < {1}", True),
    "less_equal": Elementwise(np.less_equal, "{0} <= {1}", True),
    "equal": Elementwise(np.equal, "{0} == {1}", True),
    "not_equal": Elementwise(np.not_equal, "{0} != {1}", True),
    "where": Elementwise(np.where, "{0} ? {1} : {2}", True),
    "round": Elementwise(np.rint, "rint({0})"),
    "floor": Elementwise(np.floor, "floor({0})"),
    "ceil": Elementwise(np.ceil, "ceil({0})"),
    "power": Elementwise(np.power, "pow({0}, {1})"),
    "sqrt": Elementwise(np.sqrt, "sqrt({0})"),
    "rsqrt": Elementwise(lambda x: 1 / np.sqrt(x), "rsqrt({0})"),
    "exp": Elementwise(np.exp, "exp({0})"),
    "log": Elementwise(np.log, "log({0})"),
    "sin": Elementwise(np.sin, "sin({0})"),
    "cos": Elementwise(np.cos, "cos({0})"),
    "erf": Elementwise(special.erf, "erf({0})"),
    "tanh": Elementwise(np.tanh, "tanh({0})"),
    "sigmoid": Elementwise(special.expit, "Math::sigmoid({0})"),
    "nn.relu": Elementwise(lambda x: np.maximum(x, 0), "relu({0})", True),
    "nn.leakyrelu": Elementwise(
        lambda x, alpha: np.where(x > 0, x, alpha * x),
        "{0} > 0 ? {0} : {1} * {0}",
        False,
        ("alpha",),
    ),
    "nn.silu": Elementwise(lambda x: x * special.expit(x), "{0} * Math::sigmoid({0})"),
    "nn.gelu": Elementwise(lambda x: x * special.ndtr(x), "Math::gelu({0})"),
    "nn.gelu_tanh": Elementwise(_gelu_tanh, "Math::gelu_tanh({0})"),
}


@dataclass(frozen=True)
class Source:
    """A tensor that a tree reads. With `indices`, each row comes from that row of a table."""

    view: View
    indices: View | None = None
    wraps: bool = False  # An index outside the table wraps round; otherwise it is clamped.

    @property
    def views(self) -> tuple[View, ...]:
        return (self.view, self.indices) if self.indices else (self.view,)

    @property
    def kind(self) -> str:
        """Its class in kernels/common/tree.cuh."""
        if self.indices:
            return "Gathered"
        if self.view.strides[COLUMN] == ZERO:
            return "PerRow"
        if self.view.strides[COLUMN] != ONE:
            return "Strided"
        return "PerColumn" if self.view.strides[ROW] == ZERO else "Full"

    def of(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> np.ndarray:
        data = self.view.of(arrays, values)
        if self.indices:
            rows = self.indices.of(arrays, values)[..., 0]
            data = np.take(data[0, 0], rows, axis=0, mode="wrap" if self.wraps else "clip")
        return widened(data, self.view.dtype)


@dataclass(frozen=True)
class Step:
    """A row of ELEMENTWISE over earlier steps, or "anchor", "source", "constant" or "astype"."""

    op: str
    dtype: str
    arguments: tuple[int, ...] = ()
    value: float = 0  # A constant's value, or a source's number.


@dataclass(frozen=True)
class Tree:
    """Values narrower than fp32 are held in fp32, and rounded only by a cast or a store."""

    steps: tuple[Step, ...]
    sources: tuple[Source, ...]
    results: tuple[int, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(view for source in self.sources for view in source.views)

    @property
    def ops(self) -> list[str]:
        """What it fuses, for people."""
        names = []
        for step in self.steps:
            operands = [self.steps[argument] for argument in step.arguments]
            kinds = [self.sources[int(o.value)].kind for o in operands if o.op == "source"]
            if step.op == "add" and kinds in (["PerColumn"], ["Full"]):
                names.append("bias" if kinds == ["PerColumn"] else "residual")
            elif step.arguments:
                names.append(step.op.removeprefix("nn."))
        return names

    def evaluate(
        self, anchor: np.ndarray | None, arrays: Sequence[np.ndarray], values: Sequence[int]
    ) -> list[np.ndarray]:
        known: list[np.ndarray] = []
        for step in self.steps:
            arguments = [known[argument] for argument in step.arguments]
            if step.op == "anchor":
                assert anchor is not None
                result = anchor
            elif step.op == "source":
                result = self.sources[int(step.value)].of(arrays, values)
            elif step.op == "constant":
                result = np.asarray(step.value)
            elif step.op == "astype":
                result = rounded(arguments[0], step.dtype)
            else:
                result = ELEMENTWISE[step.op].numpy(*arguments)
            known.append(widened(result, step.dtype))
        return [known[result] for result in self.results]

    def is_narrow(self) -> bool:
        """Whether every result is rounded to 16 bits or fewer, which hides quick math's error."""
        dtypes = [DTYPES[self.steps[result].dtype] for result in self.results]
        return all(dtype.is_float and dtype.bytes <= 2 for dtype in dtypes)
