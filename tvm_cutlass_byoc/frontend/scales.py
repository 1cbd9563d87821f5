"""The scales and statistics of a model, which a conversion to 16 bits must not round early.

A weight matrix loses little by rounding, since a sum averages its errors. A variance, a quantized
layer's scale or a rotary frequency may lie outside fp16's range, or be multiplied by something
large. Each is told by how the graph uses it, and is folded in fp32 and rounded last.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from ..graph import BYTES, Graph, Node, ops, sizes
from ..passes.fuse.batch_norms import fold_batch_norms_after
from ..workloads.dtypes import FLOAT8

_MOVES = (*ops.VIEWS, "broadcast_to", "strided_slice", "flip", "take", "tuple", "concat")
_ARITHMETIC = (*(op for op in ops.ELEMENTWISE if op not in ("astype", "where")), *ops.REDUCTIONS)
_SCALINGS = ("multiply", "divide")
_AFFINE = ("add", "subtract", *_SCALINGS)
_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_QUANTIZED = (*BYTES, *FLOAT8, "int16", "uint16")
PRODUCTS = ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d")
# The ops between a quantized tensor and the scale that dequantizes it.
_BEFORE_A_SCALE = (*PRODUCTS, "astype", "add", "subtract", *ops.VIEWS)
_FEWEST_STEPS = 128  # A number that is fewer subnormal steps from zero has lost most of its digits.


@dataclass
class Scales:
    """The ops of one graph that compute in fp32, and the weights that stay in fp32 for them."""

    graph: Graph
    params: Mapping[str, np.ndarray]
    dtype: str
    steps: set[Node] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)

    def find(self) -> "Scales":
        self._users = self.graph.users()
        self._visited: set[tuple[Node, bool]] = set()
        self._quantized: set[Node] = set()  # Quantized values and their sums, with no scale yet.
        activations: set[Node] = set()  # Computed from float inputs or from weight matrices.
        for node in self.graph.nodes():
            is_source = node.op == "leaf" and node.is_float and not _is_fixed_vector(node)
            if is_source or not activations.isdisjoint(node.args):
                activations.add(node)
            is_unscaled = node.op in _BEFORE_A_SCALE and node.args[0] in self._quantized
            if is_unscaled or node.dtype in _QUANTIZED:
                self._quantized.add(node)
            folds = node.op in _ARITHMETIC and (node.is_fixed or node not in activations)
            if node.is_float and (folds or self._dequantizes(node)):
                self._keep([node])
            if node.op in ("sin", "cos"):
                # The error of a sine is that of its angle, which may be thousands of radians.
                self._keep([node], is_angle=True)
            elif node.op in _ROUNDINGS or (node.op == "astype" and node.dtype in _QUANTIZED):
                self._keep(self._quantizing_steps(node))
            elif any(map(self._applies_statistic, run := self._affine_run(node))):
                self._keep(run)
        return self

    def fold_filters(self) -> None:
        """Folds a batch norm now if the filter before it needs that to fit 16 bits."""

        def needs_folding(chain: list[Node]) -> bool:
            array = self._array(weight := ops.under(chain[0].args[1], "astype", *ops.VIEWS))
            if array is None or not any(map(self._is_lost, _largest_of_each_slice(array))):
                return False
            self.weights.update([weight.expr.name] if weight.op == "leaf" else [])
            return True

        fold_batch_norms_after(self.graph, needs_folding)

    def _dequantizes(self, node: Node) -> bool:
        return node.op == "multiply" and not self._quantized.isdisjoint(node.args)

    def _affine_run(self, last: Node) -> list[Node]:
        """The steps up to `last` that change each channel by a fixed number, with any views."""
        readers = self._users[last]
        if not _operand_of_step(last) or [*map(_operand_of_step, readers)] == [last]:
            return []
        run, x = [], last
        while x is last or len(self._users[x]) == 1:
            is_move = x.op in ops.VIEWS or ops.is_float_cast(x)
            if not (operand := x.args[0] if is_move else _operand_of_step(x)):
                break
            run.append(x)
            x = operand
        while not _operand_of_step(run[-1]):
            run.pop()
        return run

    def _applies_statistic(self, step: Node) -> bool:
        """A bias is none, nor is a gain that is stored as it is used and fits 16 bits."""
        if step.op not in ("subtract", *_SCALINGS) or self._dequantizes(step):
            return False
        vector = ops.under(next(x for x in step.args if x.is_fixed), "astype", *_MOVES)
        if vector.number is not None:
            return False
        array = self._array(vector)
        return step.op != "multiply" or array is None or self._is_lost(array)

    def _quantizing_steps(self, last: Node) -> list[Node]:
        """From the scaling of a value to its rounding. Bits lost between would move the result."""
        steps, x = [last], last.args[0]
        while x.is_float and x.op in ("clip", "maximum", "minimum", *_ROUNDINGS, *_AFFINE):
            if x.op not in ("clip", *_ROUNDINGS) and not any(map(_is_vector, x.args)):
                break
            steps.append(x)
            if x.op in _SCALINGS:
                break
            x = x.args[-1] if x.args[0].is_fixed else x.args[0]
        return steps if last.args[0].is_float else []

    def _keep(self, steps: Iterable[Node], is_angle: bool = False) -> None:
        """Keeps `steps`, the ops before them that make a scale or an angle, and their weights."""
        is_followed = _is_part_of_angle if is_angle else _is_part_of_scale
        pending = list(steps)
        while pending:
            if (node := pending.pop(), is_angle) in self._visited:
                continue
            self._visited.add((node, is_angle))
            self.steps.add(node)
            for x in node.args:
                if x.op == "leaf" and (array := self._array(x)) is not None:
                    # Kernels read the scales of groups in 16 bits, and files may store them flat.
                    is_vector = _is_vector(node if node.op == "reshape" else x)
                    is_wide = is_angle or is_vector or self._is_lost(_largest(array))
                    self.weights.update([x.expr.name] if is_wide else [])
                elif (x.is_float or x.op == "tuple") and is_followed(x):
                    pending.append(x)

    def _array(self, node: Node) -> np.ndarray | None:
        """The values of a weight or a constant."""
        if not (node.is_float and node.is_fixed) or node.args:
            return None
        return node.array if node.op == "const" else self.params.get(node.expr.name)

    def _is_lost(self, array: np.ndarray) -> bool:
        """Whether any value overflows 16 bits, or underflows them."""
        limits, values = ml_dtypes.finfo(self.dtype), np.abs(array.astype("float64"))
        values = values[np.isfinite(values) & (values > 0)]
        least = _FEWEST_STEPS * float(limits.smallest_subnormal)
        return bool(((values < least) | (values > float(limits.max))).any())


def _is_vector(node: Node) -> bool:
    """Whether at most one axis is longer than 1, before any broadcast."""
    return node.is_tensor and len(sizes.squeezed(ops.under(node, "broadcast_to").shape)) <= 1


def _is_fixed_vector(node: Node) -> bool:
    return node.is_fixed and _is_vector(node)


def _operand_of_step(node: Node) -> Node | None:
    """`x`, if `node` is `x` plus, minus, times or over a fixed vector."""
    if node.op not in _AFFINE or not node.is_float or node.is_fixed:
        return None
    return next((x for x, other in ops.either_order(node) if _is_fixed_vector(other)), None)


def _is_part_of_scale(node: Node) -> bool:
    """A scale is fixed, or is one number that the model computes, such as a dynamic range."""
    is_one_number = node.is_tensor and not sizes.squeezed(node.shape)
    return node.op in (*_MOVES, *ops.ELEMENTWISE) and (node.is_fixed or is_one_number)


def _is_part_of_angle(node: Node) -> bool:
    is_outer_product = node.op == "matmul" and node.args[0].shape[-1] == 1
    is_step = node.op in (*_MOVES, *_SCALINGS, "astype") or _operand_of_step(node) is not None
    return is_step or is_outer_product or _is_part_of_scale(node)


def _largest(array: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    return np.asarray(np.abs(array).max(axes, initial=0))


def _largest_of_each_slice(array: np.ndarray) -> list[np.ndarray]:
    """For each axis, since any of them may count a filter's outputs."""
    axes = range(array.ndim)
    return [_largest(array, tuple(n for n in axes if n != axis)) for axis in axes]
