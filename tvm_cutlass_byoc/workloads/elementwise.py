"""Every elementwise op, by its Relax name. The frontends, rewrites and kernels all read this.

A new activation is one row. It is then computed on constants, lifted with weights, carried through
a folded norm, and fused into epilogues.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special


@dataclass(frozen=True)
class Op:
    numpy: Callable[..., np.ndarray]
    cuda: str | None = None  # Over kernels/common/math.cuh. Without it, the op stays with TVM.
    takes_integers: bool = False
    gives_bool: bool = False
    attributes: tuple[str, ...] = ()  # These attributes of the Relax op follow its arguments.


def _exact(numpy: Callable[..., np.ndarray], cuda: str | None = None) -> Op:
    return Op(numpy, cuda, takes_integers=True)


def _test(numpy: Callable[..., np.ndarray], cuda: str | None = None) -> Op:
    return Op(numpy, cuda, takes_integers=True, gives_bool=True)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers are truncated."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_LOGIC = ("and", "or", "xor", "not")
OPS = {
    "add": _exact(np.add, "{0} + {1}"),
    "subtract": _exact(np.subtract, "{0} - {1}"),
    "multiply": _exact(np.multiply, "{0} * {1}"),
    "divide": Op(_divide, "{0} / {1}"),
    "floor_divide": _exact(np.floor_divide),
    "mod": _exact(np.fmod),
    "floor_mod": _exact(np.mod),
    "negative": _exact(np.negative, "-{0}"),
    "square": _exact(np.square, "{0} * {0}"),
    "abs": _exact(np.abs, "{0} < 0 ? -{0} : {0}"),
    "sign": _exact(np.sign),
    "maximum": _exact(np.maximum, "larger({0}, {1})"),
    "minimum": _exact(np.minimum, "smaller({0}, {1})"),
    "clip": _exact(np.clip, "smaller(larger({0}, {1}), {2})"),
    "left_shift": _exact(np.left_shift),
    "right_shift": _exact(np.right_shift, "{0} >> {1}"),
    "where": _exact(np.where, "{0} ? {1} : {2}"),
    "greater": _test(np.greater, "{0} > {1}"),
    "greater_equal": _test(np.greater_equal, "{0} >= {1}"),
    "less": _test(np.less, "{0} < {1}"),
    "less_equal": _test(np.less_equal, "{0} <= {1}"),
    "equal": _test(np.equal, "{0} == {1}"),
    "not_equal": _test(np.not_equal, "{0} != {1}"),
    **{name: _test(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    **{f"logical_{name}": _test(getattr(np, f"logical_{name}")) for name in _LOGIC},
    **{f"bitwise_{name}": _exact(getattr(np, f"bitwise_{name}")) for name in _LOGIC},
    "round": Op(np.rint, "rint({0})"),
    "power": Op(np.power, "power({0}, {1})"),
    "atan2": Op(np.arctan2, "atan2({0}, {1})"),
    "rsqrt": Op(lambda x: 1 / np.sqrt(x), "rsqrt({0})"),
    **{
        name: Op(getattr(np, name), f"{name}({{0}})")
        for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", *_TRIGONOMETRY)
    },
    **{f"a{name}": Op(getattr(np, f"arc{name}"), f"a{name}({{0}})") for name in _TRIGONOMETRY},
    "erf": Op(special.erf, "erf({0})"),
    "sigmoid": Op(special.expit, "Math::sigmoid({0})"),
    "nn.relu": _exact(lambda x: np.maximum(x, 0), "relu({0})"),
    "nn.leakyrelu": Op(
        lambda x, alpha: np.where(x > 0, x, alpha * x),
        "{0} > 0 ? {0} : {1} * {0}",
        attributes=("alpha",),
    ),
    "nn.silu": Op(lambda x: x * special.expit(x), "{0} * Math::sigmoid({0})"),
    "nn.gelu": Op(lambda x: x * special.ndtr(x), "Math::gelu({0})"),
    "nn.gelu_tanh": Op(_gelu_tanh, "Math::gelu_tanh({0})"),
    "nn.softplus": Op(
        lambda x, beta, limit: np.where(beta * x > limit, x, np.logaddexp(0, beta * x) / beta),
        "{1} * {0} > {2} ? {0} : log1p(exp({1} * {0})) / {1}",
        attributes=("beta", "threshold"),
    ),
}
