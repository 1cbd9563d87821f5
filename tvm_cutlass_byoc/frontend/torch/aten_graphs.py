"""A graph of functional ATen ops that PyTorch has already traced, as AOTAutograd hands one over.

Its sizes are PyTorch's symbols, and Dynamo's guards keep every call within what the trace assumed.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import fx

from ...graph.relax_ir import BORROWS_WEIGHTS
from ...runtime.buckets import batch_bucket
from ..tracing import layout
from ..tracing.dimensions import Dim, SizeSymbol, plain
from ..tracing.to_relax import to_relax
from ..tracing.values import Tensor
from .calls import dtype_name
from .exporting import Stored, Trace, Unsupported, is_statistic
from .translating import translate

# Keys of a placeholder's meta. A weight may be written between calls, and a constant may not.
IS_WEIGHT, IS_CONSTANT = "tvm_cutlass_is_weight", "tvm_cutlass_is_constant"
# A dynamic size is built for at least this, and with this room to grow. Memory follows the calls.
_LEAST_HIGH, _GROWTH = 512, 16
_ALIGNMENT = 64  # TVM's kernels assume this of a tensor's address.

Order = tuple[int, ...]  # A tensor's axes, from the one with the largest stride.


class Operand(NamedTuple):
    """A placeholder, and the order in which the build takes its axes. A size has no order."""

    node: fx.Node
    order: Order | None


class ImportedGraph:
    """A module whose tensors lie as those of one call do, and the way from a call's to its own."""

    def __init__(
        self,
        arguments: Mapping[fx.Node, Any],
        results: Mapping[fx.Node, torch.Tensor],
        freezes: bool,
        highs: dict[sympy.Expr, int],
    ) -> None:
        """`highs` bounds PyTorch's sizes. It is raised for those that the call has outgrown."""
        self._device = next(iter(results.values())).device
        inputs, stored, self.borrowed = _sorted_operands(arguments, freezes, self._device)
        nodes, needed = next(iter(results)).graph.nodes, set(results)
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        sizes = _Sizes(arguments, highs)
        declared, values = sizes.declare([each for each in inputs if each.node in needed])
        weights: dict[str, Tensor] = {}
        for node, order in self.borrowed.items():
            given = arguments[node].permute(order)
            tensor = Tensor("input", (), tuple(given.shape), dtype_name(given.dtype))
            weights[f"weight{len(weights)}"] = tensor
            values[node] = layout.transpose(tensor, _inverse(order))

        calls = [node for node in nodes if node in needed and node.op == "call_function"]
        names = [f"output{number}" for number in range(len(results))]
        kept = {node: each for node, each in stored.items() if node in needed}
        trace = Trace(list(values), kept, calls, list(results), names)
        outputs, held = translate(trace, {node.name: value for node, value in values.items()})
        orders = [each.dim_order() for each in results.values()]
        outputs = list(map(layout.transpose, outputs, orders))
        tensors = {f"input{number}": each for number, each in enumerate(declared.values())}
        self.mod, self.params = to_relax(
            tensors | weights, outputs, names, weights=held, always_tuple=True
        )
        if weights:
            attributes = {"num_input": len(tensors), BORROWS_WEIGHTS: True}
            self.mod["main"] = self.mod["main"].with_attrs(attributes)
            self.params = {
                name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in weights.items()
            }
        place = {node: number for number, node in enumerate(arguments)}
        self._inputs = [(place[node], _unless_plain(order)) for node, order in declared]
        self._outputs = [_unless_plain(_inverse(order)) for order in orders]
        self._highs = [(place[node], axis, high) for (node, axis), high in sizes.highs.items()]
        self._lent = picker([place[node] for node in self.borrowed])
        self._addresses = [arguments[node].data_ptr() for node in self.borrowed]

    def takes(self, args: Sequence[Any]) -> bool:
        """Whether the borrowed weights have not moved, and the sizes are in range."""
        return list(map(torch.Tensor.data_ptr, self._lent(args))) == self._addresses and all(
            0 < (args[place] if axis is None else args[place].shape[axis]) <= high
            for place, axis, high in self._highs
        )

    def inputs(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """A size that no tensor has is passed as a vector of that length."""
        return [
            torch.empty(args[place], dtype=torch.bool, device=self._device)
            if order is None
            else _permuted(args[place], order)
            for place, order in self._inputs
        ]

    def results(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(_permuted, outputs, self._outputs))


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes these places from a sequence, with no loop in Python."""
    start = next(iter(places), 0)
    return operator.itemgetter(*places if len(places) > 1 else [slice(start, start + len(places))])


def _sorted_operands(
    arguments: Mapping[fx.Node, Any], freezes: bool, device: torch.device
) -> tuple[list[Operand], dict[fx.Node, Stored], dict[fx.Node, Order]]:
    """The operands that each call stages, that the build copies, and that it borrows."""
    inputs, stored, borrowed = [], dict[fx.Node, Stored](), {}
    for node, value in arguments.items():
        is_weight = node.meta.get(IS_WEIGHT, False)
        if IS_CONSTANT in node.meta or (is_weight and freezes):
            is_learned = isinstance(value, torch.nn.Parameter) or is_statistic(value)
            stored[node] = Stored(value, f"weight{len(stored)}", is_weight and is_learned)
        elif is_weight and _can_borrow(value, device):
            borrowed[node] = value.dim_order()
        else:
            inputs.append(Operand(node, value.dim_order() if torch.is_tensor(value) else None))
    return inputs, stored, borrowed


def _can_borrow(weight: torch.Tensor, device: torch.device) -> bool:
    is_dense = weight.permute(weight.dim_order()).is_contiguous()
    is_local = weight.device == device and weight.is_cuda == torch.cuda.is_available()
    return is_local and is_dense and weight.data_ptr() % _ALIGNMENT == 0


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _unless_plain(order: Sequence[int] | None) -> Sequence[int] | None:
    """The order that needs no permute becomes empty."""
    return order if order is None or list(order) != sorted(order) else ()


def _permuted(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    return tensor.permute(order) if order else tensor


class _Sizes:
    """Gives PyTorch's sizes the builder's symbols."""

    def __init__(self, arguments: Mapping[fx.Node, Any], highs: dict[sympy.Expr, int]) -> None:
        self._arguments, self._shared_highs = arguments, highs
        self._symbols: dict[sympy.Expr, SizeSymbol] = {}
        self.highs: dict[tuple[fx.Node, int | None], int] = {}

    def declare(
        self, operands: Sequence[Operand]
    ) -> tuple[dict[Operand, Tensor], dict[fx.Node, Any]]:
        """The build's inputs, and the value of each placeholder."""
        declared = {}
        for operand in operands:
            if (order := operand.order) is not None:
                shape = tuple(self._dim(operand, axis) for axis in order)
                declared[operand] = Tensor(
                    "input", (), shape, dtype_name(operand.node.meta["val"].dtype)
                )
        values: dict[fx.Node, Any] = {}
        # Plain symbols go first, since a size such as `batch * seq` is then known to be a product.
        sizes = (each for each in operands if each.order is None)
        for operand in sorted(sizes, key=lambda each: not _expression(each, None).is_Symbol):
            if (size := self._known(_expression(operand, None))) is None:
                size = self._dim(operand, None)
                declared[operand] = Tensor("input", (), (size,), "bool")
            values[operand.node] = size
        for operand, tensor in declared.items():
            if (order := operand.order) is not None:
                shape = tuple(self._known(_expression(operand, axis)) for axis in order)
                if shape != tensor.shape:
                    tensor = Tensor("reshape", (tensor,), shape, tensor.dtype)
                values[operand.node] = layout.transpose(tensor, _inverse(order))
        return declared, values

    def _dim(self, operand: Operand, axis: int | None) -> Dim:
        """An input's dimension must be a number or one symbol, whatever PyTorch knows of it."""
        if (size := _expression(operand, axis)).is_number:
            return int(size)
        if size not in self._symbols:
            bounds = self._range_of(operand, axis)
            self._symbols[size] = SizeSymbol.create(f"size{len(self._symbols)}", axis or 0, bounds)
            self.highs[operand.node, axis] = bounds[1]
        return self._symbols[size]

    def _range_of(self, operand: Operand, axis: int | None) -> tuple[int, int]:
        """A range only grows, so that every block of one graph has the same build."""
        size, given = _traced_size(operand, axis).node, self._arguments[operand.node]
        highs = self._shared_highs
        if (now := given if axis is None else given.shape[axis]) > highs.get(size.expr, 0):
            highs[size.expr] = max(_GROWTH * batch_bucket(now), _LEAST_HIGH)
        allowed = size.shape_env.bound_sympy(size.expr)
        return int(max(allowed.lower, 1)), int(min(allowed.upper, highs[size.expr]))

    def _known(self, size: sympy.Expr) -> Dim | None:
        """In terms of the plain symbols if it can be, and otherwise as a symbol of its own."""
        if size.is_polynomial() and size.free_symbols <= self._symbols.keys():
            return plain(size.xreplace({x: self._symbols[x] for x in size.free_symbols}))
        return self._symbols.get(size)


def _traced_size(operand: Operand, axis: int | None) -> Any:
    traced = operand.node.meta["val"]
    return traced if axis is None else traced.shape[axis]


def _expression(operand: Operand, axis: int | None) -> sympy.Expr:
    size = _traced_size(operand, axis)
    if not isinstance(size, int | torch.SymInt):
        user = next(iter(operand.node.users))
        raise Unsupported(f"{user.name} reads a number that another op computes.", user)
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
