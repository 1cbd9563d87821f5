"""Write traced values out as a Relax module."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import IRModule, relax, tirx

from ...errors import CutlassError
from . import layout
from .dimensions import Dim, is_static, plain
from .elementwise import cast
from .extents import Extents, agreeing, reshaped
from .inputs import unique
from .values import Constant, Tensor, Value, constant


def to_relax(
    inputs: Mapping[str, Tensor],
    outputs: Sequence[Value],
    output_names: Sequence[str],
    *,
    weights: Sequence[Value] = (),
    always_tuple: bool = False,
) -> tuple[IRModule, dict[str, np.ndarray]]:
    """Only what the outputs need is written, so unused weights are dropped.

    Weights are in the order of `weights`, and otherwise of their first use.
    """
    values = _in_order(outputs)
    needed = set(values)
    arguments: dict[str, Value] = dict(inputs)
    params = {}
    for value in dict.fromkeys([*weights, *values]):
        if isinstance(value, Constant) and value.name and value in needed:
            name = unique(value.name, arguments)
            arguments[name], params[name] = value, value.array

    writer = _RelaxWriter()
    variables = [writer.declare(name, value) for name, value in arguments.items()]
    attrs = {"num_input": len(inputs), "output_names": list(output_names)}
    attrs |= writer.extents.attributes()
    with writer.builder.function("main", variables, attrs):
        with writer.builder.dataflow():
            for value in values:
                writer.write(value)
            results = [writer.written[output] for output in outputs]
            result = writer.builder.emit_output(
                relax.Tuple(results) if always_tuple or results[1:] else results[0]
            )
        writer.builder.emit_func_output(result)
    return writer.builder.get(), params


def _in_order(outputs: Sequence[Value]) -> list[Value]:
    """Each value after its operands, without recursion: graphs are deep."""
    ordered: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(outputs)]
    while pending:
        value, is_ready = pending.pop()
        if is_ready or isinstance(value, Constant):
            ordered[value] = None
        elif value not in ordered:
            pending.append((value, True))
            pending.extend((operand, False) for operand in reversed(value.operands))
    return list(ordered)


class _RelaxWriter:
    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.written: dict[Value, relax.Expr] = {}
        self.extents = Extents()

    def declare(self, name: str, value: Value) -> relax.Var:
        shape = [self.extents(dim) for dim in value.shape]
        self.written[value] = relax.Var(name, relax.TensorType(shape, value.dtype))
        return self.written[value]

    def write(self, value: Value) -> None:
        if value in self.written:
            return
        if isinstance(value, Constant):
            self.written[value] = self._constant(value)
            return
        try:
            result = self._tensor(value, agreeing(value, [self.written[x] for x in value.operands]))
            if result.ty.shape is None:
                raise ValueError(f"TVM cannot tell that its shape is {value.shape}")
            # TVM leaves a sum of lengths as it is, and `n - 1 + 1` would match no other tensor.
            if value.op == "concat" and not is_static(value.shape[value.attrs["axis"]]):
                result = self._tensor(replace(value, op="reshape"), [result])
        except (ValueError, TypeError, RuntimeError) as error:
            raise CutlassError(
                f"TVM refuses a {value.op} in the model: {str(error).splitlines()[0]}. "
                "Check that the model runs in the framework that saved it."
            ) from error
        self.extents.learn(value, result)
        self.written[value] = result

    def _tensor(self, tensor: Tensor, operands: list[relax.Expr]) -> relax.Expr:
        attrs, emit = tensor.attrs, self.builder.emit
        match tensor.op:
            case "reshape":
                return emit(relax.op.reshape(operands[0], list(map(self.extents, tensor.shape))))
            case "broadcast_to":
                shape, small = list(map(self.extents, tensor.shape)), tensor.operands[0].shape
                kept = [
                    self.extents(1) if dim == 1 else shape[n]
                    for n, dim in enumerate(small, -len(small))
                ]
                return emit(relax.op.broadcast_to(reshaped(operands[0], kept), shape))
            case "concat":
                return emit(relax.op.concat(operands, **attrs))
            case "nn.attention" if attrs["scale"] is not None:
                attrs = attrs | {"scale": tirx.FloatImm("float32", attrs["scale"])}
            case "arange" if attrs["step"] < 0:  # TVM miscounts a falling range of dynamic length.
                rising = {"start": plain(-attrs["start"]), "step": -attrs["step"]}
                return emit(relax.op.negative(self._tensor(replace(tensor, attrs=rising), [])))
            case "arange":
                end = plain(attrs["start"] + attrs["step"] * tensor.shape[0])
                bounds = map(self.extents, (attrs["start"], end, attrs["step"]))
                return emit(relax.op.arange(*bounds, dtype=tensor.dtype))
            case "strided_slice":
                window = ([self.extents(attrs[key])] for key in ("axis", "begin", "end", "step"))
                return emit(relax.op.strided_slice(operands[0], *window, assume_inbound=True))
        return emit(operator.attrgetter(tensor.op)(relax.op)(*operands, **attrs))

    def _constant(self, value: Constant) -> relax.Expr:
        if not value.is_symbolic:
            return relax.const(np.asarray(value.array, order="C"), value.dtype)
        # The model computes with a dynamic size, as in x / seq. Relax has no tensor of sizes on
        # the device, but arange(n, n + 1) is one.
        elements = [
            constant([dim], "int64") if is_static(dim) else self._size_tensor(dim)
            for dim in value.array.flat
        ]
        result = cast(layout.reshape(layout.concat(elements, 0), value.shape), value.dtype)
        for step in _in_order([result]):
            self.write(step)
        return self.written[result]

    def _size_tensor(self, dim: Dim) -> Tensor:
        size = self.extents(dim).astype("int64")
        tensor = Tensor("size", (), (1,), "int64")
        self.written[tensor] = self.builder.emit(relax.op.arange(size, size + 1, dtype="int64"))
        return tensor
